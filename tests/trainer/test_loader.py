"""`--loader-workers`, with real processes."""

import dataclasses
import multiprocessing
import os
import signal
import socket
import sys
from contextlib import suppress

import numpy as np
import psutil
import pytest
import torch
from torch.utils.data import default_collate

import swarm
from swarm.bus.messages import Lease
from swarm.options import Options
from swarm.recipes.order import sample_indices
from swarm.sync.flat import CPU
from swarm.task import load_task
from swarm.trainer import loader
from swarm.trainer.build import PlannedTask, fit_options
from swarm.trainer.micro_batches import MicroBatchRunner
from swarm.trainer.packed_samples import PackedSamples
from tests import tasks
from tests.harness import FOREVER, PATIENCE_S, new_state, until, warnings
from tests.processes import flags
from tests.reference import EXACT, assert_equals_one_process
from tests.trainer import loaded
from tests.trainer.passes import GPT
from tests.trainer.test_groups import ALONE

pytestmark = [
    pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:Got pickle error"),
    pytest.mark.skipif(sys.platform != "linux", reason="most of these fork"),
]


@pytest.fixture(autouse=True)
def start_method(monkeypatch):
    def choose(method):
        monkeypatch.setattr(multiprocessing, "get_start_method", lambda allow_none=False: method)

    choose("fork")
    return choose


def with_data(change, data=None):
    task = tasks.regression()
    return dataclasses.replace(task, data=loaded.Mapped(data or task.data, change))


def is_gone(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def short_of_memory(model, batch):
    if torch.is_grad_enabled() and len(batch[0]) > 2:
        raise torch.OutOfMemoryError("out of memory")
    return tasks.squared_error(model, batch)


@pytest.mark.parametrize("loss", [tasks.squared_error, short_of_memory])
@pytest.mark.parametrize(("settings", "workers"), [(EXACT, 2), (ALONE, 1)], ids=["gradient", "delta"])
def test_prefetching_equals_one_process_even_if_micro_batches_shrink(fleet, settings, workers, loss):
    before, task = set(multiprocessing.active_children()), loaded.prefetched(tasks.regression(loss=loss))
    fleet.start(task, steps=14, batch_size=13, min_workers=workers, **settings)
    running = [fleet.add(task, loader_workers=2 + number) for number in range(workers)]
    fleet.finish()
    assert [each.result(PATIENCE_S) for each in running] == [None] * workers
    assert_equals_one_process(tasks.regression(), fleet.config)
    assert set(multiprocessing.active_children()) <= before


def test_the_next_lease_is_read_ahead_and_a_restarted_or_voided_one_changes_no_batch():
    reads, batches = multiprocessing.Array("i", 512), []

    def count(sample, index):
        with reads.get_lock():
            reads[index] += 1
        return loaded.in_loader(), index, sample

    def collate(samples):
        if torch.is_grad_enabled():
            assert all(in_loader for in_loader, _, _ in samples)
            batches.append([index for _, index, _ in samples])
        return default_collate([sample for _, _, sample in samples])

    def indices(start, stop):
        return sample_indices(((start, stop),), 512, plan.seed)

    task = dataclasses.replace(tasks.regression(), data=loaded.Mapped(tasks.regression().data, count), collate=collate)
    plan, options = new_state(tasks.regression()).plan, Options(micro_batch=4, precision="fp32")
    first, second, third, fourth = (Lease(1, ((at, at + 12),), 0, steps=3) for at in (0, 100, 200, 300))
    with loader.started(task, None, 2) as samples:
        model = PlannedTask(tasks.regression(), plan).build(CPU, options)[1]
        trainer = PlannedTask(task, plan, samples).trainer(MicroBatchRunner(task, model, options))
        for start, next_lease in ((0, None), (4, second), (8, second)):
            trainer.train(first, b"", start, next_lease)
        until(lambda: all(reads[index] for index in indices(100, 108)), "the next lease's first two steps")
        trainer.train(second, b"", 0, third)
        assert [reads[index] for index in indices(0, 12) + indices(100, 108)] == [1] * 20
        for lease, start, next_lease in ((second, 0, third), (second, 4, third), (fourth, 0, None), (fourth, 4, None)):
            trainer.train(lease, b"", start, next_lease)
    assert batches == [indices(at, at + 4) for at in (0, 4, 8, 100, 100, 104, 300, 304)]


def test_a_sample_that_was_not_expected_is_still_the_right_one():
    with loader.started(with_data(lambda _, index: (index, loaded.in_loader())), None, 2) as samples:
        samples.expect([5, 5, 6])
        found = [samples.load(index) for index in (5, 9, 5, 6, 7)]
    assert found == [(5, True), (9, False), (5, True), (6, True), (7, False)]


@pytest.mark.parametrize(("method", "starts"), [("fork", 2), pytest.param("spawn", 1, marks=pytest.mark.long)])
def test_every_process_of_every_start_draws_its_own_numbers(start_method, method, starts):
    start_method(method)
    draws, name = [], f"{loaded.__file__}:drawing"
    for _ in range(starts):
        with loader.started(load_task(name), name, 2) as samples:
            samples.expect([0] * 4)
            draws += [number for _ in range(4) for number in samples.load(0)]
    assert len(set(draws)) == 12 * starts


@pytest.mark.long
def test_spawn_takes_a_task_with_lambdas_unless_they_are_in_its_data(fleet, start_method):
    start_method("spawn")
    task = loaded.prefetched(tasks.regression(lambda: tasks.mlp()))
    fleet.start(task, steps=6, **EXACT)
    with pytest.raises(
        swarm.UsageError, match=r"Task\.data cannot be sent to a loader process .* give the Task's name"
    ):
        fleet.add(loaded.drawing(), loader_workers=1).result(PATIENCE_S)
    fleet.add(task, loader_workers=1).result(PATIENCE_S)
    fleet.finish()
    assert_equals_one_process(tasks.regression(), fleet.config)


@pytest.mark.parametrize("has_shared_memory", [True, False])
def test_samples_arrive_as_they_were_and_a_view_travels_without_its_base(monkeypatch, has_shared_memory):
    def full(tensor):
        raise RuntimeError("No space left on device")

    if not has_shared_memory:
        monkeypatch.setattr(torch.Tensor, "share_memory_", full)
    base = torch.randn(100, 150, 150)
    sample = {
        "views": (base[3].T, base[0, :1, 0], base[1, 2, 3], base[:0], base[0, 0, :1].expand(3)),
        "dtypes": [torch.tensor([True]), torch.ones(3).bfloat16(), torch.arange(3), torch.tensor([1j]).conj()],
        "others": [torch.eye(2).to_sparse(), np.arange(6).reshape(2, 3).T, np.zeros(0), 1.5, None],
    }
    packed = PackedSamples.of([sample])
    assert isinstance(packed.block, torch.Tensor) == has_shared_memory
    assert len(packed.block) + len(packed.pickled) < 2 * base[3].nbytes
    with loader.started(with_data(lambda *_: (loaded.in_loader(), sample)), None, 1) as samples:
        samples.expect([0])
        torch.testing.assert_close(samples.load(0), (True, sample), rtol=0, atol=0)


class BrokenImageError(Exception):
    def __init__(self, index, reason):
        super().__init__(f"image {index} is {reason}")


def test_a_datasets_error_is_raised_as_without_the_option(fleet):
    def change(sample, index):
        if index == broken:
            raise BrokenImageError(index, "truncated")
        return sample

    fleet.start(tasks.regression(), steps=FOREVER, **EXACT)
    broken = sample_indices(((300, 301),), 512, fleet.config.seed)[0]  # which the comparison of Tasks does not read
    with pytest.raises(BrokenImageError, match=f"^image {broken} is truncated$"):
        fleet.add(with_data(change), loader_workers=2).result(PATIENCE_S)
    assert fleet.coordinator.status().step == 300 // 12


def test_samples_that_cannot_be_sent_are_read_by_the_worker_with_one_warning(caplog):
    with loader.started(with_data(lambda _, index: lambda: index), None, 2) as samples:
        samples.expect([3, 4, 5])
        assert [samples.load(index)() for index in (3, 4, 5)] == [3, 4, 5]
    (warning,) = warnings(caplog)
    assert "the worker itself reads such samples" in warning and "lambda" in warning


@pytest.mark.long
def test_a_loader_process_that_dies_is_reported():
    task = with_data(lambda *_: os.kill(os.getpid(), signal.SIGKILL) if loaded.in_loader() else None)
    message = r"a loader process has died.* fewer --loader-workers"
    with pytest.raises(swarm.SwarmError, match=message), loader.started(task, None, 1) as samples:
        samples.expect([0])
        samples.load(0)


def test_a_forked_process_keeps_no_connection_open():
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        socket.create_connection(server.getsockname()) as ours,
        server.accept()[0] as theirs,
        loader.started(tasks.regression(), None, 2),
    ):
        ours.close()
        theirs.settimeout(PATIENCE_S)
        assert theirs.recv(1) == b""


def test_closing_ends_a_process_that_hangs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with loader.started(loaded.hanging(), None, 1) as samples:
        samples.expect([0])
        (file,) = until(lambda: list(tmp_path.glob("hanging-*")))
        process = psutil.Process(int(file.name.partition("-")[2]))
    until(lambda: is_gone(process), "the loader process to end")


def test_the_option_is_checked_and_the_built_in_task_ignores_it(caplog):
    for wrong in (-1, 10**6, "many"):
        with pytest.raises(swarm.UsageError, match="--loader-workers cannot be"):
            Options(loader_workers=wrong)
    assert fit_options(Options(loader_workers=2), tasks.regression(), GPT, True, False, CPU).loader_workers == 0
    assert "ignoring --loader-workers 2: the built-in task" in caplog.text


@pytest.mark.long
def test_loader_processes_end_with_a_killed_worker_even_if_they_hang(fleet, shell):
    fleet.start(loaded.hanging(), steps=FOREVER)
    worker = shell.worker("w", task="tests.trainer.loaded:hanging", loader_workers=2)
    until(lambda: len(list(shell.folder.glob("hanging-*"))) == 2, "both processes to hang")
    children = psutil.Process(worker.pid).children()
    worker.kill()
    until(lambda: all(map(is_gone, children)) and fleet.state_of("w") == "dead", "the loader processes to end")
    assert len(children) >= 2


@pytest.mark.long
def test_a_script_can_end_while_its_loader_is_open(shell):
    """As it does with a worker on a daemon thread."""
    script = "from swarm.trainer.loader import SampleLoader; (loader := SampleLoader([0], None, 1)).start()"
    assert "Traceback" not in shell.python("-c", script).ends()


@pytest.mark.long
def test_signals_to_all_its_processes_stop_a_worker_in_order(fleet, shell):
    fleet.start(loaded.regression(), steps=FOREVER)
    worker = shell.worker("w", task="tests.trainer.loaded:regression", loader_workers=2)
    fleet.wait_for_step(8)
    children = psutil.Process(worker.pid).children()
    for child in children:
        child.send_signal(signal.SIGINT)
        child.send_signal(signal.SIGTERM)
    fleet.wait_for_step(fleet.coordinator.status().step + 40)
    worker.send_signal(signal.SIGINT)
    assert "error" not in worker.ends()
    until(lambda: all(map(is_gone, children)), "the loader processes to end")


@pytest.mark.long
def test_swarm_train_gives_the_option_to_every_rank(shell):
    settings = ALONE | {"steps": 10, "batch_size": 13, "lr": 1e-2, "local_steps": 4, "run_dir": shell.run_dir}
    options = flags(workers=1, device="cpu,cpu", micro_batch=2, loader_workers=1)
    shell.swarm("train", "--task=tests.trainer.loaded:regression", *options, *flags(**settings)).ends()
    assert_equals_one_process(tasks.regression(), swarm.Config(**settings))
