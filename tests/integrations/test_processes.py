"""The callbacks under DDP and in TRL, in processes of their own."""

import json

import pytest
import safetensors.torch
import torch

from tests import hf
from tests.integrations.scripts import ITEMS

pytestmark = pytest.mark.long

SCRIPTS = "tests.integrations.scripts"


@pytest.mark.parametrize(("script", "script_seed"), [("trainer", 42), ("lightning", 0)])
def test_two_ranks_are_one_worker_and_split_its_own_order_of_the_data(runs, shell, script, script_seed):
    """Only a true count of the samples, over both ranks, ends this run at the trainer's last step."""
    arguments = script, runs.start(steps=2 * ITEMS // 8, batch_size=8, max_workers=1), "out"
    process = shell.torchrun(2, SCRIPTS, *arguments) if script == "trainer" else shell.python("-m", SCRIPTS, *arguments)
    process.ends()
    seen = []
    for rank in range(2):
        runs.assert_final(safetensors.torch.load_file(shell.folder / f"out/{rank}.safetensors"))
        seen.append([item for batch in json.loads((shell.folder / f"out/{rank}.json").read_text()) for item in batch])
    assert len(seen[0]) == len(seen[1]) == ITEMS
    first_epoch = [each[: ITEMS // 2] for each in seen]
    assert sorted(first_epoch[0] + first_epoch[1]) == list(range(ITEMS))
    without_swarm = torch.randperm(ITEMS, generator=torch.Generator().manual_seed(script_seed))
    rank_0 = without_swarm.view(-1, 2)[::2].flatten() if script == "trainer" else without_swarm[::2]
    assert first_epoch[0] != rank_0.tolist()


def test_two_sft_trainers_exchange_only_their_lora_adapters(runs, forks):
    hf.model(forks.folder / "model")
    join = runs.start(steps=24, min_workers=2)
    for process in [forks.python("-m", SCRIPTS, "sft", join, output) for output in "ab"]:
        forks.output_of(process)
    for output in "ab":
        runs.assert_final(adapters := safetensors.torch.load_file(forks.folder / output / "0.safetensors"))
    final = safetensors.torch.load_file(runs.run_dir / "final/model.safetensors")
    assert final.keys() == adapters.keys() and all("lora_" in name for name in final)
    summary, commits = runs.coordinator.wait(), runs.commits()
    assert summary.bytes_down / 2 < (forks.folder / "model/model.safetensors").stat().st_size / 2
    assert commits[-1]["loss"] < commits[0]["loss"] and "mean_token_accuracy" in summary.metrics
    assert max(each["contributors"] for each in commits) == 2
    assert len({(forks.folder / output / "adapter_model.safetensors").read_bytes() for output in "ab"}) == 1
