"""The native codec's calls, each shared among threads. csrc/team.h explains how."""

from functools import cached_property, partial
from typing import Any

from swarm.codec.binding import ffi, lib
from swarm.codec.threads import together

PIECE = 2**17
"""The floats that a thread takes at a time."""


class Team:
    """Stands in for `lib` with one format: the same names, arguments and results. Several threads may call at once."""

    def __init__(self, format: Any, threads: int) -> None:
        self._format, self._threads = format, threads

    def swarm_encode(self, backend: Any, format: Any, used: Any, values: Any, minus: Any, *output: Any) -> Any:
        return self._encode(backend, format, used, (values, minus, ffi.NULL, 0.0), *output)

    def swarm_encode_with_error(
        self, backend: Any, format: Any, used: Any, gradient: Any, error: Any, decay: float, *output: Any
    ) -> Any:
        return self._encode(backend, format, used, (gradient, ffi.NULL, error, decay), *output)

    def swarm_check(self, backend: Any, format: Any, payload: Any, length: int, squares: Any) -> Any:
        return self._decode(backend, format, payload, length, lib.SWARM_CHECK, ffi.NULL, 0.0, squares=squares)

    def swarm_add(self, backend: Any, format: Any, payload: Any, length: int, into: Any, weight: float) -> Any:
        return self._decode(backend, format, payload, length, lib.SWARM_ADD, into, weight)

    def swarm_assign(self, backend: Any, format: Any, payload: Any, length: int, into: Any) -> Any:
        return self._decode(backend, format, payload, length, lib.SWARM_ASSIGN, into, 0.0)

    @cached_property
    def _starts(self) -> Any:
        starts = ffi.new("uint64_t[]", lib.swarm_piece_starts(self._format, PIECE, ffi.NULL) + 1)
        lib.swarm_piece_starts(self._format, PIECE, starts)
        return starts

    def _encode(
        self, backend: Any, format: Any, used: Any, inputs: tuple[Any, ...], out: Any, capacity: int, length: Any
    ) -> Any:
        starts = self._starts
        pieces = len(starts) - 1
        if capacity < starts[pieces]:
            return lib.SWARM_NO_ROOM
        lengths = ffi.new("uint64_t[]", pieces)
        team = ffi.new("swarm_team *", (PIECE, starts, lengths))
        together([partial(lib.swarm_team_encode, team, backend, format, used, *inputs, out)] * self._threads)
        return lib.swarm_team_encoded(team, format, used, out, length)

    def _decode(self, *arguments: Any, squares: Any = None) -> Any:
        team = ffi.new("swarm_team *", {"piece": PIECE, "squares": ffi.NULL if squares is None else squares})
        together([partial(lib.swarm_team_decode, team, *arguments)] * self._threads)
        return lib.swarm_team_decoded(team)
