"""`--init-from` an adapter."""

import json
import shutil
from functools import partial

import peft
import pytest
import safetensors.torch
import torch
import transformers

import swarm
from swarm.recipes.inherit import inherit
from swarm.recipes.text.export import export_run
from swarm.recipes.text.trained import load_text_model
from swarm.storage.run_dir import RunDir
from tests import hf
from tests.harness import stored_spec
from tests.recipes.text.test_hub import NAME, hub  # noqa: F401
from tests.recipes.text.test_pretrained import SHORT, TOKENS, chats, load  # noqa: F401

both_kinds = pytest.mark.parametrize("adapters_only", [False, True])


@pytest.fixture
def base(tmp_path):
    return hf.llama(tmp_path / "base")


def save_adapter(base, folder, **settings):
    """As a user of peft does. Returns the model's logits."""
    torch.manual_seed(3)
    model = peft.get_peft_model(
        load(base), peft.LoraConfig(**{"r": 3, "lora_alpha": 5, "init_lora_weights": False} | settings)
    )
    model.save_pretrained(folder)
    return model.eval()(TOKENS).logits


@pytest.fixture
def start(fleet, chats):  # noqa: F811
    def start(**given):
        """Returns the logits that the run starts with."""
        run_dir = given.setdefault("run_dir", fleet.run_dir)
        swarm.Coordinator(None, inherit(SHORT | {"data": chats} | given)).stop()
        return load_text_model(RunDir(run_dir), 0).module(TOKENS).logits

    return start


@both_kinds
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"target_modules": "all-linear", "lora_dropout": 0.1, "task_type": "CAUSAL_LM"},
        {"target_modules": ["up_proj", "of_another_family"], "use_rslora": True},
        {"target_modules": r".*1\.mlp\.(up|down)_proj"},
        {"target_modules": ["q_proj"], "layers_to_transform": [0]},
    ],
    ids=str,
)
def test_an_adapter_of_pefts_brings_its_base_rank_alpha_and_targets(start, tmp_path, base, settings, adapters_only):
    expected = save_adapter(base, tmp_path / "adapter", **settings)
    torch.testing.assert_close(start(init_from=tmp_path / "adapter", adapters_only=adapters_only), expected)
    assert not expected.allclose(load(base)(TOKENS).logits, atol=1e-2)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("targets", ["all-linear", ["q_proj", "gate"], ["gate"]], ids=str)
def test_an_adapter_for_a_mixture_of_experts_brings_its_targets(start, tmp_path, targets):
    hf.model(base := tmp_path / "base", "mixtral")
    expected = save_adapter(base, tmp_path / "adapter", target_modules=targets)
    torch.testing.assert_close(start(init_from=tmp_path / "adapter", adapters_only=True), expected)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"use_rslora": True}, r"scales the adapter of \S+experts.gate_up_proj by 4.08, and this model by 2.89"),
        ({"alpha_pattern": {"q_proj": 60}}, r"scales the adapter of \S+q_proj by 20, and this model by 1.67"),
        ({"target_modules": ["q_proj", "w1", "w3"]}, "only a Task .* some of a mixture's fused experts"),
    ],
    ids=str,
)
def test_one_that_the_flags_cannot_describe_is_refused(start, tmp_path, settings, message):
    hf.model(base := tmp_path / "base", "mixtral")
    save_adapter(base, tmp_path / "adapter", **{"target_modules": "all-linear"} | settings)
    with pytest.raises(swarm.UsageError, match=message):
        start(init_from=tmp_path / "adapter", adapters_only=True)


@pytest.mark.filterwarnings("ignore")
def test_an_adapter_that_peft_has_tied_between_embedding_and_head(start, tmp_path):
    base, adapter = hf.llama(tmp_path / "base", tie_word_embeddings=True), tmp_path / "adapter"
    expected = save_adapter(base, adapter, target_modules=["embed_tokens", "lm_head"], ensure_weight_tying=True)
    torch.testing.assert_close(start(init_from=adapter), expected, rtol=0, atol=1e-4)  # peft sums in another order


def test_a_config_needs_no_rank_beside_an_adapter(fleet, tmp_path, base, chats):  # noqa: F811
    save_adapter(base, tmp_path / "adapter")
    config = swarm.Config(init_from=tmp_path / "adapter", adapters_only=True, data=chats, run_dir=fleet.run_dir)
    swarm.Coordinator(None, config).stop()
    assert stored_spec(fleet.run_dir).hf.lora.rank == 3


def test_the_file_or_the_folder_as_the_model_or_a_name_on_the_hub(start, tmp_path, base, hub):  # noqa: F811
    expected = save_adapter(base, adapter := tmp_path / "adapter")
    hub.folder = adapter
    ways = [
        {"init_from": adapter / "adapter_model.safetensors"},
        {"model": f"hf:{adapter}"},
        {"init_from": f"hf:{NAME}"},
    ]
    for number, given in enumerate(ways):
        torch.testing.assert_close(start(run_dir=tmp_path / str(number), **given), expected)


@pytest.mark.parametrize("kind", ["gpt2", "mixtral"])
def test_an_export_goes_on_with_its_tokenizer_and_resumes_without_the_adapter(fleet, start, tmp_path, chats, kind):  # noqa: F811
    hf.tokenizer(tmp_path / "tokenizer", template=hf.TEMPLATE.replace("\n", " \n"))
    first = {"model": hf.model(tmp_path / "base", kind), "tokenizer": f"hf:{tmp_path / 'tokenizer'}", "lora_rank": 2}
    fleet.train(None, workers=1, data=chats, **first, **SHORT)
    export_run(RunDir(fleet.run_dir), adapter := tmp_path / "adapter")
    second = {"init_from": adapter, "run_dir": tmp_path / "second"}
    torch.testing.assert_close(start(**second), load_text_model(RunDir(fleet.run_dir), None).module(TOKENS).logits)
    assert " \n" in transformers.AutoTokenizer.from_pretrained(tmp_path / "second" / "tokenizer").chat_template
    for steps in (4, 8):
        fleet.coordinator = swarm.Coordinator(None, inherit(second | {"steps": steps}))
        fleet.add(None)
        assert fleet.finish().step == steps
        shutil.rmtree(adapter, ignore_errors=True)


@both_kinds
def test_a_run_goes_on_from_one_of_either_kind(fleet, start, tmp_path, base, chats, adapters_only):  # noqa: F811
    fleet.train(None, workers=1, model=f"hf:{base}", data=chats, lora_rank=2, adapters_only=adapters_only, **SHORT)
    expected = load_text_model(RunDir(fleet.run_dir), None).module(TOKENS).logits
    for name, given in {"same": {}, "other": {"adapters_only": not adapters_only}}.items():
        torch.testing.assert_close(start(init_from=fleet.run_dir, run_dir=tmp_path / name, **given), expected)
        assert stored_spec(tmp_path / name).hf.adapters_only == given.get("adapters_only", adapters_only)


def test_a_run_that_is_to_hold_the_base_checks_it_against_the_earlier_runs_record(fleet, start, tmp_path, base):
    start(model=f"hf:{base}", lora_rank=2, adapters_only=True)
    (file := base / "model.safetensors").write_bytes(file.read_bytes()[:-2] + b"no")
    with pytest.raises(swarm.UsageError, match="is missing or has changed"):
        start(init_from=fleet.run_dir, run_dir=tmp_path / "whole", adapters_only=False)


def test_a_base_that_has_moved_is_named_by_model_with_a_warning(start, tmp_path, base, caplog):
    expected, moved = save_adapter(base, tmp_path / "adapter"), base.rename(tmp_path / "moved")
    with pytest.raises(swarm.UsageError, match=f"cannot load the model {base}"):
        start(init_from=tmp_path / "adapter")
    torch.testing.assert_close(start(init_from=tmp_path / "adapter", model=f"hf:{moved}"), expected)
    assert f"was trained on {base}, and this run puts it on {moved}" in caplog.text


@pytest.mark.filterwarnings("ignore")
def test_a_head_that_peft_saved_beside_its_adapter_is_loaded_or_refused(start, tmp_path, base):
    save_adapter(base, adapter := tmp_path / "adapter", target_modules=["lm_head"])
    stored = safetensors.torch.load_file(file := adapter / "adapter_model.safetensors")
    stored["base_model.model.lm_head.base_layer.weight"] *= 2
    safetensors.torch.save_file(stored, file)
    with pytest.raises(swarm.UsageError, match=r"also holds .*lm_head.* --adapters-only would not keep"):
        start(init_from=adapter, adapters_only=True)
    torch.testing.assert_close(
        start(init_from=adapter), peft.PeftModel.from_pretrained(load(base), adapter)(TOKENS).logits
    )


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("tied", [False, True])
def test_embeddings_that_came_with_an_adapter_are_in_every_later_export(start, tmp_path, tied):
    base = hf.llama(tmp_path / "base", tie_word_embeddings=tied)
    model = peft.get_peft_model(load(base), peft.LoraConfig(r=3, init_lora_weights=False)).eval()
    for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
        layer.weight.data.normal_()
    model.save_pretrained(tmp_path / "adapter", save_embedding_layers=True)
    for source, run in (("adapter", "first"), ("first", "second")):
        start(init_from=tmp_path / source, run_dir=tmp_path / run)
        export_run(RunDir(tmp_path / run), out := tmp_path / f"{run} export", step=0)
        torch.testing.assert_close(peft.PeftModel.from_pretrained(load(base), out)(TOKENS).logits, model(TOKENS).logits)
    with pytest.raises(swarm.UsageError, match=r"has its own \S+embed_tokens.* --adapters-only would not keep"):
        start(init_from=tmp_path / "second", run_dir=tmp_path / "third", adapters_only=True)


@pytest.mark.parametrize(
    ("config", "given", "message"),
    [
        ({}, {"lora_rank": 4}, "--lora-rank is 4 here and 3 for"),
        ({}, {"lora_alpha": 6}, "--lora-alpha is 6 here and 5 for"),
        ({}, {"lora_targets": "q_proj"}, "the model has no .*v_proj.* the same base and LoRA targets"),
        ({}, {"lora_targets": "all-linear"}, "it has no finite .*k_proj"),
        ({}, {"model": "gpt"}, "--lora-rank needs --model hf:"),
        ({}, {"model": "llama"}, "is an adapter, and needs its base model: give --model hf:"),
        ({"r": 4}, {}, "does not fit the model: .*size mismatch"),
        ({"use_dora": True}, {}, "has use_dora, and swarm trains only plain LoRA: merge it"),
        ({"modules_to_save": ["lm_head"], "bias": "all"}, {}, "has modules_to_save, bias"),
        ({"alpha_pattern": {"q_proj": 9}}, {}, "has alpha_pattern"),
        ({"init_lora_weights": "pissa"}, {}, "changes the base model too"),
        ({"peft_type": "IA3"}, {}, "of the kind 'IA3', and --init-from takes LoRA"),
        ({"r": "three"}, {}, r"is not the config of a peft adapter.*\$\.r"),
        ({"base_model_name_or_path": None}, {}, "does not name its base model: give --model"),
    ],
    ids=str,
)
def test_an_adapter_that_would_compute_something_else_is_refused(start, tmp_path, base, config, given, message):
    save_adapter(base, adapter := tmp_path / "adapter")
    file = adapter / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | config))
    with pytest.raises(swarm.UsageError, match=message):
        start(init_from=adapter, **given)


def test_an_adapter_in_a_pickle_is_refused(start, tmp_path, base):
    save_adapter(base, adapter := tmp_path / "adapter")
    (adapter / "adapter_model.safetensors").rename(adapter / "adapter_model.bin")
    with pytest.raises(swarm.UsageError, match=r"reads no pickles.*save_pretrained"):
        start(init_from=adapter)


def peft_task(base, **settings):
    def model():
        return peft.get_peft_model(load(base), peft.LoraConfig(**{"r": 3, "lora_alpha": 5} | settings))

    return swarm.Task(model, TOKENS, lambda module, batch: module(input_ids=batch, labels=batch).loss)


def test_a_task_takes_an_adapter_of_its_own_scale(fleet, tmp_path, base, caplog):
    expected, task = save_adapter(base, tmp_path / "adapter"), partial(peft_task, base)
    with pytest.raises(swarm.UsageError, match=r"adapter of \S+v_proj by 1.67, and this model by 3"):
        fleet.start(task(alpha_pattern={"v_proj": 9}), init_from=tmp_path / "adapter")
    with pytest.raises(swarm.UsageError, match="has rank 3 and alpha 5, and this Task's adapters have 3 and 8"):
        fleet.start(task(lora_alpha=8), init_from=tmp_path / "adapter")
    with pytest.raises(swarm.UsageError, match="differ in use_dora"):
        fleet.start(task(use_dora=True), init_from=tmp_path / "adapter")
    master = fleet.start(task(), init_from=tmp_path / "adapter")._server.state.master
    torch.testing.assert_close(master.module.eval()(TOKENS).logits, expected)
    assert "was trained on" not in caplog.text


def test_a_task_is_warned_of_another_base_or_scale(fleet, start, tmp_path, base, caplog):
    def log_of(task, source):
        caplog.clear()
        swarm.Coordinator(task, swarm.Config(init_from=tmp_path / source, run_dir=tmp_path / f"from {source}")).stop()
        return caplog.text

    save_adapter(base, tmp_path / "adapter")
    for name, adapters_only in (("whole", False), ("adapters", True)):
        start(init_from=tmp_path / "adapter", run_dir=tmp_path / name, adapters_only=adapters_only)
    other = shutil.copytree(base, tmp_path / "other")
    for source in ("adapter", "adapters"):
        assert f"was trained on {base}, and this run puts it on {other}" in log_of(peft_task(other), source)
    assert "alpha 5, and this Task's adapters have 3 and 8" in log_of(peft_task(base, lora_alpha=8), "whole")
