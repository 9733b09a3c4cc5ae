"""Detecting that a Task's own code changes the model in a way that no contribution would carry.

A contribution holds the parameters that got a gradient, and the buffers. Anything else that a Task writes, such as a
moving average in frozen parameters, would stay on one worker, and the saved model would lack it. So a worker checks
before each contribution, and fails with the tensor's name.

A write through `.data` leaves no trace but the values, and reading all of a large frozen base each round would be slow.
So each check compares a sample of every frozen tensor, which shows any dense change at once. Full checksums are
compared for tensors whose version counter has changed, for a fixed number of bytes in rotation, and for all tensors at
the end of the run.
"""

import logging
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from swarm.codec.spec import Flags
from swarm.errors import ModelChangedError, first_few
from swarm.sync.flat import FlatModel, change_of_form, form_of, named_tensors

log = logging.getLogger(__name__)

_SAMPLE_VALUES = 1024
_ROTATION_BYTES = 2**28  # of frozen tensors that one check reads in full
_ROW_BYTES = 4096  # a checksum notices if such rows swap places, but not if values swap within a row
_USE_A_BUFFER = "Keep it in a buffer (register_buffer), which swarm averages over the workers and saves"


class _Baseline(NamedTuple):
    sample: Tensor
    checksum: Tensor
    version: int


class ModelWatch:
    def __init__(self, model: FlatModel, sends_weights: bool) -> None:
        """`sends_weights` is true in delta mode, where a write to a trained parameter travels with its steps."""
        self._model, self._sends_weights = model, sends_weights
        self._forms = {name: form_of(tensor) for name, tensor in named_tensors(model.module).items()}
        self._warned_of: set[str] = set()
        # With max_norm a lookup renormalizes the embedding in place, and does so again wherever the saved model runs.
        embeddings = (each for each in model.module.modules() if isinstance(each, nn.Embedding | nn.EmbeddingBag))
        renormed = {id(each.weight) for each in embeddings if each.max_norm is not None}
        self._exempt = {name for name, each in (model.trained | model.frozen).items() if id(each) in renormed}
        self._baselines: dict[str, _Baseline] | None = None
        self._rotation = deque(name for name in model.frozen if name not in self._exempt)
        # The optimizer changes trained tensors, so they are compared before and after each call of the Task. After the
        # first check, only those that got no gradient are compared, and usually there are none.
        self._unused = set(model.trained) - self._exempt
        self._written: dict[str, Tensor] = {}  # flags, which stay on the device until the check
        for parameter in model.frozen.values():
            parameter.grad = None  # so that a gradient shows that it was unfrozen, if only for one pass

    def reset_frozen_baseline(self) -> None:
        """Call this when the run's frozen weights have been loaded into the model."""
        self._baselines = None

    @contextmanager
    def calling_task(self) -> Iterator[None]:
        """Wraps `before_lease` and each pass. Raises ModelChangedError if a frozen parameter is unfrozen."""
        trained, frozen = self._model.trained, self._model.frozen
        if self._baselines is None:
            watched = ((name, frozen[name]) for name in self._rotation)
            self._baselines = {name: _Baseline(_sample(t), _checksum(t), _version(t)) for name, t in watched}
        before = {name: _sample(trained[name]) for name in self._unused}
        yield
        if unfrozen := [name for name, each in frozen.items() if each.requires_grad or each.grad is not None]:
            raise ModelChangedError(_unfrozen_message(unfrozen))
        for name, sample in before.items():
            self._flag(name, _differs(_sample(trained[name]), sample))

    def watch_fsdp_units(self, root: nn.Module, rank: int) -> None:
        """Also check FSDP's all-gathered copies: it drops them after forward, so a write never reaches the shards."""
        names = {id(each): name for name, each in (self._model.trained | self._model.frozen).items()}
        for unit in (each for each in root.modules() if hasattr(each, "unshard")):
            places = [
                (owner, attribute, names[id(parameter)])
                for owner in unit.modules()
                for attribute, parameter in owner.named_parameters(recurse=False)
                if id(parameter) in names
            ]
            unit.register_forward_hook(partial(self._compare_gathered, places, rank), prepend=True)

    def find_unsynced_change(self, used: Flags, check_all: bool) -> str | None:
        """Describe a change that the contribution would lose, if any. `used` flags the tensors that got a gradient."""
        model, tensors = self._model, named_tensors(self._model.module)
        if found := self._structural_change(tensors):
            return found
        self._compare_frozen(tensors, check_all)
        flags, self._written = self._written, {}
        is_set = torch.stack(list(flags.values())).tolist() if flags else []
        written = {name for name, each in zip(flags, is_set, strict=True) if each}
        self._unused = {name for name, is_used in zip(model.trained, used, strict=True) if not is_used} - self._exempt
        if names := [name for name in model.frozen if name in written]:
            return (
                f"the Task changed {first_few(names)} during training, but swarm sends and saves a frozen parameter "
                f"only as it was at the start. {_USE_A_BUFFER}"
            )
        if names := [name for name in model.trained if name in written and name in self._unused]:
            return (
                f"the Task changed {first_few(names)} during training, but swarm sends only parameters that got "
                f"a gradient, and this got none. {_USE_A_BUFFER}"
            )
        self._warn_of_lost_writes(written)
        return None

    def _structural_change(self, tensors: Mapping[str, Tensor]) -> str | None:
        """Describe a tensor that was removed, replaced or added, or whose shape or dtype changed."""
        for name, form in self._forms.items():
            if found := change_of_form(name, form, tensors.get(name)):
                return found
        if names := [name for name, own in self._model.trained.items() if tensors[name] is not own]:
            return (
                f"the Task replaced {first_few(names)} with another Parameter during training, which the optimizer "
                "does not have. Change it in place, as with copy_()"
            )
        known = {id(tensors[name]) for name in self._forms}
        added = [name for name, tensor in tensors.items() if id(tensor) not in known]
        if names := [name for name in added if tensors[name].is_leaf and tensors[name].grad is not None]:
            return f"the Task added {first_few(names)} during training, too late to be trained. Create it in Task.model"
        if names := self._not_yet_warned_of(added):
            log.warning(
                "the Task added %s to the model during training, so it stays on this worker and is not saved. "
                "If the trained model needs it, create it in Task.model",
                first_few(names),
            )
        return None

    def _compare_frozen(self, tensors: Mapping[str, Tensor], check_all: bool) -> None:
        if self._baselines is None:
            return
        due: set[str] = set()
        size = 0
        while len(due) < len(self._rotation) and (check_all or size < _ROTATION_BYTES):
            due.add(name := self._rotation[0])
            size += _local(tensors[name]).nbytes
            self._rotation.rotate(-1)
        for name, baseline in self._baselines.items():
            tensor = tensors[name]
            self._flag(name, _differs(_sample(tensor), baseline.sample))
            if name in due or _version(tensor) != baseline.version:
                self._flag(name, _differs(_checksum(tensor), baseline.checksum))
                self._baselines[name] = baseline._replace(version=_version(tensor))

    def _compare_gathered(self, places: list[tuple[nn.Module, str, str]], rank: int, *call: object) -> None:
        for owner, attribute, name in places:
            gathered, is_frozen = getattr(owner, attribute), name in self._model.frozen
            if hasattr(gathered, "to_local") or name in self._exempt:  # an inner unit's parameter is sharded again
                continue
            if is_frozen and gathered.requires_grad:
                raise ModelChangedError(_unfrozen_message([name]))
            if is_frozen or name in self._unused:
                sharded = (self._model.frozen if is_frozen else self._model.trained)[name]
                own, first = _local(sharded), rank * -(-len(gathered) // sharded.device_mesh.size())  # type: ignore[attr-defined]
                self._flag(name, _differs(_bytes(gathered.detach()[first : first + len(own)]), _bytes(own)))

    def _warn_of_lost_writes(self, written: set[str]) -> None:
        """A write is kept only if the parameter is a view of the flat weights, and those weights are sent."""
        lost = [
            name
            for (name, own), view in zip(self._model.trained.items(), self._model.parameters, strict=True)
            if name in written and not (self._sends_weights and _local(own).data_ptr() == view.data_ptr())
        ]
        if names := self._not_yet_warned_of(lost):
            log.warning(
                "the Task writes to %s outside the optimizer, and this run keeps only the optimizer's changes. "
                "Make the change in the Task's optimizer, as with register_step_post_hook",
                first_few(names),
            )

    def _flag(self, name: str, differs: Tensor) -> None:
        differs = differs.to(self._model.device)
        self._written[name] = self._written[name] | differs if name in self._written else differs

    def _not_yet_warned_of(self, names: list[str]) -> list[str]:
        names = [name for name in names if name not in self._warned_of]
        self._warned_of.update(names)
        return names


def _unfrozen_message(names: list[str]) -> str:
    return (
        f"the Task set requires_grad on {first_few(names)} during training, but swarm trains only what requires a "
        "gradient when Task.model returns. Leave it trainable there, and freeze it in Task.before_lease until it is due"
    )


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else int(tensor._version)


def _local(tensor: Tensor) -> Tensor:
    """Under FSDP, this rank's rows."""
    own: Tensor = tensor.to_local() if hasattr(tensor, "to_local") else tensor
    return own.detach()


def _bytes(values: Tensor) -> Tensor:
    """Bits are compared, so that a NaN equals itself."""
    flat = values.reshape(-1)
    return (flat if flat.stride() == (1,) else flat.clone(memory_format=torch.contiguous_format)).view(torch.uint8)


def _sample(tensor: Tensor) -> Tensor:
    values = _local(tensor).reshape(-1)
    stride = len(values) // _SAMPLE_VALUES | 1  # odd, so that it does not stay in one column
    return _bytes(values[::stride].clone(memory_format=torch.contiguous_format))


def _checksum(tensor: Tensor) -> Tensor:
    """Computed in one pass on the tensor's own device, with int64 sums that wrap around."""
    data = _bytes(_local(tensor))
    data = data.clone() if data.storage_offset() % 8 else data
    end = len(data) // _ROW_BYTES * _ROW_BYTES
    rows = data[:end].view(torch.int64).view(-1, _ROW_BYTES // 8).sum(1)
    parts = torch.cat([rows, data[end:].long()])
    return (parts * torch.arange(1, 2 * len(parts) + 1, 2, device=data.device)).sum()


def _differs(now: Tensor, before: Tensor) -> Tensor:
    return (now != before.to(now.device)).any() if now.shape == before.shape else torch.tensor(True)
