"""Which of a model's tensors SOAP, Muon and the outer whitening treat as matrices."""

from torch import nn

from swarm.sync.flat import named_tensors

OPTIMIZERS = ("soap", "muon")


def hidden_matrices(model: nn.Module) -> dict[str, int]:
    """The trained weights of the hidden linear layers by name, each with the axis of its inputs.

    Hidden layers are those inside the model's blocks, which are the members of an nn.ModuleList; if there are none, all
    but the last. That leaves out embeddings and the output head, whose rows belong to single tokens.
    """
    layers = [each for each in model.modules() if _matrix_of(each)]
    blocks = [block for each in model.modules() if isinstance(each, nn.ModuleList) for block in each]
    in_blocks = {inner for block in blocks for inner in block.modules() if inner is not block}
    hidden = [each for each in layers if each in in_blocks] or layers[:-1]
    axes = {id(matrix): axis for matrix, axis in filter(None, map(_matrix_of, hidden))}
    for embedding in (each for each in model.modules() if isinstance(each, nn.Embedding)):
        axes.pop(id(embedding.weight), None)
    return {  # popped, so that a tied matrix has only its first name
        name: axes.pop(id(each))
        for name, each in named_tensors(model).items()
        if id(each) in axes and each.requires_grad and min(each.shape) > 1
    }


def _matrix_of(module: nn.Module) -> tuple[nn.Parameter, int] | None:
    """A linear layer's own weight, and the axis of its inputs."""
    is_transposed = type(module).__name__ == "Conv1D"  # transformers' layer in GPT-2
    if not (is_transposed or isinstance(module, nn.Linear | nn.MultiheadAttention)):
        return None
    own = dict(module.named_parameters(recurse=False))
    matrix = own.get("weight", own.get("in_proj_weight"))
    return (matrix, 0 if is_transposed else 1) if matrix is not None and matrix.dim() == 2 else None
