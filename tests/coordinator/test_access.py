"""Who gets in, and what a peer that misbehaves costs the others."""

import dataclasses
import json
import stat

import msgspec
import psutil
import pytest

import swarm
from swarm.bus import messages as m
from swarm.bus import router, wire
from swarm.bus.control import ask
from swarm.bus.keys import JoinString, Keys
from swarm.bus.messages import Plan
from tests import tasks
from tests.harness import FOREVER, until
from tests.peers import HARDWARE, RawPeer
from tests.processes import TINY_GPT, flags


def test_registration_is_answered_with_manifest_codecs_and_version_and_heartbeats_with_telemetry(fleet):
    coordinator = fleet.start(tasks.tagging())
    with RawPeer(coordinator.join_string) as peer:
        peer.hello()
        welcome = peer.expect(m.Welcome)
        plan = msgspec.msgpack.decode(welcome.piece, type=Plan)
        assert (welcome.message.version, plan.up_codec, plan.down_codec) == (0, "topk:0.03:2", "topk:0.1:2")
        assert [(t.name, t.shape) for t in plan.manifest.tensors] == [
            ("embedding.weight", (20, 8)),
            ("mix.weight", (8, 8)),
            ("mix.bias", (8,)),
        ]
        peer.send(m.Heartbeat(12.5, round_trip_s=0.25, memory_bytes=1000, micro_batch=3))
        assert peer.expect(m.HeartbeatAck).message == m.HeartbeatAck(12.5)
        until(lambda: [each for each in coordinator.status().workers if each.micro_batch])
        listed = coordinator.status().worker("raw")
        assert (listed.state, listed.round_trip_s, listed.micro_batch, listed.hardware) == (
            "pending",
            0.25,
            3,
            HARDWARE,
        )


def with_byte(frames, index, value):
    return [frames[0][:index] + bytes([value]) + frames[0][index + 1 :], *frames[1:]]


def flood(peer):
    peer.hello()
    for _ in range(3 * router.MESSAGE_BURST):
        peer.send(m.Credit(0.0))


def ask_without_end(peer):
    for _ in range(3 * router.MESSAGE_BURST):
        peer.send(m.Request("status"))


def oversized_contribution(peer):
    peer.hello()
    peer.expect(m.Welcome)
    peer.send(m.Contribution(1, 1, 1, 0.0, 0.0, 0), b"x", total=10**9)


def raw(make):
    return lambda peer: peer.socket.send_multipart(make(peer.frames(m.Applied(0))))


BAD_MESSAGES = [
    (raw(lambda frames: [b"GET / HTTP/1.1"]), "bad_message", "not a swarm message"),
    (raw(lambda frames: with_byte(frames, 5, 200)), "bad_message", "unknown message type 200"),
    (raw(lambda frames: with_byte(frames, 4, 9)), "other_protocol", "protocol 9 and this swarm speaks 2"),
    (raw(lambda frames: [frames[0], b"\xc1"]), "bad_message", "malformed Applied"),
    (raw(lambda frames: [frames[0], bytes(wire.MAX_HEADER + 1)]), "bad_message", "the limit is 65536"),
    (raw(lambda frames: [*frames, bytes(wire.MAX_CHUNK + 1)]), "bad_message", "the limit is 524288"),
    (raw(lambda frames: frames * 4), "bad_message", "8 frames"),
    (lambda peer: peer.send(m.Applied(0)), "bad_message", "Applied is out of turn"),
    (lambda peer: (peer.hello(), peer.send(m.Pause())), "bad_message", "Pause is out of turn"),
    (lambda peer: peer.hello("x" * 65), "bad_name", "up to 64"),
    (lambda peer: peer.hello("a\nb"), "bad_name", "cannot name a worker"),
    (lambda peer: (peer.hello(instance=2), peer.send(m.Sync(b"other"))), "other_model", "not the run's"),
]


def test_a_bad_message_gets_a_coded_refusal_and_costs_only_its_sender(fleet, caplog):
    coordinator = fleet.start(tasks.regression(), steps=FOREVER)
    fleet.add(tasks.regression(), "good")
    coordinator.wait_for_workers(timeout=60)
    limits = [(flood, "bad_message", "too many messages"), (oversized_contribution, "bad_message", "1000000000 bytes")]
    limits.append((ask_without_end, "bad_message", "too many messages"))
    for misbehave, code, reason in limits + BAD_MESSAGES:
        with RawPeer(coordinator.join_string) as peer:
            misbehave(peer)
            refusal = peer.expect(m.Refusal).message
        assert refusal.code == code and reason in refusal.reason, refusal
        assert reason in caplog.text
    fleet.wait_for_step(coordinator.status().step + 8)
    assert fleet.events["leave"] == []


def test_a_frame_past_the_sockets_limit_closes_only_its_connection(fleet):
    coordinator = fleet.start(tasks.regression())
    with RawPeer(coordinator.join_string) as peer:
        peer.socket.send(bytes(2 * wire.MAX_FRAME))
        assert peer.monitor.poll(60_000)
    fleet.add(tasks.regression())
    assert fleet.finish().state == "finished"


def test_no_key_no_entry(fleet):
    coordinator = fleet.start(tasks.regression())
    join_string = JoinString.parse(coordinator.join_string)
    with RawPeer(coordinator.join_string, secure=False) as peer:
        peer.hello()
        assert peer.monitor.poll(60_000)
    wrong_secret = dataclasses.replace(join_string, secret=Keys().worker).reveal()
    with pytest.raises(swarm.SwarmError, match=f"{join_string.address} refused the key"):
        fleet.add(tasks.regression(), join=wrong_secret).result(60)
    other_run = Keys().join_string("worker", join_string.address).reveal()
    with pytest.raises(swarm.SwarmError, match=f"{join_string.address}: .*may be of another run"):
        fleet.add(tasks.regression(), join=other_run, connect_timeout=0.5).result(60)
    assert coordinator.status().workers == ()


@pytest.mark.parametrize("command", ["pause", "resume", "save", "stop", "kick"])
def test_the_join_key_gives_the_status_but_no_control(fleet, command):
    join_string = JoinString.parse(fleet.start(tasks.regression()).join_string)
    with pytest.raises(swarm.UsageError, match="needs the control key"):
        ask(join_string, m.Request(command))
    assert json.loads(ask(join_string, m.Request("status")))["state"] == "waiting"


def test_keys_stay_out_of_logs_command_lines_and_checkpoints_and_their_files_are_private(shell):
    log = shell.folder / "logs/run.log"
    run = shell.swarm(
        "train", *flags(run_dir=shell.run_dir, steps=FOREVER, log_level="debug", log_file=log, **TINY_GPT)
    )
    shell.wait_for_step(8)
    commands = [" ".join(child.cmdline()) for child in psutil.Process(run.pid).children()]
    assert len(commands) == 2
    shell.swarm("invite", shell.run_dir, "friend").ends()
    shell.swarm("stop", shell.run_dir).ends()
    private = [shell.run_dir / name for name in ("join.txt", "control.txt", "keys.json")]
    public = [path.read_bytes().decode("latin-1") for path in shell.run_dir.rglob("*.json*") if path not in private]
    secrets = [path.read_text().strip()[-40:] for path in private[:2]]
    keys = json.loads(private[2].read_text())["keys"]
    secrets += [keys["invitations"]["friend"], keys["server"], keys["worker"], keys["control"]]
    assert "DEBUG committed" in log.read_text()
    assert not [
        secret for secret in secrets for text in (run.ends(), log.read_text(), *commands, *public) if secret in text
    ]
    assert [stat.S_IMODE(path.stat().st_mode) for path in private] == [0o600] * 3


def test_a_taken_name_is_refused_without_rejoin_and_taken_over_with_it(fleet, tmp_path):
    for rejoin in (False, True):
        coordinator = fleet.start(tasks.regression(), run_dir=tmp_path / str(rejoin), steps=FOREVER, rejoin=rejoin)
        first = fleet.add(tasks.regression(), "pc")
        coordinator.wait_for_workers(timeout=60)
        second = fleet.add(tasks.regression(), "pc")
        with pytest.raises(swarm.SwarmError, match="replaced" if rejoin else "name_taken"):
            (first if rejoin else second).result(60)
        fleet.wait_for_step(coordinator.status().step + 12)
        assert [(worker.name, worker.state) for worker in coordinator.status().workers] == [("pc", "active")]
        coordinator.stop()


def test_a_full_run_refuses_until_a_worker_is_kicked(fleet):
    coordinator = fleet.start(tasks.regression(), steps=FOREVER, max_workers=1)
    first = fleet.add(tasks.regression(), "first")
    coordinator.wait_for_workers(timeout=60)
    with pytest.raises(swarm.SwarmError, match=r"run_full.*takes 1 workers"):
        fleet.add(tasks.regression(), "second").result(60)
    with pytest.raises(swarm.UsageError, match="no worker called 'third' is in the run; it has first"):
        coordinator.kick("third")
    coordinator.kick("first")
    with pytest.raises(swarm.SwarmError, match="kicked"):
        first.result(60)
    fleet.add(tasks.regression(), "second")
    until(lambda: fleet.state_of("second") == "active")
    assert fleet.state_of("first") == "dead"


def test_a_worker_with_another_shape_or_protocol_exits_showing_both_values(fleet, shell):
    fleet.start(tasks.regression())
    output = shell.worker("odd", task="tests.tasks:wider").ends(2)
    assert "0.weight is (48, 16) float32 (trained) here and (32, 16) float32 (trained) in the run" in output
    future_version = "from swarm.bus import wire; wire.VERSION += 1; from swarm.cli import main; main('worker')"
    output = shell.python("-c", future_version, shell.run_dir / "join.txt").ends(1)
    assert "speaks protocol 2 and this swarm speaks 3" in output
    with pytest.raises(swarm.UsageError, match="start the worker with the coordinator's --task"):
        fleet.add(None).result(60)
    fleet.add(tasks.regression())
    assert fleet.finish().state == "finished"
