"""What the doctor finds. The fields of Report are the keys of `swarm doctor --json`."""

from msgspec import Struct, field

from swarm.bus.messages import Hardware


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
    """What was not found out is None."""

    address: str
    reached: bool = False
    swarm: str | None = None
    state: str | None = None
    round_trip_s: float | None = None
    down_bytes_per_s: float | None = None
    up_bytes_per_s: float | None = None
    download_s: float | None = None  # a new worker's first, at most
    exchange_s: float | None = None  # of a round
    round_s: float | None = None


class Notes(Struct):
    problems: list[str] = field(default_factory=list)  # each keeps this machine from working
    hints: list[str] = field(default_factory=list)


class Report(Struct, frozen=True):
    machine: Machine
    coordinator: Coordinator | None
    problems: list[str]
    hints: list[str]
