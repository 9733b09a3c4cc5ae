"""The flat fp32 vector that the sync client works on, as a copy of the user's parameters.

swarm's own trainer makes the parameters views of that vector. Here they stay where they are, since the user's
optimizer, moving average or CUDA graph may hold their memory. They are read into the vector when an exchange needs it,
and written back in place before the loop goes on: once for any number of commits, and never between exchanges.

A 16-bit parameter holds the rounded vector. Reading it adds only what the optimizer has changed since, so the vector
keeps the low bits of the commits, and no rounding error is sent as if it were training.
"""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from swarm.bus.messages import Plan
from swarm.loop.tensors import ModelTensors
from swarm.sync.flat import CPU, FlatModel
from swarm.worker.weights import LocalModel

_GPU_SHARE = 0.1  # of a GPU's memory that the vector and the replica may take; the user's script needs the rest


class FlatCopy(FlatModel):
    @torch.no_grad()
    def __init__(self, tensors: ModelTensors, plan: Plan) -> None:
        self.module, self._tensors, self.device = tensors.module, tensors, _home(tensors)
        self.trained, self.frozen = tensors.trained, tensors.frozen  # as on joining, whatever the user has frozen since
        self._lay_out([each.shape for each in self.trained.values()])
        for own, view in zip(self.trained.values(), self.parameters, strict=True):
            view.copy_(own)
        self._buffer_dtypes = {spec.name: spec.dtype for spec in plan.manifest.tensors if spec.role == "buffer"}
        self._given_buffers: dict[str, Tensor] = {}  # the run's, as last written to the model
        self._is_read = self._is_unwritten = False
        self.has_changed_model = False  # for the worker's other ranks; the caller clears it

    @torch.no_grad()
    def read(self) -> None:
        if self._is_read:
            return
        self._is_read = self._is_unwritten = True
        for own, view in zip(self.trained.values(), self.parameters, strict=True):
            if own.element_size() >= view.element_size():
                view.copy_(own)
            else:
                view.sub_(view.to(own.dtype)).add_(own.to(view.device))

    def push(self) -> None:
        self._is_read = self._is_unwritten = True

    def write_back(self) -> None:
        """Before the loop goes on."""
        if self._is_unwritten:
            super().push()
            self.has_changed_model = True
        self._is_read = self._is_unwritten = False

    def buffers(self) -> dict[str, Tensor]:
        """In the run's dtypes. One that the model has only rounded counts as unchanged."""
        buffers = self._tensors.buffers()
        for name, own in buffers.items():
            if own.dtype != (dtype := getattr(torch, self._buffer_dtypes[name])):
                given = self._given_buffers.get(name)
                buffers[name] = given if given is not None and given.to(own).equal(own) else own.to(dtype)
        return buffers

    @torch.no_grad()
    def set_buffers(self, values: Mapping[str, Tensor]) -> None:
        self._given_buffers = dict(values)
        for name, buffer in self._tensors.buffers().items():
            buffer.copy_(values[name])
            self.has_changed_model = True


class LoopModel(LocalModel):
    """A FlatCopy with the hooks that the sync client calls."""

    def __init__(self, tensors: ModelTensors, plan: Plan) -> None:
        self.copy = FlatCopy(tensors, plan)
        super().__init__(self.copy)

    def applying_commit(self) -> AbstractContextManager[None]:
        self.copy.read()
        return nullcontext()


def _home(tensors: ModelTensors) -> torch.device:
    """The model's GPU if the copies are small for it, since the codec then runs there. Otherwise host memory."""
    device = tensors.device
    if device.type != "cuda" or any(each.device != device for each in tensors.trained.values()):
        return CPU
    needed = 2 * 4 * sum(each.numel() for each in tensors.trained.values())
    return device if needed <= _GPU_SHARE * torch.cuda.get_device_properties(device).total_memory else CPU
