"""A group of ranks is one worker."""

import contextlib
import functools
import signal
import time
from types import SimpleNamespace

import psutil
import pytest
import torch
from safetensors.torch import save_model

import swarm
from swarm.trainer import ranks
from tests import hf, reference, tasks
from tests.cuda.conftest import need_gpu
from tests.harness import FOREVER, PATIENCE_S, metrics, until
from tests.processes import TINY_GPT, flags
from tests.reference import EXACT, assert_equals_one_process, final_weights
from tests.trainer import groups, loaded, named

both_kinds = pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
ALONE = {"up_codec": "none", "down_codec": "none", "outer_momentum": 0, "beta1": 0.9}  # delta mode is then plain AdamW


@pytest.fixture(scope="module")
def pairs():
    made = {}
    yield made
    for pair in made.values():
        pair.close()


@pytest.fixture(params=["gloo", pytest.param("nccl", marks=pytest.mark.gpu)])
def pair(request, pairs):
    if request.param == "nccl":
        need_gpu(2)
    if request.param not in pairs:
        pairs[request.param] = groups.Pair(request.param)
    pair = pairs[request.param]
    pair.join = functools.partial(groups.Pair.join, pair, device="cpu" if request.param == "gloo" else "cuda")
    yield pair
    if pair.is_busy:  # the test failed, and the ranks may be out of step
        pairs.pop(request.param).close()


def train(fleet, pair, make_task, settings, **options):
    pair.join(fleet.start(make_task and make_task(), **settings), make_task, **options)
    summary = fleet.finish()
    assert pair.answers() == [None, None]
    return summary


def start_group(shell, launcher, parallel, task, restarts=0):
    arguments = [shell.run_dir / "join.txt", *flags(name="group", parallel=parallel, task=task)]
    if launcher == "torchrun":
        return shell.torchrun(2, "swarm.worker", *arguments, "--device=cpu", restarts=restarts)
    return shell.python("-m", "swarm.worker", *arguments, "--device=cpu,cpu")


def yielding_to_the_group(fleet):
    """A plain worker's loss. It stands still until the group has been credited, so that both surely take part."""

    def loss(model, batch):
        if model.training and fleet.coordinator.status().worker("plain").contributions:
            until(lambda: fleet.coordinator.status().worker("group").contributions, "the group's first contribution")
            time.sleep(0.002 * len(batch[0]))  # stands for a machine as slow as two processes that share a core
        return tasks.counted_loss(model, batch)

    return loss


@pytest.mark.parametrize(
    ("mode", "parallel", "launcher"),
    [("exact", "ddp", "torchrun"), ("exact", "fsdp", "list"), ("delta", "ddp", "list"), ("delta", "fsdp", "torchrun")],
)
@pytest.mark.long
def test_a_group_beside_a_plain_worker(fleet, shell, mode, parallel, launcher):
    task, settings = groups.stack(), EXACT | {"steps": 30, "clip_norm": 0.5} if mode == "exact" else {"steps": 160}
    fleet.start(task, min_workers=2, batch_size=24, lr=0.02, **settings)
    group = start_group(shell, launcher, parallel, "tests.trainer.groups:stack")
    plain = fleet.add(groups.stack(loss=yielding_to_the_group(fleet)), "plain")
    fleet.coordinator.wait_for_workers(timeout=PATIENCE_S)
    summary = fleet.finish()
    group.ends()
    plain.result(PATIENCE_S)
    status = fleet.coordinator.status()
    assert {worker.name: worker.samples > 0 for worker in status.workers} == {"group": True, "plain": True}
    assert status.worker("group").hardware.description.startswith("2 ranks")
    if mode == "exact":
        assert_equals_one_process(task, fleet.config)
    else:
        first, alone = (
            reference.validation_loss(task, f(task, fleet.config)) for f in (reference.build, reference.train_alone)
        )
        assert summary.validation_loss - alone < 0.15 * (first - alone)


@both_kinds
@pytest.mark.parametrize(
    ("settings", "options"),
    [
        (EXACT | {"batch_size": 7}, {"micro_batch": 1}),
        (ALONE | {"batch_size": 13}, {"recompute": "block"}),
        (ALONE | {"batch_size": 13}, {"micro_batch": 3, "offload": ["gradients", "optimizer", "replica", "residuals"]}),
    ],
    ids=["gradient", "delta", "offloaded"],
)
def test_a_group_alone_is_one_process_however_its_samples_fall(fleet, pair, parallel, settings, options):
    """Some passes leave rank 1 without a sample, or with none that counts."""
    train(fleet, pair, groups.stack, settings | {"steps": 12, "clip_norm": 0.5}, parallel=parallel, **options)
    task = groups.stack()
    assert_equals_one_process(task, fleet.config)
    assert final_weights(fleet.run_dir)["idle.weight"].equal(reference.build(task, fleet.config).idle.weight)


@pytest.mark.parametrize(("parallel", "optimizer"), [("ddp", "muon"), ("fsdp", "soap")])
def test_a_group_learns_as_one_process_does_with_a_matrix_optimizer(fleet, pair, parallel, optimizer, tmp_path):
    settings = TINY_GPT | ALONE | {"steps": 40, "optimizer": optimizer}
    ours = train(fleet, pair, None, settings, parallel=parallel)
    theirs = fleet.train(None, 1, run_dir=tmp_path / "plain", **settings)
    assert ours.validation_loss == pytest.approx(theirs.validation_loss, abs=0.05)


def test_fsdp_refuses_muon(fleet, pair):
    pair.join(fleet.start(None, **TINY_GPT | {"optimizer": "muon"}), None, parallel="fsdp")
    assert "--optimizer muon needs whole matrices" in str(pair.answers()[0])


@both_kinds
def test_a_group_costs_one_workers_bytes_and_gets_rank_0s_weights(fleet, pair, parallel, tmp_path):
    """Each process seeds the model otherwise, frozen weights too, so they must come from the coordinator."""
    start = tmp_path / "start.safetensors"
    torch.manual_seed(5)
    save_model(groups.Stack(), start)
    settings = ALONE | {"steps": 12, "init_from": start}
    ours = train(fleet, pair, groups.unseeded, settings, parallel=parallel)
    theirs = fleet.train(groups.unseeded(), 1, run_dir=tmp_path / "plain", **settings)
    torch.testing.assert_close(final_weights(fleet.run_dir), final_weights(tmp_path / "plain"), rtol=1e-4, atol=1e-5)
    assert ours.bytes_up == pytest.approx(theirs.bytes_up, rel=0.4)  # heartbeats come with time


@both_kinds
@pytest.mark.parametrize("model", ["llama", "lora"])
@pytest.mark.long
def test_language_models_with_the_memory_options(fleet, pair, parallel, model, tmp_path):
    what = TINY_GPT | {"model": "llama", "lr": 3e-3}
    options = {"precision": "fp16", "recompute": "block", "head_chunks": 2, "gradient_dtype": "bf16"}
    if model == "lora":
        what = {"model": hf.model(tmp_path / "base"), "lora_rank": 4, "context": 16}
        options |= {"precision": "bf16", "moment2_dtype": "bf16"}
    settings = what | ALONE | {"steps": 12, "validation_fraction": 0}
    train(fleet, pair, None, settings, parallel=parallel, **options)
    fleet.train(None, 1, run_dir=tmp_path / "plain", **settings)
    ours, theirs = ([line["loss"] for line in metrics(each)] for each in (fleet.run_dir, tmp_path / "plain"))
    assert theirs[-1] < theirs[0] - 0.02
    assert ours == pytest.approx(theirs, rel=0.005)


@both_kinds
def test_a_hook_can_copy_the_model_on_every_rank(fleet, pair, parallel):
    train(fleet, pair, groups.checking_copies, ALONE | {"steps": 12}, parallel=parallel)
    assert_equals_one_process(groups.stack(), fleet.config)


@both_kinds
def test_running_statistics_are_rank_0s(fleet, pair, parallel):
    summary = train(fleet, pair, groups.with_batch_norm, {"batch_size": 24}, parallel=parallel)
    assert final_weights(fleet.run_dir)["1.num_batches_tracked"] >= 30
    assert summary.validation_loss < 0.2


@both_kinds
@pytest.mark.parametrize("settings", [EXACT, ALONE], ids=["gradient", "delta"])
def test_a_nan_on_one_rank_costs_the_group_one_lease(fleet, pair, parallel, settings, caplog):
    make_task = functools.partial(groups.troubled, "nan")
    summary = train(fleet, pair, make_task, settings | {"steps": 40}, parallel=parallel)
    assert caplog.text.count("dropped the work of group: the loss is nan") == 1
    assert summary.validation_loss < 0.8 * metrics(fleet.run_dir)[0]["loss"]


@pytest.mark.parametrize("settings", [EXACT, ALONE], ids=["gradient", "delta"])
def test_when_one_rank_runs_out_of_memory_all_take_smaller_passes(fleet, pair, settings):
    train(fleet, pair, functools.partial(groups.troubled, "memory"), settings | {"steps": 12}, micro_batch=6)
    assert_equals_one_process(groups.stack(), fleet.config)


@pytest.mark.parametrize(("make_task", "kind"), [(groups.with_adafactor, "Adafactor"), (named.muon, "Muon")])
def test_fsdp_refuses_an_optimizer_that_needs_whole_tensors(fleet, pair, make_task, kind):
    pair.join(fleet.start(make_task()), make_task, parallel="fsdp")
    for answer in pair.answers():
        assert f"{kind} may need whole tensors" in str(answer)


@both_kinds
def test_optimizer_for_sees_the_whole_models_names_and_shapes_on_every_rank(fleet, pair, parallel):
    train(fleet, pair, named.grouped, ALONE | {"steps": 12, "lr": named.PEAK}, parallel=parallel)
    named.assert_equals_a_plain_loop(named.grouped(), fleet.config)


@both_kinds
@pytest.mark.parametrize("settings", [EXACT, ALONE], ids=["gradient", "delta"])
def test_each_rank_prefetches_its_own_samples(fleet, pair, parallel, settings):
    options = {"parallel": parallel, "micro_batch": 2, "loader_workers": 1}
    train(fleet, pair, loaded.forking_stack, settings | {"steps": 8, "batch_size": 9}, **options)
    assert_equals_one_process(groups.stack(), fleet.config)


def rank_processes(group):
    found = psutil.Process(group.pid).children()
    return [each for each in found if "resource_tracker" not in " ".join(each.cmdline())]


@pytest.mark.parametrize(
    ("launcher", "parallel", "victim"), [("torchrun", "ddp", 1), ("list", "fsdp", 1), ("list", "ddp", 0)]
)
@pytest.mark.long
def test_a_dead_rank_takes_its_group_out_and_the_run_goes_on(fleet, shell, launcher, parallel, victim):
    fleet.start(groups.stack(), steps=FOREVER)
    group = start_group(shell, launcher, parallel, "tests.trainer.groups:stack")
    fleet.wait_for_step(8)
    fleet.add(groups.stack(), "plain")
    started = sorted(rank_processes(group), key=lambda each: each.environ().get("RANK"))
    everyone = started if launcher == "torchrun" else [psutil.Process(group.pid), *started]
    assert len(everyone) == 2
    everyone[victim].kill()
    assert group.wait(PATIENCE_S) != 0
    until(
        lambda: not any(each.is_running() and each.status() != psutil.STATUS_ZOMBIE for each in everyone), "the ranks"
    )
    if (launcher, victim) == ("list", 1):
        assert group.ends(1).splitlines()[-1] == "error: rank 1 ended with status -9"
    until(lambda: fleet.state_of("group") == "dead")
    fleet.wait_for_step(fleet.coordinator.status().step + 20)


@pytest.mark.long
def test_torchrun_restarts_a_group_and_a_signal_to_the_whole_job_ends_it_in_order(fleet, shell, monkeypatch):
    """The ranks get that signal more than once, since torchrun passes it on."""
    monkeypatch.setenv("SAMPLE_SECONDS", "0.02")  # so that the second comes in the middle of a step
    fleet.start(groups.stack(), steps=FOREVER)
    group = start_group(shell, "torchrun", "ddp", "tests.trainer.groups:stack", restarts=1)
    fleet.wait_for_step(8)
    max(rank_processes(group), key=lambda each: each.environ()["RANK"]).kill()
    until(lambda: len(fleet.events["join"]) == 2, "the second start")
    fleet.wait_for_step(fleet.coordinator.status().step + 12)
    everyone = rank_processes(group)

    def has_left_after_another_signal():
        for each in everyone:
            with contextlib.suppress(psutil.NoSuchProcess):
                each.terminate()
        return len(fleet.events["leave"]) == 2

    until(has_left_after_another_signal)
    assert fleet.events["leave"][1].reason == "it was asked to stop"


@pytest.mark.long
def test_fsdp_says_so_if_a_block_is_bypassed(fleet, shell):
    fleet.start(groups.reaching_in())
    group = start_group(shell, "list", "fsdp", "tests.trainer.groups:reaching_in")
    assert "only while the block itself is called" in group.ends(2)


@pytest.mark.long
def test_another_ranks_bug_is_shown_as_the_cause(fleet, shell):
    fleet.start(groups.buggy(), steps=FOREVER)
    group = start_group(shell, "list", "ddp", "tests.trainer.groups:buggy")
    assert group.wait(PATIENCE_S) == 1
    assert "raised on rank 1" in group.output
    assert group.output.strip().endswith("ZeroDivisionError: a bug in the loss")


@pytest.mark.long
def test_sigterm_to_every_rank_ends_the_group_in_order(fleet, shell):
    fleet.start(groups.stack(), steps=FOREVER)
    group = start_group(shell, "list", "fsdp", "tests.trainer.groups:stack")
    fleet.wait_for_step(8)
    for each in (*rank_processes(group), group):
        each.send_signal(signal.SIGTERM)
    group.ends(0)
    until(lambda: fleet.events["leave"])
    assert fleet.events["leave"][0].reason == "it was asked to stop"


@pytest.mark.parametrize(
    ("device", "message"),
    [("cpu,meta", "cannot use --device meta"), ("cpu,", "cannot use --device"), ("cpu,gpu", "gpu")],
)
def test_devices_that_cannot_form_a_group(device, message):
    with pytest.raises(swarm.UsageError, match=message):
        swarm.Worker("join.txt", device=device)


def test_under_torchrun_a_list_gives_each_rank_its_device(monkeypatch):
    for name, value in {"RANK": "5", "LOCAL_RANK": "2", "WORLD_SIZE": "6", "MASTER_ADDR": "127.0.0.1"}.items():
        monkeypatch.setenv(name, value)
    assert ranks.own_devices("nothing,nothing,cpu") == [torch.device("cpu")]
    with pytest.raises(swarm.UsageError, match="names no device for rank 2"):
        ranks.own_devices("cpu,cpu")


def test_every_rank_is_in_training_mode_and_makes_draws_of_its_own(fleet, pair, tmp_path):
    train(fleet, pair, functools.partial(groups.drawing, tmp_path), {"steps": 4})
    first, second = (
        [line.split() for line in (tmp_path / f"draws-{rank}.txt").read_text().splitlines()] for rank in range(2)
    )
    assert {line[0] for line in first + second} == {"True"}
    assert all(
        ours[1:] != theirs[1:] and len({*ours, *theirs}) == 7 for ours, theirs in zip(first, second, strict=True)
    )


@both_kinds
@pytest.mark.parametrize("kind", ["in forward", "before a lease", "unfrozen"])
def test_a_change_to_the_frozen_part_stops_every_rank_and_the_run(fleet, pair, parallel, kind):
    make_task = functools.partial(groups.changing, kind)
    pair.join(fleet.start(make_task(), steps=12), make_task, parallel=parallel)
    assert ["blocks.1.2.weight during training" in str(error) for error in pair.answers()] == [True, True]
    with pytest.raises(swarm.UsageError, match=r"blocks\.1\.2\.weight during training"):
        fleet.finish()


@pytest.mark.parametrize(("parallel", "leases"), [("ddp", (0,)), ("ddp", (1, 2)), ("fsdp", (0,)), ("fsdp", (1, 2))])
def test_a_group_follows_a_trainable_block_that_is_frozen_for_a_time(fleet, pair, parallel, leases, tmp_path):
    make_task, settings = functools.partial(groups.freezing, leases), ALONE | {"steps": 12}
    train(fleet, pair, make_task, settings, parallel=parallel)
    fleet.train(make_task(), 1, run_dir=tmp_path / "plain", **settings)
    torch.testing.assert_close(final_weights(fleet.run_dir), final_weights(tmp_path / "plain"), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("mode", ["gradient", "delta"])
def test_an_all_to_all_reduction_gives_the_gradients_of_one_process(fleet, pair, mode):
    settings = (EXACT if mode == "gradient" else ALONE) | {"steps": 12, "batch_size": 7}
    train(fleet, pair, groups.without_reduce_scatter, settings, parallel="fsdp", reduce="all-to-all", micro_batch=2)
    assert_equals_one_process(groups.stack(), fleet.config)


@pytest.mark.long
def test_fsdp_quantises_the_weights_that_it_has_gathered(fleet, pair, tmp_path):
    settings = ALONE | TINY_GPT | {"model": "llama", "steps": 8, "lr": 3e-3, "validation_fraction": 0}
    for precision in ("fp8", "fp32"):
        train(fleet, pair, None, settings | {"run_dir": tmp_path / precision}, parallel="fsdp", precision=precision)
    found, expected = ([line["loss"] for line in metrics(tmp_path / each)] for each in ("fp8", "fp32"))
    assert found == pytest.approx(expected, rel=0.01) and found != expected


def test_windows_is_told_to_start_a_worker_for_each_gpu(monkeypatch):
    monkeypatch.setattr("swarm.trainer.hardware.sys", SimpleNamespace(platform="win32"))
    with pytest.raises(swarm.UsageError, match="several ranks on Windows, where torch has no NCCL: start a worker"):
        swarm.Worker("join.txt", device="cuda:0,cuda:1")
    for name, value in {"RANK": "0", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "LOCAL_RANK": "0"}.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(swarm.UsageError, match="several ranks on Windows"):
        swarm.Worker("join.txt")
