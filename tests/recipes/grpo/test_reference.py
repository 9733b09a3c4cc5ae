"""The reference is the model that a run began with, on every worker and after a resume."""

import pytest
import safetensors.torch
import torch

import swarm
from swarm.recipes.forward import seeded_model
from swarm.recipes.grpo import policies
from swarm.storage.run_dir import RunDir
from tests.harness import FOREVER, PATIENCE_S
from tests.recipes.grpo.test_grpo import PROMPTS, lora, perturbed, small, total

SETTINGS = {"batch_size": 3, "local_steps": 2, "steps": 4}
TOKENS = torch.tensor([[1, 2, 3, 4]])


def logits(model):
    return getattr(output := model(TOKENS), "logits", output)


def reference_on_a_worker(fleet, policy, options=None, **settings):
    task, seen = swarm.grpo(policy, PROMPTS, total, group_size=2, max_new_tokens=3), []

    def before_lease(model):
        policies.sync_old_policy(model)
        seen.append(logits(policies.old_and_reference(model)[1]))

    fleet.start(task, **SETTINGS | settings)
    fleet.add(swarm.Task(**vars(task) | {"before_lease": before_lease}), **options or {}).result(PATIENCE_S)
    fleet.finish()
    return seen[-1]


@pytest.fixture
def saved(policy, tmp_path):
    """Weights of which every tensor differs from the seed's, the frozen ones too."""
    torch.manual_seed(5)
    model = perturbed(policy(), 0.1).eval()
    safetensors.torch.save_model(model, tmp_path / "initial.safetensors")
    return tmp_path / "initial.safetensors", logits(model)


@pytest.mark.parametrize("policy", [small, lora])
def test_init_from_moves_it_for_good(fleet, tmp_path, policy, saved):
    file, expected = saved
    torch.testing.assert_close(reference_on_a_worker(fleet, policy, init_from=file), expected)
    file.unlink()
    torch.testing.assert_close(reference_on_a_worker(fleet, policy, init_from=file, steps=8), expected)
    policy().load_state_dict(safetensors.torch.load_file(RunDir(fleet.run_dir).final_model))
    coordinator = fleet.start(swarm.grpo(policy, PROMPTS, total), **SETTINGS | {"steps": FOREVER})
    assert next(swarm.follow(policy(), coordinator.join_string))
    coordinator.save(tmp_path / "saved")
    coordinator.stop()
    elsewhere = {"resume_from": tmp_path / "saved", "run_dir": tmp_path / "new", "steps": 12}
    torch.testing.assert_close(reference_on_a_worker(fleet, policy, **elsewhere), expected)
    next_run = reference_on_a_worker(fleet, policy, init_from=tmp_path / "saved", run_dir=tmp_path / "next")
    assert not next_run.allclose(expected)


def test_without_init_from_it_is_the_seeds(fleet):
    expected = logits(seeded_model(swarm.grpo(small, PROMPTS, total), 0).module)
    torch.testing.assert_close(reference_on_a_worker(fleet, small), expected)
    assert not RunDir(fleet.run_dir).frozen_file.exists()


@pytest.mark.parametrize("policy", [lora])
def test_it_shares_a_quantized_base(fleet, policy, saved):
    file, expected = saved
    found = reference_on_a_worker(fleet, policy, {"quantize": "int8"}, init_from=file)
    assert 1e-4 < (found - expected).norm() / expected.norm() < 0.03
