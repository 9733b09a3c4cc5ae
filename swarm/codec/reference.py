"""The numpy reference: the codec in plain numpy, with the same bytes, floats and errors as the C.

The tests compare every back end with it, and it does the work where the C could not be built. docs/codec.md defines
the format. The *key* of a float is its bits without the sign; keys order as magnitudes do.

All fp32 arithmetic goes through `exactly`, so that a thread that flushes denormals gets the same result. The C sets the
processor's mode, which Python cannot. So results that flushing may have changed are computed again in fp64, where no
fp32 is denormal, and converted through their bits. fp64 has over twice the digits of fp32, so a sum, product or
quotient that is rounded to fp64 and then to fp32 equals the one that is rounded once.
"""

import bisect
import math
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from itertools import islice
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from swarm.codec.spec import BLOCK, SHORT_BLOCK_KEEPS, SKETCH, CodecSpec, Contents, Flags, Floats, Layout, OuterStep
from swarm.errors import CodecError, NonFiniteError

Ints = NDArray[np.int64]
Bits = NDArray[np.uint8]

KEY_NORMAL, KEY_INFINITE, BF16_LARGEST = 0x0080_0000, 0x7F80_0000, 0x7F7F
HAS_COUNT = 0x8000
SCALE_COUNT = {1: 1, 2: 2, 4: 2, 8: 2, 16: 0, 32: 0}
LARGEST_BODY = 2 + 4 * BLOCK + BLOCK // 8
BAD_HEADER = "a block has an impossible length or count"
BAD_POSITIONS = "a block's positions do not fit it"
BAD_VALUE = "a value or a scale is out of range"
CHUNK = 2**15  # floats at a time, so that numpy's temporaries stay in the cache
_UNIT = math.ldexp(1, -149)  # a denormal is a whole number of these
_SMALLEST_NORMAL = math.ldexp(1, -126)
_KEY_SAFE = 27 << 23  # 2 ** -100, which no denormal can move
_DENORMAL = np.ones(1, np.uint32).view(np.float32)


class ReferenceCodec:
    """Has the methods of `Codec`, without its checks on arguments."""

    def __init__(self, spec: CodecSpec, layout: Layout) -> None:
        self.spec = spec
        self.layout = layout

    @property
    def capacity(self) -> int:
        parts = (divmod(size, BLOCK) for size in self.layout.sizes)
        blocks = sum(whole * _longest_block(self.spec, BLOCK) + _longest_block(self.spec, n) for whole, n in parts)
        return -(-len(self.layout.sizes) // 8) + blocks

    def encode(self, values: Floats, *, minus: Floats | None = None, used: Flags | None = None) -> bytes:
        used = self._all_if_none(used)
        parts = [np.packbits(used, bitorder="little").tobytes()]
        with np.errstate(all="ignore"):
            for span in self._blocks(used):
                block = values[span] if minus is None else exactly(np.subtract, values[span], minus[span])
                if not np.isfinite(block).all():
                    raise NonFiniteError("the values to encode hold a NaN or an infinity")
                parts.append(block.tobytes() if self.spec.exact else _encode_block(self.spec, block))
        return b"".join(parts)

    def encode_with_error(self, gradient: Floats, error: Floats, decay: float, *, used: Flags | None = None) -> bytes:
        for span in map(self.layout.span, np.flatnonzero(self._all_if_none(used)).tolist()):
            scale(error[span], decay)
            accumulate(error[span], gradient[span], 1.0)
        try:
            payload = self.encode(error, used=used)
        except NonFiniteError:
            error.fill(0)
            raise
        self.add(payload, error, -1.0)
        return payload

    def encode_delta(self, weights: Floats, replica: Floats, decay: float, *, used: Flags | None = None) -> bytes:
        payload = self.encode(weights, minus=replica, used=used)
        for span in self._blocks(self._all_if_none(used)):
            _decay_gap(weights[span], replica[span], decay)
        return payload

    def commit(self, master: Floats, replica: Floats, step: OuterStep | None, *, used: Flags | None = None) -> bytes:
        if step:
            _decay_gap(master, replica, step.decay)
            outer_step(master, step.momentum, step.merged, **step.rates)
        payload = self.encode(master, minus=None if self.spec.exact else replica, used=used)
        (self.assign if self.spec.exact else self.add)(payload, replica)
        return payload

    def apply(
        self, commit: memoryview, replica: Floats, weights: Floats, own: tuple[Self, memoryview, float] | None
    ) -> None:
        self.add(commit, replica)
        self.add(commit, weights)
        if own:
            own[0].add(own[1], weights, own[2])

    def merge(
        self, weighted: Sequence[tuple[memoryview, float]], tensors: Iterable[int], scratch: Floats
    ) -> Iterator[int]:
        addends = [(self._read_bitmap(_Reader(each)), self._decode(each), weight) for each, weight in weighted]
        for tensor in tensors:
            first, blocks = self.layout.offsets[tensor], -(-self.layout.sizes[tensor] // BLOCK)
            with np.errstate(all="ignore"):
                for used, decoded, weight in addends:
                    for span, positions, values in islice(decoded, blocks if used[tensor] else 0):
                        block = scratch[span.start - first : span.stop - first]
                        block[positions] = exactly(np.add, block[positions], _times(single(weight), values))
            yield tensor

    def check(self, payload: bytes | memoryview) -> Contents:
        squares = np.zeros(len(self.layout.sizes))
        with np.errstate(all="ignore"):
            for span, _, values in self._decode(payload):
                squares[bisect.bisect(self.layout.offsets, span.start) - 1] += np.square(widened(values)).sum()
        return Contents(squares, self._read_bitmap(_Reader(payload)))

    def add(self, payload: bytes | memoryview, into: Floats, weight: float = 1.0) -> None:
        with np.errstate(all="ignore"):
            factor = single(weight)
            for span, positions, values in self._decode(payload):
                into[span][positions] = exactly(np.add, into[span][positions], _times(factor, values))

    def assign(self, payload: bytes | memoryview, into: Floats) -> None:
        with np.errstate(all="ignore"):
            for span, positions, values in self._decode(payload):
                into[span] = 0
                into[span][positions] = values

    def sketch(self, payload: bytes | memoryview, stride: int, into: Floats) -> None:
        indices = {span.start: index for index, span in enumerate(self._blocks(self._all_if_none(None)))}
        with np.errstate(all="ignore"):
            for span, positions, values in self._decode(payload):
                if indices[span.start] % stride == 0:
                    start, negated = divmod(_hash_block(indices[span.start]), 2)
                    block = into[start % (SKETCH - BLOCK + 1) :][: span.stop - span.start]
                    block[positions] = exactly(np.add, block[positions], -values if negated else values)

    def _all_if_none(self, used: Flags | None) -> Flags:
        return np.ones(len(self.layout.sizes), np.bool_) if used is None else used

    def _blocks(self, used: Flags) -> Iterator[slice]:
        for tensor in np.flatnonzero(used).tolist():
            span = self.layout.span(tensor)
            for start in range(span.start, span.stop, BLOCK):
                yield slice(start, min(start + BLOCK, span.stop))

    def _read_bitmap(self, reader: "_Reader") -> Flags:
        tensors = len(self.layout.sizes)
        bits = _bits_of(reader.take(-(-tensors // 8)))
        _require(not bits[tensors:].any(), "it names a tensor that does not exist")
        return bits[:tensors].astype(np.bool_)

    def _decode(self, payload: bytes | memoryview) -> Iterator[tuple[slice, Ints | slice, Floats]]:
        reader = _Reader(payload)
        for span in self._blocks(self._read_bitmap(reader)):
            n = span.stop - span.start
            if self.spec.exact:
                yield span, slice(None), _decode_exact_block(reader, n)
            else:
                yield span, *_decode_block(self.spec, reader, n)
        _require(not reader.rest, "bytes follow its last block")


def accumulate(into: Floats, values: Floats, weight: float) -> None:
    with np.errstate(all="ignore"):
        factor = single(weight)
        for span in _chunks(into):
            into[span] = exactly(np.add, into[span], _times(factor, values[span]))


def scale(values: Floats, factor: float) -> None:
    with np.errstate(all="ignore"):
        rounded = single(factor)
        for span in _chunks(values):
            values[span] = _times(rounded, values[span])


def outer_step(
    master: Floats, momentum: Floats, merged: Floats, *, keep: float, gain: float, direct: float, carried: float
) -> None:
    with np.errstate(all="ignore"):
        keeps, gains, directs, carries = map(single, (keep, gain, direct, carried))
        for span in _chunks(master):
            momentum[span] = exactly(np.add, _times(keeps, momentum[span]), _times(gains, merged[span]))
            move = exactly(np.add, _times(directs, merged[span]), _times(carries, momentum[span]))
            master[span] = exactly(np.add, master[span], move)
    merged.fill(0)


def _decay_gap(values: Floats, toward: Floats, rate: float) -> None:
    with np.errstate(all="ignore"):
        if single(rate).view(np.uint32) << 1:  # by its bits, since a comparison may flush a denormal
            accumulate(values, exactly(np.subtract, values, toward), -rate)


def _hash_block(block: int) -> int:
    mixed = (block + 1) * 0x9E3779B1 % 2**32
    mixed = (mixed ^ mixed >> 15) * 0x85EBCA6B % 2**32
    return mixed ^ mixed >> 13


def _times(left: Floats, right: Floats) -> Floats:
    return exactly(np.multiply, left, right)


def _chunks(values: Floats) -> Iterator[slice]:
    return (slice(start, start + CHUNK) for start in range(0, len(values), CHUNK))


# Blocks


class _Reader:
    def __init__(self, data: bytes | memoryview) -> None:
        self.rest = memoryview(data)

    def take(self, length: int) -> memoryview:
        _require(length <= len(self.rest), "it ends early")
        taken, self.rest = self.rest[:length], self.rest[length:]
        return taken

    def u16(self) -> int:
        return int.from_bytes(self.take(2), "little")


def _require(condition: Any, problem: str) -> None:
    if not condition:
        raise CodecError(problem)


def _quota(spec: CodecSpec, n: int) -> int:
    share = -(-spec.keep * n // BLOCK)
    return share if n == BLOCK else max(share, min(n, SHORT_BLOCK_KEEPS))


@cache
def _longest_block(spec: CodecSpec, n: int) -> int:
    """A block that falls short of its quota can be longer, since it also says how many values it has and where."""
    if n == 0 or spec.exact:
        return 4 * n
    quota, longest = _quota(spec, n), 0
    for kept in range(1, quota + 1):
        marks = min(kept, n - kept)
        rice = _rice_bits(n, marks)
        bits = kept * spec.value_bits + (marks and marks * (rice + 1) + ((n - marks) >> rice))
        longest = max(longest, 2 * (kept < quota) + -(-bits // 8))
    return 2 + 2 * SCALE_COUNT[spec.value_bits] + longest


def _select(block: Floats, quota: int) -> Ints:
    """The positions of the largest normal magnitudes, ascending. Ties go to the lower position."""
    keys = block.view(np.int32) & 0x7FFF_FFFF
    floor = max(int(np.partition(keys, -quota)[-quota]), KEY_NORMAL)
    (positions,) = (keys >= floor).nonzero()
    if (spare := len(positions) - quota) > 0:
        return np.delete(positions, np.flatnonzero(keys[positions] == floor)[-spare:])
    return positions


def _encode_block(spec: CodecSpec, block: Floats) -> bytes:
    quota = _quota(spec, len(block))
    positions = _select(block, quota)
    if len(positions) == 0:
        return bytes(2)
    scales, codes = _quantise(block[positions], spec.value_bits)
    has_count = len(positions) < quota
    leading = np.array([len(positions), *scales] if has_count else scales, np.int64)
    bits = [_to_bits(leading, 16), _to_bits(codes, spec.value_bits), _encode_positions(positions, len(block))]
    body = np.packbits(np.concatenate(bits), bitorder="little").tobytes()
    return (len(body) | (HAS_COUNT if has_count else 0)).to_bytes(2, "little") + body


def _decode_exact_block(reader: _Reader, n: int) -> Floats:
    values = np.frombuffer(reader.take(4 * n), np.float32).copy()  # which aligns them
    _require(np.isfinite(values).all(), BAD_VALUE)
    return values


def _decode_block(spec: CodecSpec, reader: _Reader, n: int) -> tuple[Ints, Floats]:
    header = reader.u16()
    if header == 0:
        return np.zeros(0, np.int64), np.zeros(0, np.float32)
    length, count, scale_count = header & ~HAS_COUNT, _quota(spec, n), SCALE_COUNT[spec.value_bits]
    _require((2 if header & HAS_COUNT else 0) <= length <= LARGEST_BODY, BAD_HEADER)
    body = _Reader(reader.take(length))
    if header & HAS_COUNT:
        count = body.u16()
        _require(0 < count < _quota(spec, n), BAD_HEADER)
    _require(16 * scale_count + count * spec.value_bits <= 8 * len(body.rest), BAD_HEADER)
    scales = [body.u16() for _ in range(scale_count)]
    codes, bits = _from_bits(_bits_of(body.rest), count, spec.value_bits)
    values = _dequantise(scales, codes, spec.value_bits)
    return _decode_positions(bits, n, count), values


# Values


def _keys_of(values: Floats) -> Ints:
    return values.view(np.uint32).astype(np.int64) & 0x7FFF_FFFF


def _floats_of(bits: Any) -> Floats:
    return np.asarray(bits).astype(np.uint32).view(np.float32)


def _nearest_bf16(keys: Any) -> Any:
    return np.minimum((keys + 0x7FFF + (keys >> 16 & 1)) >> 16, BF16_LARGEST)


def _mean_key(keys: Ints) -> int:
    if len(keys) == 0:
        return 0
    exponent = int(keys.max()) >> 23
    significands = (keys & (KEY_NORMAL - 1) | KEY_NORMAL) >> np.minimum(exponent - (keys >> 23), 31)
    mean = np.float32(math.ldexp(int(significands.sum()) / len(keys), exponent - 150))
    return max(int(mean.view(np.uint32)), KEY_NORMAL)


def _levels(scales: list[int], bits: int) -> tuple[Floats, Floats]:
    """The first level and the step to the next, each in an array of its own."""
    low, high = _floats_of(np.array(scales) << 16).reshape(2, 1)
    return low, exactly(np.divide, exactly(np.subtract, high, low), np.array([2 ** (bits - 1) - 1], np.float32))


def _quantise(values: Floats, bits: int) -> tuple[list[int], Ints]:
    keys, signs = _keys_of(values), np.signbit(values).astype(np.int64)
    if bits == 32:
        return [], signs << 31 | keys
    if bits == 16:
        return [], signs << 15 | _nearest_bf16(keys)
    if bits == 1:
        return [_nearest_bf16(_mean_key(keys))], signs
    if bits == 2:
        large = keys > _mean_key(keys)
        low, high = _nearest_bf16(_mean_key(keys[~large])), _nearest_bf16(_mean_key(keys[large]))
        return [low or high, max(low, high)], large.astype(np.int64) << 1 | signs
    scales = [int(keys.min()) >> 16, min((int(keys.max()) + 0xFFFF) >> 16, BF16_LARGEST)]
    first, step = _levels(scales, bits)
    if scales[0] == scales[1]:
        return scales, signs
    steps = exactly(np.divide, exactly(np.subtract, np.abs(values), first), step)
    levels = (steps + np.float32(0.5)).astype(np.int64)
    return scales, np.minimum(levels, 2 ** (bits - 1) - 1) << 1 | signs


def _dequantise(scales: list[int], codes: Ints, bits: int) -> Floats:
    if bits >= 16:
        values = _floats_of(codes << (32 - bits))
        keys = _keys_of(values)
        _require(keys.min() >= KEY_NORMAL and keys.max() < KEY_INFINITE, BAD_VALUE)
        return values
    _require(KEY_NORMAL >> 16 <= scales[0] <= scales[-1] <= BF16_LARGEST, BAD_VALUE)
    if bits <= 2:
        sizes = _floats_of(np.array(scales)[codes >> 1] << 16)
    else:
        first, step = _levels(scales, bits)
        sizes = exactly(np.add, first, _times((codes >> 1).astype(np.float32), step))
    return np.where(codes & 1, -sizes, sizes)


# Positions


def _bits_of(data: memoryview) -> Bits:
    return np.unpackbits(np.frombuffer(data, np.uint8), bitorder="little")


def _to_bits(fields: Ints, width: int) -> Bits:
    octets = fields.astype("<u4").view(np.uint8).reshape(-1, 4)
    return np.unpackbits(octets, axis=1, count=width, bitorder="little").ravel()


def _from_bits(bits: Bits, count: int, width: int) -> tuple[Ints, Bits]:
    """The leading fields, and the bits after them."""
    _require(count * width <= len(bits), BAD_POSITIONS)
    fields = bits[: count * width].reshape(count, width) @ (1 << np.arange(width, dtype=np.int64))
    return fields, bits[count * width :]


def _rice_bits(n: int, marks: int) -> int:
    """The smallest for which `12 * (2 * n - marks) <= (50 * marks) << bits`."""
    return marks and ((12 * (2 * n - marks) - 1) // (50 * marks)).bit_length()


def _differences(ascending: Ints, before: int) -> Ints:
    """As np.diff with `prepend`, which takes several times as long on a short array."""
    steps = ascending.copy()
    steps[1:] -= ascending[:-1]
    steps[:1] -= before
    return steps


def _encode_positions(positions: Ints, n: int) -> Bits:
    marks = positions if 2 * len(positions) <= n else np.delete(np.arange(n), positions)
    if len(marks) == 0:
        return np.zeros(0, np.uint8)
    gaps, rice = _differences(marks, -1) - 1, _rice_bits(n, len(marks))
    ends = np.cumsum((gaps >> rice) + 1)
    unary = np.zeros(ends[-1], np.uint8)
    unary[ends - 1] = 1
    return np.concatenate([_to_bits(gaps, rice), unary])


def _decode_positions(bits: Bits, n: int, kept: int) -> Ints:
    count = min(kept, n - kept)
    rice = _rice_bits(n, count)
    remainders, unary = _from_bits(bits, count, rice)
    ends = np.flatnonzero(unary) + 1
    _require(len(ends) == count and len(unary) - ends.max(initial=0) < 8, BAD_POSITIONS)
    marks = np.cumsum(((_differences(ends, 0) - 1) << rice | remainders) + 1) - 1
    _require((marks < n).all(), BAD_POSITIONS)
    return marks if count == kept else np.delete(np.arange(n), marks)


# fp32 arithmetic that keeps denormals


def exactly(operation: np.ufunc, left: Floats, right: Floats) -> Floats:
    """Adds, subtracts, multiplies or divides two 1-D arrays, of which one may have a single element."""
    result: Floats = operation(left, right)
    if not _is_flushing():
        return result
    keys = result.view(np.uint32) & 0x7FFF_FFFF
    (doubtful,) = ((keys < _KEY_SAFE) | (keys >= KEY_INFINITE)).nonzero()
    if len(doubtful):
        operands = (widened(each if len(each) == 1 else each[doubtful]) for each in (left, right))
        result[doubtful] = _narrowed(operation(*operands))
    return result


def single(factor: float) -> Floats:
    """The nearest fp32, in an array of its own."""
    return _narrowed(np.array([factor], np.float64))


def widened(values: Floats) -> NDArray[np.float64]:
    """The same numbers in fp64."""
    wide = values.astype(np.float64)
    if not _is_flushing():
        return wide
    keys = values.view(np.uint32) & 0x7FFF_FFFF
    return np.where(keys < KEY_NORMAL, np.copysign(keys * _UNIT, wide), wide)


def _is_flushing() -> bool:
    return (_DENORMAL + _DENORMAL).tobytes() == bytes(4)


def _narrowed(wide: NDArray[Any]) -> Floats:
    values, tiny = wide.astype(np.float32), np.abs(wide) < _SMALLEST_NORMAL
    units = np.rint(np.abs(wide[tiny]) / _UNIT).astype(np.uint32)
    values.view(np.uint32)[tiny] = np.signbit(wide[tiny]).astype(np.uint32) << 31 | units
    return values
