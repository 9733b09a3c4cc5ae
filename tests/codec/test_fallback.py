"""Without the C module. The other tests here hold the numpy back end to the same bits as the rest."""

import json

import numpy as np
import pytest

from swarm.codec.reference import exactly, single
from tests.codec.cases import MAGNITUDES, assert_same_bits, flushing
from tests.harness import FOREVER, metrics, until
from tests.processes import TINY_GPT

WARNING = "the C codec is missing"
USE = """
import numpy as np
from swarm.codec import Codec, CodecSpec, Layout, backend, scale

for _ in range(2):
    scale(values := np.float32([1, -2]), 2.0)
    print(backend(), Codec(CodecSpec.parse("dense:16"), Layout([2])).encode(values).hex())
"""


@pytest.fixture
def without_c(tmp_path):
    """The environment of a process that cannot import the module."""
    (folder := tmp_path / "without-c").mkdir()
    (folder / "sitecustomize.py").write_text("import sys\nsys.modules['swarm.codec._declarations'] = None\n")
    return {"PYTHONPATH": str(folder), "SWARM_SIMD": ""}


@pytest.mark.parametrize(("wish", "warnings"), [("", 1), ("numpy", 0)])
def test_a_process_warns_once_unless_it_asked_for_numpy(shell, without_c, wish, warnings):
    output = shell.python("-c", USE, **without_c | {"SWARM_SIMD": wish}).ends()
    assert output.count("numpy 010400004080c0\n") == 2
    assert output.count(WARNING) == output.count("SWARM_NATIVE=require") == warnings


@pytest.mark.parametrize("operation", [np.add, np.subtract, np.multiply, np.divide])
def test_a_thread_that_flushes_gets_the_processors_own_denormals(operation):
    rng, kinds = np.random.default_rng(0), ("around denormal", "just normal", "any exponent", "ties", "around one")
    sizes = np.concatenate([MAGNITUDES[kind](rng, 20_000).astype(np.float32) for kind in kinds])
    left, right = (rng.permutation(sizes) * rng.choice(np.float32([-1, 1]), len(sizes)) for _ in range(2))
    with np.errstate(all="ignore"):
        expected = operation(left, right)
        with flushing():
            mended, flushed = exactly(operation, left, right), operation(left, right)
    numbers = ~np.isnan(expected)
    assert_same_bits(mended[numbers], expected[numbers])
    assert (flushed[numbers] != expected[numbers]).sum() > 1000


@pytest.mark.parametrize("factor", [0.1, -0.0, 1e-40, -(2.0**-150), 3 * 2.0**-150, 2.0**-126 - 2.0**-151])
def test_a_factor_is_rounded_to_the_nearest_even(factor):
    expected = np.array([factor], np.float32)
    with flushing():
        found = single(factor)
    assert_same_bits(found, expected)


@pytest.mark.long
def test_a_worker_without_the_c_trains_beside_one_that_has_it(shell, without_c):
    """Each worker compares its replica's digest with the coordinator's at every commit, and says if they differ."""
    coordinator = shell.coordinator(steps=FOREVER, min_workers=2, **TINY_GPT)
    plain = shell.swarm("worker", shell.run_dir / "join.txt", "--name=plain", "--device=cpu", **without_c)
    fast = shell.worker("fast", device="cpu")
    until(lambda: sum(line["contributors"] == 2 for line in metrics(shell.run_dir)) >= 20, "rounds of both")
    shell.swarm("stop", shell.run_dir).ends()
    coordinator.ends()
    assert [worker.ends().count(WARNING) for worker in (plain, fast)] == [1, 0]
    assert "replica differs" not in plain.output + fast.output
    workers = {each["name"]: each for each in json.loads((shell.run_dir / "status.json").read_text())["workers"]}
    assert workers["plain"]["hardware"]["simd"] == "numpy" != workers["fast"]["hardware"]["simd"]
    assert workers["plain"]["refused"] == workers["fast"]["refused"] == 0
