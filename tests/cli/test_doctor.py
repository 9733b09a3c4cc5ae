"""`swarm doctor`, its probe, and what the coordinator says about joining."""

import dataclasses
import json
import logging
import socket
from contextlib import closing
from importlib import metadata

import msgspec
import pytest
import torch

import swarm
from swarm.bus import messages as m
from swarm.bus.address import Address
from swarm.bus.control import MAX_SPEED_TEST_BYTES, Prober, ask
from swarm.bus.keys import JoinString, Keys
from swarm.bus.router import Router
from swarm.cli.doctor import Notes, doctor, examine_link
from tests import tasks
from tests.harness import FOREVER, MANY_ROUNDS
from tests.peers import RawPeer
from tests.processes import TINY_GPT
from tests.relay import Relay

VERSION = metadata.version("swarm-train")


def test_it_reports_the_machine_the_run_and_the_link_and_leaves_no_trace(fleet, shell):
    coordinator = fleet.start(tasks.regression())
    with Relay(fleet.port) as relay:
        report = shell.json("doctor", fleet.run_dir, "--connect", relay.address)
        assert (
            10**4 < relay.bytes_up < 1.05 * MAX_SPEED_TEST_BYTES
            and 10**4 < relay.bytes_down < 1.05 * MAX_SPEED_TEST_BYTES
        )
    here, there = report["machine"], report["coordinator"]
    assert (here["swarm"], here["torch"], here["protocol"], here["curve"]) == (VERSION, torch.__version__, 2, True)
    assert here["hardware"]["simd"] == here["codec"] and here["extras"]["peft"] == metadata.version("peft")
    assert (there["address"], there["swarm"], there["state"]) == (relay.address, VERSION, "waiting")
    weight_bytes = 4 * sum(each.numel() for each in tasks.mlp().parameters())
    assert there["download_s"] == pytest.approx(there["round_trip_s"] + weight_bytes / there["down_bytes_per_s"])
    assert report["problems"] == [] and "--task FILE.py:NAME" in report["hints"][-1]
    assert coordinator.join_string[-40:] not in json.dumps(report)
    assert coordinator.status().workers == ()
    summary = coordinator.stop()
    assert (summary.bytes_up, summary.bytes_down) == (0, 0)


def test_without_torch_it_says_so_and_still_reaches_the_coordinator(fleet, shell):
    join = fleet.start(tasks.regression()).join_string
    (shell.folder / "torch.py").write_text("raise OSError('libtorch_cpu.so: cannot open shared object file')")
    output = shell.swarm("doctor", SWARM_JOIN=join, PYTHONPATH=str(shell.folder)).ends(1)
    assert "problem: torch does not import (libtorch_cpu.so: cannot open" in output
    assert f"127.0.0.1:{fleet.port}, reached" in output and "bit/s down" in output and join[-40:] not in output
    assert shell.swarm("--version", PYTHONPATH=str(shell.folder)).ends() == f"swarm {VERSION}\n"
    assert swarm.__version__ == VERSION


def test_alone_it_examines_this_machine_and_hints_at_what_is_slow(monkeypatch, capsys):
    monkeypatch.setattr("swarm.cli.doctor.backend", lambda: "numpy")
    monkeypatch.setattr("swarm.worker.gpu_advice._driver_vendor", lambda: "NVIDIA")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", None)
    doctor(None, None, as_json=False)
    output = capsys.readouterr().out
    assert "no problem found" in output and "coordinator" not in output
    assert "slow: install swarm again" in output and "torch is a CPU build" in output


def test_a_missing_file_or_join_string_is_a_mistake(tmp_path):
    with pytest.raises(swarm.UsageError, match=r"no join string in .*absent\.txt"):
        doctor(str(tmp_path / "absent.txt"), None, as_json=False)
    with pytest.raises(swarm.UsageError, match="give the join string"):
        doctor(None, "127.0.0.1:1", as_json=False)


def test_it_names_the_cause_when_it_does_not_get_in(fleet, capsys):
    join = JoinString.parse(fleet.start(tasks.regression()).join_string)
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        for change, cause in (
            ({"secret": Keys().worker}, "refused the key"),
            ({"address": Address(*unheard.getsockname())}, "loopback address"),
        ):
            with pytest.raises(SystemExit, match="1"):
                doctor(dataclasses.replace(join, **change).reveal(), None, as_json=True)
            report = json.loads(capsys.readouterr().out)
            assert not report["coordinator"]["reached"] and cause in report["problems"][0]


def test_the_outline_predicts_a_workers_bytes(fleet):
    fleet.start(None, steps=MANY_ROUNDS * TINY_GPT["local_steps"], **TINY_GPT | {"width": 128})
    outline = msgspec.json.decode(
        ask(JoinString.parse(fleet.coordinator.join_string), m.Request("outline")), type=m.RunOutline
    )
    fleet.add(None)
    summary = fleet.finish()
    assert not outline.needs_user_code and outline.download_bytes == 4 * summary.parameters
    assert outline.up_bytes == pytest.approx(summary.bytes_up / summary.version, rel=0.3)
    assert outline.down_bytes == pytest.approx((summary.bytes_down - summary.snapshot_bytes) / summary.version, rel=0.3)


def test_probes_beside_a_run_are_limited_and_cost_only_their_sender(fleet):
    coordinator = fleet.start(tasks.regression(), steps=FOREVER)
    fleet.add(tasks.regression(), "good")
    coordinator.wait_for_workers(timeout=60)

    def ask_and_never_read(peer):
        for _ in range(m.MAX_PROBES + 1):
            peer.send(m.Probe(m.MAX_PROBE))

    for abuse, reason in (
        (ask_and_never_read, "too many probes"),
        (lambda peer: peer.send(m.Probe(m.MAX_PROBE + 1)), "malformed Probe"),
        (lambda peer: peer.send(m.Probe(0), b"x", total=m.MAX_PROBE + 1), f"the limit is {m.MAX_PROBE}"),
    ):
        with RawPeer(coordinator.join_string) as peer:
            abuse(peer)
            assert reason in peer.expect(m.Refusal).message.reason
    with closing(Prober(JoinString.parse(coordinator.join_string))) as prober:
        assert prober.outline().state == "running"
    fleet.wait_for_step(coordinator.status().step + 8)
    assert [worker.name for worker in coordinator.status().workers] == ["good"] and fleet.events["leave"] == []


def test_only_the_outline_is_asked_of_the_run_and_its_control_characters_are_dropped():
    keys, notes, asked = Keys(), Notes(), []
    outline = {"swarm": "9\x1b[2J", "state": "running", "needs_user_code": False, "round_s": 1e-9}
    outline |= {"download_bytes": 1, "up_bytes": 1, "down_bytes": 1}

    def answer(item):
        if hasattr(item, "message"):
            asked.append(item.message)
            router.send(item.peer, m.Reply(), json.dumps(outline).encode())

    with closing(Router(Address("127.0.0.1", 0), keys, 60, answer)) as router:
        found = examine_link(keys.join_string("worker", router.address), notes)
    assert asked == [m.Request("outline")] and found.swarm == "9 [2J" and notes.problems == []
    assert "the coordinator has swarm 9 [2J" in notes.hints[0] and "--local-steps auto" in notes.hints[1]


def test_the_coordinator_tells_how_to_join_from_here_and_from_elsewhere(fleet, caplog):
    with pytest.raises(swarm.UsageError, match=r"--advertise cannot be 0\.0\.0\.0:7000"):
        fleet.start(tasks.regression(), advertise="0.0.0.0:7000")
    with caplog.at_level(logging.INFO, "swarm"):
        fleet.start("tests.tasks:regression", advertise="203.0.113.9:7000")
    bound = JoinString.parse((fleet.run_dir / "control.txt").read_text()).address
    assert f"join.txt --connect {bound} --task tests.tasks:regression" in caplog.text
    assert "reaches 203.0.113.9:7000, with a copy of join.txt: swarm worker join.txt --task tests.tasks:" in caplog.text
    assert f"a tunnel must lead from 203.0.113.9:7000 to {bound}" in caplog.text
