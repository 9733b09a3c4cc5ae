"""A worker fills its GPU, makes room when the GPU is too small, and says what it does."""

import re
from functools import partial

import pytest
import torch

from swarm.sync.pinned import HostVector
from tests.fake_gpu import jobs
from tests.fake_gpu.device import Card

COPY = 4 * 797_185  # bytes of the weights of `jobs.wide`
NO_CUDA_CODEC = "not using the CUDA codec, so the whole model crosses to the host every round: the GPU is out of memory"
MANY = {"batch_size": 64, "steps": 3, "local_steps": 1}


def turned_on(report):
    return re.findall(r"memory (.+); going on with (--.*)", "\n".join(report.warnings))


def assert_same_losses(found, expected):
    assert found.error is None
    assert found.losses == pytest.approx(expected.losses, rel=1e-4)


@pytest.mark.parametrize(
    ("copies", "expected"),
    [
        (4.8, []),
        (3.5, [("for the optimizer's state", "--offload optimizer")]),
        (1.9, [("for the gradient", "--offload gradients"), ("for the optimizer's state", "--offload optimizer")]),
    ],
)
def test_state_that_does_not_fit_goes_to_the_host(on, copies, expected):
    found = on(Card(memory=int(copies * COPY)), jobs.train, jobs.wide)
    assert turned_on(found) == expected
    assert_same_losses(found, on(None, jobs.train, jobs.wide))
    assert found.parameters * 4 == COPY
    assert found.warnings[len(expected) :] == [NO_CUDA_CODEC]


def test_a_codec_that_finds_no_room_for_its_payload_goes_on_on_the_host(on):
    found = on(Card(memory=6 * COPY), jobs.train, jobs.wide)
    assert_same_losses(found, on(None, jobs.train, jobs.wide))
    assert found.warnings == [NO_CUDA_CODEC]
    assert found.peak > 5 * COPY  # it had the mirror


def test_a_tasks_own_optimizer_that_does_not_fit_in_its_first_step_costs_no_sample(on):
    job = partial(jobs.wide, optimizer=partial(torch.optim.AdamW, lr=1e-4, fused=True))
    found = on(Card(memory=int(4.7 * COPY)), jobs.train, job, {"steps": 64})
    assert (found.error, len(found.waits)) == (None, 64)
    assert found.losses[-1] < 0.1 * found.losses[0]
    assert found.warnings == ["cuda runs out of memory in the optimizer's step; going on with --offload replica"]


@pytest.mark.parametrize(
    ("card", "settings", "when"),
    [
        (Card(memory=COPY // 2), {}, "for the model and its state"),
        (Card("mps", memory=COPY // 2), {}, "for the model and its state"),
        (Card("mps", memory=3 * COPY), {}, "for the optimizer's state"),
        (Card(memory=3 * COPY), {"optimizer": "soap"}, "for the optimizer's state"),
        (Card(memory=int(1.1 * COPY)), {}, "on one sample"),
    ],
    ids=str,
)
def test_a_gpu_that_is_too_small_gets_a_plain_message(on, card, settings, when):
    assert on(card, jobs.train, jobs.wide, settings).error == (
        f"{card.kind} runs out of memory {when}: the model or its samples are too large; close other programs that use "
        "it, or see the options under 'memory' in `swarm worker --help`"
    )


@pytest.mark.parametrize("kind", ["cuda", "mps"])
def test_a_sample_that_does_not_fit_turns_on_what_keeps_the_results(on, kind):
    job, plain = partial(jobs.long_context, batch_size=2), {"precision": "fp32"}
    roomy = on(Card(kind), jobs.train, job, micro_batch=1, **plain)
    found = on(Card(kind, memory=int(0.6 * roomy.peak)), jobs.train, job, **plain)
    assert_same_losses(found, roomy)
    expected = ["--offload replica"] * (kind == "cuda") + ["--head-chunks 8", "--recompute block"]
    assert turned_on(found) == [("on one sample", each) for each in expected]


def test_copies_that_before_lease_makes_get_room_too(on):
    found = on(Card(memory=int(5.6 * COPY)), jobs.train, jobs.with_two_copies, {"up_codec": "topk:0.1:2"})
    assert found.error is None and found.losses[-1] < 0.8 * found.losses[0]
    assert turned_on(found) == [("in Task.before_lease", f"--offload {part}") for part in ("replica", "optimizer")]


def start_a_game(gpu, step, size, steps=range(6, 10**6)):
    gpu.taken_by_others = size * (step in steps)
    gpu.set_limit()


def test_the_micro_batch_grows_back_when_a_game_has_ended(on):
    game = partial(start_a_game, size=20_000_000, steps=range(1, 3))
    found = on(Card(memory=30_000_000), jobs.train, jobs.long_context, MANY | {"local_steps": 2, "steps": 6}, game)
    halved_to = [int(each.rpartition(" ")[2]) for each in found.warnings]
    assert halved_to and found.micro_batch > 2 * halved_to[-1]


@pytest.mark.parametrize("settings", [{}, {"optimizer": "sgd", "lr": 1e-3}], ids=["adamw", "sgd"])
def test_when_another_program_takes_the_memory_the_optimizer_moves_with_its_state(on, settings):
    left = 3.1 if settings else 4.1
    game = partial(start_a_game, size=int((9 - left) * COPY))
    found = on(Card(memory=9 * COPY), jobs.train, jobs.wide, settings, game)
    assert_same_losses(found, on(None, jobs.train, jobs.wide, settings))
    # The mirror goes first: for a pass, or for a commit if one comes sooner.
    assert (NO_CUDA_CODEC in found.warnings) != (("on one sample", "--offload replica") in turned_on(found))
    assert turned_on(found)[-1] == ("on one sample", "--offload optimizer")


@pytest.mark.parametrize("kind", ["cuda", "mps"])
def test_the_micro_batch_grows_until_the_gpu_is_nearly_full(on, kind):
    found = on(Card(kind, memory=(memory := 30_000_000)), jobs.train, jobs.long_context, MANY)
    assert (found.error, found.warnings) == (None, [])
    assert 0.75 * memory < found.peak < 0.92 * memory
    assert 2 < found.micro_batch < 64


def test_a_memory_fraction_leaves_the_rest_to_others(on):
    found = on(Card(memory=60_000_000), jobs.train, jobs.long_context, MANY, memory_fraction=0.5)
    assert (found.error, found.warnings) == (None, [])
    assert 22_000_000 < found.peak < 28_000_000


def test_where_the_driver_would_spill_into_host_memory_a_worker_stays_on_the_gpu(on):
    found = on(Card(memory=(memory := 30_000_000), spills=True), jobs.train, jobs.long_context, MANY, micro_batch=64)
    assert found.error is None and found.peak <= memory
    assert found.warnings[0] == "out of memory with 64 samples in a pass; going on with 32"


@pytest.mark.parametrize(
    ("card", "precision"),
    [(Card(capability=(7, 5)), "fp16"), (Card(), "fp32"), (Card(spills=True), "bf16")],
    ids=["turing", "fp32", "windows"],
)
def test_grouped_heads_keep_their_fused_attention(on, card, precision):
    scores = 4 * 4 * 512 * 512 * (4 if precision == "fp32" else 2)  # layers, heads, queries, keys
    found = on(card, jobs.train, jobs.grouped_heads, precision=precision)
    assert found.losses == pytest.approx(on(None, jobs.train, jobs.grouped_heads).losses, rel=0.005)
    assert found.peak < scores


def test_offloaded_state_locks_no_more_than_its_size(on):
    found = on(Card(), jobs.train, jobs.wide, offload=["replica", "optimizer", "gradients"])
    assert found.warnings == []
    assert 3 * COPY <= found.pinned < 3.01 * COPY


def test_what_cannot_be_pinned_is_pageable(on):
    found = on(Card(pinnable=COPY), jobs.train, jobs.wide, offload=["optimizer", "gradients"])
    assert_same_losses(found, on(None, jobs.train, jobs.wide))
    assert found.warnings == ["the system will pin no more memory, so some copies to and from the GPU will be slower"]
    assert found.pinned > 0.9 * COPY


def write_and_read(gpu):
    vector = HostVector(300_001, torch.float32, gpu.device)
    vector.write(0, torch.arange(300_001.0, device=gpu.device))
    return len(vector.pieces), vector.joined(torch.float32)[[0, 2**18 - 1, 2**18, -1]].tolist()


def test_an_offloaded_vector_is_whole_when_the_host_reads_it(on):
    assert on(Card(), write_and_read) == (2, [0, 2**18 - 1, 2**18, 300_000])
