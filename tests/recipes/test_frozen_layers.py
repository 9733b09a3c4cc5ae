"""Packed frozen weights: their formats, and models whose base is loaded into them, beside transformers' own."""

import json

import pytest
import safetensors.torch
import torch
import transformers
from torch import nn

import swarm
from swarm.recipes import frozen_layers, packed
from swarm.recipes.factory import build_job
from swarm.recipes.frozen_layers import Storage
from swarm.recipes.text.merge import write_merged
from swarm.recipes.text.models import hf as hf_models
from swarm.recipes.text.spec import Lora
from swarm.sync.flat import AdapterModel
from swarm.trainer import footprint
from tests import hf, tasks
from tests.harness import PATIENCE_S

TOKENS = torch.randint(4, 400, (2, 9), generator=torch.Generator().manual_seed(0))
ERRORS = {"none": (0, 1e-6), "int8": (0.002, 0.015), "nf4": (0.06, 0.11)}  # relative, on normal values
BITSANDBYTES = {
    "nf4": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True},
    "fp4": {"load_in_4bit": True},
    "int8": {"load_in_8bit": True},
}


def error(found, expected):
    return float((found - expected).detach().norm() / expected.detach().norm())


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize("quantize", ERRORS)
@pytest.mark.parametrize("shape", [(96, 64), (70, 66), (1100, 1000)])
def test_a_format_is_as_close_as_its_bits_allow_in_any_blocks_and_when_offloaded(quantize, shape):
    matrix = normal(*shape).bfloat16()
    matrix[3] = 0
    tensor, (least, most) = packed.pack(matrix, quantize), ERRORS[quantize]
    whole = tensor.unpack(torch.float32)
    assert least <= error(whole, matrix.float()) < most and not whole[3].any()
    assert error(tensor.unpack(torch.float16), whole) < 1e-3 and error(tensor.unpack(torch.bfloat16), whole) < 4e-3
    tensor.offload()
    blocks = list(tensor.row_blocks(torch.float32, 2000))
    assert len(blocks) > 1 and torch.cat(blocks).equal(whole)


def test_nf4_has_the_bits_of_bitsandbytes_own_qlora_layer():
    from bitsandbytes import functional

    matrix = normal(1100, 1000).bfloat16()
    values, state = functional.quantize_4bit(matrix, quant_type="nf4", compress_statistics=True)
    assert packed.pack(matrix, "nf4").unpack(torch.bfloat16).equal(functional.dequantize_4bit(values, state))


@pytest.mark.parametrize("quantize", ERRORS)
@pytest.mark.parametrize("autocast", [False, True])
def test_a_layer_has_the_gradient_of_its_unpacked_weight_and_saves_nothing(quantize, autocast):
    layer, plain = nn.Sequential(nn.Linear(512, 600).requires_grad_(False)), nn.Linear(512, 600)
    frozen_layers.load(layer, [("0.weight", normal(600, 512).bfloat16())], Storage(quantize=quantize), False)
    plain.load_state_dict({"weight": layer[0].weight, "bias": layer[0].bias})
    inputs, saved = normal(2, 5, 512).requires_grad_(), []
    with torch.autocast("cpu", enabled=autocast), torch.autograd.graph.saved_tensors_hooks(saved.append, id):
        found = layer(inputs)
    expected, tolerance = plain(inputs), 1e-2 if autocast else 1e-5
    assert not saved and error(found, expected) < tolerance and list(layer.state_dict()) == ["0.bias"]
    gradients = (torch.autograd.grad(each, inputs, normal(2, 5, 600, seed=1))[0] for each in (found, expected))
    assert error(*gradients) < tolerance


def test_a_subclass_of_linear_keeps_its_own_forward():
    class Linear(nn.Linear):
        def forward(self, inputs):
            return 2 * super().forward(inputs)

    model = nn.Sequential(Linear(64, 64)).requires_grad_(False)
    expected = model(normal(64))
    frozen_layers.load(model, [("0.weight", model[0].weight.data)], Storage(quantize="nf4"), False)
    assert model(normal(64)).equal(expected)


def with_random_adapters(folder, targets=()):
    """The model as a run that holds it whole has it, and its description."""
    model = hf_models.describe(str(folder), Lora(2, 4.0, targets))
    torch.manual_seed(0)
    whole = hf_models.pretrained(model, str(folder)).eval()
    for parameter in (each for each in whole.parameters() if each.requires_grad):
        nn.init.normal_(parameter, std=0.1)
    return whole, model


def twin(whole, model, folder, storage=None):
    module = hf_models.without_base(model)
    if storage:
        hf_models.load_base(module, sorted(folder.glob("*.safetensors")), "base", storage)
    AdapterModel(module).load({name: each for name, each in whole.named_parameters() if each.requires_grad}, "")
    return module.eval()


def logits_and_gradient(module):
    logits = module(input_ids=TOKENS, use_cache=False).logits
    trained = [each for each in module.parameters() if each.requires_grad]
    return logits, torch.cat([each.flatten() for each in torch.autograd.grad(logits.square().sum(), trained)])


@pytest.mark.parametrize("kind", hf.MORE)
def test_each_family_computes_what_transformers_does_with_no_matrix_in_fp32(tmp_path, kind):
    hf.model(tmp_path, kind, torch.bfloat16)
    whole, model = with_random_adapters(tmp_path)
    expected, module = logits_and_gradient(whole), twin(whole, model, tmp_path, Storage())
    torch.testing.assert_close(logits_and_gradient(module), expected)
    in_fp32 = sum(
        each.numel() for each in module.parameters() if each.dtype == torch.float32 and not each.requires_grad
    )
    assert in_fp32 < 1500 and sum(each.shape.numel() for each in frozen_layers.packed_matrices(module)) > 15_000
    found = logits_and_gradient(twin(whole, model, tmp_path, Storage(quantize="nf4", offload=True)))
    for tensor, role, _ in frozen_layers.frozen_tensors(whole, True).values():
        if role == "matrix":
            matrix = tensor.data.t() if kind == "gpt2" else tensor.data
            matrix.copy_(packed.pack(matrix.bfloat16().contiguous(), "nf4").unpack(torch.float32))
    torch.testing.assert_close(found, logits_and_gradient(whole))
    assert error(found[0], expected[0]) > 1e-3


@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
@pytest.mark.parametrize(
    ("kind", "targets"), [*((kind, ()) for kind in hf.MORE), ("llama", ("lm_head",)), ("llama", ("embed_tokens",))]
)
def test_a_merge_keeps_the_files_names_and_gives_the_adapted_model(tmp_path, kind, targets):
    hf.model(base := tmp_path / "base", kind, torch.bfloat16, shard="30KB")
    (whole, model), shards = with_random_adapters(base, targets), sorted(base.glob("*.safetensors"))
    write_merged(twin(whole, model, base), shards, "base", tmp_path, torch.float32)
    merged = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    torch.testing.assert_close(merged(TOKENS).logits, whole(TOKENS).logits, atol=2e-5, rtol=1e-4)
    ours, theirs = (json.loads((each / "model.safetensors.index.json").read_text()) for each in (tmp_path, base))
    assert len(shards) > 1 and theirs["weight_map"].items() <= ours["weight_map"].items()


def test_files_without_the_models_prefix_and_with_tensors_of_older_versions(tmp_path):
    """As GPT-2's own are."""
    hf.model(tmp_path, "gpt2")
    stored = safetensors.torch.load_file(file := tmp_path / "model.safetensors")
    stored = {name.removeprefix("transformer."): each for name, each in stored.items()} | {"h.0.attn.bias": TOKENS}
    safetensors.torch.save_file(stored, file, {"format": "pt"})
    whole, model = with_random_adapters(tmp_path)
    torch.testing.assert_close(twin(whole, model, tmp_path, Storage())(TOKENS).logits, whole(TOKENS).logits)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda stored: stored.pop("model.norm.weight"), r"lacks 1 of .* model\.norm\.weight"),
        (lambda stored: stored.update({"model.norm.weight": torch.ones(3)}), r"is \(3,\), not \(32,\)"),
        (lambda stored: stored.update({"lm_head.weight": torch.ones(416, 32)}), "set tie_word_embeddings to false"),
    ],
)
def test_files_that_do_not_fit_their_config_are_refused(tmp_path, change, message):
    hf.model(tmp_path)
    change(stored := safetensors.torch.load_file(file := tmp_path / "model.safetensors"))
    safetensors.torch.save_file(stored, file)
    module = hf_models.without_base(hf_models.describe(str(tmp_path), Lora(2, 4.0, ())))
    with pytest.raises(swarm.UsageError, match=message):
        hf_models.load_base(module, [file], "base", Storage())


def publish_quantized(folder, kind, format):
    """By transformers and bitsandbytes themselves. Returns the logits of the model that they load from it."""
    hf.model(folder / "original", kind, torch.bfloat16)
    config = transformers.BitsAndBytesConfig(**BITSANDBYTES[format])
    load = transformers.AutoModelForCausalLM.from_pretrained
    load(folder / "original", quantization_config=config, device_map="cpu").save_pretrained(folder / "quantized")
    hf.tokenizer(folder / "quantized")
    return load(folder / "quantized", dtype=torch.float32, device_map="cpu").dequantize().float()(TOKENS).logits


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("kind", "format"), [*(("llama", each) for each in BITSANDBYTES), ("gpt2", "nf4")])
def test_a_base_that_was_published_quantized(tmp_path, kind, format):
    expected, folder = publish_quantized(tmp_path, kind, format), tmp_path / "quantized"
    whole, model = with_random_adapters(folder)
    assert model.quantized == format
    with whole.disable_adapter():
        assert error(whole(TOKENS).logits, expected) < 3e-3
    module = twin(whole, model, folder, Storage())
    assert {type(each) for each in frozen_layers.packed_matrices(module)} == {
        packed.Int8 if format == "int8" else packed.FourBit
    }
    with module.disable_adapter():
        assert error(module(TOKENS).logits, expected) < 3e-3
    assert max(map(error, logits_and_gradient(module), logits_and_gradient(whole))) < 1e-2  # that is rounded to bf16
    assert all(each.equal(each.bfloat16()) for each in whole.parameters() if not each.requires_grad)
    write_merged(twin(whole, model, folder), [folder / "model.safetensors"], "base", tmp_path, torch.float32)
    merged = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    torch.testing.assert_close(merged(TOKENS).logits, module(TOKENS).logits, atol=2e-5, rtol=1e-4)
    with pytest.raises(swarm.UsageError, match="is quantised, so only adapters can be trained on it: give --lora-rank"):
        hf_models.describe(str(folder), None)


def test_experts_that_were_published_quantized_stay_so_and_spared_layers_are_counted(tmp_path):
    from bitsandbytes import functional

    hf.model(tmp_path, "mixtral", torch.bfloat16)
    whole, _ = with_random_adapters(tmp_path)
    stored = safetensors.torch.load_file(file := tmp_path / "model.safetensors")
    for name in [name for name in stored if ".experts." in name]:
        stored[name], state = functional.quantize_4bit(stored[name], quant_type="nf4")
        stored |= {f"{name}.{part}": each.clone() for part, each in state.as_dict(packed=True).items()}
    safetensors.torch.save_file(stored, file)
    quantization = BITSANDBYTES["nf4"] | {"llm_int8_skip_modules": ["model.layers.0.self_attn", "self_attn", "lm_head"]}
    config = tmp_path / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"quantization_config": quantization}))
    spec = build_job(None, swarm.Config(model=f"hf:{tmp_path}", lora_rank=2, adapters_only=True)).spec
    module = twin(whole, spec.hf, tmp_path, Storage())
    quantized = [
        each.shape.numel() for each in frozen_layers.packed_matrices(module) if isinstance(each, packed.FourBit)
    ]
    assert sum(quantized) == footprint.shapes(spec, hf_models.on_meta_device(spec.hf)).frozen["matrix"] == 12 * 32 * 32
    assert error(module(TOKENS).logits, whole(TOKENS).logits) < 0.1


def frozen_body():
    model = tasks.unseeded(nn.Sequential(nn.Linear(tasks.WIDTH, 64), nn.Linear(64, 1)))
    model[0].requires_grad_(False)
    return model


def test_a_tasks_frozen_linear_layers_are_quantized_from_the_runs_weights(fleet):
    seen = []

    def loss(model, batch):
        seen.append(model[0].weight if isinstance(model[0], frozen_layers.PackedLinear) else None)
        return tasks.squared_error(model, batch)

    fleet.start(tasks.regression(frozen_body), steps=120)
    fleet.add(tasks.regression(frozen_body, loss), quantize="int8").result(PATIENCE_S)
    assert fleet.finish().validation_loss < 0.05
    assert 1e-3 < error(seen[-1], fleet.coordinator._server.state.master.frozen["0.weight"]) < 1e-2


def test_quantize_is_ignored_with_a_warning_where_nothing_is_frozen(fleet, caplog):
    fleet.start(tasks.regression(), steps=4)
    fleet.add(tasks.regression(), quantize="nf4", base="somewhere").result(PATIENCE_S)
    assert "ignoring --quantize nf4: it is for frozen weights" in caplog.text and "ignoring --base" in caplog.text
