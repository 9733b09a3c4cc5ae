"""The optimizers that step one rank's parts of the master, each part by itself."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn, optim

from swarm.bus.plan import Optimization
from swarm.optim.inner import Builder, NamedOptimizer, build
from swarm.sharding.part import Part
from swarm.sharding.placement import Shapes

_BY_ELEMENT = (
    *(optim.SGD, optim.Adam, optim.AdamW, optim.Adamax, optim.NAdam, optim.RAdam),
    *(optim.RMSprop, optim.Adagrad, optim.Adadelta, optim.Rprop, optim.ASGD),
)


def can_slice(kind: type[optim.Optimizer]) -> bool:
    """Whether it is known to treat each element alone. A subclass may not."""
    return kind in _BY_ELEMENT


def for_parts(
    builder: Builder | None,
    settings: Optimization,
    shapes: Shapes,
    parts: Mapping[str, Part],
    own: Mapping[str, Tensor],
) -> NamedOptimizer:
    """A Task may group parameters by place or shape, so it is shown all. Blanks stand for those not here whole."""
    shown = {
        name: nn.Parameter(own[name] if name in own and own[name].shape == shape else torch.zeros(()).expand(shape))
        for name, shape in shapes.items()
    }
    made = build(builder, list(shown.values()), settings)
    absent = {id(parameter) for name, parameter in shown.items() if name not in own}
    for group in made.param_groups:
        group["params"] = [parameter for parameter in group["params"] if id(parameter) not in absent]
    for name, parameter in shown.items():
        early = made.state.pop(parameter, None)  # Adagrad makes its state at once
        if name in own:
            parameter.data = own[name]
            if early:
                made.state[parameter] = {key: _cut(value, parts[name]) for key, value in early.items()}
    return NamedOptimizer(made, {name: shown[name] for name in own}, settings)


def _cut(value: object, part: Part) -> object:
    return part.take(value).clone() if part.intervals and isinstance(value, Tensor) and value.dim() else value
