"""Warnings about the data, counted so that a million rows give one line."""

from collections import Counter


class Notes:
    """What was left out or cut: how often, and where first."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._first: dict[str, str] = {}

    def add(self, what: str, place: str) -> None:
        self._counts[what] += 1
        self._first.setdefault(what, place)

    def lines(self) -> list[str]:
        lines = (f"{what}: {count:,} (first at {self._first[what]})" for what, count in self._counts.items())
        return [line.encode(errors="backslashreplace").decode() for line in lines]  # a name may be any bytes
