"""A model's tensors as one flat fp32 vector of trained weights, plus frozen parameters and buffers."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from types import MappingProxyType

import torch
from torch import Tensor, nn

from swarm.bus.messages import TensorSpec
from swarm.codec.spec import Floats, Layout, aligned_zeros
from swarm.errors import ModelChangedError, UsageError
from swarm.sync.pinned import host_empty
from swarm.sync.serialize import host_copy, name_of

CPU = torch.device("cpu")

_INITIAL = "initial/"  # before a tensor's name, for its copy from step 0

Form = tuple[tuple[int, ...], str]  # a shape and a dtype


class FlatWeights:
    """Named tensors without a module, which is all that the coordinator knows of a model.

    `weights` holds the trained values. Contiguous fp32 parameters become views of it, and `push` copies it into the
    others (bf16, channels_last).
    """

    _built_as: Mapping[str, torch.dtype] = MappingProxyType({})  # the original dtypes of frozen matrices that were cast
    _staging: Tensor | None = None
    initial: Mapping[str, Tensor] = MappingProxyType({})  # see `keep_initial`

    def __init__(self, tensors: Mapping[str, Tensor], device: torch.device = CPU) -> None:
        """`tensors` is as `state_dict(keep_vars=True)` gives it: whatever is not an nn.Parameter is a buffer."""
        self.device = device
        first_names: dict[int, str] = {}
        self.aliases = {name: first_names.setdefault(id(tensor), name) for name, tensor in tensors.items()}
        parameters = {name: p for name in first_names.values() if isinstance(p := tensors[name], nn.Parameter)}
        self.trained: dict[str, Tensor] = {name: p for name, p in parameters.items() if p.requires_grad}
        self.frozen: dict[str, Tensor] = {name: p for name, p in parameters.items() if not p.requires_grad}
        self._buffer_names = [name for name in first_names.values() if name not in parameters]
        self._buffers = {name: tensors[name].detach() for name in self._buffer_names}
        self._lay_out([p.shape for p in self.trained.values()])
        if not self.layout.size:
            raise UsageError("the model has nothing to train: no parameter requires a gradient")
        with torch.no_grad():
            for own, view in zip(self.trained.values(), self.parameters, strict=True):
                view.copy_(own)
                if own.dtype == torch.float32 and own.is_contiguous():
                    own.data = view.data

    def _lay_out(self, shapes: list[torch.Size]) -> None:
        self._shapes = dict(zip(self.trained, shapes, strict=True))
        self.layout = Layout([shape.numel() for shape in shapes])
        self.weights = _allocate(self.layout.size, self.device)
        self.parameters = [nn.Parameter(view) for view in self.views(self.weights).values()]  # what optimizers get

    def views(self, flat: Tensor) -> dict[str, Tensor]:
        """Any vector of this layout, as tensors by name."""
        return {name: flat[self.layout.span(i)].view(shape) for i, (name, shape) in enumerate(self._shapes.items())}

    @torch.no_grad()
    def push(self) -> None:
        """Copy `weights` into the parameters that are not views of it. Call it after any change to `weights`."""
        for own, view in zip(self.trained.values(), self.parameters, strict=True):
            if own.data_ptr() != view.data_ptr():
                own.copy_(view)

    @contextmanager
    def editing(self) -> Iterator[Floats]:
        """The weights in host memory, where the codec works, to be changed in place."""
        host = self.on_host(self.weights)
        yield host.numpy()
        if host is not self.weights:
            self.weights.copy_(host)
        self.push()

    def on_host(self, flat: Tensor) -> Tensor:
        """Any vector of this layout, or a copy of it that is valid until the next call."""
        if not flat.is_cuda:
            return flat.cpu()
        if self._staging is None:  # kept, since a new allocation of this size would be paged in again every round
            self._staging = host_empty(self.layout.size, torch.float32, flat.device)
        return self._staging.copy_(flat)

    def buffers(self) -> dict[str, Tensor]:
        return dict(self._buffers)

    @torch.no_grad()
    def set_buffers(self, values: Mapping[str, Tensor]) -> None:
        for name, buffer in self.buffers().items():
            buffer.copy_(values[name])

    def keep_initial(self) -> None:
        """Copies the trained tensors and the buffers as they are now, for a loss that stays close to them.

        The copies are stored and sent with the frozen parameters, so a resume and a late worker have the same ones.
        """
        self.initial = host_copy(self.views(self.weights) | self.buffers())

    def constants(self) -> dict[str, Tensor]:
        """All that never changes, in the order of `specs`."""
        return self.frozen | {_INITIAL + name: tensor for name, tensor in self.initial.items()}

    def specs(self) -> tuple[TensorSpec, ...]:
        return (
            *(TensorSpec(name, "trained", *form_of(tensor)) for name, tensor in self.trained.items()),
            *(TensorSpec(name, "frozen", *form_of(p, self._built_as.get(name))) for name, p in self.frozen.items()),
            *(TensorSpec(name, "buffer", *form_of(tensor)) for name, tensor in self.buffers().items()),
            *(TensorSpec(_INITIAL + name, "initial", *form_of(tensor)) for name, tensor in self.initial.items()),
        )

    def state(self) -> dict[str, Tensor]:
        """Every tensor, not copied, and tied ones only once. The trained ones are in fp32."""
        return self.views(self.weights) | {name: p.detach() for name, p in self.frozen.items()} | self.buffers()

    def state_dict(self, replaced: Mapping[str, Tensor] | None = None) -> dict[str, Tensor]:
        """What the plain model's `load_state_dict` takes: all its names, in its dtypes, with `replaced` values."""
        state = self.state() | dict(replaced or {})
        state |= {name: state[name].to(p.dtype) for name, p in self.trained.items()}
        return {name: state[first] if name == first else state[first].clone() for name, first in self.aliases.items()}

    @torch.no_grad()
    def load(self, tensors: Mapping[str, Tensor], source: object) -> None:
        """`tensors` must have each of the model's, under at least one of its names and in its shape, and no other."""
        for name, copy in self.initial.items():
            copy.copy_(tensors[_INITIAL + name])
        tensors = {plain_name(name): tensors[name] for name in tensors if not name.startswith(_INITIAL)}
        state = self.state()
        given = {self.aliases[name]: tensor for name, tensor in tensors.items() if name in self.aliases}
        problems = [f"{name} is not in the model" for name in tensors if name not in self.aliases]
        problems += [f"{name} is missing" for name in state if name not in given]
        for name, first in self.aliases.items():
            if name in tensors and tensors[name].shape != state[first].shape:
                problems.append(f"{name} is {tuple(tensors[name].shape)}, the model's is {tuple(state[first].shape)}")
            elif name in tensors and tensors[name] is not given[first] and not tensors[name].equal(given[first]):
                problems.append(f"{name} differs from a tensor that it is tied to")
        problems += [
            f"{name} is not finite" for name in self.trained if name in given and not given[name].isfinite().all()
        ]
        if problems:
            more = f"; and {len(problems) - 3} more" if len(problems) > 3 else ""
            raise UsageError(f"{source} does not fit the model: {'; '.join(problems[:3])}{more}")
        for name, tensor in state.items():
            tensor.copy_(given[name])
        self.push()


class FlatModel(FlatWeights):
    """The tensors of a module that somebody else built, and that may run between any two calls."""

    _buffer_forms: Mapping[str, Form] = MappingProxyType({})  # as built; a sharded model has none to check

    def __init__(
        self, module: nn.Module, device: torch.device = CPU, frozen_matrices: torch.dtype | None = None
    ) -> None:
        """If the module will only run under autocast, give that dtype as `frozen_matrices` to store those in it."""
        self._built_as = _cast_frozen_matrices(module, frozen_matrices) if frozen_matrices else {}
        super().__init__(named_tensors(module), device)  # first, or the device would hold the trained weights twice
        self.module = module.to(device)
        self._buffer_forms = {name: form_of(self._buffers.pop(name)) for name in self._buffer_names}

    def buffers(self) -> dict[str, Tensor]:
        """Looked up afresh, since a module may replace a buffer rather than write to it."""
        tensors = named_tensors(self.module) if self._buffer_names else {}
        for name, form in self._buffer_forms.items():
            if found := change_of_form(name, form, tensors.get(name)):
                raise ModelChangedError(found)
        return {name: tensors[name].detach() for name in self._buffer_names}


class AdapterModel(FlatModel):
    """Only the trained tensors of a module. Its base model stays wherever it was put, if only on the meta device."""

    def __init__(self, module: nn.Module, device: torch.device = CPU) -> None:
        FlatWeights.__init__(self, {name: p for name, p in named_tensors(module).items() if p.requires_grad}, device)
        self.module = module


def named_tensors(module: nn.Module) -> dict[str, Tensor]:
    tensors = {plain_name(name): value for name, value in module.state_dict(keep_vars=True).items()}
    check_carriable(tensors)
    return tensors


def check_carriable(tensors: Mapping[str, object]) -> None:
    for name, value in tensors.items():
        if not isinstance(value, Tensor) or value.is_complex() or value.layout != torch.strided:
            raise UsageError(f"the model's {name} is not a dense tensor of real numbers, so swarm cannot carry it")
        if nn.parameter.is_lazy(value):
            raise UsageError(f"the model's {name} is lazy: run a batch through the model where you build it")


def form_of(tensor: Tensor, dtype: torch.dtype | None = None) -> Form:
    return tuple(tensor.shape), name_of(dtype or tensor.dtype)


def change_of_form(name: str, built: Form, tensor: Tensor | None) -> str | None:
    """A message if the model's tensor is no longer in the form that it was built in."""
    if tensor is None:
        return f"the model lost {name} as it ran, and swarm needs a fixed set of tensors: build the model without it"
    if (now := form_of(tensor)) == built:
        return None
    way_out = (
        "give it its final shape and dtype where you build the model"
        if isinstance(tensor, nn.Parameter)
        else "run a batch through the model where you build it, or if it is only a cache, give it persistent=False"
    )
    return (
        f"the model's {name} changed from {built[0]} {built[1]} to {now[0]} {now[1]} as it ran, "
        f"and swarm needs a fixed shape and dtype: {way_out}"
    )


def _cast_frozen_matrices(module: nn.Module, dtype: torch.dtype) -> dict[str, torch.dtype]:
    """Casts the frozen matrices that only linear layers use. Returns the dtypes that they had."""
    others = [each for each in module.modules() if type(each).__name__ not in ("Linear", "Conv1D")]
    spared = {id(parameter) for each in others for parameter in each.parameters(recurse=False)}
    before = {}
    for name, parameter in module.named_parameters():
        if not parameter.requires_grad and parameter.dim() == 2 and id(parameter) not in spared:
            before[plain_name(name)], parameter.data = parameter.dtype, parameter.data.to(dtype)
    return before


def _allocate(size: int, device: torch.device) -> Tensor:
    if device.type != "cpu":
        return torch.empty(size, dtype=torch.float32, device=device)
    return torch.from_numpy(aligned_zeros(size))


def plain_name(name: str) -> str:
    return name.replace("_orig_mod.", "")  # torch.compile's wrapper
