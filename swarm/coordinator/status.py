"""The status and the summary of a run that has its model. Only for the server's thread."""

import time
from typing import Literal

from swarm.coordinator.round import RoundRunner
from swarm.coordinator.state import GlobalState
from swarm.coordinator.validation import Validator
from swarm.events import RunState, Status, Summary
from swarm.storage.credits import invitation_statuses


def current_status(state: GlobalState, runner: RoundRunner, outcome: RunState | None) -> Status:
    """Without the results of validations and checkpoints, which come from other threads."""
    machine, meter, roster = runner.machine, runner.meter, runner.machine.roster
    run_state = outcome or ("paused" if machine.paused else "waiting" if machine.short_of_workers else "running")
    speed = meter.samples_per_s() if run_state == "running" and not machine.is_stalled else 0.0
    shares = roster.recent_shares()
    return Status(
        state=run_state,
        step=state.step,
        steps=state.plan.optimization.steps,
        version=state.stamp.version,
        lr=state.progress.lr,
        loss=state.progress.loss,
        validation_loss=None,
        samples=len(state.committed),
        samples_per_s=speed,
        waiting_for=machine.waiting_for(time.monotonic()),
        last_checkpoint=None,
        workers=tuple(worker.status(runner.credit(worker), shares.get(worker.name)) for worker in roster),
        local_steps=machine.round_steps,
        seconds=meter.totals().seconds,
        remaining_s=len(machine.ledger.remaining) / speed if speed else None,
        bytes_saved_ratio=state.progress.bytes_saved_ratio or None,
        warnings=machine.warnings(),
        metrics=dict(runner.logged.newest),
        invitations=invitation_statuses(roster.samples_by_invitation, roster.invited),
    )


def summary_of(
    outcome: Literal["finished", "stopped"],
    state: GlobalState,
    runner: RoundRunner,
    validator: Validator,
    validation_loss: float | None,
) -> Summary:
    """`validation_loss` is that of the final weights, if they were validated."""
    totals = runner.meter.totals()
    return Summary(
        state=outcome,
        step=state.step,
        version=state.stamp.version,
        samples=len(state.committed),
        loss=state.progress.loss,
        validation_loss=validation_loss,
        validation_perplexity=state.recipe.perplexity(validation_loss),
        metrics=runner.logged.newest | validator.last.metrics,
        validation_weights=None if validation_loss is None else validator.last.weights,
        validation_quantize=None if validation_loss is None else validator.last.quantize,
        parameters=state.master.layout.size,
        seconds=totals.seconds,
        bytes_up=totals.bytes_up,
        bytes_down=totals.bytes_down,
        snapshot_bytes=totals.snapshot_bytes,
        dense_bytes=state.progress.dense_bytes,
    )
