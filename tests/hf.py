"""Tiny Hugging Face models and tokenizers, made from configs, so that no test downloads anything."""

import functools
import json

import tokenizers
import torch
import transformers
from tokenizers import decoders, models, pre_tokenizers, processors, trainers

from swarm.recipes.text.data.corpora import built_in_text

SPECIAL = ["<s>", "</s>", "<turn>", "<done>"]
TEMPLATE = (
    "{% for m in messages %}<turn>{{ m.role }}\n{{ m.content | trim }}<done>\n{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
)
SHAPE = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "max_position_embeddings": 64}
MORE = {
    "gpt2": {},
    "llama": {"intermediate_size": 64, "tie_word_embeddings": True},
    "qwen2": {"intermediate_size": 64, "num_key_value_heads": 1},
    "gpt_neox": {"intermediate_size": 64},
    "mixtral": {"intermediate_size": 32, "num_key_value_heads": 1, "num_local_experts": 2},
}


@functools.cache
def _trained(style):
    """`bytes` is like GPT-2's. `pieces` is like Llama 2's: it puts a start token and a space before a text."""
    plain = tokenizers.Tokenizer(models.BPE())
    if style == "bytes":
        plain.pre_tokenizer, plain.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
    else:
        plain.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        plain.decoder = decoders.Metaspace(prepend_scheme="first")
        plain.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
        alphabet = sorted(set(built_in_text()))
    trainer = trainers.BpeTrainer(
        vocab_size=400, special_tokens=SPECIAL, initial_alphabet=alphabet, show_progress=False
    )
    plain.train_from_iterator([built_in_text()[:30_000]], trainer)
    return plain.to_str()


def tokenizer(folder, style="bytes", template=TEMPLATE):
    made = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer.from_str(_trained(style)), bos_token="<s>", eos_token="</s>"
    )
    made.chat_template = template
    made.save_pretrained(folder)
    return made


def model(folder, kind="llama", dtype=torch.float32, shard="1GB"):
    """Returns its name for `--model`."""
    tokenizer(folder)
    config = transformers.AutoConfig.for_model(
        kind, vocab_size=416, bos_token_id=0, eos_token_id=[1, 3], **SHAPE | MORE[kind]
    )
    torch.manual_seed(1)
    transformers.AutoModelForCausalLM.from_config(config).to(dtype).save_pretrained(folder, max_shard_size=shard)
    return f"hf:{folder}"


LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
FAMILY = {
    "llama3": ("llama", {"rope_parameters": LLAMA3, "head_dim": 16}),
    "qwen2": ("qwen2", {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}}),
    "qwen3": ("qwen3", {"head_dim": 12}),
}


def llama(folder, kind="llama3", dtype=torch.float32, shard="1GB", **changes):
    """One of Llama's family, in which every tensor matters: no bias is zero, and no norm's weight is one."""
    tokenizer(folder)
    model_type, own = FAMILY[kind]
    shape = SHAPE | {"num_attention_heads": 4, "num_key_value_heads": 2, "intermediate_size": 48} | own | changes
    config = transformers.AutoConfig.for_model(model_type, vocab_size=416, bos_token_id=0, eos_token_id=[1, 3], **shape)
    torch.manual_seed(1)
    made = transformers.AutoModelForCausalLM.from_config(config)
    for name, parameter in made.named_parameters():
        torch.nn.init.normal_(parameter, mean=float("norm" in name), std=0.2)
    made.to(dtype).save_pretrained(folder, max_shard_size=shard)
    return folder


def chat(*turns):
    roles = ["user", "assistant"] * len(turns)
    return {"messages": [{"role": role, "content": turn} for role, turn in zip(roles, turns, strict=False)]}


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path
