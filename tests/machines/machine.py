"""A machine: nameless namespaces for its network, processes, mounts and host name, with a home folder.

Its first process only reads a pipe from this one. However this one ends, the pipe closes, and the kernel then ends the
machine's other processes and removes its namespaces.
"""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress

import psutil

from tests.machines.guide import ROOT

PATIENCE_S = 120
_KINDS = ["--net", "--pid", "--mount", "--uts"]
UNSHARE = ["unshare", *_KINDS, "--fork", "--kill-child", "--mount-proc"]
# Users and ssh settings of its own, so that the real ones are neither read nor written.
_BOOT = """
mount --bind .passwd /etc/passwd
mount -t tmpfs tmpfs /etc/ssh
mount -t tmpfs -o mode=755 tmpfs /run
echo "$0" > /proc/sys/kernel/hostname
ip link set lo up
echo up
exec cat
"""


def until(condition, what):
    deadline = time.monotonic() + PATIENCE_S
    while not (value := condition()):
        assert time.monotonic() < deadline, f"waited in vain for {what}"
        time.sleep(0.1)
    return value


class Process(subprocess.Popen):
    def __init__(self, arguments, text, log, environment):
        self.text, self._log = text, log
        with log.open("w") as out:
            super().__init__(
                arguments, stdin=subprocess.DEVNULL, stdout=out, stderr=out, env=environment, start_new_session=True
            )

    @property
    def output(self):
        return self._log.read_text(errors="replace")

    def reaches(self, condition, what):
        """Waits for something that this process should bring about, but not past its end."""
        value = until(lambda: condition() or self.poll() is not None, f"{what} from {self.text!r}")
        assert self.poll() is None or condition(), f"{self.text!r} ended before {what}"
        return value

    def says(self, text):
        self.reaches(lambda: text in self.output, repr(text))

    def ends(self, status=0):
        assert self.wait(PATIENCE_S) == status, f"{self.text!r} ended with {self.returncode}, not {status}"
        assert "Traceback" not in self.output, f"{self.text!r} printed a traceback"
        return self.output

    def interrupt(self):
        """Ctrl-C, for the command and not for the nsenter around it."""
        (command,) = psutil.Process(self.pid).children()
        command.send_signal(signal.SIGINT)
        self.wait(PATIENCE_S)


class Machine:
    def __init__(self, name, home):
        self.name, self.home, self.processes = name, home, []
        (home / ".bin").mkdir(parents=True)
        (home / ".bin/swarm").write_text(f'#!/bin/sh\nexec "{sys.executable}" -m swarm "$@"\n')
        (home / ".bin/swarm").chmod(0o755)
        users = [f"root:*:0:0::{home}:/bin/sh", "me:*:1000:1000::/:/bin/sh", "sshd:*:101:65534::/run/sshd:/bin/false"]
        (home / ".passwd").write_text("\n".join(users) + "\n")
        self._environment = {
            "HOME": str(home),
            "PATH": f"{home / '.bin'}:{os.environ['PATH']}",
            "PYTHONPATH": str(ROOT),
            "OMP_NUM_THREADS": "1",
            "LANG": "C.UTF-8",
        }
        boot = [*UNSHARE, "sh", "-ec", _BOOT, name.replace(" ", "-")]
        self._holder = subprocess.Popen(
            boot, stdin=subprocess.PIPE, stdout=subprocess.PIPE, cwd=home, start_new_session=True
        )
        assert self._holder.stdout.readline() == b"up\n", f"the {name} did not come up"
        self.pid = psutil.Process(self._holder.pid).children()[0].pid

    def close(self):
        self._holder.communicate()
        for process in self.processes:
            with suppress(subprocess.TimeoutExpired):
                process.wait(PATIENCE_S)

    def start(self, text):
        """As if typed in the home folder."""
        log = self.home / f".process-{len(self.processes)}.log"
        self.processes.append(Process(self._inside(f"exec {text}"), text, log, self._environment))
        return self.processes[-1]

    def do(self, script):
        """For setting up and looking around. Returns the output."""
        done = subprocess.run(
            self._inside(script), env=self._environment, capture_output=True, text=True, timeout=PATIENCE_S
        )
        assert done.returncode == 0, f"{script!r} failed on the {self.name}: {done.stderr}"
        return done.stdout

    def listens(self, port):
        return bool(self.do(f"ss -Hltn sport = :{port}"))

    def _inside(self, script):
        return ["nsenter", f"--target={self.pid}", *_KINDS, "sh", "-ec", f"cd; {script}"]
