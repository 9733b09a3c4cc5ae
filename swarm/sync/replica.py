"""The replica: the weights that are bit-identical on every machine, since only commits change them."""

from collections.abc import Mapping

import torch
from torch import Tensor

from swarm.bus.messages import Payload
from swarm.codec import Codec
from swarm.codec.spec import aligned_zeros
from swarm.errors import CodecError
from swarm.sync import serialize


class Replica:
    def __init__(self, weights: Tensor, buffers: Mapping[str, Tensor]) -> None:
        self.values = aligned_zeros(weights.numel())
        torch.from_numpy(self.values).copy_(weights)
        self.buffers = serialize.host_copy(buffers)

    def apply(self, codec: Codec, payload: Payload, split: int) -> None:
        """Apply a commit. With the codec `none` it carries the master weights, so the two are equal to the bit."""
        (codec.assign if codec.spec.exact else codec.add)(memoryview(payload)[:split], self.values)
        self.apply_buffers(payload, split)

    def apply_buffers(self, payload: Payload, split: int) -> None:
        """The rest of a commit, for a caller whose own pass has added the first `split` bytes to the values."""
        self.buffers |= serialize.parse(memoryview(payload)[split:], self.buffers)

    def changed(self, buffers: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The buffers that differ from the replica's, bit for bit."""
        return {
            name: buffer
            for name, buffer in buffers.items()
            if buffer.numel() and serialize.raw_bytes(buffer) != serialize.raw_bytes(self.buffers[name])
        }

    def digest(self) -> bytes:
        return serialize.digest(self.buffers, self.values.data)

    def load(self, snapshot: Payload) -> None:
        snapshot, size = memoryview(snapshot), self.values.nbytes
        if len(snapshot) < size:
            raise CodecError(f"a snapshot of {len(snapshot)} bytes for {size} bytes of weights")
        self.values.data.cast("B")[:] = snapshot[:size]
        self.buffers |= serialize.parse(snapshot[size:], self.buffers)
