"""The two frozen copies that stand beside a policy in training: the old policy and the reference.

Both are whole on every rank, even of a sharded model. Frozen parameters, such as those under LoRA, are held once.
"""

from collections.abc import Callable
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from swarm.errors import UsageError
from swarm.parallel import generators
from swarm.parallel.states import whole


class Copies:
    """They are built when first needed, so a coordinator has none. No attribute refers to the model itself."""

    def __init__(self, build: Callable[[], nn.Module], chance: Tensor, with_reference: bool) -> None:
        self._build, self._chance, self._with_reference = build, chance, with_reference
        self._frozen: set[str] = set()
        self.old: nn.Module | None = None
        self.reference: nn.Module | None = None

    @torch.no_grad()
    def sync(self, model: nn.Module) -> None:
        """Give the old policy the model's weights. For a sharded model, all ranks must call it."""
        state = model.state_dict()
        if self.old is None:
            self.old = self._first_copy(model, state)
            self.reference = self._seeded_beside(model, self.old) if self._with_reference else None
        for name, tensor in (*self.old.named_parameters(), *self.old.named_buffers()):
            if name in state and name not in self._frozen:
                tensor.copy_(whole(state[name]))

    def _first_copy(self, model: nn.Module, state: dict[str, Tensor]) -> nn.Module:
        """Its frozen parameters are the run's, which need not be those that the seed gives."""
        copy = self._seeded(model)
        for name, parameter in copy.named_parameters():
            if name in self._frozen:
                parameter.data = whole(state[name])
        return copy

    def _seeded_beside(self, model: nn.Module, old: nn.Module) -> nn.Module:
        copy = self._seeded(model)
        for (name, own), other in zip(copy.named_parameters(), old.parameters(), strict=True):
            if name in self._frozen and own.dtype == other.dtype and own.equal(other):
                own.data = other.data
        return copy

    def _seeded(self, model: nn.Module) -> nn.Module:
        """The model as it was first built."""
        device = next(model.parameters()).device
        with generators.forked(device):
            torch.set_rng_state(self._chance)
            copy = self._build()
        if {id(each) for each in model.parameters()} & {id(each) for each in copy.parameters()}:
            raise UsageError("grpo's policy returned the same parameters twice: it must build a new model on each call")
        self._frozen = {name for name, parameter in copy.named_parameters() if not parameter.requires_grad}
        return copy.requires_grad_(False).eval().to(device)


_copies: WeakKeyDictionary[nn.Module, Copies] = WeakKeyDictionary()  # by model, since workers may share a Task


def build_policy(build: Callable[[], nn.Module], with_reference: bool) -> nn.Module:
    """The state of the generator is kept, so that the reference can be built just as this model is."""
    chance = torch.get_rng_state()
    model = build()
    if not isinstance(model, nn.Module):
        raise UsageError(f"grpo's policy returned {type(model).__name__}, not a torch.nn.Module")
    _copies[model] = Copies(build, chance, with_reference)
    return model


def is_policy(model: nn.Module) -> bool:
    return _built(model) is not None


def sync_old_policy(model: nn.Module) -> None:
    if (built := _built(model)) is None:
        raise UsageError("this model has no reference for GRPO: build it with the Task's own `model`")
    _copies[built].sync(built)


def old_and_reference(model: nn.Module) -> tuple[nn.Module, nn.Module | None]:
    """Until the first sync, a model is its own old policy and has no reference."""
    built = _built(model)
    copies = None if built is None else _copies[built]
    return (model, None) if copies is None or copies.old is None else (copies.old, copies.reference)


def switch_off_dropout(model: nn.Module) -> None:
    """For good, not for one call: backward may run parts of the model again."""
    model.eval()
    for module in model.modules():
        if isinstance(module, nn.RNNBase):  # cuDNN has no backward for them in eval mode
            module.dropout, module.training = 0.0, True


def _built(model: nn.Module) -> nn.Module | None:
    """It may have been wrapped since."""
    return next((module for module in model.modules() if module in _copies), None)
