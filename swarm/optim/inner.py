"""The inner optimizers, which step on gradients: each worker's in delta mode, the coordinator's in gradient mode."""

import logging
from collections.abc import Callable, Collection, Mapping
from typing import Any, Protocol

import numpy as np
import torch
from msgspec import Struct
from torch import Tensor, nn
from torch.optim.adamw import adamw
from torch.optim.sgd import sgd

from swarm.bus.messages import OptimizerSettings
from swarm.errors import first_few
from swarm.optim import schedule
from swarm.optim.gradient import OffloadedVector, StepGradient, StochasticRounder, chunks
from swarm.optim.placement import Shapes, TensorPart
from swarm.optim.soap import Soap
from swarm.options import Options
from swarm.packages import gc_paused
from swarm.sync.flat import FlatModel, FlatWeights

log = logging.getLogger(__name__)

# Builds a user's optimizers on all trained parameters. It has checked that none of them holds any other tensor.
OptimizerFactory = Callable[[list[nn.Parameter]], list[torch.optim.Optimizer]]

_OWNER = "swarm_optimizer"  # in a parameter's state, if there are several optimizers: the number of the one that has it
_MOMENTS = {"AdamW": ("exp_avg", "exp_avg_sq"), "SGD": ("momentum_buffer",), "Muon": ("momentum_buffer",)}  # by class


class StepArgs(Struct, frozen=True):
    """What an optimizer step needs besides tensors. It is the same on every rank."""

    step: int = 0  # of the run, for the learning rate schedule
    lr_scale: float = 1.0
    loss: float | None = None
    factors: dict[str, dict[str, float]] = {}  # of an outer step, by tensor


class Optimizer(Protocol):
    """An optimizer of named tensors, which may be one rank's parts of the model's."""

    @property
    def kind(self) -> str:
        """Its name in checkpoints. State is restored only into an optimizer of the same kind."""

    def step(self, gradients: Mapping[str, Tensor], args: StepArgs) -> None:
        """`gradients` has only the tensors that were used, and may be overwritten."""

    def state(self) -> dict[str, Any]: ...

    def load(self, state: dict[str, Any]) -> None:
        """It may keep the tensors rather than copy them."""


class TorchOptimizer:
    """torch optimizers of disjoint parameters, as one. The run's schedule scales each group's own learning rate."""

    def __init__(
        self,
        optimizers: list[torch.optim.Optimizer],
        parameters: Mapping[str, nn.Parameter],
        settings: OptimizerSettings,
    ) -> None:
        self._torch, self._parameters, self._settings = optimizers, parameters, settings
        self.kind = "+".join(type(each).__name__ for each in optimizers)
        self._names = [parameter_names(each, parameters) for each in optimizers]
        self._note_groups()

    def step(self, gradients: Mapping[str, Tensor], args: StepArgs) -> None:
        for name, parameter in self._parameters.items():
            parameter.grad = gradients.get(name)
        for optimizer, peak_lrs in zip(self._torch, self._peak_lrs, strict=True):
            for group, peak in zip(optimizer.param_groups, peak_lrs, strict=True):
                group["lr"] = peak * schedule.factor(self._settings, args.step) * args.lr_scale
            optimizer.step()
        for parameter in self._parameters.values():
            parameter.grad = None

    def state(self) -> dict[str, Any]:
        """The state by parameter name. Hyperparameters are left out, so that a resume may change them."""
        has_several, tensors, groups = len(self._torch) > 1, {}, []
        for number, optimizer in enumerate(self._torch):
            for index, state in optimizer.state_dict()["state"].items():
                tensors[self._names[number][index]] = state | {_OWNER: number} if has_several else state
            groups.append(list(map(_own_changes, optimizer.param_groups, self._first_groups[number])))
        return {"tensors": tensors, "groups": groups if has_several else groups[0]}

    def load(self, state: dict[str, Any]) -> None:
        groups = state["groups"] if len(self._torch) > 1 else [state["groups"]]
        for number, optimizer in enumerate(self._torch):
            tensors = self._stored_for(number, state["tensors"])
            optimizer.load_state_dict({"state": tensors, "param_groups": optimizer.state_dict()["param_groups"]})
            # Loading copies the hyperparameters, and `state` would take the copies for changes.
            for group, first, changed in zip(
                optimizer.param_groups, self._first_groups[number], groups[number], strict=False
            ):
                group.update(first | changed)

    def _note_groups(self) -> None:
        """As they were made, before any step."""
        self._peak_lrs = [[float(group["lr"]) for group in each.param_groups] for each in self._torch]
        self._first_groups = [[dict(group) for group in each.param_groups] for each in self._torch]

    def _stored_for(self, number: int, stored: Mapping[str, dict[str, Any]]) -> dict[int, dict[str, Any]]:
        """One optimizer's part of the stored state, by its own indices."""
        tensors, moved = {}, []
        for index, name in enumerate(self._names[number]):
            if name in stored and stored[name].get(_OWNER, number) != number:
                moved.append(name)
            elif name in stored:
                tensors[index] = {key: value for key, value in stored[name].items() if key != _OWNER}
        if moved:
            kind = type(self._torch[number]).__name__
            log.warning("%s had another optimizer before, so %s starts afresh there", first_few(moved), kind)
        return tensors


def _own_changes(group: dict[str, Any], first: dict[str, Any]) -> dict[str, Any]:
    """What the optimizer itself has written to a group."""
    return {key: value for key, value in group.items() if key not in ("params", "lr") and value is not first.get(key)}


class InnerOptimizer(TorchOptimizer):
    def __init__(self, custom: OptimizerFactory | None, model: FlatWeights, settings: OptimizerSettings) -> None:
        shapes, weights = {name: tuple(each.shape) for name, each in model.trained.items()}, model.views(model.weights)
        parts = {  # under FSDP, a rank has only some rows. Only their number matters for a new optimizer's state
            name: TensorPart(shape, 0, () if weights[name].shape == shape else ((0, len(weights[name])),))
            for name, shape in shapes.items()
        }
        super().__init__(*build_on_parts(custom, shapes, parts, weights, settings), settings)
        self._model, self._is_built_in = model, custom is None
        self._is_fused = custom is None and settings.optimizer == "adamw"
        for optimizer in () if custom else self._torch:
            _allocate_state(optimizer)

    def local_step(self, grad: StepGradient, step: int, lr_scale: float = 1.0) -> None:
        """Step the tensors that were used. An fp32 sum on the device is turned into the clipped mean in place."""
        if grad.must_skip(self._is_fused):
            return
        if self._is_fused:
            self._torch[0].found_inf = grad.found_inf()  # type: ignore[attr-defined]  # as GradScaler does
        self.step(clipped_gradients(grad, self._model, self._settings.clip_norm), StepArgs(step, lr_scale))

    def retune(self, settings: OptimizerSettings) -> None:
        """Keep the state, and take these hyperparameters. A user's optimizer takes only the schedule and clipping."""
        self._settings = settings
        if self._is_built_in:
            for optimizer, fresh in zip(self._torch, built_in_optimizers(self._parameters, settings), strict=True):
                for group, given in zip(optimizer.param_groups, fresh.param_groups, strict=True):
                    group.update(given, params=group["params"])
            self._note_groups()


def _allocate_state(built_in: torch.optim.Optimizer) -> None:
    """As its first step would. A worker so learns at once whether the state fits, and how much memory is left."""
    if isinstance(built_in, Soap):
        built_in.allocate_state()
        return
    for parameter in parameters_of(built_in) if built_in.defaults.get("momentum", True) else ():
        state = built_in.state[parameter]
        if isinstance(built_in, torch.optim.AdamW):
            state["step"] = parameter.new_zeros(())
        state.update({key: torch.zeros_like(parameter) for key in _MOMENTS[type(built_in).__name__]})


def _elementwise_kind(settings: OptimizerSettings) -> str:
    return "SGD" if settings.optimizer == "sgd" else "AdamW"


def parameters_of(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def parameter_names(optimizer: torch.optim.Optimizer, parameters: Mapping[str, nn.Parameter]) -> list[str]:
    """The names of the optimizer's parameters, in its own order."""
    names = {id(parameter): name for name, parameter in parameters.items()}
    return [names[id(parameter)] for parameter in parameters_of(optimizer)]


def drop_parameters(optimizer: torch.optim.Optimizer, ids: Collection[int]) -> None:
    """Take these parameters out of the optimizer. A group that is left empty stays, so that all ranks have the same."""
    for parameter in (each for each in parameters_of(optimizer) if id(each) in ids):
        optimizer.state.pop(parameter, None)
    for group in optimizer.param_groups:
        kept = [index for index, parameter in enumerate(group["params"]) if id(parameter) not in ids]
        for key in {"params", "param_names"} & group.keys():
            group[key] = [group[key][index] for index in kept]


def clipped_gradients(grad: StepGradient, model: FlatWeights, clip_norm: float) -> dict[str, Tensor]:
    """The clipped mean gradient of each tensor that was used."""
    gradient, scale = grad.sum.read(slice(None)), grad.scale(clip_norm)
    if not (scale.is_cpu and scale == 1):
        gradient.mul_(scale)
    views = model.views(gradient).items()
    return {name: view for (name, view), is_used in zip(views, grad.used, strict=True) if is_used}


def build(
    custom: OptimizerFactory | None, parameters: Mapping[str, nn.Parameter], settings: OptimizerSettings
) -> list[torch.optim.Optimizer]:
    with gc_paused():  # the first optimizer imports torch's compiler
        return custom(list(parameters.values())) if custom else built_in_optimizers(parameters, settings)


def build_on_parts(
    custom: OptimizerFactory | None,
    shapes: Shapes,
    parts: Mapping[str, TensorPart],
    weights: Mapping[str, Tensor],
    settings: OptimizerSettings,
) -> tuple[list[torch.optim.Optimizer], dict[str, nn.Parameter]]:
    """The optimizers of `weights`, which are these `parts` of the tensors in `shapes`, and their parameters.

    A user's optimizer may group parameters by position or shape, so it is built on all in full, and then narrowed.
    """
    parameters = {}
    for name, shape in shapes.items():
        own = weights.get(name, torch.zeros(()))
        parameters[name] = nn.Parameter(own if own.shape == shape else own.new_zeros(()).expand(shape))
    optimizers = build(custom, parameters, settings)
    for optimizer in optimizers:
        drop_parameters(optimizer, {id(parameter) for name, parameter in parameters.items() if name not in weights})
        for name, part in parts.items():
            if part.intervals and (initial := optimizer.state.get(parameters[name])):  # Adagrad's constructor makes it
                initial.update({key: _slice(value, part) for key, value in initial.items()})
    for name, own in weights.items():
        parameters[name].data = own
    return optimizers, {name: parameters[name] for name in weights}


def _slice(value: object, part: TensorPart) -> object:
    return part.take(value).clone() if isinstance(value, Tensor) and value.dim() else value


def built_in_optimizers(
    parameters: Mapping[str, nn.Parameter], settings: OptimizerSettings
) -> list[torch.optim.Optimizer]:
    """One of `settings.matrices`, if there are any, and one of the other parameters."""
    rest = _elementwise_optimizer(
        [each for name, each in parameters.items() if name not in settings.matrices], settings
    )
    return [_matrix_optimizer(parameters, settings), rest] if settings.matrices else [rest]


def _matrix_optimizer(parameters: Mapping[str, nn.Parameter], settings: OptimizerSettings) -> torch.optim.Optimizer:
    lr, decay, axes = settings.lr, settings.weight_decay, settings.matrices
    if settings.optimizer == "muon":
        matrices = [parameters[name] for name in axes]
        return torch.optim.Muon(matrices, lr, decay, momentum=settings.beta1, adjust_lr_fn="match_rms_adamw")
    groups = [
        {"params": [parameters[name] for name in axes if axes[name] == axis], "input_axis": axis} for axis in (0, 1)
    ]
    return Soap(groups, lr, (settings.beta1, settings.beta2), settings.eps, decay)


def _elementwise_optimizer(parameters: list[nn.Parameter], settings: OptimizerSettings) -> torch.optim.Optimizer:
    groups = [
        {"params": [p for p in parameters if p.dim() >= 2], "weight_decay": settings.weight_decay},
        {"params": [p for p in parameters if p.dim() < 2], "weight_decay": 0.0},
    ]
    if settings.optimizer == "sgd":
        return torch.optim.SGD(groups, lr=settings.lr, momentum=settings.beta1)
    betas = (settings.beta1, settings.beta2)
    return torch.optim.AdamW(groups, lr=settings.lr, betas=betas, eps=settings.eps, fused=True)


class LowMemoryOptimizer:
    """AdamW and SGD for a worker that keeps its gradient or their moments in bf16 or in host memory.

    torch's fused kernels do the arithmetic, in fp32 and on one chunk at a time, so no full fp32 copy is ever made.
    """

    def __init__(
        self, model: FlatModel, settings: OptimizerSettings, options: Options, rounder: StochasticRounder
    ) -> None:
        self._model, self._rng = model, rounder.generator
        dtypes = (options.moment1_dtype, options.moment2_dtype)[: len(_MOMENTS[_elementwise_kind(settings)])]
        on_host = "optimizer" in options.offload
        self._moments = [
            OffloadedVector.zeros(model.layout.size, model.device, each, rounder, on_host) for each in dtypes
        ]
        self._steps = torch.zeros(len(model.parameters), device=model.device)
        self.retune(settings)

    def retune(self, settings: OptimizerSettings) -> None:
        """Keep the state, and take these hyperparameters."""
        self._settings = settings
        self._hyper: dict[str, Any]
        if settings.optimizer == "sgd":
            self._hyper = {"momentum": settings.beta1, "dampening": 0.0, "nesterov": False}
        else:
            self._hyper = {"beta1": settings.beta1, "beta2": settings.beta2, "eps": settings.eps, "amsgrad": False}
        self._hyper |= {"maximize": False, "fused": True}

    @staticmethod
    def is_needed(options: Options) -> bool:
        dtypes = {options.gradient_dtype, options.moment1_dtype, options.moment2_dtype}
        return dtypes != {"fp32"} or bool({"optimizer", "gradients"} & {*options.offload})

    @torch.no_grad()
    def local_step(self, grad: StepGradient, step: int, lr_scale: float = 1.0) -> None:
        if grad.must_skip(is_fused=True):
            return
        settings, model = self._settings, self._model
        scale, found_inf = grad.scale(settings.clip_norm), grad.found_inf()
        lr = schedule.lr_at(settings, step) * lr_scale
        for chunk in chunks(model.layout, np.flatnonzero(grad.used).tolist(), model.device):
            moments, first = [each.read(chunk.span) for each in self._moments], chunk.parts[0][0]
            vectors = model.weights[chunk.span], grad.sum.read(chunk.span).mul_(scale), *moments
            # A copy, since the kernel would count a step for every chunk of a large tensor.
            steps = self._steps[first : chunk.parts[-1][0] + 1].clone()
            by_decay: dict[float, list[list[Tensor]]] = {}
            for (index, _), *tensors in zip(chunk.parts, *map(chunk.split, vectors), strict=True):
                decay = settings.weight_decay if model.parameters[index].dim() >= 2 else 0.0
                by_decay.setdefault(decay, []).append([steps[index - first], *tensors])
            for decay, rows in by_decay.items():
                counts, weights, gradients, *averages = (list[Any](column) for column in zip(*rows, strict=True))
                given: dict[str, Any] = self._hyper | {"lr": lr, "weight_decay": decay, "found_inf": found_inf}
                if settings.optimizer == "sgd":
                    sgd(weights, gradients, averages[0], **given)
                else:
                    adamw(weights, gradients, averages[0], averages[1], [], counts, **given)
            for stored, moment in zip(self._moments, moments, strict=True):
                stored.write(chunk.span, moment)
        for start, stop in np.flatnonzero(np.diff(grad.used, prepend=False, append=False)).reshape(-1, 2).tolist():
            self._steps[start:stop].add_(1 if found_inf is None else 1 - found_inf)  # for each run of used tensors

    @torch.no_grad()
    def take_over(self, other: "InnerOptimizer | LowMemoryOptimizer") -> None:
        """Go on from the state of a built-in optimizer of the same model, whose moments have the same dtypes."""
        if isinstance(other, LowMemoryOptimizer):
            self.load(other.state())
            return
        states = other.state()["tensors"]
        for index, name in enumerate(self._model.trained):
            for stored, key in zip(self._moments, _MOMENTS[_elementwise_kind(self._settings)], strict=True):
                if key in states.get(name, ()):
                    stored.write(self._model.layout.span(index), states[name][key].reshape(-1))
            if "step" in states.get(name, ()):
                self._steps[index] = states[name]["step"]

    def state(self) -> dict[str, Any]:
        """The rounding's generator is included, so that steps after `load` are bit-identical."""
        moments = [each.whole(each.values.dtype) for each in self._moments]
        return {"moments": moments, "steps": self._steps, "rng": self._rng.get_state()}

    def load(self, state: dict[str, Any]) -> None:
        for stored, values in zip(self._moments, state["moments"], strict=True):
            if isinstance(stored.values, Tensor):
                stored.values.copy_(values)
            else:
                stored.values.write(0, values)
        self._steps.copy_(state["steps"])
        self._rng.set_state(state["rng"])
