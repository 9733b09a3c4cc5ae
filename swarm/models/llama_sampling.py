"""Text from a Llama, one token at a time, with the keys and values of the earlier ones kept."""

from collections.abc import Iterator

import torch
from torch import Tensor

from swarm.models.choosing import choose
from swarm.models.llama import Block, Llama, Rotation, attend, rotated, rotation_of

Past = tuple[Tensor, Tensor]  # a block's keys and values, (1, kv_heads, time, head_size)


@torch.no_grad()
def generate(model: Llama, prompt: list[int], count: int, temperature: float, known: int, most: int) -> Iterator[int]:
    """From the first `known` tokens. When the text outgrows `most` positions, it goes on from their later half."""
    tokens, seen = prompt[-most:], 0
    pasts: dict[int, Past] = {}
    cos, sin = rotation_of(model.shape, min(most, len(tokens) + count), torch.device("cpu"))
    for _ in range(count):
        if len(tokens) > most:
            tokens, seen, pasts = tokens[-max(1, most // 2) :], 0, {}
        stream = model.model.embed_tokens(torch.tensor([tokens[seen:]]))
        rotation, seen = (cos[seen : len(tokens)], sin[seen : len(tokens)]), len(tokens)
        for index, block in enumerate(model.model.layers):
            assert isinstance(block, Block)
            stream, pasts[index] = _advance(block, stream, rotation, pasts.get(index))
        tokens.append(choose(model.lm_head(model.model.norm(stream[0, -1]))[:known], temperature))
        yield tokens[-1]


def _advance(block: Block, stream: Tensor, rotation: Rotation, past: Past | None) -> tuple[Tensor, Past]:
    own, normed = block.self_attn, block.input_layernorm(stream)
    query, key, value = (
        each(normed).unflatten(-1, (-1, own.head_size)) for each in (own.q_proj, own.k_proj, own.v_proj)
    )
    query, key = rotated(own.q_norm(query), rotation), rotated(own.k_norm(key), rotation)
    query, key, value = (each.transpose(1, 2) for each in (query, key, value))
    if past:
        key, value = torch.cat((past[0], key), dim=2), torch.cat((past[1], value), dim=2)
    stream = stream + own.o_proj(attend(query, key, value).flatten(2))
    normed = block.post_attention_layernorm(stream)
    return stream + block.mlp.gated(block.mlp.gate_proj(normed), block.mlp.up_proj(normed)), (key, value)
