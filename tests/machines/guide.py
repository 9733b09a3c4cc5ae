"""The guide's commands and messages, read out of the guide itself."""

import re
from collections import deque
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
PATH = ROOT / "docs" / "several-machines.md"


class Command(NamedTuple):
    machine: str
    text: str


class Guide:
    def __init__(self):
        self._sections = dict(re.findall(r"^## ([^\n]+)\n(.*?)(?=^## |\Z)", PATH.read_text(), re.MULTILINE | re.DOTALL))
        self._left = {title: deque(_commands(text)) for title, text in self._sections.items()}

    def take(self, title, start):
        """The section's next command, which must be the kind that the caller is ready for."""
        assert self._left[title], f"{title!r} has no command left, and the check expects {start!r}"
        command = self._left[title].popleft()
        assert command.text.startswith(start), f"{title!r} has {command.text!r} where the check expects {start!r}"
        return command

    def left(self):
        return [command.text for commands in self._left.values() for command in commands]

    def messages(self):
        cells = re.findall(r"^\| (`.*?) \|", self._sections["When it does not work"], re.MULTILINE)
        return [message for cell in cells for message in re.findall(r"`(.*?)`", cell)]


def _commands(section):
    for block in re.findall(r"(?:^    .*\n)+", section, re.MULTILINE):
        label, *lines = (line.strip() for line in block.splitlines())
        assert label.startswith("# on the "), f"{label!r} does not say on which machine it runs"
        yield from (Command(label.removeprefix("# on the "), line) for line in lines)
