"""The CUDA codec, beside the same work in torch on the same GPU. This has never run on a GPU.

Both encoders end with bytes in host memory. Torch's sends 16-bit positions, which spares it the Rice code, and its
decoder checks nothing.
"""

import statistics
import sys
import time
from collections.abc import Callable

import torch
from torch import Tensor

from benchmarks.harness import Row, parser, report
from swarm.codec import Codec, CodecSpec, Layout
from swarm.codec.cuda_driver import CudaError
from swarm.codec.spec import BLOCK
from swarm.sync.gpu_codec import Device, DeviceCodec, open_device, probe

DENSITIES = (0.01, 0.03, 0.1)
DECAY, WEIGHT = 0.9, 1e-3
WARM_UPS = 3

Parts = list[Tensor]  # positions, codes, scales; a row for each block


class TorchCodec:
    """`topk:DENSITY:2` for whole blocks."""

    def __init__(self, keep: int, where: torch.device) -> None:
        self._keep, self._where = keep, where
        self._shifts = torch.arange(0, 8, 2, dtype=torch.uint8, device=where)

    def encode(self, values: Tensor) -> Parts:
        return [part.cpu() for part in self._pack(values)]

    def encode_with_error(self, gradient: Tensor, error: Tensor, decay: float) -> Parts:
        parts = self._pack(torch.add(gradient, error, alpha=decay, out=error))
        self.add(parts, error, -1.0)
        return [part.cpu() for part in parts]

    def upload(self, parts: Parts) -> Parts:
        return [part.to(self._where) for part in parts]

    def add(self, parts: Parts, into: Tensor, weight: float) -> None:
        positions, packed, scales = parts
        codes = (packed[..., None] >> self._shifts & 3).flatten(1)[:, : self._keep]
        sizes = (scales.float() * weight).gather(1, (codes >> 1).long())
        into.view(-1, BLOCK).scatter_add_(1, positions.long(), torch.where((codes & 1).bool(), -sizes, sizes))

    def _pack(self, values: Tensor) -> Parts:
        blocks = values.view(-1, BLOCK)
        sizes, positions = blocks.abs().topk(self._keep, sorted=False)
        high = sizes > sizes.mean(1, keepdim=True)
        scales = torch.stack([(sizes * side).sum(1) / side.sum(1).clamp(min=1) for side in (~high, high)], 1)
        codes = high.byte() << 1 | blocks.gather(1, positions).signbit()
        fours = torch.nn.functional.pad(codes, (0, -self._keep % 4)).view(len(blocks), -1, 4)
        return [positions.short(), (fours << self._shifts).sum(2, dtype=torch.uint8), scales.bfloat16()]


def median_ms(call: Callable[[], object], finish: Callable[[], None], repeats: int) -> float:
    times = []
    for _ in range(WARM_UPS + repeats):
        finish()
        started_at = time.perf_counter()
        call()
        finish()
        times.append(time.perf_counter() - started_at)
    return 1000 * statistics.median(times[WARM_UPS:])


def measure(device: Device, spec: CodecSpec, size: int, repeats: int, finish: Callable[[], None]) -> list[Row]:
    """`finish` waits until the device is idle."""
    probe(device, spec)
    ours, theirs = DeviceCodec(Codec(spec, Layout([size])), device), TorchCodec(spec.keep, device.where)
    values, minus, error, into = torch.randn(4, size, device=device.where)
    payload, parts = bytes(ours.encode(values)), theirs.encode(values)
    our_upload, their_upload = ours.upload(payload), theirs.upload(parts)
    pairs: dict[str, tuple[Callable[[], object], Callable[[], object]]] = {
        "encode": (lambda: ours.encode(values), lambda: theirs.encode(values)),
        "encode a difference": (lambda: ours.encode(values, minus=minus), lambda: theirs.encode(values - minus)),
        "encode with error": (
            lambda: ours.encode_with_error(values, error, DECAY),
            lambda: theirs.encode_with_error(values, error, DECAY),
        ),
        "check and upload": (lambda: ours.upload(payload), lambda: theirs.upload(parts)),
        "decode and add": (lambda: ours.add(our_upload, into, WEIGHT), lambda: theirs.add(their_upload, into, WEIGHT)),
        "accumulate": (lambda: device.accumulate(into, values, WEIGHT), lambda: into.add_(values, alpha=WEIGHT)),
    }
    rows: list[Row] = []
    for work, calls in pairs.items():
        our_ms, their_ms = (median_ms(call, finish, repeats) for call in calls)
        times = {"swarm_ms": round(our_ms, 3), "torch_ms": round(their_ms, 3), "speedup": round(their_ms / our_ms, 2)}
        rows.append({"spec": str(spec), "floats": size, "work": work, **times})
    return rows


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--floats", type=int, default=25_000_000, help="rounded up to whole blocks")
    options.add_argument("--repeats", type=int, default=30)
    arguments = options.parse_args()
    if min(arguments.floats, arguments.repeats) < 1:
        options.error("--floats and --repeats must be above 0")
    if not torch.cuda.is_available():
        sys.exit(f"this benchmark needs a CUDA GPU, and torch {torch.__version__} finds none")
    size, rows = -(-arguments.floats // BLOCK) * BLOCK, []
    try:
        device = open_device(torch.device("cuda"))
        assert device is not None
        for density in DENSITIES:
            rows += measure(device, CodecSpec("topk", density, 2), size, arguments.repeats, torch.cuda.synchronize)
    except CudaError as error:
        sys.exit(f"cannot use the CUDA codec: {error}")
    report([row | {"gpu": torch.cuda.get_device_name()} for row in rows], arguments.json)


if __name__ == "__main__":
    main()
