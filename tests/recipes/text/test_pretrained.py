"""Hugging Face models from a folder to an export, and the built-in GPT as GPT-2."""

import json
import shutil
import sys

import pytest
import safetensors.torch
import torch
import transformers

import swarm
from swarm.cli import weights
from swarm.recipes.factory import build_job
from swarm.recipes.text.data.corpora import built_in_text
from swarm.recipes.text.export import export_run
from swarm.recipes.text.models import hf as hf_models
from swarm.recipes.text.trained import load_text_model
from swarm.storage.run_dir import RunDir
from tests import hf
from tests.harness import metrics
from tests.processes import TINY_GPT, flags

TOKENS = torch.randint(60, (2, 12), generator=torch.Generator().manual_seed(0))
SHORT = {"steps": 24, "batch_size": 4, "context": 32}


@pytest.fixture
def words(tmp_path):
    (tmp_path / "words.txt").write_text(built_in_text()[:20_000], encoding="utf-8")
    return tmp_path / "words.txt"


@pytest.fixture
def chats(tmp_path):
    return hf.write_rows(tmp_path / "chats.jsonl", [hf.chat(f"{n}?", "the object") for n in range(40)])


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


@torch.no_grad()
def assert_same_logits(run_dir, folder, step=None):
    ours = load_text_model(RunDir(run_dir), step).module(TOKENS)
    torch.testing.assert_close(load(folder)(TOKENS).logits, getattr(ours, "logits", ours), atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("kind", hf.MORE)
def test_a_model_starts_from_its_weights_learns_and_exports(fleet, tmp_path, words, kind):
    name = hf.model(tmp_path / "base", kind)
    summary = fleet.train(None, model=name, data=words, lr=3e-3, **SHORT)
    run = RunDir(fleet.run_dir)
    assert weights.evaluate_run(run, None) == pytest.approx(summary.validation_loss)
    assert summary.validation_loss < weights.evaluate_run(run, None, step=0) - 0.1
    assert_same_logits(fleet.run_dir, tmp_path / "base", step=0)
    export_run(run, tmp_path / "out")
    assert_same_logits(fleet.run_dir, tmp_path / "out")
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "out").chat_template == hf.TEMPLATE
    assert load(tmp_path / "out").generation_config.eos_token_id == [1, 3]


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_lora_sends_only_adapters_and_exports_them_alone_or_merged(fleet, tmp_path, chats, kind):
    name = hf.model(tmp_path / "base", kind, torch.bfloat16)
    summary = fleet.train(None, model=name, data=chats, lora_rank=2, **SHORT)
    run, base = RunDir(fleet.run_dir), load(tmp_path / "base")
    assert summary.parameters < base.num_parameters() / 10
    assert summary.validation_loss < weights.evaluate_run(run, None, step=0) - 0.1
    export_run(run, tmp_path / "adapter")
    export_run(run, tmp_path / "merged", merge=True)
    for folder in ("adapter", "merged"):
        assert_same_logits(fleet.run_dir, tmp_path / folder)
    adapter = safetensors.torch.load_file(tmp_path / "adapter" / "adapter_model.safetensors")
    assert sum(tensor.numel() for tensor in adapter.values()) == summary.parameters
    assert not (tmp_path / "merged" / "adapter_config.json").exists()
    assert not load(tmp_path / "merged")(TOKENS).logits.allclose(base(TOKENS).logits, atol=1e-2)


@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
@pytest.mark.parametrize("target", ["lm_head", "embed_tokens"])
def test_an_adapter_on_a_tied_tensor_merges_into_that_one_alone(fleet, tmp_path, chats, target):
    fleet.train(None, model=hf.model(tmp_path / "base"), data=chats, lora_rank=2, lora_targets=target, **SHORT)
    export_run(RunDir(fleet.run_dir), tmp_path / "merged", merge=True)
    assert_same_logits(fleet.run_dir, tmp_path / "merged")


def test_a_tokenizer_with_more_tokens_than_the_model_and_odd_generation_settings(fleet, tmp_path, words):
    name, tokenizer = hf.model(tmp_path / "base"), hf.tokenizer(tmp_path / "base")
    tokenizer.add_tokens([f"<extra {number}>" for number in range(17)])
    tokenizer.save_pretrained(tmp_path / "base")
    (tmp_path / "base" / "generation_config.json").write_text('{"length_penalty": 2.0, "eos_token_id": 7}')
    fleet.train(None, workers=1, model=name, data=words, steps=1)
    export_run(RunDir(fleet.run_dir), tmp_path / "out")
    generation = load(tmp_path / "out").generation_config
    assert (generation.length_penalty, generation.eos_token_id) == (2.0, [7, 1])
    words.write_text("<extra 16>" * 999)
    with pytest.raises(swarm.UsageError, match="has the token 416, and the model only 416"):
        build_job(None, fleet.config)


@pytest.mark.long
def test_a_chat_model_from_the_command_line_needs_its_source_only_once(shell, tmp_path, chats):
    hf.model(tmp_path / "base")
    settings = SHORT | {"steps": 60, "model": "hf:base", "data": chats, "lr": 1e-2, "run_dir": shell.run_dir}
    shell.swarm("train", "--workers=1", *flags(**settings)).ends()
    shutil.rmtree(tmp_path / "base")
    assert "resuming at step 60" in shell.swarm("train", "--workers=1", "--steps=80", "--run-dir", shell.run_dir).ends()
    assert weights.sample(RunDir(shell.run_dir), "7?", 20, 0, None) == "the object"
    assert "wrote the whole model" in shell.swarm("export", shell.run_dir, "my model", "--step=60").ends()
    assert_same_logits(shell.run_dir, tmp_path / "my model", step=60)


@pytest.mark.parametrize("tokenizer", ["char", "byte", "hf"])
def test_the_gpt_exports_as_gpt2_with_its_tokenizer(fleet, tmp_path, words, tokenizer):
    hf.tokenizer(tmp_path / "tokenizer")
    (other := tmp_path / "other.txt").write_text(text := "a  naïve 猫 .\n\t\xad x", encoding="utf-8")
    name = f"hf:{tmp_path / 'tokenizer'}" if tokenizer == "hf" else tokenizer
    fleet.train(None, workers=1, steps=8, data=[other, words], tokenizer=name, **TINY_GPT)
    (tmp_path / "out").mkdir()
    export_run(RunDir(fleet.run_dir), tmp_path / "out")
    assert_same_logits(fleet.run_dir, tmp_path / "out")
    exported = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    tokens = exported.encode(text)
    assert tokens == build_job(None, fleet.config).task.data.tokens[: len(tokens)].tolist()
    assert exported.decode(tokens) == text
    assert weights.sample(RunDir(fleet.run_dir), "naïve", 5, 1.0, seed=1).startswith("naïve")


def test_an_export_overwrites_nothing_and_names_the_steps_that_there_are(fleet, tmp_path):
    fleet.train(None, workers=1, steps=4, **TINY_GPT)
    with pytest.raises(swarm.UsageError, match="is not an empty folder"):
        export_run(RunDir(fleet.run_dir), fleet.run_dir)
    with pytest.raises(swarm.UsageError, match="no checkpoint of step 3; it has 0, 4"):
        export_run(RunDir(fleet.run_dir), tmp_path / "out", step=3)
    assert not list(tmp_path.glob("*out*"))


def test_fine_tuning_has_learning_rates_of_its_own(fleet, tmp_path, words):
    name = hf.model(tmp_path / "base")
    for rank, rate in ((None, 5e-5), (2, 3e-4)):
        settings = {"run_dir": tmp_path / f"{rank}", "lr": None, "warmup_steps": 0, "lora_rank": rank, "steps": 1}
        fleet.train(None, workers=1, model=name, data=words, **settings)
        assert metrics(tmp_path / f"{rank}")[0]["lr"] == pytest.approx(rate)


def test_another_tokenizer_or_rank_is_refused_on_resume(fleet, tmp_path, words):
    settings = {"model": hf.model(tmp_path / "base"), "data": words, "lora_rank": 2, "run_dir": fleet.run_dir}
    fleet.train(None, workers=1, steps=1, **settings)
    for change, message in (({"tokenizer": "byte"}, "--tokenizer was hf:"), ({"lora_rank": 4}, "--lora-rank was 2")):
        with pytest.raises(swarm.UsageError, match=message):
            swarm.Coordinator(None, swarm.Config(**settings | change))


def test_mistakes_are_explained(tmp_path, words):
    name = hf.model(tmp_path / "base")
    transformers.BertConfig().save_pretrained(tmp_path / "bert")
    transformers.T5Config().save_pretrained(tmp_path / "t5")
    transformers.WhisperConfig().save_pretrained(tmp_path / "whisper")
    hf.tokenizer(tmp_path / "headless")
    transformers.AutoModel.from_config(
        transformers.GPTNeoXConfig(vocab_size=416, **hf.SHAPE, intermediate_size=8)
    ).save_pretrained(tmp_path / "headless")
    for settings, message in [
        ({"model": "distilgpt2"}, "choose gpt or llama, or hf:NAME_OR_DIR"),
        ({"model": f"hf:{tmp_path / 'nowhere'}"}, "cannot load the model"),
        ({"model": f"hf:{tmp_path / 't5'}"}, "not a causal language model.*--task"),
        ({"model": f"hf:{tmp_path / 'bert'}"}, "not a causal language model.*--task"),
        ({"model": f"hf:{tmp_path / 'whisper'}"}, "not a causal language model.*--task"),
        ({"model": f"hf:{tmp_path / 'headless'}"}, "lacks 1 of.*--task"),
        ({"tokenizer": f"hf:{tmp_path / 't5'}"}, "tokenizer"),
        ({"model": name, "context": 65}, "more than this model's 64 positions"),
        ({"model": name, "layers": 2}, "has its own shape"),
        ({"lora_rank": 2}, "needs --model hf:"),
        ({"model": name, "lora_alpha": 2}, "needs --lora-rank"),
        ({"model": name, "lora_rank": 2, "lora_targets": ["q_proj,value"]}, "value is not in this model.*v_proj"),
    ]:
        with pytest.raises(swarm.UsageError, match=message):
            swarm.Coordinator(None, swarm.Config(run_dir=tmp_path / "run", data=words, **settings)).stop()


def test_an_encoder_of_a_decoders_family_points_to_task(tmp_path):
    """As EmbeddingGemma is."""
    shape = hf.SHAPE | {"vocab_size": 416, "intermediate_size": 8, "num_key_value_heads": 1}
    config = transformers.Gemma3TextConfig(**shape, use_bidirectional_attention=True)
    torch.manual_seed(1)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    with pytest.raises(swarm.UsageError, match=r"attends to later tokens.*--task"):
        hf_models.pretrained(hf_models.describe(str(tmp_path), None), str(tmp_path))


@pytest.mark.parametrize("part", [None, "text_config", "vision_config"])
@pytest.mark.parametrize("key", ["quantization_config", "compression_config"])
def test_a_model_is_quantized_if_any_of_its_parts_is(tmp_path, part, key):
    config = transformers.Gemma3Config().to_dict()
    config.get(part, config)[key] = {"quant_method": "fp8"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    for settings in ({"model": f"hf:{tmp_path}"}, {"model": "llama", "init_from": tmp_path}):
        with pytest.raises(swarm.UsageError, match="is quantised"):
            build_job(None, swarm.Config(**settings))


def test_a_damaged_generation_config_is_an_error_and_an_absent_one_is_not(tmp_path):
    file = hf.llama(tmp_path) / "generation_config.json"
    file.write_text('{"eos_token_id": [1,')
    with pytest.raises(swarm.UsageError, match=r"cannot load generation_config\.json.*not a valid JSON"):
        hf_models.describe(str(tmp_path), None)
    file.unlink()
    module = hf_models.pretrained(hf_models.describe(str(tmp_path), None), str(tmp_path))
    assert module.generation_config.eos_token_id == [1, 3]


def test_a_folder_with_only_pickles_is_told_how_to_convert_them(tmp_path):
    (hf.llama(tmp_path) / "model.safetensors").rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(swarm.UsageError, match=r"reads no pickles.*save_pretrained"):
        hf_models.pretrained(hf_models.describe(str(tmp_path), None), str(tmp_path))


def test_code_that_comes_with_a_model_is_never_run(tmp_path, words):
    name, file = hf.model(tmp_path / "base"), tmp_path / "base" / "config.json"
    (tmp_path / "base" / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    config = json.loads(file.read_text()) | {"auto_map": {"AutoConfig": "own.C", "AutoModelForCausalLM": "own.M"}}
    file.write_text(json.dumps(config | {"attn_implementation": "somebody/kernel"}))
    job = build_job(None, swarm.Config(model=name, data=words))
    assert (
        job.task.model().config._attn_implementation
        == hf_models.blank(job.spec.hf).config._attn_implementation
        == "sdpa"
    )
    file.write_text(json.dumps(config | {"model_type": "own"}))
    with pytest.raises(swarm.UsageError, match="needs code of its own"):
        build_job(None, swarm.Config(model=name, data=words))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("package", "command"), [("transformers", "transformers peft"), ("peft", "peft"), ("pyarrow", "pyarrow")]
)
def test_a_missing_extra_gives_the_install_command(tmp_path, monkeypatch, package, command):
    name = hf.model(tmp_path / "base")
    (tmp_path / "a.parquet").touch()
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(swarm.UsageError, match=f"needs {package}: run `pip install .*{command}`"):
        build_job(None, swarm.Config(model=name, lora_rank=2, data=tmp_path / "a.parquet"))


def test_transformers_is_kept_from_downloading_kernels(shell):
    program = "from swarm.packages import require; print(require('transformers.utils', '').is_kernels_available())"
    assert shell.python("-c", program).ends().strip() == "False"


@pytest.mark.long
def test_bitsandbytes_is_kept_from_downloading_kernels_even_after_transformers(shell):
    (shell.folder / "kernels.py").write_text("print('imported'); raise ImportError")
    program = "import sys, swarm.packages as p; sys.modules['transformers'] = sys; p.require('bitsandbytes', '')"
    assert shell.python("-c", f"{program}; print('kernels' in sys.modules)").ends().strip() == "False"


def test_an_infinity_in_a_config_survives(tmp_path):
    transformers.Mamba2Config().save_pretrained(tmp_path)
    assert hf_models._config(hf_models.describe(str(tmp_path), None)).time_step_limit[1] == float("inf")
