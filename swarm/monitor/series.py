"""The data of the dashboard's charts and timeline, from a run's JSON-lines files.

Each line is read once. However long the run is, its curves take bounded memory, and a chart gets a few hundred points.
"""

import math
from array import array
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar

import msgspec
import numpy as np
from msgspec import Struct
from msgspec.structs import replace
from numpy.typing import NDArray

from swarm.events import CommitEvent, exchanged_bytes, training_seconds
from swarm.monitor.timeline import TimelineEntry
from swarm.storage.run_dir import RunDir, ValidationLine

T = TypeVar("T")

_KEPT_POINTS = 2**15  # of a curve. Past that, neighbours are merged, and zooming no longer shows single rounds
_POINTS = 600  # at most, in a chart
_METRIC_POINTS = 200  # the same for the chart of a metric, of which there may be many
_METRIC_CHARTS = 64
_SPEED_POINTS = 5  # throughput is averaged over these, since single rounds differ too much in length
_TREND_POINTS = 3  # at least, on each side of the comparison
_TIMELINE_ENTRIES = 200


class Window(NamedTuple):
    """The steps that a chart shows."""

    first: float = -math.inf
    last: float = math.inf


class Points(Struct, frozen=True):
    """Point i is the mean of `counts[i]` values, which are from the steps `first_steps[i]` to `steps[i]`."""

    first_steps: list[int]
    steps: list[int]
    values: list[float]
    counts: list[int]


class Trend(Struct, frozen=True):
    """The mean loss of the last `steps` steps, less that of as many before them."""

    steps: int
    change: float
    is_clear: bool  # it is more than twice its standard error


class Charts(Struct, frozen=True):
    loss: Points
    validation: Points
    samples_per_s: Points
    bytes: Points  # totals so far, as are the next
    dense_bytes: Points
    metrics: list[tuple[str, str, Points]]  # the name, and "training" or "validation"
    # These three are of the whole run, whatever the window.
    trend: Trend | None
    last_validations: list[tuple[int, float]]
    events: list[TimelineEntry]


class Series:
    """Not thread-safe. Steps are of `batch_size`, since a resume with another one counts them anew."""

    _last_commit: CommitEvent | None
    _last_checkpoint: TimelineEntry | None

    def __init__(self, run: RunDir, batch_size: int) -> None:
        self.batch_size = batch_size
        self._commits = _Tail(run.metrics_file, CommitEvent, self._forget_commits)
        self._validations = _Tail(run.validation_file, ValidationLine, self._forget_validations)
        self._events = _Tail(run.events_file, TimelineEntry, self._forget_events)
        self._steps_by_version: dict[int, int] = {}  # of validations and events from before the batch size changed
        self._forget_commits()
        self._forget_validations()
        self._forget_events()

    def read(self, window: Window | None = None) -> Charts:
        self._read_new_lines()
        window = window or Window()
        metrics = [
            (name, source, curve.means(window, _METRIC_POINTS))
            for source, curves in (("training", self._logged), ("validation", self._validated))
            for name, curve in curves.items()
        ]
        events = [*self._timeline, *([self._last_checkpoint] if self._last_checkpoint else [])]
        return Charts(
            loss=self._loss.means(window),
            validation=self._validation.means(window),
            samples_per_s=self._speed.means(window, smoothing=_SPEED_POINTS),
            bytes=self._bytes.running_totals(window),
            dense_bytes=self._dense_bytes.running_totals(window),
            metrics=metrics,
            trend=self._loss.trend(),
            last_validations=list(self._last_validations),
            events=sorted(events, key=lambda entry: entry.time),
        )

    def _read_new_lines(self) -> None:
        # These first, so that the commit of each is on disk.
        validations, entries = list(self._validations.new_lines()), list(self._events.new_lines())
        mentioned = {line.version for line in validations} | {entry.version for entry in entries}
        for commit in self._commits.new_lines():
            self._add_commit(commit, step := commit.samples // self.batch_size)
            if commit.version in mentioned and commit.step != step:
                self._steps_by_version[commit.version] = step
        for line in validations:
            step = self._steps_by_version.get(line.version or 0, line.step)
            _add_metrics(self._validated, step, line.metrics)
            if line.validation_loss is not None:
                self._validation.add(step, line.validation_loss)
                self._last_validations.append((step, line.validation_loss))
        for entry in (replace(each, step=self._steps_by_version.get(each.version, each.step)) for each in entries):
            if entry.kind == "checkpoint":  # only the last is listed, or they would crowd all else out
                self._last_checkpoint = entry
            else:
                self._timeline.append(entry)

    def _add_commit(self, commit: CommitEvent, step: int) -> None:
        before, self._last_commit = self._last_commit, commit
        if commit.loss is not None:
            self._loss.add(step, commit.loss)
        if before and (seconds := training_seconds(before, commit)) > 0:
            self._speed.add(step, commit.samples - before.samples, weight=seconds)
        self._bytes.add(step, exchanged_bytes(commit) - (exchanged_bytes(before) if before else 0))
        self._dense_bytes.add(step, commit.dense_bytes - (before.dense_bytes if before else 0))
        _add_metrics(self._logged, step, commit.metrics)

    def _forget_commits(self) -> None:
        self._loss, self._speed, self._bytes, self._dense_bytes = _Curve(), _Curve(), _Curve(), _Curve()
        self._logged: dict[str, _Curve] = {}
        self._last_commit = None

    def _forget_validations(self) -> None:
        self._validation = _Curve()
        self._validated: dict[str, _Curve] = {}
        self._last_validations: deque[tuple[int, float]] = deque(maxlen=2)

    def _forget_events(self) -> None:
        self._timeline: deque[TimelineEntry] = deque(maxlen=_TIMELINE_ENTRIES)
        self._last_checkpoint = None


def _add_metrics(curves: dict[str, "_Curve"], step: int, metrics: dict[str, float]) -> None:
    for name, value in metrics.items():
        if name not in curves and len(curves) < _METRIC_CHARTS:
            curves[name] = _Curve()
        if name in curves:
            curves[name].add(step, value)


class _Curve:
    """Values by step, in buckets. A bucket is a row of five numbers, and no two end at the same step."""

    _FIRST, _LAST, _SUM, _WEIGHT, _COUNT = range(5)

    def __init__(self) -> None:
        self._rows, self._per_bucket = array("d"), 1

    def add(self, step: int, value: float, weight: float = 1.0) -> None:
        rows = self._rows
        if rows and (rows[-1] < self._per_bucket or step <= rows[-4]):
            rows[-4:] = array("d", (max(step, rows[-4]), rows[-3] + value, rows[-2] + weight, rows[-1] + 1))
        elif len(rows) < 5 * _KEPT_POINTS:
            rows.extend((step, step, value, weight, 1))
        else:
            self._rows, self._per_bucket = array("d", self._merged(self._table(), 2).tobytes()), 2 * self._per_bucket
            self.add(step, value, weight)

    def means(self, window: Window, points: int = _POINTS, smoothing: int = 1) -> Points:
        """Each point is merged with the `smoothing - 1` before it."""
        rows = self._within(self._table(), window, points)
        smoothed = rows.copy()
        for shift in range(1, smoothing):
            smoothed[shift:, self._SUM :] += rows[:-shift, self._SUM :]
            smoothed[shift:, self._FIRST] = rows[:-shift, self._FIRST]
        first, last, total, weight, count = smoothed.T
        return Points(_whole(first), _whole(last), (total / weight).tolist(), _whole(count))

    def running_totals(self, window: Window) -> Points:
        table = self._table()
        steps = self._within(table, window, _POINTS)[:, self._LAST]
        totals = table[:, self._SUM].cumsum()[table[:, self._LAST].searchsorted(steps)]
        return Points(_whole(steps), _whole(steps), totals.tolist(), [1] * len(steps))

    def trend(self) -> Trend | None:
        """Of the last fifth of the curve, against the fifth before it."""
        table = self._table()
        size = max(_TREND_POINTS, len(table) // 5)
        if len(table) < 2 * size:
            return None
        means = table[:, self._SUM] / table[:, self._WEIGHT]
        before, after = means[-2 * size : -size], means[-size:]
        change, error = after.mean() - before.mean(), math.sqrt((before.var(ddof=1) + after.var(ddof=1)) / size)
        steps = table[-1, self._LAST] - table[-size - 1, self._LAST]
        return Trend(int(steps), float(change), bool(abs(change) > 2 * error))

    def _table(self) -> NDArray[np.float64]:
        return np.array(self._rows).reshape(-1, 5)

    def _within(self, table: NDArray[np.float64], window: Window, points: int) -> NDArray[np.float64]:
        """With a neighbour on each side, so that a line reaches the chart's edges."""
        steps = table[:, self._LAST]
        rows = table[max(0, steps.searchsorted(window.first) - 1) : steps.searchsorted(window.last, "right") + 1]
        size = 1
        while len(rows) > size * points:  # a power of two, so that a growing curve's points stay where they are
            size *= 2
        return self._merged(rows, size)

    def _merged(self, rows: NDArray[np.float64], size: int) -> NDArray[np.float64]:
        starts = np.arange(0, len(rows), size)
        merged: NDArray[np.float64] = np.add.reduceat(rows, starts)
        merged[:, self._FIRST] = rows[starts, self._FIRST]
        merged[:, self._LAST] = np.maximum.reduceat(rows[:, self._LAST], starts)
        return merged


def _whole(values: NDArray[np.float64]) -> list[int]:
    return list(map(int, values.tolist()))


class _Tail(Generic[T]):
    """Reads the new lines of a JSON-lines file. If a resume has cut the file back, it calls `reset` and starts over."""

    def __init__(self, path: Path, kind: type[T], reset: Callable[[], None]) -> None:
        self._path, self._decoder, self._reset = path, msgspec.json.Decoder(kind), reset
        self._end, self._last = 0, b""

    def new_lines(self) -> Iterator[T]:
        if not self._path.exists():
            return
        with self._path.open("rb") as file:
            file.seek(self._end - len(self._last))
            if file.read(len(self._last)) != self._last:
                self._end, self._last = file.seek(0), b""
                self._reset()
            while (raw := file.readline()).endswith(b"\n"):
                self._end, self._last = self._end + len(raw), raw
                with suppress(msgspec.MsgspecError, UnicodeDecodeError):
                    yield self._decoder.decode(raw)
