"""Prints the requirements of `make floors`: the oldest versions that pyproject.toml accepts, and the tests' tools."""

import re
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
TOOLS = ("hypothesis", "playwright", "pytest", "pytest-timeout", "pytest-xdist", "setuptools")


def declared() -> dict[str, str]:
    """The floor of each dependency that has one, including those of every extra."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    requirements = [
        each for group in (project["dependencies"], *project["optional-dependencies"].values()) for each in group
    ]
    return dict(found.groups() for each in requirements if (found := re.match(r"([\w.-]+).*?>=\s*([\d.]+)", each)))


def requirements() -> list[str]:
    pins = (ROOT / "constraints.txt").read_text(encoding="utf-8").splitlines()
    tools = [pin for pin in pins if pin.partition("==")[0] in TOOLS]
    # Only the tests use datasets and trl. They have no pins here, so pip takes the newest that accept our floors.
    return [*(f"{name}=={floor}" for name, floor in declared().items()), *tools, "datasets", "trl"]


if __name__ == "__main__":
    print(*requirements(), sep="\n")
