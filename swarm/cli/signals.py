"""What SIGINT and SIGTERM do to a command that lasts."""

import contextlib
import os
import signal
from collections.abc import Callable


def stop_with(stop: Callable[[], None], abort: Callable[[], None] = lambda: None) -> None:
    """The first SIGINT or SIGTERM stops in good order, and the second at once."""

    def first(*_: object) -> None:
        if "TORCHELASTIC_RUN_ID" in os.environ:  # torchrun passes on a signal that its ranks may have had already
            ignore()
            return stop()
        _handle(second)
        with contextlib.suppress(OSError):  # not print, which the signal may have interrupted
            os.write(2, b"stopping; a second signal exits at once\n")
        stop()

    def second(*_: object) -> None:
        abort()
        os._exit(1)

    _handle(first)


def ignore() -> None:
    """With a handler, since children would inherit SIG_IGN."""
    _handle(lambda *_: None)


def _handle(handler: Callable[..., None]) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, handler)
