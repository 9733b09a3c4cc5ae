"""SOAP, Muon, and the choice of the matrices that they step."""

import math

import pytest
import torch
import transformers
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.utils.data import default_collate

import swarm
from swarm.cli.dry_run import estimate
from swarm.errors import UsageError
from swarm.optim import soap
from swarm.optim.matrices import hidden_matrices
from swarm.optim.soap import Soap, block_sizes, preconditioner_floats
from swarm.options import Options
from swarm.recipes.order import sample_indices
from swarm.recipes.text.models.gpt import GPT
from tests import hf, reference, tasks
from tests.cuda.conftest import need_gpu
from tests.harness import PATIENCE_S, warnings
from tests.processes import TINY_GPT
from tests.reference import EXACT, final_weights

HYPER = {"lr": 0.02, "betas": (0.9, 0.99), "eps": 1e-8, "weight_decay": 0.1}
both = pytest.mark.parametrize("optimizer", ["soap", "muon"])


def soap_of(*matrices, input_axis=1):
    return Soap([{"params": matrices, "input_axis": input_axis}], **HYPER)


def descend(optimizer, matrix, gradients):
    for matrix.grad in gradients:
        optimizer.step()
    return matrix.detach()


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def test_until_its_first_refresh_soap_is_adamw():
    ours, theirs = (nn.Parameter(noise(5, 70)) for _ in range(2))
    descend(soap_of(ours), ours, noise(3, 5, 70))
    torch.testing.assert_close(ours.detach(), descend(torch.optim.AdamW([theirs], **HYPER), theirs, noise(3, 5, 70)))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_soap_is_adamw_in_the_eigenbasis_of_the_inputs(device):
    """Each gradient has orthogonal columns in one basis, which is so the covariance's from the first step on."""
    if device == "cuda":
        need_gpu()
    basis = torch.linalg.qr(noise(6, 6).double())[0].to(device)
    rotated = (torch.linalg.qr(noise(800, 9, 6).double())[0] * torch.logspace(0, -1.5, 6)).to(device)
    ours, theirs = (nn.Parameter(rotated.new_zeros(9, 6)) for _ in range(2))
    runs = [(soap_of(ours), ours, rotated @ basis.T), (torch.optim.AdamW([theirs], **HYPER), theirs, rotated)]
    for optimizer, matrix, gradients in runs:
        descend(optimizer, matrix, gradients[:-1])  # by now it has forgotten the steps before its first refresh
        matrix.data.zero_()
        descend(optimizer, matrix, gradients[-1:])
    torch.testing.assert_close(ours.detach() @ basis, theirs.detach(), rtol=0.02, atol=1e-6)


def test_a_transposed_matrix_takes_the_same_steps():
    start, gradients = noise(20, 90).double(), noise(45, 20, 90).double()
    plain, transposed = nn.Parameter(start.clone()), nn.Parameter(start.T.contiguous())
    descend(soap_of(plain), plain, gradients)
    descend(soap_of(transposed, input_axis=0), transposed, gradients.mT.contiguous())
    torch.testing.assert_close(transposed.T, plain)


@pytest.mark.parametrize("shape", [(8, 4096), (4096, 8), (4096, 14336), (768, 3072), (100, 1025), (3, 5)])
def test_the_state_of_any_shape_is_bounded(shape):
    sizes = block_sizes(shape, input_axis=1)
    assert sum(sizes) == shape[1] and max(sizes) <= 1024 and max(sizes) - min(sizes) <= 1
    assert preconditioner_floats(shape, 1) <= max(4 * shape[0], 64) * shape[1]


def test_refreshes_are_spread_over_the_steps_and_the_estimate_is_the_states_size(monkeypatch):
    matrices, counts = [nn.Parameter(noise(4, 64)) for _ in range(20)], []
    monkeypatch.setattr(soap, "refresh_basis", lambda block: counts.append(counts.pop() + 1))
    optimizer = soap_of(*matrices)
    for _ in range(64):
        counts.append(0)
        for matrix in matrices:
            matrix.grad = matrix.data
        optimizer.step()
    assert counts == [0] * 3 + [4] * 21 + [1] * 40
    kept = sum(each.numel() for block in optimizer.state[matrices[0]]["blocks"] for each in block.values())
    assert kept == 2 * 4 * 64 + preconditioner_floats((4, 64), 1)


@pytest.mark.parametrize("value", [0.0, 1e-30, torch.nan])
def test_a_gradient_without_a_covariance_raises_nothing(value):
    """LoRA's first gradients are zero. A NaN must reach the weights, where the trainer looks for it."""
    matrix = nn.Parameter(noise(4, 6))
    descend(soap_of(matrix), matrix, torch.full((12, 4, 6), value))
    assert matrix.isnan().all() if value != value else matrix.isfinite().all()


def test_the_matrices_are_the_hidden_linear_layers():
    gpt = hidden_matrices(GPT(vocabulary=128, layers=1, heads=2, width=32, context=32))
    assert gpt == {f"blocks.0.{name}.weight": 1 for name in ("qkv", "attention_out", "mlp_in", "mlp_out")}
    gpt2 = transformers.GPT2LMHeadModel(
        transformers.GPT2Config(n_layer=1, n_embd=8, n_head=2, tie_word_embeddings=False)
    )
    names = ("attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj")
    assert hidden_matrices(gpt2) == {f"transformer.h.0.{name}.weight": 0 for name in names}
    plain = nn.Sequential(nn.Embedding(4, 4), *(nn.Linear(4, 4) for _ in range(4)))
    plain[1].weight = plain[0].weight
    plain[2].requires_grad_(False)
    assert hidden_matrices(plain) == {"3.weight": 1}
    assert hidden_matrices(nn.ModuleList(nn.Linear(4, 4) for _ in range(2))) == {"0.weight": 1}
    wrapped = nn.ModuleList([checkpoint_wrapper(nn.TransformerEncoderLayer(4, 2, 8))])
    names = ("self_attn.in_proj_weight", "self_attn.out_proj.weight", "linear1.weight", "linear2.weight")
    assert hidden_matrices(wrapped) == {f"0.{name}": 1 for name in names}


@both
def test_gradient_mode_equals_a_plain_loop_across_a_resume(fleet, optimizer):
    task, settings = tasks.regression(), EXACT | {"optimizer": optimizer, "schedule": "constant", "warmup_steps": 0}
    for steps in (13, 20):
        fleet.train(task, 1, steps=steps, clip_norm=0, **settings)
    model, hyper = reference.build(task, fleet.config), HYPER | {"lr": 1e-2}
    first, last = model[0], model[2]
    others = [{"params": [last.weight]}, {"params": [first.bias, last.bias], "weight_decay": 0}]
    optimizers = [
        torch.optim.AdamW(others, **hyper),
        Soap([{"params": [first.weight], "input_axis": 1}], **hyper)
        if optimizer == "soap"
        else torch.optim.Muon([first.weight], 1e-2, momentum=0.9, adjust_lr_fn="match_rms_adamw"),
    ]
    for step in range(20):
        indices = sample_indices(((12 * step, 12 * step + 12),), len(task.data), seed=0)
        model.zero_grad()
        task.loss(model, default_collate([task.data[index] for index in indices])).backward()
        for each in optimizers:
            each.step()
    # Muon rounds to bf16, so the last bit of a gradient can move a step by a percent.
    torch.testing.assert_close(final_weights(fleet.run_dir), dict(model.state_dict()), rtol=0, atol=1e-3)


@both
def test_a_late_joiner_trains_with_the_runs_optimizer(fleet, optimizer, monkeypatch):
    kind, made = Soap if optimizer == "soap" else torch.optim.Muon, set()
    monkeypatch.setattr(kind, "step", lambda self, step=kind.step: (made.add(self), step(self)))
    fleet.start(None, **TINY_GPT | {"optimizer": optimizer, "steps": 40})
    fleet.add(None)
    first = fleet.finish()
    fleet.start(None, **TINY_GPT | {"optimizer": optimizer, "steps": 120})
    fleet.add(None, gradient_dtype="bf16")
    assert fleet.finish().validation_loss < first.validation_loss - 0.1
    assert len(made) == 2


@both
@pytest.mark.parametrize(("kind", "more"), [("gpt2", {"mode": "gradient"}), ("llama", {"lora_rank": 4})])
@pytest.mark.long
def test_hugging_face_models_learn(fleet, tmp_path, optimizer, kind, more):
    model = hf.model(tmp_path / "model", kind)
    summary = fleet.train(None, 1, model=model, optimizer=optimizer, context=16, steps=48, batch_size=4, **more)
    assert summary.validation_loss < math.log(416) - 0.07  # adapters can do little with a random, frozen head


def test_state_in_bf16_is_refused_by_a_worker_and_by_the_dry_run(fleet):
    fleet.start(tasks.regression(), optimizer="soap")
    message = "--optimizer soap keeps its state in fp32 on the device: leave out --moment2-dtype bf16"
    with pytest.raises(UsageError, match=message):
        fleet.add(tasks.regression(), moment2_dtype="bf16").result(PATIENCE_S)
    config = swarm.Config(run_dir=fleet.run_dir / "other", task="tests.tasks:regression", optimizer="soap")
    with pytest.raises(UsageError, match=message):
        estimate(config, 1, Options(device="cpu", threads=1, moment2_dtype="bf16"))


def test_a_model_without_hidden_layers_is_told_that_adamw_trains_it(fleet, caplog):
    fleet.train(tasks.regression(lambda: nn.Linear(tasks.WIDTH, 1)), 1, optimizer="muon", outer_whitening="auto")
    assert "--optimizer muon found no hidden nn.Linear to train, so AdamW trains all" in warnings(caplog)
    assert "ignoring --outer-whitening auto: the model trains no hidden nn.Linear" in warnings(caplog)


def test_the_dry_run_counts_the_state_where_it_is_kept_and_recommends_soap(tmp_path, monkeypatch):
    monkeypatch.setattr("swarm.trainer.rehearsal._TIMING_S", 1e-9)

    def told(**settings):
        return estimate(swarm.Config(run_dir=tmp_path, **TINY_GPT | settings), 1, Options(device="cpu", threads=1))

    def excess(mode, optimizer):  # the difference is free of this process's own memory, which both include
        one = told(mode=mode, optimizer=optimizer)
        assert "recommended" not in str(one)
        return one.worker_bytes - one.coordinator_bytes

    floats = 3 * 2 * 32**2 + 2 * 2 * 64**2  # three matrices have 32 inputs, and one has two blocks of 64
    assert excess("delta", "soap") - excess("delta", "adamw") == 4 * floats
    assert excess("gradient", "soap") - excess("gradient", "adamw") == -4 * floats
    assert excess("delta", "muon") - excess("delta", "adamw") == -4 * 12 * 32**2
    alone = told()
    assert "--optimizer soap" in str(alone) and "whitening" not in str(alone)
    assert "--outer-whitening auto" in str(alone._replace(workers=8))
