"""A placement as a user writes it: a list of `pieces` in TOML or JSON, whose names may be patterns."""

import json
from collections import Counter
from fnmatch import fnmatchcase
from typing import Any

import msgspec

from swarm.limits import parse_toml, too_deep
from swarm.sharding.placement import Piece, Placement, PlacementError, Shapes


class _File(msgspec.Struct, forbid_unknown_fields=True):
    pieces: list[Piece]


def parse(text: str, shapes: Shapes, ranks: int) -> Placement:
    try:
        pieces = msgspec.convert(_table(text), _File, strict=False).pieces
    except msgspec.ValidationError as error:
        raise PlacementError(f"{error}; write pieces = [{{ tensor = NAME, rank = N }}, ...]") from None
    return Placement(shapes, ranks, (each for piece in pieces for each in _matches(piece, shapes)))


def _table(text: str) -> Any:
    is_json = text.lstrip().startswith("{")  # which no TOML does
    try:
        return json.loads(text, object_pairs_hook=_without_repeats) if is_json else parse_toml(text)
    except RecursionError:
        raise PlacementError(str(too_deep("the file"))) from None
    except ValueError as error:
        kind = "JSON" if is_json else "TOML (and JSON must begin with a brace)"
        raise PlacementError(f"not valid {kind}: {error}") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for key in (key for key, count in Counter(key for key, _ in pairs).items() if count > 1):
        raise ValueError(f"an object has {key!r} twice")
    return dict(pairs)


def _matches(piece: Piece, shapes: Shapes) -> list[Piece]:
    """One that matches nothing stays as it is, to be refused as unknown."""
    names = [] if piece.tensor in shapes else [name for name in shapes if fnmatchcase(name, piece.tensor)]
    return [msgspec.structs.replace(piece, tensor=name) for name in names] or [piece]
