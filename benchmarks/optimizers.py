"""What SOAP and Muon add to a step, and what whitening adds to a round, on one thread.

Each shape of matrix is timed once and counted as often as the model has it, so a large model need not be built.
"""

import time
from collections.abc import Callable
from functools import partial

import torch
from torch import nn

import swarm
from benchmarks import harness
from benchmarks.harness import Row
from swarm.optim import schedule
from swarm.optim.inner import built_in_optimizers
from swarm.optim.matrices import hidden_matrices
from swarm.optim.soap import REFRESH_EVERY, preconditioner_floats
from swarm.optim.whitening import whiten
from swarm.recipes.text.models.gpt import GPT

MODELS = {"0.8M": (4, 128), "25M": (8, 512), "124M": (12, 768), "1B": (20, 2048)}  # a GPT's layers and width
_TOKENS, _CONTEXT = 8000, 250
_STEPPED = ("0.8M", "25M")


def _seconds(call: Callable[[], object], warm_up: int, repeats: int) -> float:
    for _ in range(warm_up):
        call()
    started_at = time.perf_counter()
    for _ in range(repeats):
        call()
    return (time.perf_counter() - started_at) / repeats


def _step_seconds(block: nn.Module, axes: dict[str, int], optimizer: str) -> float:
    """The mean over one period of SOAP's refreshes, once its early ones are over."""
    settings = schedule.resolve(swarm.Config(optimizer=optimizer), steps=100)
    settings.matrices.update(axes if optimizer != "adamw" else {})
    step = built_in_optimizers({name: block.get_parameter(name) for name in axes}, settings)[0].step
    return _seconds(step, *((REFRESH_EVERY, REFRESH_EVERY) if optimizer == "soap" else (1, 3)))


def measure(name: str) -> list[Row]:
    layers, width = MODELS[name]
    model = GPT(vocabulary=65, layers=1, heads=width // 64, width=width, context=_CONTEXT)
    axes = hidden_matrices(model)
    matrices = [model.get_parameter(each).detach() for each in axes]
    whitening_s = layers * sum(_seconds(partial(whiten, each.clone(), 1.0), 1, 1) for each in matrices)
    state = sum(preconditioner_floats(each.shape, 1) for each in matrices) / sum(each.numel() for each in matrices)
    rows: list[Row] = [{"model": name, "whitening, s": round(whitening_s, 3), "SOAP's extra copies": round(state, 2)}]
    if name in _STEPPED:
        tokens = torch.randint(65, (_TOKENS // _CONTEXT, _CONTEXT))
        pass_s = _seconds(lambda: model(tokens).square().mean().backward(), 1, 1)
        steps = {each: _step_seconds(model, axes, each) for each in ("adamw", "soap", "muon")}
        rows.append(
            {"model": name, f"passes over {_TOKENS} tokens, ms": round(1e3 * layers * pass_s)}
            | {f"{each}, ms": round(1e3 * layers * seconds, 1) for each, seconds in steps.items()}
        )
    return rows


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    options = parser.parse_args()
    torch.set_flush_denormal(True)
    harness.report([row for name in options.models for row in measure(name)], options.json)


if __name__ == "__main__":
    main()
