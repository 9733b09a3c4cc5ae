import functools
import multiprocessing
import sys
import tempfile

import pytest
import torch

import swarm
from tests.cuda.conftest import need_gpu
from tests.parallel import ranks


@pytest.mark.long
def test_states_and_frozen_copies_reach_every_rank():
    assert swarm.parallel.spawn(ranks.everything, 2, "gloo") == [(0, torch.tensor([3.0])), (1, torch.tensor([3.0]))]


@pytest.mark.gpu
def test_the_same_on_nccl():
    need_gpu(2)
    results = swarm.parallel.spawn(functools.partial(ranks.everything, device="cuda"), 2, "nccl")
    assert [rank for rank, _ in results] == [0, 1]


def test_a_ranks_exception_is_raised_and_not_the_one_that_it_causes():
    before = multiprocessing.active_children()
    with pytest.raises(ranks.OwnError) as raised:
        swarm.parallel.spawn(ranks.failing, 2)
    assert raised.value.args == ("on purpose", 7)
    assert "raised on rank 1" in raised.value.__notes__[0]
    assert "in failing" in raised.value.__notes__[0]
    assert set(multiprocessing.active_children()) <= set(before)


def test_a_rank_that_dies_ends_the_others():
    before = multiprocessing.active_children()
    with pytest.raises(swarm.SwarmError, match="rank 0 ended with status 3"):
        swarm.parallel.spawn(ranks.dying, 2)
    assert set(multiprocessing.active_children()) <= set(before)


def test_a_failure_outside_the_function_leaves_no_pickle_on_disk(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with pytest.raises(swarm.SwarmError, match="rank 0 ended with status 1"):
        swarm.parallel.spawn(ranks.without_stdout, 1)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((lambda rank: 0, 2), "top-level"),
        ((print, 0), "world_size cannot be 0"),
        ((print, 2, "smoke"), "no 'smoke' backend"),
    ],
)
def test_wrong_arguments_to_spawn_are_refused(arguments, message):
    with pytest.raises(swarm.UsageError, match=message):
        swarm.parallel.spawn(*arguments)


def test_without_a_process_group():
    model = ranks.build()
    state = model.state_dict()
    assert swarm.parallel.broadcast_state_dict(state) is state
    for source in (model, state):
        copy = swarm.parallel.frozen_copy(ranks.build, source)
        torch.testing.assert_close(copy.state_dict(), state)
        assert copy[0].weight.data_ptr() != model[0].weight.data_ptr()
        assert (copy.training, model.training) == (False, True)


@pytest.mark.long
@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's scheduler")
def test_a_rank_exits_cleanly_while_gloos_threads_are_starved(shell):
    """A quarter of such ranks would abort if one of those threads were left to free the last command."""
    for _ in range(4):
        shell.torchrun(2, "tests.parallel.starved").ends()
