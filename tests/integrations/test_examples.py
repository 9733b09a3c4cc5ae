"""The three examples: how little swarm adds to them, and that they train through crashes as real processes."""

import os
import re
import runpy
import sys

import pytest
import safetensors.torch

from tests.harness import metrics, until
from tests.integrations.runs import assert_final
from tests.processes import ROOT

EXAMPLES = ["own_loop.py", "hf_trainer.py", "lightning_trainer.py"]
_MARK = re.compile(r"  # swarm(?:, in place of `(.+)`)?$")


def single_machine_form(source):
    """Returns the script without its marked lines, and their number. The body of a marked `with` moves left."""
    lines, marked, in_block = [], 0, False
    for line in source.splitlines():
        in_block &= not line or line.startswith(" ")
        line = line.removeprefix("    ") if in_block else line
        if not (mark := _MARK.search(line)):
            lines.append(line)
            continue
        marked += 1
        in_block |= line.startswith("with ")
        if mark[1]:
            lines.append(re.match(" *", line)[0] + mark[1])
    return "\n".join(lines), marked


def accuracy(output):
    return float(re.findall(r"accuracy (\d\.\d+)\n", output)[-1])


@pytest.mark.parametrize("name", EXAMPLES)
def test_without_at_most_five_lines_it_is_a_single_machine_script(name, tmp_path, monkeypatch, capsys):
    script, marked = single_machine_form((ROOT / "examples" / name).read_text(encoding="utf-8"))
    assert 0 < marked <= 5 and "swarm" not in script.split('"""', 2)[2].lower()
    (tmp_path / name).write_text(script, encoding="utf-8")
    monkeypatch.setattr(sys, "argv", [name, str(tmp_path / "out")])
    monkeypatch.setattr("os.environ", os.environ.copy())  # seed_everything writes to it
    runpy.run_path(str(tmp_path / name))
    assert accuracy(capsys.readouterr().out) > 0.9 and (tmp_path / "out/model.safetensors").exists()


@pytest.mark.long
@pytest.mark.parametrize("name", EXAMPLES)
def test_two_workers_finish_through_a_killed_worker_and_a_killed_coordinator(name, forks):
    path, run_dir = ROOT / "examples" / name, forks.folder / "run"
    command = re.search(r"^swarm (coordinator .*) --run-dir", path.read_text(encoding="utf-8"), re.MULTILINE)[1].split()
    steps = int(command[command.index("--steps") + 1])

    def coordinator():  # the run waits while a worker is missing, so it cannot end before the worker is back
        return forks.python("-m", "swarm", *command, "--run-dir", run_dir, "--min-workers=2")

    def worker(output):
        return forks.python(path, output, SWARM_JOIN=str(run_dir))

    def kill(process):
        process.kill()
        process.join()
        assert process.exitcode != 0 and metrics(run_dir)[-1]["step"] < steps

    first, survivor, victim = coordinator(), worker("a"), worker("b")
    until(lambda: (lines := metrics(run_dir)) and lines[-1]["step"] >= steps // 10)
    kill(victim)
    restarted, killed_at = worker("b"), metrics(run_dir)[-1]["step"]
    until(lambda: (last := metrics(run_dir)[-1])["step"] > killed_at + steps // 5 and last["contributors"] == 2)
    kill(first)
    forks.output_of(coordinator())

    commits = metrics(run_dir)
    assert commits[-1]["step"] == steps and commits[-1]["loss"] < commits[0]["loss"] / 2
    for process, output in ((survivor, "a"), (restarted, "b")):
        assert accuracy(forks.output_of(process)) > 0.9
        assert_final(run_dir, safetensors.torch.load_file(forks.folder / output / "model.safetensors"))
