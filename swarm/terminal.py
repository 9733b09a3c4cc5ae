"""Outliving the terminal: once it has closed, as when an ssh session drops, every write to it fails."""

import io
import sys
from typing import Any


class _Lossy(io.FileIO):
    def write(self, content: Any, /) -> int:
        try:
            return super().write(content)
        except OSError:
            return memoryview(content).nbytes


def drop_unwritable_output() -> None:
    """For a process of swarm's own that trains: no print, ours or the task's, may keep it from saving or handing in."""
    if sys.platform != "win32":  # there a console is not a FileIO, and closing it ends its processes
        for name in ("stdout", "stderr"):
            stream = getattr(sys, name)
            if stream is not None and stream is getattr(sys, f"__{name}__"):
                stream.flush()
                buffer = io.BufferedWriter(_Lossy(stream.fileno(), "w", closefd=False))
                by_line = stream.line_buffering or stream.write_through
                setattr(sys, name, io.TextIOWrapper(buffer, stream.encoding, stream.errors, line_buffering=by_line))
