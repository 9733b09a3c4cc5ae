"""The Config of a command: the run's saved settings, then the TOML file's, then the flags."""

from pathlib import Path
from typing import Any

from swarm.checkpoint.inheriting import inherit
from swarm.config import Config
from swarm.data.text_files import read_text
from swarm.errors import UsageError
from swarm.limits import check_nesting, parse_toml, too_deep


def gather(config_file: str | None, flags: dict[str, Any]) -> Config:
    return inherit(_read_toml(Path(config_file)) if config_file else {}, flags)


def _read_toml(path: Path) -> dict[str, Any]:
    text = read_text(path)
    try:
        table = parse_toml(text)
    except RecursionError:
        raise too_deep(str(path)) from None
    except ValueError as error:  # the parser's own error, or Python's for an integer of thousands of digits
        raise UsageError(f"{path} is not valid TOML: {error}") from None
    check_nesting(table, str(path))
    settings = {key.replace("-", "_"): value for key, value in table.items()}
    if len(settings) < len(table):
        raise UsageError(f"{path} gives a setting twice, with - and with _")
    return settings
