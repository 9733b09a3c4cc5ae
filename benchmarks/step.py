"""One exchange in delta mode with the default codecs, by phase, beside gloo's all_reduce; and the coordinator's memory.

The coordinator is the product's, with CURVE and its journal. Two real workers give the end-to-end figure. Light ones,
which replay prepared contributions and apply nothing, stand for larger fleets; their rows are the measured time from
the first send to the last arrival, plus the real workers' encode and apply, which a fleet does side by side.
"""

import statistics
import time

from benchmarks import harness, step_memory
from benchmarks import step_job as job
from benchmarks.harness import Row, Run
from benchmarks.step_gloo import all_reduce_s
from benchmarks.step_job import Span
from benchmarks.step_workers import LightWorkers, real_exchanges
from swarm.coordinator.server import Server

_FLEET_S = 5.0  # a light fleet makes fewer rounds if they take longer in all
_MOST_RANKS = 32
_ENCODE, _APPLY = "worker encode", "worker apply and digest"
_STEP = "merge, outer step and commit"  # one pass; a fleet of more than eight is merged as it arrives
_COMMIT = (_STEP, "digest", "journal")


def _watch(server: Server) -> list[Span]:
    """From now on, the spans of the coordinator's phases."""
    spans: list[Span] = []
    state = server.state
    for owner, method, phase in (
        (state.merger, "check", "check"),
        (state.merger, "add", "merge"),
        (state.down_codec, "commit", _STEP),
        (state.replica, "digest", "digest"),
        (server.runner._journal, "append", "journal"),
    ):
        setattr(owner, method, job.timed(getattr(owner, method), phase, spans))
    return spans


def _phases(workers: list[Span], coordinator: list[Span]) -> dict[str, float]:
    """Along the path that the slowest worker waits for. Up and down are what is left between the others."""
    encodes, applies = ([span for span in workers if span.phase == phase] for phase in (_ENCODE, _APPLY))
    start, encoded = min(span.start for span in encodes), max(span.stop for span in encodes)
    arrived, stop = max(span.start for span in applies), max(span.stop for span in applies)
    spans = [span for span in coordinator if encoded < span.stop < stop]
    closing = {span.phase: span for span in spans if span.phase in _COMMIT}
    if len(closing) != sum(span.phase in _COMMIT for span in spans) or closing.keys() != set(_COMMIT):
        raise AssertionError(f"an exchange was not one whole round: {[span.phase for span in spans]}")
    taking = {
        phase: sum(span.stop - max(span.start, encoded) for span in spans if span.phase == phase)
        for phase in ("check", "merge")
    }
    committing = {phase: closing[phase].stop - closing[phase].start for phase in _COMMIT}
    return {
        _ENCODE: encoded - start,
        "up": closing[_STEP].start - encoded - sum(taking.values()),
        **taking,
        **committing,
        "down": arrived - closing[_STEP].start - sum(committing.values()),
        _APPLY: stop - arrived,
        "exchange": stop - start,
    }


def _medians(exchanges: list[list[Span]], coordinator: list[Span]) -> dict[str, float]:
    each = [_phases(exchange, coordinator) for exchange in exchanges]
    return {phase: statistics.median(phases[phase] for phases in each) for phase in each[0]} | {"rounds": len(each)}


def _light_exchanges(workers: LightWorkers, rounds: int) -> list[list[Span]]:
    """The first one warms up, unless it is so long that it is the only one."""
    exchanges, deadline = [], time.monotonic() + _FLEET_S
    while len(exchanges) <= rounds and time.monotonic() < deadline:
        exchanges.append(workers.exchange())
    return exchanges[1:] or exchanges


def _fleets(size: str, counts: list[int], rounds: int) -> tuple[int, dict[tuple[int, str], dict[str, float]]]:
    """The number of parameters, and the median phases for each fleet."""
    with Run(job.task(size), **job.SETTINGS) as run:
        server = run.coordinator._server
        spans = _watch(server)
        real = _medians(real_exchanges(run, size, 2 + rounds)[2:], spans)  # Adam's first steps are all of one size
        fleets, own = {(2, "real"): real}, {phase: real[phase] for phase in (_ENCODE, _APPLY)}
        run.until(lambda: all(worker.state == "dead" for worker in run.coordinator.status().workers))
        workers = LightWorkers(run)
        for count in sorted(counts):
            workers.grow(count, server.state.stamp)
            light = _medians(_light_exchanges(workers, rounds), spans)
            fleets[count, "light"] = light | own | {"exchange": light["exchange"] + sum(own.values())}
        run.kill(workers.process)
        return server.state.replica.values.size, fleets


def latency(size: str, counts: list[int], rounds: int, gloo_bytes: float) -> list[Row]:
    parameters, fleets = _fleets(size, counts, rounds)
    ranks = {count for count in counts if count <= _MOST_RANKS and 4 * parameters * count <= gloo_bytes}
    gloo = {count: all_reduce_s(count, parameters, rounds) for count in sorted(ranks | {2})}
    rows: list[Row] = []
    for (count, kind), phases in fleets.items():
        which, exchange, peer = {"model": size, "workers": f"{count} {kind}"}, phases.pop("exchange"), gloo.get(count)
        rows.append(
            which
            | {
                "rounds": phases.pop("rounds"),
                "exchange, ms": round(1e3 * exchange, 1),
                "ns a parameter": round(1e9 * exchange / parameters, 2),
                "gloo all_reduce, ms": peer and round(1e3 * peer, 1),
                "gloo / swarm": peer and round(peer / exchange, 2),
            }
        )
        rows.append(which | {phase: round(1e3 * seconds, 1) for phase, seconds in phases.items()})
    return rows


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--sizes", nargs="*", choices=job.SHAPES, default=["1M", "25M", "124M"])
    parser.add_argument("--workers", type=int, nargs="*", help="light ones (8 and 128; for 124M, 8)")
    parser.add_argument("--rounds", type=int, default=5, help="to take the median of; fewer where they are long")
    parser.add_argument("--gloo-gb", type=float, default=1.0, help="leave gloo out where its tensors take more in all")
    parser.add_argument(
        "--memory",
        nargs="*",
        choices=job.SHAPES,
        default=["25M"] if step_memory.PEAK_RESET.exists() else [],
        help="the sizes whose memory is followed",
    )
    options = parser.parse_args()
    rows: list[Row] = []
    for size in options.sizes:
        counts = ([8] if size == "124M" else [8, 128]) if options.workers is None else options.workers
        rows += latency(size, counts, options.rounds, options.gloo_gb * 1e9)
    harness.report(rows + [row for size in options.memory for row in step_memory.memory(size)], options.json)


if __name__ == "__main__":
    main()
