import types
import typing

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from swarm.bus import messages as m
from swarm.bus import wire
from swarm.bus.wire import Packet
from swarm.errors import ProtocolError


def values_of(kind):
    """A strategy for any of the types that headers use, bounds included."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is typing.Annotated:
        inner, bounds = arguments
        if inner is int:
            return st.integers(bounds.ge, bounds.le)
        if inner is float:
            return st.floats(bounds.ge, bounds.le)
        if typing.get_origin(inner) is dict:
            return st.dictionaries(*map(values_of, typing.get_args(inner)), max_size=4)
        return values_of(inner).map(lambda value: value[: bounds.max_length])
    if origin in (typing.Union, types.UnionType):
        return st.one_of(*map(values_of, arguments))
    if origin is typing.Literal:
        return st.sampled_from(arguments)
    if origin is tuple and arguments[-1] is ...:
        return st.lists(values_of(arguments[0]), max_size=4).map(tuple)
    if origin is tuple:
        return st.tuples(*map(values_of, arguments))
    if issubclass(kind, msgspec.Struct):
        return st.builds(kind, **{field.name: values_of(field.type) for field in msgspec.structs.fields(kind)})
    return {int: st.integers(-(2**63), 2**63 - 1), float: st.floats(allow_nan=False)}.get(kind, st.from_type(kind))


messages = st.one_of(*map(values_of, m.TYPES.values()))


@st.composite
def packets(draw):
    message = draw(messages)
    piece = draw(st.binary(max_size=40)) if isinstance(message, m.WITH_PAYLOAD) else b""
    return Packet(message, draw(st.integers(0, 2**32 - 1)), draw(st.integers(0, 2**32 - 1)), len(piece), piece)


@settings(max_examples=500)
@given(packets())
def test_every_message_round_trips(packet):
    assert wire.unpack(wire.pack(packet)) == packet


@settings(max_examples=300)
@given(packets(), st.data())
def test_a_cut_envelope_or_header_is_a_protocol_error(packet, data):
    frames, which = wire.pack(packet), data.draw(st.integers(0, 1))
    frames[which] = frames[which][: data.draw(st.integers(0, len(frames[which]) - 1))]
    with pytest.raises(ProtocolError):
        wire.unpack(frames)


@settings(max_examples=1000)
@given(packets(), st.data())
def test_an_altered_byte_gives_a_protocol_error_or_a_well_typed_message(packet, data):
    frames = [bytearray(frame) for frame in wire.pack(packet)]
    frame = frames[data.draw(st.integers(0, 1))]
    frame[data.draw(st.integers(0, len(frame) - 1))] ^= data.draw(st.integers(1, 255))
    try:
        altered = wire.unpack(frames)
    except ProtocolError:
        return
    assert wire.pack(wire.unpack(wire.pack(altered))) == wire.pack(altered)


@given(st.lists(st.binary(max_size=30), max_size=5))
def test_noise_is_a_protocol_error(frames):
    with pytest.raises(ProtocolError):
        wire.unpack(frames)


def test_the_example_in_the_protocol_page():
    envelope, header = wire.pack(Packet(m.Applied(version=7), sequence=5, acknowledged=9))
    assert envelope.hex(" ") == "53 57 52 4d 02 0c 05 00 00 00 09 00 00 00 00 00 00 00 00 00 00 00"
    assert header.hex(" ") == "92 07 c0"


def test_a_peers_text_cannot_forge_log_lines_or_drive_a_terminal():
    envelope, _ = wire.pack(Packet(m.Leave(""), 1, 0))
    header = msgspec.msgpack.encode(["bye\nerror: \x1b[2J" + "x" * 5000])
    reason = wire.unpack([envelope, header]).message.reason
    assert reason.startswith("bye error:  [2J") and len(reason) == m.MAX_TEXT


@pytest.mark.parametrize(
    "fields", [(1, -1, 0, 0.0, 0.0, 0), (1, 1, 1, 0.0, float("nan"), 0), (1, 1, "many", 0.0, 0.0, 0)]
)
def test_a_contribution_with_impossible_values_is_malformed(fields):
    with pytest.raises(ProtocolError, match="malformed Contribution"):
        wire.unpack(wire.pack(Packet(m.Contribution(*fields), 1, 0)))
