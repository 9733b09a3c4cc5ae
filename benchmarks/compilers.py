"""The C codec as zig builds it for the wheels, beside the system compiler's build, on each SIMD back end.

Both libraries work on the same buffers in turn, round after round. A ratio is the median of each round's ratio.
"""

import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

from benchmarks import harness
from benchmarks.codec import Bench, ms, ratio
from benchmarks.harness import Row
from csrc import toolchain
from swarm.codec import Codec, OuterStep, accumulate, native
from swarm.codec.spec import BLOCK
from swarm.config import Config, codecs


def passes(bench: Bench) -> dict[str, Callable[[], object]]:
    """What a round calls, with the default codecs."""
    up, down = (Codec(spec, bench.layout) for spec in codecs(Config()))
    own, commit = bytes(up.encode(bench.into)), bytes(down.encode(bench.values))
    target, addend, used = bench.target.numpy(), bench.addend.numpy(), up.check(own).used
    rates = {"keep": 0.5, "gain": 1.0, "direct": 1.0, "carried": 0.5}
    step = OuterStep(0, merged=bench.into.copy(), decay=0.1, rates=rates, momentum=bench.minus.copy())
    return {
        "encode a difference": partial(up.encode, bench.values, minus=bench.minus),
        "encode it and decay": partial(up.encode_delta, bench.values, bench.minus, 0.0),
        "check": partial(up.check, own),
        "add": partial(up.add, own, target, 0.5),
        "step and commit": partial(down.commit, target, addend, used, [step]),
        "apply a commit": partial(down.apply, commit, addend, target, (up, own, -0.8)),
        "accumulate": partial(accumulate, target, bench.values, 0.5),
    }


def compare(libraries: dict[str, Any], backend: str, bench: Bench) -> Iterator[Row]:
    def on(library: Any, call: Callable[[], Any]) -> Any:
        with patch.multiple(native, lib=library, _table_of=lambda _: library.swarm_backend_named(backend.encode())):
            return call()

    calls = {compiler: on(library, partial(passes, bench)) for compiler, library in libraries.items()}
    for name in calls["zig"]:
        times = bench.time({each: partial(on, library, calls[each][name]) for each, library in libraries.items()})
        yield {"back end": backend, "pass": name, **ms(times), "zig / cc": ratio(times, "zig", "cc")}


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--floats", type=int, default=25_000_000, help="rounded up to whole blocks")
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()
    compilers = {"cc": toolchain.system_compiler(), "zig": toolchain.zig_compiler(toolchain.own_platform())}
    libraries = {}
    with tempfile.TemporaryDirectory() as folder:
        for name, command in compilers.items():
            if command is None:
                sys.exit("this benchmark needs Linux with a C compiler")
            toolchain.compile_library(command, path := Path(folder, f"{name}.so"))
            libraries[name] = native.ffi.dlopen(str(path))
    bench = Bench(-(-options.floats // BLOCK) * BLOCK, options.rounds)
    backends = [each for each in native.available_backends() if each not in ("scalar", native.NUMPY)]
    harness.report([row for each in backends for row in compare(libraries, each, bench)], options.json)


if __name__ == "__main__":
    main()
