"""Runs whose coordinator holds only the adapters, and where their workers get the base model."""

import json
import shutil
import sys
from pathlib import Path

import huggingface_hub
import peft
import pytest
import safetensors.torch
import torch
from huggingface_hub import constants

import swarm
from swarm.cli import weights
from swarm.recipes.text import base_files
from swarm.recipes.text.export import export_run
from swarm.recipes.text.trained import BaseOptions, load_text_model
from swarm.storage.run_dir import RunDir
from tests import hf
from tests.harness import FOREVER, PATIENCE_S, metrics, stored_spec
from tests.processes import flags
from tests.recipes.test_frozen_layers import publish_quantized
from tests.recipes.text.test_hub import COMMIT, GATED, NAME, hub  # noqa: F401
from tests.recipes.text.test_pretrained import SHORT, TOKENS, assert_same_logits, chats, load  # noqa: F401
from tests.recipes.text.test_replies import base_model, rows  # noqa: F401

EXACT = {"mode": "gradient", "up_codec": "none", "down_codec": "none"}


@pytest.fixture
def base(tmp_path):
    return hf.llama(tmp_path / "base", dtype=torch.bfloat16, shard="30KB")


@pytest.fixture
def settings(base, chats):  # noqa: F811
    return SHORT | {"model": f"hf:{base}", "data": chats, "lora_rank": 2, "adapters_only": True}


@pytest.fixture
def on_hub(settings):
    return settings | {"model": f"hf:{NAME}", "tokenizer": settings["model"]}


@pytest.fixture
def elsewhere(monkeypatch):
    """The workers are on machines that lack the coordinator's files."""
    own = base_files.on_this_machine
    is_coordinator = lambda: sys._getframe(2).f_code.co_name == "base_file"  # noqa: E731
    monkeypatch.setattr(base_files, "on_this_machine", lambda *file: own(*file) if is_coordinator() else None)


def base_bytes(folder):
    return sum(file.stat().st_size for file in folder.glob("*.safetensors"))


def train(fleet, settings, *each_workers):
    fleet.start(None, **{"min_workers": len(each_workers)} | settings)
    for worker in [fleet.add(None, f"w{number}", **options) for number, options in enumerate(each_workers)]:
        worker.result(PATIENCE_S)
    return fleet.finish()


def test_nothing_of_the_base_is_held_stored_or_sent_and_the_commands_fetch_it(fleet, tmp_path, base, settings):
    summary, run = train(fleet, settings, {}), RunDir(fleet.run_dir)
    module = fleet.coordinator._server.state.master.module
    assert all(each.is_meta != each.requires_grad for each in module.parameters())
    assert summary.snapshot_bytes == 0 and summary.validation_weights == "replica"
    stored = [name for file in run.path.rglob("*.safetensors") for name in safetensors.torch.load_file(file)]
    assert all("lora_" in name or name == "rng" for name in stored)
    assert [file.name for file in stored_spec(run.path).hf.base.files] == sorted(
        file.name for file in base.glob("*.safetensors")
    )
    assert summary.validation_loss < weights.evaluate_run(run, None, step=0) - 0.1
    assert weights.evaluate_run(run, None) == pytest.approx(summary.validation_loss, rel=0.1)
    assert_same_logits(run.path, base, step=0)
    for name, merge in (("adapter", False), ("merged", True)):
        export_run(run, tmp_path / name, merge)
        assert_same_logits(run.path, tmp_path / name)
    assert isinstance(weights.sample(run, "7?", 4, 0, None, None, BaseOptions(quantize="nf4")), str)


def test_it_learns_exactly_what_a_run_that_holds_the_base_does(fleet, tmp_path, settings):
    train(fleet, settings | EXACT | {"steps": 2}, {})
    export_run(RunDir(fleet.run_dir), start := tmp_path / "start")
    runs = {name: settings | EXACT | {"init_from": start, "run_dir": tmp_path / name, "steps": 6} for name in "ab"}
    lean, whole = train(fleet, runs["a"], {}), train(fleet, runs["b"] | {"adapters_only": False}, {})
    losses = [[line["loss"] for line in metrics(tmp_path / name)] for name in "ab"]
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)
    assert lean.validation_loss == pytest.approx(whole.validation_loss, rel=1e-5)


@pytest.mark.parametrize("adapters_only", [True, False])
def test_workers_that_quantize_differently_train_one_run(fleet, settings, caplog, adapters_only):
    choices = {"quantize": "nf4"}, {"quantize": "int8", "precision": "bf16"}, {"recompute": "block", "head_chunks": 2}
    summary = train(fleet, settings | {"adapters_only": adapters_only, "steps": 48, "batch_size": 6}, *choices)
    assert all(worker.contributions for worker in fleet.coordinator.status().workers)
    assert summary.validation_loss < weights.evaluate_run(RunDir(fleet.run_dir), None, step=0) - 0.3
    assert "far from the other" not in caplog.text and "ignoring" not in caplog.text


def test_the_validation_says_which_quantization_it_is_of(fleet, settings, caplog):
    summary, run = train(fleet, settings | {"down_codec": "none"}, {"quantize": "nf4"}), RunDir(fleet.run_dir)
    as_trained, unquantized = (weights.score_run(run, None, None, BaseOptions(quantize=q)).loss for q in ("nf4", None))
    assert summary.validation_quantize == "nf4" and "with --quantize nf4)" in caplog.text
    assert summary.validation_loss == pytest.approx(as_trained, rel=1e-5) != unquantized


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("adapters_only", [True, False])
def test_a_base_that_was_published_quantized_trains(fleet, tmp_path, settings, adapters_only, caplog):
    publish_quantized(tmp_path, "llama", "nf4")
    summary = train(fleet, settings | {"model": f"hf:{tmp_path / 'quantized'}", "adapters_only": adapters_only}, {})
    assert summary.validation_loss < weights.evaluate_run(RunDir(fleet.run_dir), None, step=0) - 0.1
    if adapters_only:
        weights.evaluate(str(fleet.run_dir), None, None, as_json=False, quantize="int8")
        assert "ignoring --quantize int8: the base model was published in nf4" in caplog.text


def test_a_base_that_only_the_coordinator_has_is_served_once(fleet, base, settings, elsewhere):
    assert train(fleet, settings, {}).snapshot_bytes == pytest.approx(base_bytes(base), rel=0.05)
    again = train(fleet, settings | {"run_dir": fleet.run_dir / "again", "lora_targets": "q_proj"}, {})
    assert again.snapshot_bytes == 0


def test_a_workers_own_folder_must_have_the_runs_base(fleet, tmp_path, base, settings, elsewhere):
    copy = shutil.copytree(base, tmp_path / "my copy")
    assert train(fleet, settings, {"base": copy}).snapshot_bytes == 0
    shard = sorted(copy.glob("*.safetensors"))[-1]
    shard.write_bytes(shard.read_bytes()[:-2] + b"no")
    fleet.start(None, **settings | {"steps": FOREVER})
    for folder, problem in ((copy, f"{shard.name} has other content"), (tmp_path, "is missing")):
        with pytest.raises(swarm.UsageError, match=f"is not the run's base model.*{problem}"):
            fleet.add(None, base=folder).result(PATIENCE_S)


def test_a_base_that_has_changed_is_never_used(fleet, base, settings):
    train(fleet, settings, {})
    (shard := sorted(base.glob("*.safetensors"))[0]).write_bytes(shard.read_bytes()[:-2] + b"no")
    with pytest.raises(swarm.UsageError, match=r"is missing or has changed; give a folder .* with --base"):
        load_text_model(RunDir(fleet.run_dir), None)
    fleet.start(None, **settings | {"steps": FOREVER})
    with pytest.raises(swarm.SwarmError, match=r"coordinator's copy of .* has changed since the run began"):
        fleet.add(None).result(PATIENCE_S)


def test_a_run_goes_on_after_its_base_has_moved(fleet, tmp_path, base, settings):
    train(fleet, settings, {})
    run, moved = RunDir(fleet.run_dir), base.rename(tmp_path / "moved")
    for name, folder in (("as it was", None), ("as it is", str(moved))):
        export_run(run, tmp_path / name, base_folder=folder)
        assert peft.PeftConfig.from_pretrained(tmp_path / name).base_model_name_or_path == (folder or str(base))
    export_run(run, tmp_path / "merged", merge=True, dtype="bf16", base_folder=str(moved))
    assert {
        each.dtype for each in safetensors.torch.load_file(next(tmp_path.glob("merged/*.safetensors"))).values()
    } == {torch.bfloat16}
    with pytest.raises(swarm.UsageError, match="has other weights"):
        fleet.start(None, **settings | {"model": f"hf:{tmp_path / 'merged'}"})
    with pytest.raises(swarm.UsageError, match="--adapters-only was True and is False now"):
        fleet.start(None, **settings | {"adapters_only": False})
    assert train(fleet, settings | {"model": f"hf:{moved}", "steps": 32}, {}).step == 32
    assert weights.evaluate_run(run, None) > 0


def test_the_coordinator_records_a_base_on_the_hub_without_downloading_it(fleet, tmp_path, on_hub, hub):  # noqa: F811
    (hub.folder / "model.safetensors.index.json").write_text('{"weight_map": {"a": "left-over.safetensors"}}')
    fleet.start(None, **on_hub)
    recorded = stored_spec(fleet.run_dir).hf.base
    assert (recorded.name, recorded.revision, len(recorded.files)) == (NAME, COMMIT, 1)
    assert "model.safetensors" not in hub.downloads
    fleet.add(None)
    assert fleet.finish().snapshot_bytes == 0 and hub.downloads["model.safetensors"] == COMMIT
    export_run(RunDir(fleet.run_dir), tmp_path / "adapter")
    config = json.loads((tmp_path / "adapter" / "adapter_config.json").read_text())
    assert (config["base_model_name_or_path"], config["revision"]) == (NAME, COMMIT)


@pytest.mark.parametrize("end", [b"no", b""])
def test_a_damaged_copy_in_the_hubs_cache_is_replaced(fleet, on_hub, hub, end):  # noqa: F811
    file = Path(huggingface_hub.hf_hub_download(NAME, "model.safetensors"))
    file.write_bytes(file.read_bytes()[:-2] + end)
    assert train(fleet, on_hub, {}).snapshot_bytes == 0


def test_a_worker_that_the_hub_refuses_is_told_every_way_out(fleet, on_hub, hub, monkeypatch, elsewhere):  # noqa: F811
    fleet.start(None, **on_hub)
    hub.refusals["model.safetensors"] = GATED
    with pytest.raises(
        swarm.UsageError, match=rf"gated.*hf auth login.*hf download {NAME} --revision {COMMIT}.*--base"
    ):
        fleet.add(None).result(PATIENCE_S)
    hub.refusals.clear()
    huggingface_hub.hf_hub_download(NAME, "model.safetensors")
    monkeypatch.setattr(base_files.hub, "download", lambda *_, **__: (_ for _ in ()).throw(swarm.UsageError("no")))
    fleet.add(None)
    assert fleet.finish().snapshot_bytes > base_bytes(hub.folder)


def test_offline_the_base_comes_from_the_hubs_cache(fleet, on_hub, hub, monkeypatch):  # noqa: F811
    huggingface_hub.snapshot_download(NAME)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert train(fleet, on_hub, {}).snapshot_bytes == 0


def test_a_follower_brings_the_base_and_gets_the_adapters(fleet, base, settings):
    model = peft.get_peft_model(load(base), peft.LoraConfig(r=2, lora_alpha=4, target_modules="all-linear"))
    train(fleet, settings | {"down_codec": "none"}, {})
    next(swarm.follow(model, fleet.start(None, **settings | {"steps": FOREVER}).join_string))
    torch.testing.assert_close(model(TOKENS).logits, load_text_model(RunDir(fleet.run_dir), None).module(TOKENS).logits)


def test_an_untrained_stop_token_is_found_in_the_bases_files(fleet, tmp_path, rows, caplog):  # noqa: F811
    fleet.start(
        None, model=base_model(tmp_path / "base", untrained=[3, 410]), data=rows, lora_rank=2, adapters_only=True
    )
    assert "is untrained and like 1 others" in caplog.text


def test_mistakes_are_explained(fleet, tmp_path, base, settings, monkeypatch):
    for change, message in (
        ({"lora_rank": None}, "--adapters-only needs --lora-rank"),
        ({"validate_on": "coordinator"}, "the coordinator has no model to validate"),
    ):
        with pytest.raises(swarm.UsageError, match=message):
            fleet.start(None, **settings | change)
    fleet.start(None, **settings)
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "bitsandbytes", None)
        with pytest.raises(swarm.UsageError, match="--quantize nf4 needs bitsandbytes: run `pip install"):
            fleet.add(None, quantize="nf4").result(PATIENCE_S)
    with monkeypatch.context() as patch:
        patch.setattr("swarm.host.total_memory", lambda: 1000)
        with pytest.raises(swarm.UsageError, match=r"the base model needs at least .* give --quantize nf4"):
            fleet.add(None).result(PATIENCE_S)
        with pytest.raises(swarm.UsageError, match="give --quantize nf4"):
            weights.sample_command(str(fleet.run_dir), "", 1, 0, None, None, device="cpu")
    fleet.coordinator.stop()
    shard = sorted(base.glob("*.safetensors"))[0]
    for spoil, message in (
        (lambda: shard.write_bytes(b"cut"), "not a whole safetensors"),
        (shard.unlink, "lacks model-"),
    ):
        spoil()
        with pytest.raises(swarm.UsageError, match=message):
            fleet.start(None, **settings | {"run_dir": tmp_path / "new"})


@pytest.mark.long
@pytest.mark.parametrize("options", ["--parallel=ddp --quantize=nf4", "--parallel=fsdp"])
def test_a_group_of_ranks_trains_and_validates(shell, fleet, settings, options):
    fleet.start(None, **settings | {"down_codec": "none", "eval_every": 8})
    shell.python("-m", "swarm.worker", fleet.run_dir / "join.txt", "--device=cpu,cpu", *options.split()).ends()
    summary, run = fleet.finish(), RunDir(fleet.run_dir)
    expected = weights.score_run(run, None, None, BaseOptions(quantize=summary.validation_quantize)).loss
    assert summary.validation_loss == pytest.approx(expected, rel=1e-4)
    assert expected < weights.evaluate_run(run, None, step=0) - 0.1


@pytest.mark.long
def test_from_the_command_line_to_a_second_run(shell, tmp_path, base, settings):
    given = flags(**{name: value for name, value in settings.items() if name != "adapters_only"}, lr=1e-2)
    said = shell.swarm("train", "--workers=1", "--adapters-only", "--quantize=nf4", "--run-dir=first", *given).ends()
    assert "(on workers, of the replica at version" in said and "kernels" not in said
    first = shell.json("eval", "first", "--quantize=nf4")["validation_loss"]
    shell.swarm("sample", "first", "--length=3", "--base", base).ends()
    shell.swarm("export", "first", "my adapter").ends()
    more = ["--workers=1", "--init-from=my adapter", "--run-dir=second", *flags(data=settings["data"], **SHORT)]
    shell.swarm("train", "--adapters-only", "--quantize=nf4", "--lr=1e-2", *more).ends()
    assert shell.json("eval", "second", "--quantize=nf4", "--step=0")["validation_loss"] == pytest.approx(first)
    assert shell.json("eval", "second", "--quantize=nf4")["validation_loss"] < first
