"""A Hugging Face model is trained on the loss that its config asks for, and its logits are those of its paper."""

import copy

import pytest
import torch
import transformers
from msgspec.structs import replace
from torch.nn.functional import cross_entropy

from swarm.recipes.text.language_model import text_task
from swarm.recipes.text.models import hf
from swarm.recipes.text.spec import Lora
from tests.trainer.passes import SMALL, VOCABULARY, Passes, assert_near, hugging_face

ROUTED = SMALL | {"output_router_logits": True, "num_experts_per_tok": 2}
EXPERTS = ROUTED | {"num_local_experts": 4, "router_aux_loss_coef": 3.0}
MAMBA = {"mamba_n_heads": 4, "mamba_d_state": 4, "mamba_chunk_size": 8}
MIXTRAL = hugging_face("mixtral", **EXPERTS)
RECIPES = {
    "mixtral": MIXTRAL,
    "lora": hugging_face("mixtral", Lora(2, 4.0, ()), **EXPERTS),
    "switched off": hugging_face("mixtral", **EXPERTS | {"output_router_logits": False}),
    "gpt-oss": hugging_face("gpt_oss", **EXPERTS, head_dim=8),
    "granite": hugging_face("granitemoe", **EXPERTS, logits_scaling=2.0),  # which rules out chunks
    "jetmoe": hugging_face("jetmoe", **ROUTED, num_local_experts=4, kv_channels=8, aux_loss_coef=3.0),
    "bamba": hugging_face("bamba", **SMALL, **MAMBA, z_loss_coefficient=0.5),  # no experts, but a z-loss
}


def by_transformers(passes, mask=None):
    """The plain cross-entropy, and the gradient of the loss that transformers gives, in the order of swarm's."""
    module = passes.model.module
    batch = collate(passes.samples).tokens if (collate := passes.backward.task.collate) else torch.stack(passes.samples)
    tokens, targets = torch.where(batch < 0, ~batch, batch)[:, :-1], batch[:, 1:].masked_fill(batch[:, 1:] < 0, -100)
    output = module(input_ids=tokens, attention_mask=mask, labels=tokens, shift_labels=targets, use_cache=False)
    gradients = torch.autograd.grad(output.loss, list(passes.model.trained.values()), materialize_grads=True)
    plain = cross_entropy(output.logits.flatten(0, 1), targets.flatten())
    return plain.item(), torch.cat([each.flatten() for each in gradients])


@pytest.mark.parametrize("chunks", [1, 3])
@pytest.mark.parametrize("name", RECIPES)
def test_the_gradient_is_transformers_and_the_reported_loss_is_the_cross_entropy(name, chunks):
    loss, gradient = Passes(RECIPES[name], head_chunks=chunks).gradient()
    plain, expected = by_transformers(Passes(RECIPES[name]))
    assert loss == pytest.approx(plain, rel=1e-5)
    assert_near(gradient, expected, 1e-4)


def test_the_balancing_loss_is_that_of_the_switch_transformer():
    """Worked out from the routers' weights, since transformers once took the softmax twice."""
    passes, inputs = Passes(MIXTRAL), {}
    for layer in passes.model.module.model.layers:
        layer.mlp.gate.register_forward_pre_hook(lambda gate, given: inputs.update({gate: given[0]}))
    _, balancing = hf.forward(passes.model.module, torch.stack(passes.samples), None)
    chances = torch.cat([given.flatten(0, -2) @ gate.weight.T for gate, given in inputs.items()]).softmax(-1)
    chosen = chances.topk(2).indices.flatten().bincount(minlength=4) / len(chances)
    torch.testing.assert_close(balancing, 3.0 * 4 * chosen @ chances.mean(0))


@pytest.mark.parametrize("options", [{}, {"head_chunks": 2}, {"recompute": "block"}])
def test_padding_is_not_balanced_and_a_prompt_is_even_if_it_has_token_zero(options):
    spec = replace(MIXTRAL, conversations=True)
    ours, theirs = Passes(spec, **options), Passes(spec)
    rows = [[~0, ~7, 8, ~0, ~9, ~4, 5, 6], [~3, ~0, 0], [~5, 6, ~0, 7]]
    ours.samples = theirs.samples = [torch.tensor(row) for row in rows]
    mask = torch.tensor([[1] * (len(row) - 1) + [0] * (8 - len(row)) for row in rows])
    assert_near(ours.gradient()[1], expected := by_transformers(theirs, mask)[1], 1e-4)
    assert (by_transformers(theirs)[1] - expected).norm() > 0.01 * expected.norm()


def test_a_pass_that_measures_memory_counts_each_router_once():
    passes, counts = Passes(MIXTRAL, recompute="block"), []
    passes.gradient()
    passes.model.module.register_forward_hook(lambda *call: counts.append(len(call[-1].router_logits)))
    passes.backward.micro_batch = None
    assert_near(passes.gradient()[1], Passes(MIXTRAL).gradient()[1], 1e-4)
    assert counts == [3]


def test_a_model_that_balances_its_experts_can_be_sampled():
    module = Passes(MIXTRAL).model.module.eval()
    tokens = [5, 6, 7]
    for _ in range(3):
        tokens.append(int(hf.forward(module, torch.tensor([tokens]), None)[0][0, -1].argmax()))
    assert hf.generate(module, tokens[:3], 3, 0.0, [], VOCABULARY) == tokens[3:]


@torch.no_grad()
def test_gemma_2_caps_its_attention_scores(tmp_path):
    """Before 5.21, transformers chose PyTorch's fused attention for it, which leaves the cap out."""
    spec = hugging_face("gemma2", **SMALL, head_dim=8, query_pre_attn_scalar=1, attn_logit_softcapping=0.5)
    passes = Passes(spec)
    workers, tokens = passes.model.module, torch.stack(passes.samples)
    workers.save_pretrained(tmp_path)
    coordinators = text_task(spec, source=str(tmp_path)).model()
    eager = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, attn_implementation="eager")
    uncapped = copy.deepcopy(eager)
    for layer in uncapped.model.layers:
        layer.self_attn.attn_logit_softcapping = None
    assert not uncapped(tokens).logits.allclose(eager(tokens).logits, atol=1e-2)
    for module in (workers, coordinators):
        torch.testing.assert_close(hf.forward(module, tokens, None)[0], eager(tokens).logits)
