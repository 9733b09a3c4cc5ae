"""`swarm reshard`: a run's newest checkpoint, cut for another number of ranks."""

from pathlib import Path

from swarm.checkpoint import shelf, store
from swarm.checkpoint.run_dir import RunDir
from swarm.coordinator import placing
from swarm.errors import UsageError
from swarm.sharding.placement import Placement
from swarm.sharding.states import uncuttable

_MOST_SHARDS = 4096


def reshard(run: RunDir, shards: int, placement_file: str | None = None) -> tuple[Path, Placement]:
    """Its version stays as it is, so the journal still follows it."""
    if not 1 <= shards <= _MOST_SHARDS:
        raise UsageError(f"--shards cannot be {shards}: give the number of ranks, from 1 to {_MOST_SHARDS}")
    if run.is_running():
        raise UsageError(f"a coordinator is running on {run.path}: end it first, with `swarm stop`")
    run.record()
    run.claim()
    try:
        if (found := shelf.newest_whole(run)) is None:
            raise UsageError(f"{run.path} has no checkpoint yet, and starts on any number of ranks")
        return _reshard(found, shards, placement_file)
    finally:
        run.release()


def _reshard(found: Path, shards: int, placement_file: str | None) -> tuple[Path, Placement]:
    path = found.with_suffix("")  # a crash may have left it under the name that it has while it is replaced
    for each in (found, path):
        store.check_replaceable(each)
    checkpoint = store.load(found)
    whole = uncuttable(checkpoint.shards, checkpoint.placement)
    why = f"{checkpoint.record.optimizer} keeps state for it in other shapes than its own"
    placement = placing.choose(checkpoint.placement.shapes, shards, placement_file, whole, why)
    if placement != checkpoint.placement or path != found:
        store.save(checkpoint.resharded(placement), path, found / store.TOKENIZER)
    return path, placement
