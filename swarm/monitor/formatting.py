"""Numbers, statuses and summaries as text."""

from collections.abc import Mapping, Sequence
from datetime import timedelta

from swarm.events import Status, Summary, WorkerStatus


def size(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.3g} TB"


def min_to_max(counts: Sequence[int]) -> str:
    return " to ".join(f"{count:,}" for count in sorted({min(counts), max(counts)}))


def plural(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count:,} {noun}s"


def duration(seconds: float) -> str:
    return f"{seconds:.0f} s" if seconds < 120 else str(timedelta(seconds=round(seconds)))


def loss(value: float | None) -> str:
    return "-" if value is None else f"{value:.4f}"


def named(metrics: Mapping[str, float]) -> list[str]:
    return [f"{name} {value:.5g}" for name, value in metrics.items()]


def validation(value: float, perplexity: float | None, metrics: Mapping[str, float] | None = None) -> str:
    known = [] if perplexity is None else [f"perplexity {perplexity:.5g}"]
    return ", ".join([f"validation loss {loss(value)}", *known, *named(metrics or {})])


def validated_by_workers(version: int, quantize: str | None) -> str:
    """Which weights such a validation is of, as a remark after its figures."""
    return f" (on workers, of the replica at version {version}{f' with --quantize {quantize}' if quantize else ''})"


def latest_results(run: Status) -> list[str]:
    """One line with the last validation and the metrics, or none if there are neither."""
    if run.validation_loss is not None:
        return [validation(run.validation_loss, run.validation_perplexity, run.metrics)]
    return [", ".join(named(run.metrics))] if run.metrics else []


def status(run: Status) -> str:
    parts = [f"{run.state}: step {run.step} of {run.steps}", f"version {run.version}"]
    parts += [] if run.loss is None else [f"loss {loss(run.loss)}"]
    parts += [f"lr {run.lr:.3g}"] if run.lr else []  # workers with loops of their own may not report one
    lines = [", ".join([*parts, f"{run.samples_per_s:.0f} samples/s"]), *latest_results(run)]
    details = {"waiting for": run.waiting_for, "last checkpoint": run.last_checkpoint}
    lines += [f"{label} {value}" for label, value in details.items() if value]
    lines += [f"warning: {text}" for text in run.warnings]
    return "\n".join(lines + (["", *worker_table(run, len(run.workers))] if run.workers else []))


def worker_table(run: Status, max_rows: int) -> list[str]:
    """A heading and a line for each worker, dead workers last."""
    workers, total = sorted(run.workers, key=lambda each: each.state == "dead"), sum(w.samples for w in run.workers)
    rows: list[tuple[str, ...]] = [
        ("worker", "state", "device", "samples", "share", "samples/s", "loss", "agreement", "up", "down", "connected")
    ]
    rows += [_row(worker, total) for worker in workers[:max_rows]]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    return lines + ([f"and {len(workers) - max_rows} more"] if len(workers) > max_rows else [])


def saving(times: float) -> str:
    return f"{times:.0f}x fewer bytes" if times >= 2 else f"{1 / times:.2f} of dense"


def summary(run: Summary) -> str:
    results = [] if run.loss is None else [f"training loss {loss(run.loss)}"]
    if run.validation_loss is not None:
        remark = validated_by_workers(run.version, run.validation_quantize) * (run.validation_weights == "replica")
        results.append(validation(run.validation_loss, run.validation_perplexity, run.metrics) + remark)
    lines = [
        f"{run.state} at step {run.step} after {duration(run.seconds)}" + "; " * bool(results) + ", ".join(results)
    ]
    if run.validation_loss is None and run.metrics:  # they are from some earlier step
        lines.append(f"the latest metrics were {', '.join(named(run.metrics))}")
    if run.dense_bytes:
        exchanged = run.bytes_up + run.bytes_down - run.snapshot_bytes
        lines.append(
            f"exchanged {size(exchanged)} where dense fp32 takes {size(run.dense_bytes)}: "
            f"{saving(run.bytes_saved_ratio)} (and {size(run.snapshot_bytes)} of snapshots)"
        )
    return "\n".join(lines)


def _row(worker: WorkerStatus, total: int) -> tuple[str, ...]:
    speed = "-" if worker.samples_per_s is None else f"{worker.samples_per_s:.0f}"
    return (
        worker.name,
        worker.state,
        worker.hardware.device,
        str(worker.samples),
        f"{worker.samples / max(1, total):.0%}",
        speed,
        loss(worker.loss),
        "-" if worker.agreement is None else f"{worker.agreement:.2f}",
        size(worker.bytes_up),
        size(worker.bytes_down),
        duration(worker.connected_s),
    )
