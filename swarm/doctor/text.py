"""The findings as lines for a terminal."""

from swarm.doctor.findings import Coordinator, Machine, Notes
from swarm.monitor import words


def machine(found: Machine) -> str:
    device = "unknown"
    if has := found.hardware:
        device = f"{has.device}: {has.description}, {words.size(has.memory_bytes)}, threads: {has.threads}"
    return _table(
        {
            "swarm": f"{found.swarm}, protocol {found.protocol}, file format {found.format}",
            "Python": f"{found.python} on {found.system}",
            "torch": found.torch or "does not import",
            "ZeroMQ": f"pyzmq {found.pyzmq}, libzmq {found.libzmq}, {'with' if found.curve else 'without'} CURVE",
            "extras": ", ".join(f"{name} {version}" for name, version in found.extras.items()) or "none",
            "codec": found.codec or "unusable",
            "CUDA codec": "built" if found.cuda_codec else "not built",
            "device": device,
        }
    )


def coordinator(found: Coordinator) -> str:
    rows = {"coordinator": f"{found.address}, {'reached' if found.reached else 'not reached'}"}
    if found.state:
        rows["run"] = f"{found.state}, on swarm {found.swarm}"
    if found.round_trip_s and found.down_bytes_per_s and found.up_bytes_per_s:
        rates = f"{_rate(found.down_bytes_per_s)} down, {_rate(found.up_bytes_per_s)} up"
        rows["link"] = f"{rates}, round trip {_time(found.round_trip_s)}"
    if found.download_s and found.exchange_s:
        rows["first download"] = f"up to {_time(found.download_s)}"
        rows["exchange"] = f"about {_time(found.exchange_s)} a round"
        rows["exchange"] += f"; a round takes {_time(found.round_s)} now" if found.round_s else ""
    return _table(rows)


def verdict(notes: Notes) -> str:
    problems = [f"problem: {each}" for each in notes.problems] or ["no problem found"]
    return "\n".join(["", *problems, *(f"hint: {each}" for each in notes.hints)])


def _table(rows: dict[str, str]) -> str:
    return "\n".join(f"{label:<16}{text}" for label, text in rows.items())


def _rate(bytes_per_s: float) -> str:
    return words.size(8 * bytes_per_s).replace("B", "bit/s")


def _time(seconds: float) -> str:
    if seconds < 0.9995:
        return f"{1000 * seconds:.3g} ms" if seconds >= 0.01 else f"{1000 * seconds:.1f} ms"
    return f"{seconds:.1f} s" if seconds < 10 else words.duration(min(seconds, 1e9))
