"""Which commits are kept, and who gets them in place of a snapshot."""

from swarm.bus.messages import Commit, Stamp, Sync
from swarm.coordinator.core.commit_log import CommitLog

MB = 2**20
FIRST = Stamp(0, b"0")


def extend(commit_log, megabytes):
    for _ in range(megabytes):
        commit_log.append(Commit(commit_log.version + 1, b"", 0), bytes(MB), 0.0)


def test_commits_are_kept_longer_only_while_somebody_is_downloading():
    commit_log = CommitLog(FIRST, 10 * MB)
    commit_log.catch_up(1, "far", Sync(b""), 0.0)
    extend(commit_log, 19)
    assert commit_log.pinned == FIRST
    commit_log.downloaders.discard("far")
    extend(commit_log, 1)
    assert (commit_log.pinned, len(commit_log._records)) == (None, 5)


def test_a_small_models_commits_are_not_worth_more_than_its_snapshot():
    commit_log = CommitLog(FIRST, 2 * MB)
    extend(commit_log, 2)
    assert commit_log.is_worth_replaying(FIRST)
    extend(commit_log, 1)
    assert commit_log.leads_on_from(FIRST) and not commit_log.is_worth_replaying(FIRST)
