"""How the sync client changes a model and its replica: one class for each `--mode`, and one for followers."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager, nullcontext
from typing import ClassVar, Literal, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from swarm.bus.messages import Commit, Contribution, LoopReport, Payload, Plan, Quantize, Stamp
from swarm.codec import Codec, CodecSpec, Layout
from swarm.codec.spec import Flags
from swarm.errors import NonFiniteError
from swarm.sync import serialize
from swarm.sync.flat import FlatModel, named_tensors
from swarm.sync.replica import Replica
from swarm.sync.weight_codec import DeviceWeightCodec, HostWeightCodec, open_weight_codec, warn_of_host_codec
from swarm.worker.state_machine import Encode

T = TypeVar("T")
Part = Literal["frozen", "weights", "buffers"]

_GRADIENT_RESIDUAL_KEPT = 0.9  # from one gradient to the next


class LocalModel:
    """The model that a worker trains, with hooks for a caller that keeps copies of it or times the exchange."""

    has_mirror = False  # whether the client keeps a copy of the replica on the model's GPU

    def __init__(self, model: FlatModel, offload: Collection[str] = (), quantize: Quantize = "none") -> None:
        self.model, self.offload = model, offload  # as in `--offload`: what is to be kept in host memory
        self.quantize = quantize

    def applying_commit(self) -> AbstractContextManager[None]:
        """Inside, the model's weights must hold every step taken so far, and the client changes them."""
        return nullcontext()

    def note_replaced(self, part: Part) -> None:
        """The client has overwritten this part of the model."""

    def suits(self, plan: Plan) -> bool:
        """Whether `retune` is enough for this plan of a restarted run, which has the same tensors, seed and mode."""
        return False

    def retune(self, plan: Plan) -> None:
        """Keep the optimizer's state, and go on with the plan's hyperparameters."""

    def micro_batch(self) -> int | None:
        """For the run's status. It is called from another thread."""


class LeaseSummary(NamedTuple):
    """What a contribution needs besides the model."""

    loss_count: int  # the tokens or samples that the loss is a mean over
    loss_sum: float
    used: Flags  # which trained tensors got a gradient
    gradient: Tensor | None = None  # in gradient mode, the flat mean
    loop: LoopReport | None = None
    decay_factor: float = 1.0  # multiplies the plan's residual decay


class WeightSync(ABC):
    """A worker's replica, and the weights that it trains."""

    overlaps: ClassVar[bool]  # whether the worker trains on while its contribution is under way
    _CODEC_READS: ClassVar[frozenset[str]]  # if one of these is offloaded, the codec runs on the host too

    def __init__(self, plan: Plan, local: LocalModel) -> None:
        self._plan, self.local = plan, local
        self.model = model = local.model
        self.replica = Replica(model.weights, model.buffers())
        self.first_stamp = Stamp(0, self.replica.digest())  # if the seed gave the run's weights, no snapshot is needed
        specs = plan.up_codec, plan.down_codec
        up, down = (Codec(CodecSpec.parse(spec), model.layout, threads=torch.get_num_threads()) for spec in specs)
        make_codec = HostWeightCodec if self._wants_host_codec() else open_weight_codec
        self._codec = make_codec(model, self.replica, up, down, plan.residual_decay)
        local.has_mirror = isinstance(self._codec, DeviceWeightCodec)
        self.buffers_need_reload = False
        self._set_aside: tuple[Tensor | None, dict[str, Tensor]] | None = None  # the own weights and buffers

    def put_replica_in_model(self) -> None:
        """For validation. The worker's own weights, which are ahead only in delta mode, wait in host memory."""
        if self._set_aside is None:
            with self.local.applying_commit():
                own = self.model.weights.to("cpu", copy=True) if self.overlaps else None
                self._set_aside = own, serialize.host_copy(self.model.buffers())
                self._overwrite_model(
                    None if own is None else torch.from_numpy(self.replica.values), self.replica.buffers
                )

    def put_own_weights_back(self) -> None:
        if self._set_aside is not None:
            with self.local.applying_commit():
                self._overwrite_model(*self._set_aside)
            self._set_aside = None

    def load_snapshot(self, payload: Payload) -> None:
        self._codec.load_snapshot(payload)
        self.reset(None)

    def reset(self, unanswered: Payload | None) -> None:
        """Undo all work but a contribution that is still unanswered."""
        self._on_either_codec(lambda: self._reset(unanswered))
        self.buffers_need_reload = True
        self.local.note_replaced("weights")

    def apply(self, commit: Commit, payload: memoryview, own_contribution: Payload | None) -> None:
        with self.local.applying_commit():
            self._on_either_codec(lambda: self._apply(payload, commit.split, own_contribution))
        self.buffers_need_reload = True

    def before_step(self) -> None:
        """The model gets the replica's buffers only now, since a finished lease may still have had to send its own."""
        if self.buffers_need_reload:
            self.model.set_buffers(self.replica.buffers)
            self.local.note_replaced("buffers")
        if self._wants_host_codec():  # the trainer may have come to need the mirror's memory
            self._drop_mirror()

    def encode(self, work: Encode, summary: LeaseSummary) -> tuple[Contribution, bytes]:
        encoded = self._on_either_codec(lambda: self._encode(summary))
        buffers = serialize.dump(self.replica.changed(self.model.buffers()))
        loss = summary.loss_sum / max(1, summary.loss_count)
        header = Contribution(
            work.lease, work.samples, summary.loss_count, loss, work.seconds, len(encoded), summary.loop
        )
        return header, b"".join((encoded, buffers))

    def _overwrite_model(self, weights: Tensor | None, buffers: dict[str, Tensor]) -> None:
        if weights is not None:
            self.model.weights.copy_(weights)
            self.model.push()
        self.model.set_buffers(buffers)
        self.local.note_replaced("buffers")

    def _wants_host_codec(self) -> bool:
        return not self._CODEC_READS.isdisjoint(self.local.offload)

    def _drop_mirror(self) -> None:
        if isinstance(self._codec, DeviceWeightCodec):
            self._codec, self.local.has_mirror = self._codec.on_host(), False

    def _on_either_codec(self, work: Callable[[], T]) -> T:
        """If the GPU has no room for the codec's buffers, the host's codec takes over for good."""
        if self._wants_host_codec():
            self._drop_mirror()
        try:
            return work()
        except torch.OutOfMemoryError as error:
            if not self.local.has_mirror:
                raise
            warn_of_host_codec(error)
            self._drop_mirror()
        return work()

    @abstractmethod
    def _reset(self, unanswered: Payload | None) -> None: ...

    @abstractmethod
    def _apply(self, commit: memoryview, split: int, own_contribution: Payload | None) -> None: ...

    @abstractmethod
    def _encode(self, summary: LeaseSummary) -> memoryview: ...


class DeltaSync(WeightSync):
    """Sends the weights minus the replica, as in DiLoCo. What top-k drops stays in the weights (error feedback)."""

    overlaps, _CODEC_READS = True, frozenset({"replica"})

    def _reset(self, unanswered: Payload | None) -> None:
        self._codec.reset_to_replica(unanswered)

    def _apply(self, commit: memoryview, split: int, own_contribution: Payload | None) -> None:
        self._codec.apply_commit(commit, split, own_contribution)

    def _encode(self, summary: LeaseSummary) -> memoryview:
        self._codec.decay = summary.decay_factor * self._plan.residual_decay
        return self._codec.encode_delta(summary.used)


class GradientSync(WeightSync):
    """Sends the gradient at the replica. What the codec drops is added to the next gradient (error feedback)."""

    overlaps, _CODEC_READS = False, frozenset({"replica", "gradients", "residuals"})

    def _reset(self, unanswered: Payload | None) -> None:
        self._codec.reset_to_replica()
        self._codec.clear_residual()

    def _apply(self, commit: memoryview, split: int, own_contribution: Payload | None) -> None:
        self._codec.apply_commit_and_reset(commit, split)

    def _encode(self, summary: LeaseSummary) -> memoryview:
        assert summary.gradient is not None
        try:
            return self._codec.encode_gradient(summary.gradient, summary.used, _GRADIENT_RESIDUAL_KEPT)
        except NonFiniteError:
            raise NonFiniteError("the gradient is not finite") from None


SYNCS: dict[str, type[WeightSync]] = {"delta": DeltaSync, "gradient": GradientSync}


class ReplicaSync:
    """A follower's replica, kept apart from the module, which may have other dtypes and which its user may change."""

    overlaps, first_stamp = False, None

    def __init__(self, plan: Plan, module: nn.Module) -> None:
        self._module, specs = module, plan.manifest.tensors
        self._trained = [spec for spec in specs if spec.role == "trained"]
        self._codec = Codec(CodecSpec.parse(plan.down_codec), Layout([math.prod(s.shape) for s in self._trained]))
        buffers = {s.name: torch.empty(s.shape, dtype=getattr(torch, s.dtype)) for s in specs if s.role == "buffer"}
        self.replica = Replica(torch.empty(self._codec.layout.size), buffers)
        self.load_snapshot = self.replica.load

    def apply(self, commit: Commit, payload: memoryview, own_contribution: Payload | None) -> None:
        self.replica.apply(self._codec, payload, commit.split)

    @torch.no_grad()
    def copy_to_module(self) -> None:
        tensors, values = named_tensors(self._module), torch.from_numpy(self.replica.values)
        for index, spec in enumerate(self._trained):
            tensors[spec.name].copy_(values[self._codec.layout.span(index)].view(spec.shape))
        for name, buffer in self.replica.buffers.items():
            tensors[name].copy_(buffer)
