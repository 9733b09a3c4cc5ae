"""Each kind of job trains on a GPU as it does on the CPU, and seldom waits for the device."""

from functools import partial

import pytest

from tests.fake_gpu import jobs
from tests.fake_gpu.device import Card

CUDA, MPS = Card(), Card("mps")
LEAN = {"gradient_dtype": "bf16", "moment1_dtype": "bf16", "moment2_dtype": "bf16"}
OFFLOADED = {"offload": ["replica", "optimizer", "gradients", "residuals"]}
READING_THE_LOSS = {"micro_batches.py:_fetch_scalars": 1}
# transformers looks for packed sequences in each pass. SOAP's eigendecompositions take turns among the steps.
ALLOWED_WAITS = {"masking_utils.py:find_packed_sequence_indices": 1, "soap.py:refresh_basis": 8}
# The most that the whole run holds on each device, in MB: a fifth above what was found.
PEAKS = {
    "gpt": (1.4, 1.5),
    "llama": (1.8, 2.2),
    "gradient mode": (1.2, 1.2),
    "soap": (1.6, 1.7),
    "muon": (1.3, 1.4),
    "hugging face": (3.7, 4.1),
    "lora on chats": (5.5, 7.4),
    "task": (0.52, 0.01),
}


def own_waits(step, card):
    """Without those that a step is allowed. On MPS, the copy of a batch is not asynchronous."""
    allowed = ALLOWED_WAITS | ({"forward.py:_to_device": 2} if card.kind == "mps" else {})
    return {place: count for place, count in step.items() if count > allowed.get(place, 0)}


@pytest.mark.parametrize("card", [CUDA, MPS], ids=["cuda", "mps"])
@pytest.mark.parametrize("job", PEAKS)
def test_a_job_learns_as_on_the_cpu_and_waits_once_a_step(on, job, card):
    options = {"micro_batch": 12} if job == "task" else {}  # for BatchNorm to see the same batches
    expected, found = (on(each, jobs.train, job, **options) for each in (None, card))
    assert (found.error, found.warnings) == (None, [])
    assert found.losses == pytest.approx(expected.losses, rel=0.005)
    assert found.losses[-1] < 0.9 * found.losses[0]
    assert [own_waits(step, card) for step in found.waits[-8:]] == [READING_THE_LOSS] * 8
    assert 3 * 4 * found.parameters < found.peak < 1e6 * PEAKS[job][card is MPS]


@pytest.mark.parametrize("card", [CUDA, MPS], ids=["cuda", "mps"])
@pytest.mark.parametrize("job", ["grpo", "grpo on hugging face"])
def test_grpo_raises_the_reward(on, job, card):
    found = on(card, jobs.train, job)
    assert (found.error, found.warnings) == (None, [])
    assert found.losses[0] > -0.6 and found.losses[-1] < -0.65


@pytest.mark.parametrize(("model", "by_transformers"), [(jobs.Bigram, 0), (jobs.policy, 1)])
def test_grpo_waits_once_in_several_tokens(on, model, by_transformers):
    """Of 32 more tokens. Every eighth asks which rows have finished, and the plain decoder then for its bounds."""
    short, long = (on(CUDA, jobs.train, partial(jobs.grpo, model, tokens), {"steps": 2}) for tokens in (8, 40))
    assert 4 <= long.waits[-1].total() - short.waits[-1].total() <= 8 + 32 * by_transformers


@pytest.mark.parametrize("card", [CUDA, MPS], ids=["cuda", "mps"])
def test_an_own_loop_learns_as_on_the_cpu_and_never_waits_between_exchanges(on, card):
    expected, found = on(None, jobs.own_loop), on(card, jobs.own_loop)
    assert found.warnings == []
    assert found.losses == pytest.approx(expected.losses, rel=1e-3)
    assert found.losses[-1] < 0.2 * found.losses[0]
    assert sum(not step for step in found.waits) >= len(found.waits) / 2
    assert found.peak < 2.4e6


@pytest.mark.parametrize(("card", "options"), [(CUDA, {}), (CUDA, LEAN | OFFLOADED), (MPS, {})], ids=str)
def test_a_worker_that_is_kept_over_a_restart_goes_on_with_the_model_on_its_gpu(on, card, options):
    found, is_kept = on(card, jobs.restarted, options)
    assert is_kept and not [each for each in found.warnings if "replica" in each or "codec" in each]
    assert found.losses[-1] < 0.5 * found.losses[0]


@pytest.mark.parametrize(
    ("card", "job", "options"),
    [
        (CUDA, "llama", LEAN),
        (MPS, "llama", LEAN),
        (CUDA, "llama", OFFLOADED),
        (CUDA, "llama", OFFLOADED | LEAN | {"head_chunks": 2}),
        (CUDA, "gradient mode", {"offload": "gradients"}),
        (CUDA, "gpt", {"precision": "fp16"}),
        (MPS, "gpt", {"precision": "bf16"}),
    ],
    ids=str,
)
def test_a_memory_option_keeps_the_loss_and_adds_no_wait(on, card, job, options):
    expected, found = on(None, jobs.train, job), on(card, jobs.train, job, **options)
    assert (found.error, found.warnings) == (None, [])
    assert found.losses == pytest.approx(expected.losses, rel=0.005)
    assert own_waits(found.waits[-1], card) == READING_THE_LOSS


@pytest.mark.parametrize("options", [LEAN, {"offload": ["optimizer", "gradients"]}], ids=["bf16", "offloaded"])
def test_state_in_bf16_or_on_the_host_costs_few_launches(on, options):
    deep = {"layers": 8, "steps": 3}
    plain, lean = (on(CUDA, jobs.train, "llama", deep, **each).launches[-1] for each in ({}, options))
    assert lean < 1.1 * plain


def test_only_encoded_bytes_cross_to_the_host_unless_the_gpu_is_amds(on):
    codecs = {"up_codec": "topk:0.03:2", "down_codec": "topk:0.1:2", "steps": 24}
    amd = Card(name="AMD Radeon RX 7800 XT", capability=(11, 0), amd_architecture="gfx1101")
    ours, theirs = (on(card, jobs.train, jobs.wide, codecs) for card in (CUDA, amd))
    assert ours.warnings == theirs.warnings == []
    copies_a_round = [each.bytes_crossed / (4 * each.parameters) / len(each.losses) for each in (ours, theirs)]
    assert copies_a_round[0] < 0.2 and copies_a_round[1] >= 2
