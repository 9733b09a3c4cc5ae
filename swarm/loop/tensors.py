"""The tensors of a user's model: which of them travel, and whether they are the run's."""

import logging
from functools import cached_property

import msgspec
import torch
from torch import Tensor, nn

from swarm.bus.messages import LoopSpec, Manifest, Model, ModelOffer, Plan, TensorSpec
from swarm.errors import UsageError, first_few
from swarm.sync import serialize
from swarm.sync.base_digests import base_difference, base_digests
from swarm.sync.flat import change_of_form, check_carriable, form_of, plain_name

log = logging.getLogger(__name__)

_MAX_FROZEN_BYTES = 256 * 2**20  # in fp32. More frozen parameters are a base model, as any under PEFT adapters are.
_SAMPLED_VALUES = 64  # of each tensor


class ModelTensors:
    """Named as in the plain model's `state_dict`, and tied ones under their first name."""

    def __init__(self, model: nn.Module) -> None:
        _refuse_sharding(model)
        self.module = module = _unwrapped(model)
        paths = {id(each): path for path, each in (*module.named_parameters(), *module.named_buffers())}
        # The state dict may have other entries too, such as a quantized base's scales.
        named = {plain_name(k): v for k, v in module.state_dict(keep_vars=True).items() if id(v) in paths}
        check_carriable(named)
        if on_meta := [name for name, each in named.items() if each.is_meta]:
            raise UsageError(f"{first_few(on_meta)} have no values, being on the meta device: load the whole model")
        first_names = {id(each): name for name, each in reversed(named.items())}
        unique = {name: each for name, each in named.items() if first_names[id(each)] == name}
        parameters = {name: each for name, each in unique.items() if isinstance(each, nn.Parameter)}
        self.trained: dict[str, Tensor] = {name: each for name, each in parameters.items() if each.requires_grad}
        if not sum(each.numel() for each in self.trained.values()):
            raise UsageError("the model has nothing to train: no parameter requires a gradient")
        self._untrained: dict[str, Tensor] = {name: p for name, p in parameters.items() if not p.requires_grad}
        has_adapters = any(hasattr(each, "peft_config") for each in module.modules())
        has_base = has_adapters or 4 * sum(each.numel() for each in self._untrained.values()) > _MAX_FROZEN_BYTES
        self.frozen, self._base = ({}, self._untrained) if has_base else (self._untrained, {})
        self._buffer_paths = {name: paths[id(each)] for name, each in unique.items() if name not in parameters}
        self._forms = {name: form_of(unique[name]) for name in (*self.trained, *self._buffer_paths)}
        further = {name: first_names[id(each)] for name, each in named.items() if name not in unique}
        self._tied = {name: first for name, first in further.items() if first not in self._base}
        self._frozen_sample: dict[str, Tensor] = {}
        self.check_trainable()

    @property
    def device(self) -> torch.device:
        return next(iter(self.trained.values())).device

    def buffers(self) -> dict[str, Tensor]:
        """Looked up afresh, since a module may replace a buffer rather than write to it."""
        found = {name: self.module.get_buffer(path) for name, path in self._buffer_paths.items()}
        self._check_forms(found)
        return {name: each.detach() for name, each in found.items()}

    def offer(self) -> tuple[Model, bytes]:
        """The message with which the first worker brings the model."""
        described = msgspec.msgpack.encode(ModelOffer(self._manifest(), LoopSpec(self._tied, self._base_digests)))
        return Model(len(described)), described + serialize.dump(self.trained | self.frozen | self.buffers())

    def check_same(self, plan: Plan) -> None:
        """Floating-point dtypes may differ from the run's, so that one site can train in bf16 and another in fp32."""
        assert plan.loop is not None
        floats = {spec.name: spec.dtype for spec in plan.manifest.tensors if _is_float(spec)}
        ours = tuple(
            msgspec.structs.replace(spec, dtype=floats.get(spec.name, spec.dtype)) if _is_float(spec) else spec
            for spec in self._manifest().tensors
        )
        difference = Manifest(ours, 0).difference(plan.manifest)
        if difference := difference or base_difference(self._base_digests, plan.loop.base):
            raise UsageError(f"this model is not the run's: {difference}")

    def check_trainable(self) -> None:
        """The model may train fewer parameters than when it joined, but no others."""
        known = set(map(id, self.trained.values()))
        if others := [name for name, p in self.module.named_parameters() if p.requires_grad and id(p) not in known]:
            _refuse_sharding(self.module)
            raise UsageError(
                f"the model trains {first_few(others)}, which swarm would not synchronise: a parameter must be in "
                "the model's state_dict and require a gradient when you call swarm.join. You may freeze it after that "
                "call, and unfreeze it later"
            )
        self._check_forms(self.trained)

    def sample_of_trained(self) -> Tensor:
        return torch.cat([_sample(each) for each in self.trained.values()])

    def remember_frozen(self) -> None:
        self._frozen_sample = {name: _sample(each) for name, each in self._untrained.items()}

    def warn_if_frozen_changed(self) -> None:
        samples = self._frozen_sample.items()
        if changed := [
            name for name, old in samples if not _sample(self._untrained[name]).allclose(old, equal_nan=True)
        ]:
            self._frozen_sample = {}
            log.warning(
                "the frozen %s changed, as a moving average does. Such changes stay on this worker, and are not in "
                "the run's final model; keep the values in buffers to have them averaged and saved",
                first_few(changed),
            )

    @cached_property
    def _base_digests(self) -> dict[str, str]:
        return base_digests(self._base, self._base)

    def _manifest(self) -> Manifest:
        specs = (
            *(TensorSpec(name, "trained", *form_of(each)) for name, each in self.trained.items()),
            *(TensorSpec(name, "frozen", *form_of(each)) for name, each in self.frozen.items()),
            *(TensorSpec(name, "buffer", *form_of(each)) for name, each in self.buffers().items()),
        )
        return Manifest(specs, samples=0)

    def _check_forms(self, tensors: dict[str, Tensor]) -> None:
        for name, tensor in tensors.items():
            if change := change_of_form(name, self._forms[name], tensor):
                raise UsageError(change)


def _unwrapped(model: nn.Module) -> nn.Module:
    """Without the wrappers of DDP and torch.compile, which add a prefix to each name."""
    while True:
        if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
            model = model.module
        elif isinstance(inner := model._modules.get("_orig_mod"), nn.Module):
            model = inner
        else:
            return model


def _refuse_sharding(model: nn.Module) -> None:
    """By the names of classes, so that neither DeepSpeed nor FSDP has to be imported."""
    classes = {kind for each in (*model.modules(), *model.parameters()) for kind in type(each).__mro__}
    is_zero = any(hasattr(each, "ds_id") or hasattr(each, "_hp_mapping") for each in model.parameters())
    if is_zero or any(kind.__module__.partition(".")[0] == "deepspeed" for kind in classes):
        raise UsageError(
            "swarm.join does not work with DeepSpeed, whose own master weights would overwrite the run's updates: "
            "use DDP, or train the model as a swarm.Task with --parallel fsdp"
        )
    if {kind.__name__ for kind in classes} & {"DTensor", "FSDPModule", "FullyShardedDataParallel"}:
        raise UsageError(
            "swarm.join does not work with a model that FSDP or tensor parallelism has sharded: "
            "use DDP, or train the model as a swarm.Task with --parallel fsdp"
        )


def _is_float(spec: TensorSpec) -> bool:
    return "float" in spec.dtype


def _sample(tensor: Tensor) -> Tensor:
    values = tensor.data.reshape(-1)
    return values[:: 1 + len(values) // _SAMPLED_VALUES].to("cpu", torch.float32, copy=True)
