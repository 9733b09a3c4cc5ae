"""The codec beside torch and numpy, and beside a plain `add_`, which is what moving the floats through memory costs.

Each row times its calls in turn, round after round. Times are medians, and ratios are medians of each round's ratio.
"""

import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch

from benchmarks import harness
from benchmarks.harness import Row
from swarm.codec import Codec, CodecSpec, Layout, accumulate, backend, outer_step, scale
from swarm.codec.native import run_in_parallel
from swarm.codec.spec import BLOCK, Floats, aligned_zeros
from swarm.config import Config, codecs
from swarm.sync.serialize import digest

SPECS = ["topk:0.01:1", "topk:0.03:2", "topk:0.1:2"]
CHUNK = 32  # blocks that a peer takes at a time, so that its temporaries stay in the cache
Times = dict[str, list[float]]


def numpy_encode(values: Floats, minus: Floats | None, spec: CodecSpec) -> list[tuple[np.ndarray, ...]]:
    """Positions, scales and packed codes of 1 or 2 bits. The peers are spared the Rice coding of the positions."""
    encoded, k = [], spec.keep
    difference, keys, parted = np.empty((3, CHUNK, BLOCK), np.int32)
    for start in range(0, len(values), CHUNK * BLOCK):
        span = slice(start, start + CHUNK * BLOCK)
        blocks = values[span].reshape(-1, BLOCK)
        n = len(blocks)
        if minus is not None:
            blocks = np.subtract(blocks, minus[span].reshape(n, BLOCK), out=difference[:n].view(np.float32))
        # Partitioning integers in place and comparing is several times faster than argpartition.
        parted[:n] = np.bitwise_and(blocks.view(np.int32), 0x7FFFFFFF, out=keys[:n])
        parted[:n].partition(BLOCK - k)
        index = np.flatnonzero(keys[:n] >= parted[:n, BLOCK - k, None])
        if len(index) > n * k:  # a tie
            index = (np.sort(keys[:n].argpartition(BLOCK - k)[:, -k:]) + BLOCK * np.arange(n)[:, None]).ravel()
        kept = blocks.take(index).reshape(n, k)
        sizes = np.abs(kept)
        total = sizes.sum(1, keepdims=True)
        if not np.isfinite(total).all():
            raise ValueError("not finite")
        scales, planes = [total / k], [kept < 0]
        if spec.value_bits == 2:
            planes.append(high := sizes > scales[0])
            highs, high_total = high.sum(1, keepdims=True), (sizes * high).sum(1, keepdims=True)
            scales = [(total - high_total) / (k - highs), high_total / np.maximum(highs, 1)]
        encoded.append((index.astype(np.uint16) & (BLOCK - 1), *scales, *map(np.packbits, planes)))
    return encoded


def torch_encode(values: Floats, minus: Floats | None, spec: CodecSpec) -> list[tuple[np.ndarray, ...]]:
    """The same with `topk`. Torch cannot pack bits, so numpy does."""
    encoded, k = [], spec.keep
    for start in range(0, len(values), CHUNK * BLOCK):
        span = slice(start, start + CHUNK * BLOCK)
        blocks = torch.from_numpy(values[span]).view(-1, BLOCK)
        if minus is not None:
            blocks = blocks - torch.from_numpy(minus[span]).view(-1, BLOCK)
        sizes, index = blocks.abs().topk(k, sorted=False)  # unsorted positions, which spares it a sort
        total = sizes.sum(1, keepdim=True)
        if not total.isfinite().all():
            raise ValueError("not finite")
        scales, planes = [total / k], [blocks.gather(1, index) < 0]
        if spec.value_bits == 2:
            planes.append(high := sizes > scales[0])
            highs, high_total = high.sum(1, keepdim=True), (sizes * high).sum(1, keepdim=True)
            scales = [(total - high_total) / (k - highs), high_total / highs.clamp(min=1)]
        packed = (np.packbits(plane.numpy()) for plane in planes)
        encoded.append((index.short().numpy(), *(each.numpy() for each in scales), *packed))
    return encoded


def require_same_choice(values: Floats, minus: Floats, spec: CodecSpec) -> None:
    """A peer that kept other magnitudes than the codec would not be doing the same work."""
    values, minus = values[: 2 * CHUNK * BLOCK], minus[: 2 * CHUNK * BLOCK]
    codec, decoded = Codec(spec, Layout([len(values)])), np.empty_like(values)
    codec.assign(codec.encode(values, minus=minus), decoded)
    sizes = np.abs(values - minus).reshape(-1, BLOCK)
    expected = np.sort(sizes.ravel()[decoded != 0].reshape(-1, spec.keep))
    for peer in (numpy_encode, torch_encode):
        positions = np.concatenate([chunk[0].reshape(-1, spec.keep) for chunk in peer(values, minus, spec)])
        np.testing.assert_array_equal(np.sort(np.take_along_axis(sizes, positions, 1)), expected, peer.__name__)


def ms(times: Times) -> Row:
    return {f"{name}, ms": round(1000 * statistics.median(each), 1) for name, each in times.items()}


def ratio(times: Times, over: str, under: str) -> float:
    return round(statistics.median(a / b for a, b in zip(times[over], times[under], strict=True)), 2)


class Bench:
    """Gaussian buffers that torch has allocated, as a worker's are."""

    def __init__(self, size: int, rounds: int) -> None:
        torch.manual_seed(0)
        self.size, self.rounds = size, rounds
        self.x, self.y = torch.randn(size), torch.randn(size)
        self.values, self.minus = self.x.numpy(), self.y.numpy()
        self.layout = Layout([size])
        # Whatever writes has other buffers, so that the inputs of encode never change.
        self.target, self.addend = torch.randn(size), torch.randn(size)
        self.into = torch.randn(size).numpy()
        self.add_ = partial(self.target.add_, self.addend, alpha=0.5)

    def time(self, calls: dict[str, Callable[[], object]]) -> Times:
        times: Times = {name: [] for name in calls}
        for _ in range(1 + self.rounds):
            for name, call in calls.items():
                start = time.perf_counter()
                call()
                times[name].append(time.perf_counter() - start)
        return {name: each[1:] for name, each in times.items()}  # the first round warms up

    def encode(self, specs: list[CodecSpec]) -> Iterator[Row]:
        for spec in specs:
            require_same_choice(self.values, self.minus, spec)
            for name, minus in (("minus", self.minus), ("plain", None)):
                times = self.time(
                    {
                        "swarm": partial(Codec(spec, self.layout).encode, self.values, minus=minus),
                        "add_": self.add_,
                        "numpy": partial(numpy_encode, self.values, minus, spec),
                        "torch": partial(torch_encode, self.values, minus, spec),
                    }
                )
                yield {
                    f"encode, {backend()}": f"{spec} {name}",
                    **ms(times),
                    "faster peer / swarm": min(ratio(times, peer, "swarm") for peer in ("numpy", "torch")),
                    "swarm / add_": ratio(times, "swarm", "add_"),
                }

    def add(self, specs: list[CodecSpec]) -> Iterator[Row]:
        """Both sides add to the same floats. `index_add_` gets its positions and values already decoded."""
        into = self.target.numpy()
        pairs = {"accumulate, beside add_": (partial(accumulate, into, self.addend.numpy(), 0.5), self.add_)}
        for spec in specs:
            codec, decoded = Codec(spec, self.layout), torch.empty(self.size)
            payload = codec.encode(self.values)
            codec.assign(payload, decoded.numpy())
            index = decoded.nonzero().ravel()
            pairs[f"add {spec}, beside index_add_"] = (
                partial(codec.add, payload, into, 0.5),
                partial(self.target.index_add_, 0, index, decoded[index], alpha=0.5),
            )
        for name, (ours, theirs) in pairs.items():
            times = self.time({"swarm": ours, "torch": theirs})
            yield {"call": name, **ms(times), "torch / swarm": ratio(times, "torch", "swarm")}

    def fused(self, specs: list[CodecSpec]) -> Iterator[Row]:
        """What holds a worker's training thread in a round, with the default codecs and its own kind of buffers."""
        up, down = (Codec(spec, self.layout) for spec in codecs(Config()))
        weights, replica, target, addend = (
            np.add(each, 0, out=aligned_zeros(self.size)) for each in (self.values, self.minus) * 2
        )
        own, commit = bytes(up.encode(self.into)), bytes(down.encode(self.values))
        times = self.time(
            {
                "add_": partial(torch.from_numpy(target).add_, torch.from_numpy(addend), alpha=0.5),
                "encode a difference": partial(up.encode, weights, minus=replica),
                "encode it and decay": partial(up.encode_delta, weights, replica, 0.01),
                "apply a commit": partial(down.apply, commit, replica, weights, (up, own, -0.8)),
                "digest": partial(digest, {}, replica.data),
            }
        )
        for name, each in times.items():
            yield {f"pass, {backend()}": name, **ms({"time": each}), "/ add_": ratio(times, name, "add_")}

    def threads(self, specs: list[CodecSpec]) -> Iterator[Row]:
        def calls(threads: int) -> Iterator[tuple[str, Callable[[], object]]]:
            for spec in specs:
                codec = Codec(spec, self.layout, threads=threads)
                payload = bytes(codec.encode(self.values))
                yield f"encode {spec} minus", partial(codec.encode, self.values, minus=self.minus)
                yield f"check {spec}", partial(codec.check, payload)
                yield f"add {spec}", partial(codec.add, payload, self.into, 0.5)
                yield f"assign {spec}", partial(codec.assign, payload, self.into)
            parts = zip(self.target.chunk(threads), self.addend.chunk(threads), strict=True)
            yield "torch add_, for what memory allows", partial(run_in_parallel, [partial(a.add_, b) for a, b in parts])
            yield "accumulate", partial(accumulate, self.into, self.values, 0.5, threads=threads)
            yield "scale", partial(scale, self.into, -1.0, threads=threads)
            buffers = self.target.numpy(), self.addend.numpy(), self.into
            yield "outer_step", partial(outer_step, *buffers, keep=1, gain=1, direct=1, carried=1, threads=threads)

        for (name, one), (_, two) in zip(calls(1), calls(2), strict=True):
            times = self.time({"one thread": one, "two": two})
            yield {"call": name, **ms(times), "one / two": ratio(times, "one thread", "two")}

    def data(self, specs: list[CodecSpec]) -> Iterator[Row]:
        rng, size = np.random.default_rng(0), self.size

        def scaled(run: int) -> Floats:
            return self.values * np.repeat(10 ** rng.uniform(-3, 0, size // run + 1).astype(np.float32), run)[:size]

        ends = np.cumsum(np.round(2 ** rng.uniform(6, 13, size // 64)).astype(int))
        kinds = {
            "blocks scaled over 3 decades": (scaled(BLOCK), self.layout),
            "rows of 768 scaled over 3 decades": (scaled(768), self.layout),
            "heavy tails (cubed)": (self.values * self.values * self.values, self.layout),
            "many ties (bf16)": (self.x.bfloat16().float().numpy(), self.layout),
            "tensors of 64 to 8,192": (self.values, Layout(np.diff([0, *ends[ends < size], size]))),
        }
        zeros, gaussian, other_zeros = torch.zeros(size).numpy(), self.into, torch.zeros(size).numpy()
        gaussian[:] = self.minus
        for name, (values, layout) in kinds.items():
            values = torch.tensor(values).numpy()
            row: Row = {"encode with minus, time / Gaussian's": name}
            for spec in specs:
                these = partial(Codec(spec, layout).encode, values, minus=zeros)
                usual = partial(Codec(spec, self.layout).encode, gaussian, minus=other_zeros)
                row[str(spec)] = ratio(self.time({"these": these, "usual": usual}), "these", "usual")
            yield row


def main() -> None:
    tables = ["encode", "add", "fused", "threads", "data"]
    parser = harness.parser(__doc__)
    parser.add_argument("--floats", type=int, default=25_000_000, help="rounded up to whole blocks")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--specs", nargs="+", default=SPECS, help="topk with 1 or 2 value bits")
    parser.add_argument("--tables", nargs="+", choices=tables, default=tables)
    options = parser.parse_args()
    specs = [CodecSpec.parse(text) for text in options.specs]
    if any(spec.kind != "topk" or spec.value_bits > 2 for spec in specs):
        parser.error("the peers implement topk with 1 or 2 value bits only")
    bench = Bench(-(-options.floats // BLOCK) * BLOCK, options.rounds)
    harness.report([row for table in options.tables for row in getattr(bench, table)(specs)], options.json)


if __name__ == "__main__":
    main()
