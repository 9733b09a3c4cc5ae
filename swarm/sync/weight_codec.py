"""The codec's work on a worker's weights: in host memory, or on the GPU that holds them."""

import logging
from abc import ABC, abstractmethod

import numpy as np
import torch
from torch import Tensor

from swarm.bus.messages import Payload
from swarm.codec import Codec
from swarm.codec.cuda_driver import CudaError
from swarm.codec.spec import Flags
from swarm.errors import first_line
from swarm.sync.flat import FlatModel
from swarm.sync.gpu_codec import Device, DeviceCodec, open_device, probe
from swarm.sync.replica import Replica

log = logging.getLogger(__name__)

_DECAY_CHUNK = 2**22  # floats, so that no temporary is as large as the model


def decay_gap(weights: Tensor, replica: Tensor, decay: float) -> None:
    """`weights -= decay * (weights - replica)` on flat tensors, rounded as the codec's fused passes round it."""
    gap = torch.empty_like(weights[:_DECAY_CHUNK])
    for ours, theirs in zip(weights.split(_DECAY_CHUNK), replica.split(_DECAY_CHUNK), strict=True) if decay else ():  # type: ignore[no-untyped-call]
        ours -= torch.sub(ours, theirs, out=gap[: len(ours)]).mul_(decay)


class WeightCodec(ABC):
    """Changes the replica and the flat weights together, and keeps the model's own parameters equal to the weights.

    In delta mode the weights themselves hold the error-feedback residual: weights - replica is all that is still to be
    sent. After each contribution that gap shrinks by `residual_decay`. Decaying the whole gap is cheapest, but also
    shrinks the part that was just sent. So its commit takes `1 - residual_decay` times the contribution back out.
    `decay` may therefore change only while no contribution is unanswered.
    """

    _residual: Tensor | None = None  # gradient mode's

    def __init__(self, model: FlatModel, replica: Replica, residual_decay: float) -> None:
        self._model, self._replica, self.decay = model, replica, residual_decay

    def load_snapshot(self, payload: Payload) -> None:
        self._replica.load(payload)

    def clear_residual(self) -> None:
        if self._residual is not None:
            self._residual.zero_()

    @abstractmethod
    def reset_to_replica(self, unanswered: Payload | None = None) -> None:
        """Set the weights to the replica, plus a contribution whose commit has not come yet."""

    @abstractmethod
    def apply_commit(self, commit: memoryview, split: int, own_contribution: Payload | None) -> None:
        """Move the replica and the weights by a commit, and take this worker's part in it back out of the weights."""

    @abstractmethod
    def apply_commit_and_reset(self, commit: memoryview, split: int) -> None:
        """Apply a commit to the replica, and set the weights to the replica."""

    @abstractmethod
    def encode_delta(self, used: Flags) -> memoryview:
        """Encode weights - replica, and then decay that gap."""

    @abstractmethod
    def encode_gradient(self, gradient: Tensor, used: Flags, kept: float) -> memoryview:
        """Encode the gradient plus `kept` times the residual. What a lossy codec drops is the next residual."""


class HostWeightCodec(WeightCodec):
    """Works in place on a CPU's weights. Those of another device are copied to the host and back."""

    def __init__(self, model: FlatModel, replica: Replica, up: Codec, down: Codec, residual_decay: float) -> None:
        super().__init__(model, replica, residual_decay)
        self._up, self._down = up, down

    def reset_to_replica(self, unanswered: Payload | None = None) -> None:
        self._model.weights.copy_(torch.from_numpy(self._replica.values))
        if unanswered is None:
            self._model.push()
        else:
            with self._model.editing() as weights:
                self._up.add(unanswered, weights, 1 - self.decay)

    def apply_commit(self, commit: memoryview, split: int, own_contribution: Payload | None) -> None:
        with self._model.editing() as weights:
            if self._down.spec.exact:  # the commit is the new replica, not a change to it
                weights -= self._replica.values
                self._replica.apply(self._down, commit, split)
                weights += self._replica.values
                if own_contribution is not None:
                    self._up.add(own_contribution, weights, self.decay - 1)
            else:
                own = None if own_contribution is None else (self._up, own_contribution, self.decay - 1)
                self._down.apply(commit[:split], self._replica.values, weights, own)
                self._replica.apply_buffers(commit, split)

    def apply_commit_and_reset(self, commit: memoryview, split: int) -> None:
        self._replica.apply(self._down, commit, split)
        self.reset_to_replica()

    def encode_delta(self, used: Flags) -> memoryview:
        with self._model.editing() as weights:
            encoded = self._up.encode_delta(weights, self._replica.values, self.decay, used=used)
            for span in map(self._model.layout.span, np.flatnonzero(~used).tolist()):
                decay_gap(torch.from_numpy(weights[span]), torch.from_numpy(self._replica.values[span]), self.decay)
        return encoded

    def encode_gradient(self, gradient: Tensor, used: Flags, kept: float) -> memoryview:
        values = self._model.on_host(gradient).numpy()
        if self._up.spec.exact:
            return self._up.encode(values, used=used)
        if self._residual is None:
            self._residual = torch.from_numpy(np.zeros_like(values))
        return self._up.encode_with_error(values, self._residual.numpy(), kept, used=used)


class DeviceWeightCodec(WeightCodec):
    """Keeps a mirror of the replica on the GPU, so that only encoded bytes cross PCIe. The host's gives the digest.

    Each method allocates before it changes anything. So if the GPU is full, the same call can go to `on_host()`.
    """

    def __init__(self, model: FlatModel, replica: Replica, up: DeviceCodec, down: DeviceCodec, decay: float) -> None:
        super().__init__(model, replica, decay)
        self._up, self._down, self._device = up, down, up.device
        self._mirror = self._device.upload(torch.from_numpy(replica.values))

    def on_host(self) -> HostWeightCodec:
        """The codec that goes on from here without the mirror."""
        codec = HostWeightCodec(self._model, self._replica, self._up.host, self._down.host, self.decay)
        codec._residual = None if self._residual is None else self._residual.cpu()
        return codec

    def load_snapshot(self, payload: Payload) -> None:
        super().load_snapshot(payload)
        self._device.upload(torch.from_numpy(self._replica.values), self._mirror)

    def reset_to_replica(self, unanswered: Payload | None = None) -> None:
        self._model.weights.copy_(self._mirror)
        if unanswered is not None:
            self._up.add(self._up.upload(unanswered), self._model.weights, 1 - self.decay)
        self._model.push()

    def apply_commit(self, commit: memoryview, split: int, own_contribution: Payload | None) -> None:
        weights, change = self._model.weights, self._down.upload(commit[:split])
        own = None if own_contribution is None else self._up.upload(own_contribution)
        if self._down.host.spec.exact:
            self._device.accumulate(weights, self._mirror, -1.0)
            self._down.assign(change, self._mirror)
            self._device.accumulate(weights, self._mirror, 1.0)
        else:
            self._down.add(change, self._mirror)
            self._down.add(change, weights)
        if own:
            self._up.add(own, weights, self.decay - 1)
        self._model.push()
        self._replica.apply(self._down.host, commit, split)  # last, so that it overlaps with the kernels

    def apply_commit_and_reset(self, commit: memoryview, split: int) -> None:
        apply = self._down.assign if self._down.host.spec.exact else self._down.add
        apply(self._down.upload(commit[:split]), self._mirror)
        self.reset_to_replica()
        self._replica.apply(self._down.host, commit, split)

    def encode_delta(self, used: Flags) -> memoryview:
        encoded = self._up.encode(self._model.weights, minus=self._mirror, used=used)
        decay_gap(self._model.weights, self._mirror, self.decay)
        self._model.push()
        return encoded

    def encode_gradient(self, gradient: Tensor, used: Flags, kept: float) -> memoryview:
        if self._up.host.spec.exact:
            return self._up.encode(gradient, used=used)
        if self._residual is None:
            self._residual = torch.zeros_like(gradient)
        return self._up.encode_with_error(gradient, self._residual, kept, used=used)


def open_weight_codec(
    model: FlatModel, replica: Replica, up: Codec, down: Codec, residual_decay: float = 0.0
) -> WeightCodec:
    """On a CUDA device if its kernels give the same bits as the host's codec, or else on the host."""
    try:
        if device := open_device(model.device):
            return DeviceWeightCodec(model, replica, _probed(up, device), _probed(down, device), residual_decay)
    except (CudaError, RuntimeError) as error:  # torch raises the latter, for lack of memory among other things
        warn_of_host_codec(error)
    return HostWeightCodec(model, replica, up, down, residual_decay)


def warn_of_host_codec(error: Exception) -> None:
    reason = "the GPU is out of memory" if isinstance(error, torch.OutOfMemoryError) else first_line(error)
    log.warning("not using the CUDA codec, so the whole model crosses to the host every round: %s", reason)


def _probed(host: Codec, device: Device) -> DeviceCodec:
    probe(device, host.spec)
    return DeviceCodec(host, device)
