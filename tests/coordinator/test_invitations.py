"""Keys for one person each: inviting, revoking, and whose names and work are whose."""

import json
import re
import secrets
import shutil
from pathlib import Path

import pytest

import swarm
from swarm.bus import messages as m
from swarm.bus.control import ask
from swarm.bus.keys import JoinString, Keys
from swarm.cli import control, invitations
from swarm.storage.last_status import last_status
from swarm.storage.run_dir import RunDir
from tests import tasks
from tests.harness import FOREVER, PATIENCE_S, until
from tests.peers import RawPeer

TASK = tasks.regression()


def invite(run_dir, name, capsys):
    """The message, and the notes for the owner."""
    capsys.readouterr()
    invitations.invite(str(run_dir), name)
    return capsys.readouterr()


def is_admitted(join):
    try:
        return bool(ask(JoinString.parse(join), m.Request("status")))
    except swarm.SwarmError as error:
        assert "refused the key: the run's owner has revoked it" in str(error)
        return False


def contributes(fleet, name):
    def samples():
        return sum(each.samples for each in fleet.coordinator.status().workers if each.name == name)

    before = samples()
    until(lambda: samples() > before, f"samples of {name}")


def refusal(join, name):
    with RawPeer(join) as peer:
        peer.hello(name, instance=secrets.randbits(63))
        return getattr(peer.expect(m.Welcome | m.Refusal).message, "code", None)


def test_revoking_drops_one_persons_workers_and_followers_for_good_and_nobody_elses(fleet):
    coordinator = fleet.start(TASK, steps=FOREVER)
    kept, revoked, shared = coordinator.invite("kept"), coordinator.invite("revoked"), coordinator.join_string
    assert len({kept, revoked, shared}) == 3 and coordinator.invite("kept") == kept
    joins = {"k": kept, "r1": revoked, "r2": revoked, "s": shared}
    workers = {name: fleet.add(TASK, name, join) for name, join in joins.items()}
    for name in workers:
        contributes(fleet, name)
    with RawPeer(revoked) as follower:
        follower.send(m.Follow())
        follower.expect(m.Welcome)
        coordinator.revoke("revoked")
        status = coordinator.status()
        assert follower.expect(m.Refusal).message.code == "revoked"
    assert {each.name: (each.invitation, each.departure) for each in status.workers} == {
        "k": ("kept", None),
        "s": ("join.txt", None),
        "r1": ("revoked", "removed"),
        "r2": ("revoked", "removed"),
    }
    theirs = status.worker("r1").samples + status.worker("r2").samples
    assert status.invitations[2] == swarm.InvitationStatus(name="revoked", samples=theirs, revoked=True)
    for name in ("r1", "r2"):
        assert "has revoked its invitation" in str(workers[name].exception(PATIENCE_S))
    contributes(fleet, "k")
    coordinator.stop()
    assert sorted(each.name for each in fleet.events["leave"]) == ["r1", "r2"]
    with pytest.raises(swarm.SwarmError, match="the run is over: use swarm invite"):
        coordinator.invite("late")

    coordinator = fleet.start(TASK, steps=FOREVER)
    assert [is_admitted(join) for join in (kept, shared, revoked)] == [True, True, False]
    assert is_admitted(again := coordinator.invite("revoked")) and again != revoked and not is_admitted(revoked)


@pytest.mark.parametrize("is_running", [True, False], ids=["running", "stopped"])
def test_the_commands_work_whether_or_not_the_run_is_going(fleet, capsys, is_running):
    old_shared, run = fleet.start(TASK, steps=FOREVER).join_string, RunDir(fleet.run_dir)
    if not is_running:
        fleet.coordinator.stop()
    first, second, repeated = (invite(run.path, name, capsys) for name in ("first", "Zoë B.", "first"))
    assert re.search(r"^    swarm doctor (\S+)\n.*\n    swarm worker \1 --task FILE.py:NAME$", first.out, re.MULTILINE)
    assert repeated.out == first.out and "same key" in repeated.err and "invited before" not in first.err
    assert "127.0.0.1 means this machine" in first.err and ("is not going" in first.err) != is_running
    assert "swarm://" not in first.err and "swarm revoke" in first.err
    invitations.revoke(str(run.path), "first")
    invitations.revoke(str(run.path), str(run.join_file))
    with pytest.raises(swarm.UsageError, match=r"'first' has no key to revoke; .* are Zoë B., join.txt"):
        invitations.revoke(str(run.path), "first")
    control.status(str(run.path), as_json=False)
    assert re.search(r"^Zoë B. +0 +0 +0%$", capsys.readouterr().out, re.MULTILINE)
    if not is_running:
        fleet.start(TASK, steps=FOREVER)
    joins = first.out, second.out, old_shared, run.join_file.read_text()
    assert list(map(is_admitted, joins)) == [False, True, False, True]
    noted = [(each["kind"], each["name"]) for each in map(json.loads, run.events_file.read_text().splitlines())]
    expected = [("invite", "first"), ("invite", "Zoë B."), ("revoke", "first"), ("revoke", "join.txt")]
    assert [each for each in noted if each[1]] == expected


def test_a_worker_whose_key_is_revoked_while_it_is_away_shows_as_removed(fleet):
    coordinator = fleet.start(TASK, steps=FOREVER)
    for name in ("kept", "revoked"):
        fleet.add(TASK, name, coordinator.invite(name))
        contributes(fleet, name)
    coordinator.stop(keep_workers=True)
    invitations.revoke(str(fleet.run_dir), "revoked")
    stopped = last_status(RunDir(fleet.run_dir))
    assert {each.name: each.departure for each in stopped.workers} == {"kept": "away", "revoked": "removed"}
    assert fleet.start(TASK, steps=FOREVER).status().worker("revoked").departure == "removed"


def test_a_restart_at_another_address_warns_that_the_join_strings_are_outdated(fleet, caplog):
    for _ in range(2):
        fleet.start(TASK).stop()
    assert "the run's address was" not in caplog.text
    port = fleet.port
    fleet.start(TASK, advertise="localhost:7000")
    assert f"the run's address was 127.0.0.1:{port} and is localhost:7000 now" in caplog.text


def test_an_invited_person_cannot_command_the_run(fleet):
    join = JoinString.parse(fleet.start(TASK).invite("friend"))
    for command in ("invite", "revoke", "stop", "kick"):
        with pytest.raises(swarm.UsageError, match="needs the control key"):
            ask(join, m.Request(command, "friend"))
    assert is_admitted(join.reveal())


def test_a_name_stays_with_its_invitation_while_its_worker_is_away_and_over_a_restart(fleet):
    coordinator = fleet.start(TASK, steps=FOREVER)
    ours, theirs, shared = coordinator.invite("ours"), coordinator.invite("theirs"), coordinator.join_string
    worker = fleet.add(TASK, "pc", ours)
    fleet.add(TASK, "laptop", shared)
    contributes(fleet, "pc")
    contributes(fleet, "laptop")
    assert {refusal(theirs, "pc"), refusal(shared, "pc"), refusal(theirs, "laptop")} == {"name_taken"}
    contributes(fleet, "pc")
    assert not worker.done()
    coordinator.stop()

    coordinator = fleet.start(TASK, steps=FOREVER)
    before = coordinator.status()
    assert {refusal(theirs, "pc"), refusal(shared, "pc"), refusal(theirs, "laptop")} == {"name_taken"}
    assert refusal(shared, "laptop") is None
    coordinator.revoke("ours")
    assert refusal(theirs, "pc") is None
    coordinator.pause()  # which publishes a status
    after = coordinator.status()
    assert (after.worker("pc").invitation, after.worker("pc").samples) == ("theirs", 0)
    assert after.worker("laptop").samples == before.worker("laptop").samples > 0
    assert [each.samples for each in after.invitations] == [each.samples for each in before.invitations]
    coordinator.stop()

    invitations.revoke(str(fleet.run_dir), "join.txt")
    coordinator = fleet.start(TASK, steps=FOREVER)
    assert [refusal(theirs, "laptop"), refusal(coordinator.join_string, "new")] == [None, None]
    assert refusal(theirs, "new") == "name_taken"
    assert refusal(theirs, "local-2") == "name_taken"
    squatter = fleet.add(TASK, "local-1")
    contributes(fleet, "local-1")
    assert refusal(RunDir(fleet.run_dir).control_file.read_text(), "local-1") is None
    assert "(replaced)" in str(squatter.exception(PATIENCE_S))


def test_a_run_that_waits_for_its_model_invites_and_revokes(fleet, capsys):
    fleet.coordinator = swarm.Coordinator(None, swarm.Config(run_dir=fleet.run_dir, own_loop=True, steps=10))
    message = invite(fleet.run_dir, "friend", capsys).out
    assert re.search(r"^    swarm.join\('swarm://\S+', model\)$", message, re.MULTILINE)
    with RawPeer(message) as peer:
        peer.send(
            m.Hello("pc", 1, m.Hardware(device="", description="", cores=1, threads=1, memory_bytes=1, simd=""), 4)
        )
        peer.expect(m.ModelWanted)
        assert [each.name for each in fleet.coordinator.status().invitations] == ["friend"]
        fleet.coordinator.revoke("friend")
        assert peer.expect(m.Refusal).message.code == "revoked"
    until(lambda: fleet.coordinator.status().waiting_for == "the first worker, which brings the model")


def test_a_run_of_the_first_release_keeps_its_keys_when_somebody_is_invited(tmp_path, capsys):
    stored = next((Path(__file__).parents[1] / "compatibility/format_1").glob("*/keys.json")).parent
    run = RunDir(shutil.copytree(stored, tmp_path / "run"))
    before, join = run.access(), run.join_file.read_text()
    assert JoinString.parse(invite(run.path, "friend", capsys).out).address == JoinString.parse(join).address
    assert run.access().keys.revoking("friend") == before.keys and run.join_file.read_text() == join
    assert [each.name for each in last_status(run).invitations] == ["friend"]


@pytest.mark.parametrize(
    ("name", "problem"),
    [
        ("", "cannot name an invitation"),
        ("a\nb", "cannot name an invitation"),
        ("$(reboot)", "cannot name an invitation"),
        ("x" * 65, "cannot name an invitation"),
        ("Join.txt", "one of the run's own keys"),
        ("owner", "one of the run's own keys"),
        ("FRIEND", "'friend' is invited already"),
    ],
)
def test_names_that_cannot_be_invited(name, problem):
    with pytest.raises(swarm.UsageError, match=problem):
        Keys().inviting("friend").inviting(name)


def test_without_a_run_there_is_nothing_to_invite_to(tmp_path):
    with pytest.raises(swarm.UsageError, match="start it first"):
        invitations.invite(str(tmp_path / "absent"), "friend")
    with pytest.raises(swarm.UsageError, match="is not a run directory"):
        invitations.revoke(str(tmp_path), "friend")
    assert not [*tmp_path.iterdir()]


@pytest.mark.long
def test_the_workers_of_swarm_train_outlast_the_shared_key_and_end_with_a_stop_that_keeps_the_others(shell):
    run = shell.swarm("train", "--task=tests.tasks:regression", f"--steps={FOREVER}", "--workers=1", "--run-dir=run")
    shell.wait_for_step(1)
    shell.swarm("revoke", "run", "join.txt").ends()
    friend = shell.worker("friend", task="tests.tasks:regression")
    until(lambda: sum(each["samples"] > 0 for each in shell.status()["workers"]) == 2)
    assert "a restart finds them" in shell.swarm("stop", "run", "--keep-workers").ends()
    output = run.ends()
    assert "to resume: swarm train --run-dir run\n" in output and "error" not in output
    friend.says("stopped it for a restart; dialling again")
    departures = {each["name"]: (each["invitation"], each["departure"]) for each in shell.status()["workers"]}
    assert departures == {"local-1": ("owner", "done"), "friend": ("join.txt", "away")}
