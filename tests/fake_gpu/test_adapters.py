"""A base model that a worker loads itself: quantized, offloaded, and as large as the dry run says."""

from functools import partial

import pytest

import swarm
from swarm.options import Options
from swarm.recipes.factory import build_job
from swarm.recipes.text import language_model
from swarm.trainer import footprint
from tests.fake_gpu import jobs
from tests.fake_gpu.device import Card
from tests.fake_gpu.test_jobs import READING_THE_LOSS, own_waits

SHORT = {"steps": 8, "batch_size": 4, "validation_fraction": 0.002, "eval_every": 4}
TWO_STEPS = {"steps": 2, "batch_size": 1, "validation_fraction": 0}
# Llama 3 8B's proportions, at a sixteenth of its width. Its vocabulary stays that of the tests' tokenizer.
SHAPE = {"hidden_size": 256, "intermediate_size": 896, "num_hidden_layers": 6, "num_attention_heads": 8}
LEAN = {"recompute": ["block"], "head_chunks": 8}


@pytest.mark.parametrize(
    ("kind", "adapters_only", "options"),
    [
        ("cuda", True, {}),
        ("cuda", True, {"quantize": "nf4", "offload": ["frozen"], **LEAN}),
        ("cuda", True, {"quantize": "int8", "precision": "fp16"}),
        ("cuda", False, {"quantize": "nf4"}),
        ("mps", True, {"quantize": "nf4"}),
    ],
    ids=str,
)
def test_it_learns_and_validates_as_on_the_cpu(on, kind, adapters_only, options):
    card, settings = Card(kind), SHORT | {"adapters_only": adapters_only, "validate_on": "workers"}
    expected = on(None, jobs.train, jobs.adapters, settings, quantize=options.get("quantize", "none"))
    found = on(card, jobs.train, jobs.adapters, settings, **options)
    assert (found.error, found.warnings) == (None, [])
    assert [*found.losses, found.validation_loss] == pytest.approx(
        [*expected.losses, expected.validation_loss], rel=0.01
    )
    assert own_waits(found.waits[-1], card) == READING_THE_LOSS


def measured_and_estimated(gpu, lora_rank, options):
    job = partial(jobs.adapters, 256, lora_rank, SHAPE, adapters_only=bool(lora_rank))
    report = jobs.train(gpu, job, TWO_STEPS | {"up_codec": None, "down_codec": None}, micro_batch=1, **options)
    spec = build_job(None, swarm.Config(**job()[1])).spec
    shapes = footprint.shapes(spec, language_model.on_meta_device(spec))
    return report.peak, footprint.footprint(
        spec, shapes, Options(precision="bf16", **options), "delta", True
    ).on_device(256)


@pytest.mark.parametrize(
    ("lora_rank", "options"),
    [
        (2, {}),
        (2, LEAN),
        (2, {"quantize": "int8", **LEAN}),
        (2, {"quantize": "nf4"}),
        (2, {"quantize": "nf4", **LEAN}),
        (2, {"quantize": "nf4", "offload": ["frozen"], **LEAN}),
        (None, {}),
        (None, LEAN),
    ],
    ids=str,
)
def test_the_dry_runs_figure_is_the_peak(on, lora_rank, options):
    peak, estimated = on(Card(), measured_and_estimated, lora_rank, options)
    assert estimated == pytest.approx(peak, rel=0.05)


def test_a_base_that_cannot_fit_is_refused_before_it_is_loaded_and_one_that_nearly_fits_is_offloaded(on):
    job, settings = partial(jobs.adapters, 256, 2, SHAPE), TWO_STEPS
    refused = on(Card(memory=8 * 2**20), jobs.train, job, settings)
    assert "free: give --quantize nf4 or --offload frozen" in refused.error and refused.peak < 2**20
    squeezed = on(Card(memory=14 * 2**20), jobs.train, job, settings)
    assert squeezed.error is None and "frozen" in squeezed.options.offload
