"""Real processes that fork from one that has imported the libraries, which takes far longer than these runs do."""

import multiprocessing
import os
import runpy
import sys

from tests.harness import PATIENCE_S

_LIBRARIES = ["lightning", "transformers.models.gpt2.modeling_gpt2", "transformers.trainer", "trl.trainer.sft_trainer"]


def _run(arguments, log, folder, environment):
    with open(log, "a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    os.chdir(folder)
    os.environ.update(environment)
    if arguments[0] == "-m":
        sys.argv = arguments[1:]
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    else:
        sys.argv = arguments
        runpy.run_path(sys.argv[0], run_name="__main__")


class Forks:
    def __init__(self, folder):
        self.folder, self._logs = folder, {}
        has_fork = "forkserver" in multiprocessing.get_all_start_methods()
        self._context = multiprocessing.get_context("forkserver" if has_fork else "spawn")
        self._context.set_forkserver_preload(_LIBRARIES)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        for process, log in self._logs.items():
            process.kill()
            process.join()
            print(f"--- {log.name}\n{log.read_text(errors='replace')[-3000:]}")  # shown if the test fails

    def python(self, *arguments, **environment):
        (log := self.folder / f"fork-{len(self._logs)}.log").touch()
        process = self._context.Process(target=_run, args=([*map(str, arguments)], log, self.folder, environment))
        process.start()
        self._logs[process] = log
        return process

    def output_of(self, process):
        """Waits for it to succeed."""
        process.join(PATIENCE_S)
        output = self._logs[process].read_text(errors="replace")
        assert process.exitcode == 0 and "Traceback" not in output, output
        return output
