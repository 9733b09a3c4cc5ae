"""Which of a model's tensors SOAP, Muon and the outer whitening treat as matrices."""

from torch import nn

from swarm.sync.flat import plain_name

OPTIMIZERS = ("soap", "muon")


def hidden_matrices(model: nn.Module) -> dict[str, int]:
    """The trained weights of the hidden linear layers by name, each with the axis of its inputs.

    Hidden layers are those in the model's blocks, which an nn.ModuleList holds; without blocks, all but the last. That
    leaves out embeddings and the output head, whose rows belong to single tokens and do better under AdamW.
    """
    linear = [each for each in model.modules() if isinstance(each, nn.Linear) or _is_transposed_linear(each)]
    in_blocks = {inner for each in model.modules() if isinstance(each, nn.ModuleList) for inner in each.modules()}
    hidden = [each for each in linear if each in in_blocks] or linear[:-1]
    axes = {id(dict(each.named_parameters()).get("weight")): int(not _is_transposed_linear(each)) for each in hidden}
    embeddings = {id(each.weight) for each in model.modules() if isinstance(each, nn.Embedding)}
    return {
        plain_name(name): axes[id(each)]
        for name, each in model.named_parameters()
        if id(each) in axes and id(each) not in embeddings and each.requires_grad and min(each.shape) > 1
    }


def _is_transposed_linear(module: nn.Module) -> bool:
    return type(module).__name__ == "Conv1D"  # transformers' layer in GPT-2
