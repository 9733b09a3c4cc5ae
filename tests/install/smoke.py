"""Checks the swarm that is installed for this Python, from an empty folder. It needs nothing but swarm.

python tests/install/smoke.py [c|numpy]      # the codec that it should have; by default c, with SIMD
"""

import json
import math
import os
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

TRAIN = "train --run-dir run --workers 2 --device cpu --layers 1 --heads 2 --width 32 --context 16 --batch-size 8"
STEPS = 200
WARNING = "the C codec is missing"


def require(condition: object, problem: str) -> None:
    if not condition:
        sys.exit(f"error: {problem}")


def output_of(*command: str | Path, cwd: Path, **environment: str) -> str:
    """Nothing in the environment may lead to the checkout, or choose the codec."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "SWARM_"))}
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    done = subprocess.run(command, cwd=cwd, env=kept | environment, errors="replace", timeout=1800, **streams)
    require(not done.returncode, f"{' '.join(map(str, command))} ended with status {done.returncode}:\n{done.stdout}")
    return done.stdout


def check(folder: Path, wants_c: bool) -> None:
    swarm = Path(sysconfig.get_path("scripts"), "swarm")
    place = output_of(sys.executable, "-c", "import swarm; print(swarm.__file__)", cwd=folder).strip()
    require(Path(place).is_relative_to(sysconfig.get_path("platlib")), f"swarm comes from {place}")

    shown = output_of(swarm, "--help", cwd=folder, PYTHONPROFILEIMPORTTIME="1")
    imported = {line.rpartition("|")[2].strip() for line in shown.splitlines() if line.startswith("import time:")}
    require("usage: swarm" in shown and "swarm.cli" in imported, f"swarm --help says:\n{shown}")
    require("torch" not in imported, "swarm --help imports torch")

    log = output_of(swarm, *TRAIN.split(), f"--steps={STEPS}", "--lr=1e-2", cwd=folder, SWARM_CACHE=str(folder))
    summary, status = (json.loads((folder / "run" / name).read_bytes()) for name in ("summary.json", "status.json"))
    first = json.loads((folder / "run/metrics.jsonl").read_bytes().splitlines()[0])
    require((summary["state"], summary["step"]) == ("finished", STEPS), f"the run did not finish: {summary}")
    require(math.isfinite(loss := summary["validation_loss"]) and loss < first["loss"], f"it learnt nothing: {summary}")
    require("replica differs" not in log, f"the replicas drifted apart:\n{log}")
    backends = {worker["hardware"]["simd"] for worker in status["workers"]}
    wanted = {"avx512", "avx2", "neon"} if wants_c else {"numpy"}
    require(backends and backends <= wanted, f"the codec was {backends}")
    require(log.count(WARNING) == (0 if wants_c else 3), f"each process warns once, and only without the C:\n{log}")
    print(f"trained on {', '.join(backends)}, from a loss of {first['loss']:.2f} to {loss:.2f}")


if __name__ == "__main__":
    require(sys.argv[1:] in ([], ["c"], ["numpy"]), str(__doc__))
    with tempfile.TemporaryDirectory(prefix="swarm-smoke-") as made:
        check(Path(made), wants_c=sys.argv[1:] != ["numpy"])
