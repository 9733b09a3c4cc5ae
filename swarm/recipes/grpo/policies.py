"""The two frozen copies that GRPO keeps beside the policy that it trains.

The old policy draws the rollouts, and takes the policy's weights before each lease. The reference is the model as the
run began: as the seed built it, or as --init-from gave it. Both are unsharded on every rank, and share frozen
parameters, such as the base model under LoRA.
"""

from collections.abc import Callable, Mapping
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from swarm.errors import UsageError
from swarm.parallel import states
from swarm.parallel.states import full_tensor
from swarm.recipes import frozen_layers
from swarm.sync.flat import named_tensors

_copies: WeakKeyDictionary[nn.Module, "_Copies"] = WeakKeyDictionary()  # by model, since workers may share a Task


def build_policy(build: Callable[[], nn.Module], with_reference: bool) -> nn.Module:
    """Remembers the random state, so that the reference can later be built with the same initial weights."""
    rng_state = torch.get_rng_state()
    model = build()
    if not isinstance(model, nn.Module):
        raise UsageError(f"grpo's policy returned {type(model).__name__}, not a torch.nn.Module")
    _copies[model] = _Copies(build, rng_state, with_reference)
    return model


def is_policy(model: nn.Module) -> bool:
    return _unwrapped(model) is not None


def has_reference(model: nn.Module) -> bool:
    return (policy := _unwrapped(model)) is not None and _copies[policy].with_reference


def use_as_reference(model: nn.Module, initial: Mapping[str, Tensor]) -> None:
    """The trained tensors and the buffers that the run began with. They are read at the first sync."""
    if (policy := _unwrapped(model)) is not None:
        _copies[policy].initial = initial


def sync_old_policy(model: nn.Module) -> None:
    if (policy := _unwrapped(model)) is None:
        raise UsageError("this model has no reference for GRPO: build it with the Task's own `model`")
    _copies[policy].sync(policy)


def old_and_reference(model: nn.Module) -> tuple[nn.Module, nn.Module | None]:
    """Until the first sync, a model is its own old policy and has no reference."""
    policy = _unwrapped(model)
    copies = None if policy is None else _copies[policy]
    return (model, None) if copies is None or copies.old is None else (copies.old, copies.reference)


def switch_off_dropout(model: nn.Module) -> None:
    """It stays off after this call, because backward may run parts of the model again."""
    model.eval()
    for module in model.modules():
        if isinstance(module, nn.RNNBase):  # cuDNN has no backward for them in eval mode
            module.dropout, module.training = 0.0, True


def _unwrapped(model: nn.Module) -> nn.Module | None:
    """The module that `build_policy` returned, which DDP or the compiler may have wrapped since."""
    return next((module for module in model.modules() if module in _copies), None)


class _Copies:
    """Built at the first sync, so a coordinator has none. They hold no reference to the model, so it can be freed."""

    def __init__(self, build: Callable[[], nn.Module], rng_state: Tensor, with_reference: bool) -> None:
        self._build, self._rng_state, self.with_reference = build, rng_state, with_reference
        self.initial: Mapping[str, Tensor] = {}
        self._frozen: set[str] = set()
        self.old: nn.Module | None = None
        self.reference: nn.Module | None = None

    @torch.no_grad()
    def sync(self, model: nn.Module) -> None:
        """Give the old policy the model's weights. For a sharded model, all ranks must call it."""
        state = model.state_dict()
        if self.old is None:
            copy = self._seeded(model)
            for name, parameter in copy.named_parameters():
                if name in self._frozen:  # the run's frozen weights need not be those that the seed gives
                    parameter.data = full_tensor(state[name])
            if self.with_reference:
                self.reference = self._seeded(model)
                for (name, own), old in zip(self.reference.named_parameters(), copy.parameters(), strict=True):
                    if name in self._frozen and (self.initial or (own.dtype == old.dtype and own.equal(old))):
                        own.data = old.data
                tensors = named_tensors(self.reference)
                for name, values in self.initial.items():
                    tensors[name].copy_(values)
            self.old = copy  # last, since a worker that runs out of memory for the reference makes room and calls again
        for name, tensor in (*self.old.named_parameters(), *self.old.named_buffers()):
            if name in state and name not in self._frozen:
                tensor.copy_(full_tensor(state[name]))

    def _seeded(self, model: nn.Module) -> nn.Module:
        """A frozen copy of the model as it was first built."""
        device = next(model.parameters()).device
        with states.fork_rng(device):
            torch.set_rng_state(self._rng_state)
            copy = self._build()
        if {id(each) for each in model.parameters()} & {id(each) for each in copy.parameters()}:
            raise UsageError("grpo's policy returned the same parameters twice: it must build a new model on each call")
        frozen_layers.share(model, copy)
        self._frozen = {name for name, parameter in copy.named_parameters() if not parameter.requires_grad}
        return copy.requires_grad_(False).eval().to(device)
