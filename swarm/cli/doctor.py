"""`swarm doctor`: check this machine, and its link to a coordinator.

Whatever is broken becomes a problem or a hint in the report, never an exception. The fields of `Report` are the keys of
`swarm doctor --json`.
"""

import os
import platform
import sys
from contextlib import closing, suppress
from ipaddress import ip_address, ip_network

import msgspec
import zmq
from msgspec import Struct, field

from swarm.bus import wire
from swarm.bus.address import Address
from swarm.bus.control import Prober, Speed
from swarm.bus.keys import JOIN_VARIABLE, JoinString, find_join_string
from swarm.bus.messages import Hardware, RunOutline
from swarm.codec import CodecSpec, backend
from swarm.codec.cuda import PTX
from swarm.codec.cuda_driver import CudaError
from swarm.errors import SwarmError, UsageError, first_line
from swarm.logs import logging_to
from swarm.monitor import formatting
from swarm.packages import installed, outdated, version
from swarm.storage.files import FORMAT_VERSION

_EXTRAS = ("transformers", "peft", "pyarrow", "tensorboard", "torchao", "bitsandbytes")
_PRIVATE = "is a private address, which only its own network reaches: from outside, the coordinator needs --advertise"
_RANGES = {
    "10.0.0.0/8": _PRIVATE,
    "172.16.0.0/12": _PRIVATE,
    "192.168.0.0/16": _PRIVATE,
    "100.64.0.0/10": "is Tailscale's or inside a provider's network: see whether `tailscale status` lists it",
}


class Machine(Struct, frozen=True):
    swarm: str
    protocol: int
    format: int  # of the run directory
    python: str
    system: str
    torch: str | None  # None if it does not import
    pyzmq: str
    libzmq: str
    curve: bool
    extras: dict[str, str]  # the optional packages that are installed, with their versions
    codec: str | None
    cuda_codec: bool
    hardware: Hardware | None  # as a worker would report it


class Coordinator(Struct):
    """A field is None if it could not be measured."""

    address: str
    reached: bool = False
    swarm: str | None = None
    state: str | None = None
    round_trip_s: float | None = None
    down_bytes_per_s: float | None = None
    up_bytes_per_s: float | None = None
    download_s: float | None = None  # a new worker's first download, at most
    exchange_s: float | None = None  # a round's upload and download
    round_s: float | None = None


class Notes(Struct):
    problems: list[str] = field(default_factory=list)  # each keeps this machine from working
    hints: list[str] = field(default_factory=list)


class Report(Struct, frozen=True):
    machine: Machine
    coordinator: Coordinator | None
    problems: list[str]
    hints: list[str]


def doctor(join: str | None, connect: str | None, as_json: bool) -> None:
    def show(lines: str) -> None:
        if not as_json:
            print(lines, flush=True)

    target, notes, there = None, Notes(), None
    if join is not None or connect is not None or os.environ.get(JOIN_VARIABLE):
        if (found := find_join_string(join, wait=lambda: False)) is None:
            place = join or os.environ[JOIN_VARIABLE]
            raise UsageError(f"there is no join string in {place}: copy join.txt from the coordinator's run directory")
        target = found.via(None if connect is None else Address.parse(connect))
    with logging_to("error"):  # the report says what the bus would warn of
        here = examine_machine(notes)
        show(_machine_table(here))
        if target and here.curve:
            there = examine_link(target, notes)
            show(_coordinator_table(there))
    problems = [f"problem: {each}" for each in notes.problems] or ["no problem found"]
    show("\n".join(["", *problems, *(f"hint: {each}" for each in notes.hints)]))
    if as_json:
        print(msgspec.json.encode(Report(here, there, notes.problems, notes.hints)).decode())
    if notes.problems:
        sys.exit(1)


def examine_machine(notes: Notes) -> Machine:
    codec, torch = _codec(notes), _torch(notes)
    hardware = _hardware(notes) if codec and torch else None
    if not (curve := bool(zmq.has("curve"))):
        notes.problems.append(
            "this libzmq has no CURVE, which every connection needs: "
            "run `pip install --force-reinstall --only-binary pyzmq pyzmq`"
        )
    notes.hints.extend(problem for name in _EXTRAS if (problem := outdated(name)))  # a run may not need it
    return Machine(
        swarm=version(),
        protocol=wire.VERSION,
        format=FORMAT_VERSION,
        python=platform.python_version(),
        system=platform.platform(),
        torch=torch,
        pyzmq=zmq.pyzmq_version(),
        libzmq=zmq.zmq_version(),
        curve=curve,
        extras={name: found for name in _EXTRAS if (found := installed(name))},
        codec=codec,
        cuda_codec=_has_cuda_codec(hardware, notes),
        hardware=hardware,
    )


def _codec(notes: Notes) -> str | None:
    try:
        name = backend()
    except SwarmError as error:
        notes.problems.append(str(error))
        return None
    if name == "numpy":
        notes.hints.append("the numpy codec is slow: install swarm again with SWARM_NATIVE=require")
    return name


def _torch(notes: Notes) -> str | None:
    try:
        import torch

        return str(torch.__version__)
    except Exception as error:  # a broken install raises anything, often OSError
        notes.problems.append(
            f"torch does not import ({first_line(error)}): install it again, as https://pytorch.org/get-started says"
        )
        return None


def _hardware(notes: Notes) -> Hardware | None:
    try:
        from swarm.trainer import hardware
        from swarm.worker import gpu_advice
        from swarm.worker.identity import describe_hardware

        found = describe_hardware(hardware.pick_device(None), hardware.pick_threads(None))
    except Exception as error:  # a broken driver raises anything too
        notes.problems.append(f"a worker cannot use its device ({first_line(error)}): start it with --device cpu")
        return None
    if advice := gpu_advice.why_unused():
        notes.hints.append(advice)
    return found


def _has_cuda_codec(hardware: Hardware | None, notes: Notes) -> bool:
    """Whether this install has the kernels. On a GPU they must also pass the check that a worker makes."""
    if not (hardware and hardware.device.startswith("cuda")):
        return PTX.exists()
    import torch

    from swarm.sync.gpu_codec import open_device, probe

    try:
        if device := open_device(torch.device(hardware.device)):
            probe(device, CodecSpec("topk", 0.03, 2))
            return True
        notes.hints.append("the CUDA codec is for NVIDIA's GPUs, so with this one the codec runs on the CPU")
    except (CudaError, RuntimeError) as error:
        notes.hints.append(f"the codec will run on the CPU, which is slower: {first_line(error)}")
    return False


def examine_link(join: JoinString, notes: Notes) -> Coordinator:
    found = Coordinator(str(join.address))
    try:
        with closing(Prober(join)) as prober:
            found.reached = True
            speed = prober.speed()
            found.round_trip_s, found.down_bytes_per_s, found.up_bytes_per_s = speed
            outline = prober.outline()
    except SwarmError as error:
        notes.problems.append(str(error))
        if not found.reached:
            with suppress(ValueError):  # a host name
                host = ip_address(join.address.host)
                notes.hints += [f"{host} {text}" for network, text in _RANGES.items() if host in ip_network(network)]
        return found
    if outline is None:
        notes.hints.append("the coordinator is starting or busy, and has not described its run: ask again later")
    else:
        _examine_run(outline, speed, found, notes)
    return found


def _examine_run(run: RunOutline, speed: Speed, found: Coordinator, notes: Notes) -> None:
    trip_s, down, up = speed
    found.swarm, found.state, found.round_s = run.swarm, run.state, run.round_s
    if run.download_bytes:  # a run of own loops has no model until its first worker
        found.download_s = trip_s + run.download_bytes / down
        found.exchange_s = trip_s + run.up_bytes / up + run.down_bytes / down
    if run.state in ("finished", "stopped", "failed"):
        notes.problems.append(f"the run has {run.state}, and takes no workers: start the coordinator again")
    if run.swarm != version():
        notes.hints.append(f"the coordinator has swarm {run.swarm} and this machine {version()}: install the same one")
    if run.needs_user_code:
        notes.hints.append("this run has its own task: a worker needs the same file and data, and --task FILE.py:NAME")
    if run.own_loop:
        notes.hints.append("this run has --own-loop: a worker is a training script that calls swarm.join")
    if run.round_s and found.exchange_s and found.exchange_s > run.round_s:
        notes.hints.append(
            "an exchange takes longer than a round: with --local-steps auto in delta mode, the default, the rounds "
            "will grow when a worker joins from here, and otherwise that worker will wait for its link"
        )


def _machine_table(found: Machine) -> str:
    device = "unknown"
    if hw := found.hardware:
        device = f"{hw.device}: {hw.description}, {formatting.size(hw.memory_bytes)}, threads: {hw.threads}"
    return _table(
        {
            "swarm": f"{found.swarm}, protocol {found.protocol}, file format {found.format}",
            "Python": f"{found.python} on {found.system}",
            "torch": found.torch or "does not import",
            "ZeroMQ": f"pyzmq {found.pyzmq}, libzmq {found.libzmq}, {'with' if found.curve else 'without'} CURVE",
            "extras": ", ".join(f"{name} {version}" for name, version in found.extras.items()) or "none",
            "codec": found.codec or "unusable",
            "CUDA codec": "installed" if found.cuda_codec else "unavailable",
            "device": device,
        }
    )


def _coordinator_table(found: Coordinator) -> str:
    rows = {"coordinator": f"{found.address}, {'reached' if found.reached else 'not reached'}"}
    if found.state:
        rows["run"] = f"{found.state}, on swarm {found.swarm}"
    if found.round_trip_s and found.down_bytes_per_s and found.up_bytes_per_s:
        rates = f"{_bit_rate(found.down_bytes_per_s)} down, {_bit_rate(found.up_bytes_per_s)} up"
        rows["link"] = f"{rates}, round trip {_time(found.round_trip_s)}"
    if found.download_s and found.exchange_s:
        rows["first download"] = f"up to {_time(found.download_s)}"
        rows["exchange"] = f"about {_time(found.exchange_s)} a round"
        rows["exchange"] += f"; a round takes {_time(found.round_s)} now" if found.round_s else ""
    return _table(rows)


def _table(rows: dict[str, str]) -> str:
    return "\n".join(f"{label:<16}{text}" for label, text in rows.items())


def _bit_rate(bytes_per_s: float) -> str:
    return formatting.size(8 * bytes_per_s).replace("B", "bit/s")


def _time(seconds: float) -> str:
    if seconds < 0.9995:
        return f"{1000 * seconds:.3g} ms" if seconds >= 0.01 else f"{1000 * seconds:.1f} ms"
    return f"{seconds:.1f} s" if seconds < 10 else formatting.duration(min(seconds, 1e9))
