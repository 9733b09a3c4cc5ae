"""The status, the summary and the outline, put together from their sources."""

import statistics
import time
from pathlib import Path
from typing import Literal

from swarm.bus.messages import Outline
from swarm.codec import Codec
from swarm.config import codecs
from swarm.coordinator.core.roster import Member
from swarm.coordinator.meter import Meter
from swarm.coordinator.shell import Shell
from swarm.coordinator.state import GlobalState
from swarm.events import RunState, Status, Summary, WorkerStatus
from swarm.version import version

_WEIGHED_SAMPLES = 8


def status(
    state: GlobalState, shell: Shell, outcome: RunState | None, validation_loss: float | None, checkpoint: Path | None
) -> Status:
    core, now = shell.core, time.monotonic()
    speed = 0.0 if outcome else shell.meter.samples_per_s()
    is_running = not (outcome or core.paused or core.short_of_workers)
    return Status(
        state=outcome or ("paused" if core.paused else "waiting" if core.short_of_workers else "running"),
        step=state.step,
        steps=state.plan.optimization.steps,
        version=state.stamp.version,
        lr=state.progress.lr,
        loss=state.progress.loss,
        validation_loss=validation_loss,
        samples=len(state.committed),
        samples_per_s=speed,
        waiting_for=core.waiting_for(now),
        last_checkpoint=None if checkpoint is None else str(checkpoint),
        workers=tuple(_worker(member, shell.meter, now) for member in core.roster),
        local_steps=core.round_steps,
        validation_perplexity=state.job.perplexity(validation_loss),
        seconds=shell.meter.totals().seconds,
        remaining_s=len(core.ledger.remaining) / speed if speed and is_running else None,
        bytes_saved_ratio=state.progress.bytes_saved_ratio or None,
        warnings=core.warnings(),
    )


def summary(
    state: GlobalState, shell: Shell, outcome: Literal["finished", "stopped"], validation_loss: float | None
) -> Summary:
    return Summary(
        state=outcome,
        step=state.step,
        version=state.stamp.version,
        samples=len(state.committed),
        loss=state.progress.loss,
        validation_loss=validation_loss,
        validation_perplexity=state.job.perplexity(validation_loss),
        parameters=state.master.layout.size,
        dense_bytes=state.progress.dense_bytes,
        **shell.meter.totals()._asdict(),
    )


def _worker(member: Member, meter: Meter, now: float) -> WorkerStatus:
    traffic, telemetry = meter.of(member.name, member.peer), member.telemetry
    return WorkerStatus(
        name=member.name,
        state=member.state,
        samples=member.samples,
        samples_per_s=member.speed,
        bytes_up=traffic["up"],
        bytes_down=traffic["down"],
        contributions=member.contributions,
        refused=member.refused,
        connected_s=member.connected_s(now),
        round_trip_s=telemetry.round_trip_s if telemetry else None,
        memory_bytes=telemetry.memory_bytes if telemetry else None,
        micro_batch=telemetry.micro_batch if telemetry else None,
        hardware=member.hardware,
        exchange_s=statistics.median(member.exchanges_s) if member.exchanges_s else None,
        loss=member.loss,
        agreement=member.agreement,
    )


def outline(state: GlobalState, status: Status) -> Outline:
    """From sizes alone, since this runs between rounds: nothing is encoded or copied."""
    config, buffer_bytes = state.config, sum(each.nbytes for each in state.replica.buffers.values())
    frozen_bytes = sum(each.nbytes for each in state.master.frozen.values())
    round_samples = status.local_steps * config.batch_size
    share = round_samples / (1 + sum(worker.state != "dead" for worker in status.workers))
    token_bytes = share * len(state.job.lease_payload(((0, _WEIGHED_SAMPLES),), config.seed)) / _WEIGHED_SAMPLES
    is_training = status.state == "running" and status.samples_per_s > 0
    return Outline(
        swarm=version(),
        state=status.state,
        needs_task=state.plan.recipe is None,
        download_bytes=state.replica.values.nbytes + buffer_bytes + frozen_bytes,
        up_bytes=state.merger.max_payload,
        down_bytes=Codec(codecs(config)[1], state.master.layout).capacity + buffer_bytes + round(token_bytes),
        round_s=round_samples / status.samples_per_s if is_training else None,
    )
