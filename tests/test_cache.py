"""The cache's limit."""

import gc
import os

import pytest

import swarm
from swarm import cache as swarm_cache
from swarm.recipes.factory import build_job
from tests.processes import TINY_GPT


def entry(cache, letter, used_at, suffix=".safetensors"):
    (cache / "frozen").mkdir(exist_ok=True)
    (path := cache / "frozen" / f"{letter * 16}{suffix}").write_bytes(bytes(10**6))
    os.utime(path, (used_at, used_at))
    return path


def test_what_was_used_longest_ago_goes_first_and_using_an_entry_renews_it(cache, monkeypatch):
    first, second, third = (entry(cache, letter, used_at) for used_at, letter in enumerate("cba", 1))
    part = entry(cache, "d", 4, ".safetensors.part")
    swarm_cache.Pin(first).release()
    monkeypatch.setenv("SWARM_CACHE_LIMIT", "3MB")
    swarm_cache.evict()
    assert [each.exists() for each in (first, second, third, part)] == [True, False, True, True]
    swarm_cache.evict(incoming_bytes=2 * 10**6)
    assert [each.exists() for each in (first, third, part)] == [True, False, False]


def test_another_process_keeps_an_entry_until_it_is_killed(shell, cache, monkeypatch):
    pinned, idle = entry(cache, "a", 1), entry(cache, "b", 2)
    program = "import sys, pathlib, threading, swarm.cache; pin = swarm.cache.Pin(pathlib.Path(sys.argv[1]))"
    holder = shell.python("-c", f"{program}; print('held', flush=True); threading.Event().wait()", pinned)
    holder.says("held")
    monkeypatch.setenv("SWARM_CACHE_LIMIT", "0")
    swarm_cache.evict()
    assert pinned.exists() and not idle.exists()
    holder.kill()
    holder.wait()
    swarm_cache.evict()
    assert not pinned.exists() and not list((cache / "pins").glob("a*"))


def test_tokens_stay_while_a_job_has_them(cache, tmp_path, monkeypatch):
    def job(name):
        (tmp_path / name).write_text(name * 999)
        return build_job(None, swarm.Config(data=tmp_path / name, tokenizer="byte", **TINY_GPT))

    def entries():
        return {each.parent for each in cache.glob("data/*/tokens.bin")}

    monkeypatch.setenv("SWARM_CACHE_LIMIT", "0")
    samples, of_first = job("a.txt").task.data, entries()
    gc.collect()
    job("b.txt")
    assert len(of_first) == 1 and of_first < entries()
    del samples
    gc.collect()
    job("c.txt")
    assert len(entries()) == 1 and not of_first & entries()


def test_only_swarms_own_entries_are_removed(cache, monkeypatch):
    own = [cache / "data" / "train.jsonl", cache / "frozen" / "model.safetensors", cache / "pins" / "notes.txt"]
    for file in own:
        file.parent.mkdir()
        file.write_text("mine")
    monkeypatch.setenv("SWARM_CACHE_LIMIT", "0")
    swarm_cache.evict()
    assert all(file.exists() for file in own)


@pytest.mark.parametrize(
    ("given", "size"), [("", 50e9), ("20GB", 20e9), (" 1.5 gb ", 1.5e9), ("2GiB", 2**31), ("5M", 5e6)]
)
def test_the_limit_as_people_type_it(monkeypatch, given, size):
    monkeypatch.setenv("SWARM_CACHE_LIMIT", given)
    assert swarm_cache.limit() == size


@pytest.mark.parametrize("given", ["20", "-1GB", "1,5GB", "lots"])
def test_a_limit_without_a_clear_size_is_refused(monkeypatch, given):
    monkeypatch.setenv("SWARM_CACHE_LIMIT", given)
    with pytest.raises(swarm.UsageError, match=r"SWARM_CACHE_LIMIT cannot be .* such as 20GB"):
        swarm_cache.limit()
