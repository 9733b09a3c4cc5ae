"""However a worker saves memory, it gets the same gradient."""

import dataclasses
import itertools
import math

import pytest
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

from swarm.errors import UsageError
from swarm.options import Options
from swarm.trainer.blocks import BlockWrapper
from tests.trainer.passes import (
    CONTEXT,
    RECIPES,
    SAMPLES,
    SMALL,
    VOCABULARY,
    Passes,
    assert_near,
    hugging_face,
    llama,
    watched,
)

LLAMA_PARTS = ("swiglu", "norm", "ffn", "qkv", "attention")
FOR_ALL = [
    {"recompute": "block"},
    {"head_chunks": 4},
    {"head_chunks": 1000},
    {"offload": "residuals"},
    {"offload": "gradients"},
    {"recompute": "block", "head_chunks": 3, "offload": ["gradients", "residuals"], "micro_batch": None},
]


def assert_same_gradient(spec, where, **options):
    (loss, expected), passes = Passes(spec, where).gradient(), Passes(spec, where, **options)
    passes.gradient()  # this one may measure memory, and must leave nothing in the next
    found, actual = passes.gradient()
    assert found == pytest.approx(loss, rel=1e-5)
    for name, view in passes.model.views(expected).items():
        assert (passes.model.views(actual)[name] - view).norm() <= 1e-4 * view.norm() + 1e-7, name


@pytest.mark.parametrize("name", ["llama", "qwen"])
@pytest.mark.parametrize("chunks", [1, 4])
def test_every_choice_of_what_llama_recomputes(where, name, chunks, caplog):
    for parts in itertools.product(["", "norm"], ["", "swiglu", "ffn"], ["", "qkv", "attention"]):
        assert_same_gradient(RECIPES[name], where, recompute=parts, attention_chunks=chunks)
    assert_same_gradient(
        RECIPES[name], where, recompute=[*LLAMA_PARTS, "block"], attention_chunks=chunks**3, head_chunks=2
    )
    assert not caplog.records


@pytest.mark.parametrize("options", FOR_ALL, ids=str)
@pytest.mark.parametrize("name", RECIPES)
def test_the_options_that_every_language_model_has(where, name, options, caplog):
    assert_same_gradient(RECIPES[name], where, **options)
    assert not caplog.records


def test_each_recomputation_holds_less_and_repeats_only_what_it_names():
    spec = llama(layers=8)
    plain, recorder = watched(spec), {part: watched(spec, recompute=part) for part in (*LLAMA_PARTS, "block")}
    peak = {part: each.peak / plain.peak for part, each in recorder.items()}
    assert peak["block"] < peak["ffn"] < peak["swiglu"] < 0.95
    assert peak["block"] < peak["attention"] < peak["qkv"] < 0.95
    assert peak["norm"] < 0.95
    assert peak["block"] < 0.35
    products = {part: (each.count("mm") - plain.count("mm")) / 8 for part, each in recorder.items()}
    assert products == {"swiglu": 0, "norm": -9, "ffn": 2, "qkv": 3, "attention": 3, "block": 6}
    attentions = {
        part: each.count("scaled_dot_product") / plain.count("scaled_dot_product") for part, each in recorder.items()
    }
    assert attentions == {"swiglu": 1, "norm": 1, "ffn": 1, "qkv": 1, "attention": 2, "block": 2}


@pytest.mark.parametrize("name", RECIPES)
def test_with_head_chunks_the_full_logits_never_exist(name):
    head = (32, VOCABULARY)

    def most_logits(**options):
        shapes = [shape for _, shape, _ in watched(RECIPES[name], **options).made]
        return max(math.prod(shape[:-1]) for shape in shapes if shape[-1:] == (VOCABULARY,) and shape[-2:] != head)

    assert most_logits() == SAMPLES * CONTEXT
    assert most_logits(head_chunks=4) == math.ceil(SAMPLES * CONTEXT / 4)


def test_a_model_that_caps_its_logits_is_not_chunked(caplog):
    spec = hugging_face("gemma2", head_dim=8, final_logit_softcapping=2.0, **SMALL)
    assert_same_gradient(spec, "cpu", head_chunks=4)
    assert caplog.text.count("ignoring --head-chunks") == 1


def test_attention_chunks_bound_the_scores_where_no_fused_kernel_does():
    with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
        whole, chunked = (watched(RECIPES["llama"], attention_chunks=chunks) for chunks in (1, 4))
    rows = [
        max(shape[-2] for name, shape, _ in each.made if "softmax" in name and len(shape) == 4)
        for each in (whole, chunked)
    ]
    assert rows == [CONTEXT, math.ceil(CONTEXT / 4)]
    assert chunked.peak < whole.peak


@pytest.mark.parametrize(("offload", "held"), [("residuals", 0), ("none", 3)])
def test_offloaded_residuals_leave_the_device(where, offload, held):
    passes, inputs = Passes(RECIPES["llama"], where, recompute="block", offload=offload), []
    for block in passes.model.module.model.layers:
        block.register_forward_pre_hook(lambda _, given: inputs.append(StorageWeakRef(given[0].untyped_storage())))
    logits = passes.model.module(torch.stack(passes.samples).to(where))
    assert (len(inputs), sum(not each.expired() for each in inputs)) == (3, held)
    logits.sum().backward()


def test_the_measured_memory_of_a_sample_is_near_its_real_peak(monkeypatch):
    spec = llama(vocabulary=5000)
    for options in ({}, {"recompute": "block"}, {"recompute": "block", "head_chunks": 2}, {"precision": "bf16"}):
        passes = Passes(spec, micro_batch=None, **options)
        passes.gradient()
        assert 1 <= watched(spec, **options).peak / (SAMPLES * passes.backward.sample_bytes) < 5


@pytest.mark.parametrize(
    ("precision", "dtype", "error"), [("bf16", torch.bfloat16, 0.1), ("fp16", torch.float16, 0.02)]
)
@pytest.mark.parametrize("name", ["llama", "qwen", "gpt", "hf-lora"])
def test_matrix_products_in_16_bits(where, name, precision, dtype, error):
    _, expected = Passes(RECIPES[name], where).gradient()
    _, actual = Passes(RECIPES[name], where, precision=precision).gradient()
    assert_near(actual, expected, error)
    _, recomputed = Passes(RECIPES[name], where, precision=precision, recompute="block", head_chunks=2).gradient()
    assert_near(recomputed, actual, error / 4)
    products = {made[2] for made in watched(RECIPES[name], precision=precision).made if made[0] in ("mm", "addmm")}
    assert products == {dtype}


def test_in_bf16_frozen_matrices_take_half_the_memory_and_still_match_the_runs():
    wide, narrow = (Passes(RECIPES["hf-lora"], precision=precision).model for precision in ("fp32", "bf16"))
    assert narrow.specs() == wide.specs()
    kept_wide = {name.rsplit(".", 2)[1] for name, each in narrow.frozen.items() if each.dtype == torch.float32}
    assert kept_wide == {"embed_tokens", "input_layernorm", "post_attention_layernorm", "norm"}
    assert {each.dtype for each in narrow.trained.values()} == {torch.float32}


class RunningMean(nn.Module):
    def __init__(self, momentum):
        super().__init__()
        self.momentum = momentum
        self.register_buffer("mean", torch.ones(4))

    def forward(self, values):
        self.mean = self.mean.lerp(values.detach().mean(0), self.momentum)
        return values * self.mean


@pytest.mark.parametrize(
    ("first", "is_recomputed"),
    [
        (lambda: nn.LayerNorm(4), True),
        (lambda: RunningMean(0.0), True),
        (lambda: RunningMean(0.5), False),
        (lambda: nn.BatchNorm1d(4), False),
        (lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4)), False),
        (lambda: nn.LeakyReLU(inplace=True), False),
    ],
)
def test_only_blocks_that_have_no_side_effects_are_recomputed(caplog, first, is_recomputed):
    found, calls = [], []
    for recompute in ("none", "block"):
        torch.manual_seed(0)
        blocks = nn.ModuleList(nn.Sequential(first(), nn.Linear(4, 4), nn.Tanh()) for _ in range(2))
        BlockWrapper(blocks, Options(recompute=recompute), torch.device("cpu"))
        loss = blocks[1](blocks[0](torch.randn(3, 4)).clone()).sum()
        blocks[1][1].register_forward_hook(lambda *call: calls.append(call))
        loss.backward()
        found.append((blocks.state_dict(), [each.grad for each in blocks.parameters()]))
    torch.testing.assert_close(*found)
    assert (len(calls), caplog.text.count("not recomputing")) == ((1, 0) if is_recomputed else (0, 1))


def test_a_block_that_is_called_by_keywords_keeps_its_dropout(where):
    gradients = []
    for recompute in ("none", "block"):
        torch.manual_seed(0)
        blocks = nn.ModuleList([nn.Sequential(nn.Linear(40, 40), nn.Dropout(), nn.Linear(40, 1))]).to(where)
        BlockWrapper(blocks, Options(recompute=recompute), where)
        blocks[0](input=torch.ones(40, device=where))
        torch.manual_seed(1)
        blocks[0](input=torch.ones(40, device=where)).sum().backward()
        gradients.append([each.grad for each in blocks.parameters()])
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("with_gradients", [False, True])
def test_a_kv_cache_is_filled_once(with_gradients):
    tokens, found = torch.tensor([[5, 6, 7, 8]]), []
    for recompute in ("none", "block"):
        module = Passes(RECIPES["hf-lora"], recompute=recompute).model.module
        with torch.set_grad_enabled(with_gradients):
            cache = module(input_ids=tokens[:, :3], use_cache=True).past_key_values
            found.append(module(input_ids=tokens[:, 3:], past_key_values=cache, use_cache=True).logits)
    torch.testing.assert_close(*found)


def test_a_block_that_differs_when_it_runs_again_gets_a_plain_message():
    passes = Passes(RECIPES["gpt"], recompute="block")
    layer, plain_loss = passes.model.module.blocks[0].mlp_in, passes.backward.task.loss

    def loss(model, batch):
        with layer.register_forward_hook(lambda module, given, output: output.tanh()):
            return plain_loss(model, batch)

    passes.backward.task = dataclasses.replace(passes.backward.task, loss=loss)
    with pytest.raises(UsageError, match="--recompute does not work with this Task"):
        passes.gradient()


def test_a_model_without_blocks_is_not_recomputed(caplog):
    BlockWrapper(nn.Linear(4, 4), Options(recompute="block"), torch.device("cpu"))
    assert caplog.text.count("not recomputing") == 1
