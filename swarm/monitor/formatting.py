"""Numbers, statuses and summaries as text."""

from collections.abc import Mapping, Sequence
from datetime import timedelta

from swarm.bus.messages import OWNER, SHARED
from swarm.events import InvitationStatus, Status, Summary, WorkerStatus, exchanged_bytes

WORKERS_KEPT = (
    "the workers keep dialling, by default for an hour, and a restart finds them; only those of swarm train have exited"
)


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


def shown(value: object) -> str:
    """A setting's value."""
    return "unset" if value in (None, []) else " ".join(value) if isinstance(value, list) else str(value)


def duration(seconds: float) -> str:
    return f"{seconds:.0f} s" if seconds < 120 else str(timedelta(seconds=round(seconds)))


def loss(value: float | None) -> str:
    return "-" if value is None else f"{value:.2e}" if 0 < abs(value) < 1e-3 else f"{value:.4f}"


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
        when = "" if run.validation_step is None else f"at step {run.validation_step}: "
        return [when + validation(run.validation_loss, run.validation_perplexity, run.metrics)]
    return [", ".join(named(run.metrics))] if run.metrics else []


def speed(run: Status) -> list[str]:
    """Nothing until the first round has shown it."""
    if run.state == "running" and not (run.samples_per_s or run.waiting_for):
        return []
    decimals = 2 if 0 < run.samples_per_s < 10 else 0
    return [f"{run.samples_per_s:.{decimals}f} samples/s"]


def outlook(run: Status) -> list[str]:
    """The time left and the bytes saved, as far as they are known."""
    left = [] if run.remaining_s is None else [f"{duration(run.remaining_s)} left"]
    return left + ([saving(run.bytes_saved_ratio)] if run.bytes_saved_ratio else [])


def status(run: Status) -> str:
    parts = [f"{run.state}: step {run.step} of {run.steps}", f"version {run.version}"]
    parts += [] if run.loss is None else [f"loss {loss(run.loss)}"]
    parts += [f"lr {run.lr:.3g}"] if run.lr else []  # workers with loops of their own may not report one
    lines = [", ".join([*parts, *speed(run)]), *latest_results(run)]
    lines += [", ".join(parts)] if (parts := outlook(run)) else []
    if run.failure or run.state == "failed":
        lines.append(
            f"it failed: {run.failure}" if run.failure else "its coordinator was killed; start it again to resume"
        )
    details = {"waiting for": run.waiting_for, "last checkpoint": run.last_checkpoint}
    lines += [f"{label} {value}" for label, value in details.items() if value]
    lines += [f"warning: {text}" for text in run.warnings]
    lines += ["", *worker_table(run, len(run.workers))] if run.workers else []
    return "\n".join(lines + (["", *_invitation_table(run)] if _has_invited(run) else []))


def worker_table(run: Status, max_rows: int) -> list[str]:
    """A heading and a line for each worker, dead workers last."""
    workers = sorted(run.workers, key=lambda each: each.state == "dead")
    rows = [_row(worker, run) for worker in workers[:max_rows]]
    return _table(rows) + ([f"and {len(workers) - max_rows} more"] if len(workers) > max_rows else [])


def saving(times: float) -> str:
    if times >= 2:
        return f"{times:.0f}x fewer bytes than dense fp32"
    return f"{1 / times:.2f} of dense fp32's bytes"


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
        saved = saving(run.bytes_saved_ratio).removesuffix(" than dense fp32")
        lines.append(
            f"exchanged {size(exchanged_bytes(run))} where dense fp32 takes {size(run.dense_bytes)}: "
            f"{saved} (and {size(run.snapshot_bytes)} of snapshots)"
        )
    return "\n".join(lines)


def _has_invited(run: Status) -> bool:
    return any(each.name not in (SHARED, OWNER) for each in run.invitations)


def _row(worker: WorkerStatus, run: Status) -> dict[str, str]:
    is_training = worker.state == "active" and worker.samples_per_s is not None
    return {
        "worker": worker.name,
        **({"invitation": worker.invitation} if _has_invited(run) else {}),
        "state": worker.departure or worker.state,
        "device": worker.hardware.device,
        "samples": str(worker.samples),
        "share": f"{worker.samples / max(1, run.samples):.0%}",
        "samples/s": f"{worker.samples_per_s:.0f}" if is_training else "-",
        "loss": loss(worker.loss),
        "agreement": "-" if worker.agreement is None else f"{worker.agreement:z.2f}",
        "up": size(worker.bytes_up),
        "down": size(worker.bytes_down),
        "connected": duration(worker.connected_s),
    }


def _invitation_table(run: Status) -> list[str]:
    def row(invitation: InvitationStatus) -> dict[str, str]:
        here = sum(each.invitation == invitation.name and each.state != "dead" for each in run.workers)
        return {
            "invitation": invitation.name,
            "workers": "revoked" if invitation.revoked else str(here),
            "samples": str(invitation.samples),
            "share": f"{invitation.samples / max(1, run.samples):.0%}",
        }

    return _table([row(each) for each in run.invitations])


def _table(rows: Sequence[Mapping[str, str]]) -> list[str]:
    """The rows' keys are the heading."""
    cells = [[*rows[0]], *([*row.values()] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
