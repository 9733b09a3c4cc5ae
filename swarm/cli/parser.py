"""Commands and flags. The run's flags and the worker's are derived from the fields of Config and Options."""

import argparse
import dataclasses
import re
import sys
import typing
from argparse import SUPPRESS
from collections.abc import Sequence
from difflib import get_close_matches
from typing import Any, Literal, NoReturn

from swarm.config import DASHBOARD, Config
from swarm.errors import UsageError, holds_key, redact, refuse_key
from swarm.options import Options, Quantize, flag

_CONTROLS = {
    "pause": "pause training; workers stay connected",
    "resume": "continue training after a pause",
    "save": "write a checkpoint now",
    "stop": "end the run with a checkpoint, from which it can be resumed",
    "kick": "disconnect a worker, which can join again",
}


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="swarm", description="Train one PyTorch model on whatever machines you have.")
    parser.add_argument("--version", action=_Version, nargs=0, default=SUPPRESS, help="show the version and exit")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, action: str, text: str, usage: str | None = None) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=text, description=text, usage=usage)
        sub.set_defaults(action=action)
        if name == "status":
            sub.add_argument("run", nargs="?", metavar="RUN", help="a run directory or JOIN (default: $SWARM_JOIN)")
        elif usage is None and name not in ("worker", "doctor"):
            sub.add_argument("run", metavar="RUN", help="the run directory")
        return sub

    train = command("train", "run:train", "run a coordinator and workers on this machine", "swarm train [OPTIONS]")
    train.add_argument(
        "--workers", type=int, metavar="N", help="worker processes to start (default: one for each GPU, or else 2)"
    )
    _add_settings(train)
    _add_fields(train, Options)
    _add_settings(command("coordinator", "run:coordinate", "hold the model and serve workers", "%(prog)s [OPTIONS]"))
    _add_worker(command("worker", "run:work", "join a coordinator and train"))
    doctor = command("doctor", "doctor:doctor", "check this machine, and its link to a coordinator")
    text = "the join string, a file that holds it, or a run directory (default: $SWARM_JOIN, else this machine alone)"
    doctor.add_argument("join", nargs="?", metavar="JOIN", help=text)
    _add_connect(doctor)
    _add_json(doctor)
    _add_json(command("status", "control:status", "show a run and its workers"))
    dashboard = command("dashboard", "control:dashboard", "serve the web page of a run, during it or afterwards")
    dashboard.add_argument("--bind", default=DASHBOARD, metavar="HOST:PORT", help=f"where (default: {DASHBOARD})")
    controls = {name: command(name, f"control:{name}", text) for name, text in _CONTROLS.items()}
    controls["save"].add_argument("--to", metavar="DIR", help="write the checkpoint to DIR, for --resume-from")
    controls["kick"].add_argument("name", metavar="NAME", help="the worker's name, as swarm status lists it")
    text = "leave the workers dialling, so that a restart finds them with their optimizer state"
    controls["stop"].add_argument("--keep-workers", action="store_true", help=text)
    invite = command("invite", "invitations:invite", "make a key for one person, and print what to send them")
    invite.add_argument("name", metavar="NAME", help="the person's name, which swarm status shows by their workers")
    revoke = command("revoke", "invitations:revoke", "drop one person's workers, and refuse their key for good")
    revoke.add_argument("name", metavar="NAME", help="as given to swarm invite, or join.txt for the shared key")
    evaluate = command("eval", "weights:evaluate", "validate a run's best or newest weights")
    for name in ("data", "validation-data"):
        text = f"the run's --{name}, if it has moved"
        evaluate.add_argument(f"--{name}", nargs="+", action="extend", metavar="PATH", help=text)
    _add_json(evaluate)
    sample = command("sample", "weights:sample_command", "generate text from a run's best or newest weights")
    sample.add_argument("--prompt", default="", metavar="TEXT", help="the text to continue, or a chat model's question")
    sample.add_argument("--length", type=int, default=400, metavar="N", help="tokens to generate (default: 400)")
    sample.add_argument("--temperature", type=float, default=0.8, metavar="X", help="0 is greedy (default: 0.8)")
    sample.add_argument("--seed", type=int, metavar="N", help="a seed, to get the same text every time")
    export = command("export", "weights:export", "write a run's best or newest weights for from_pretrained")
    export.add_argument("out", metavar="OUT_DIR", help="a new or empty folder")
    export.add_argument("--merge", action="store_true", help="write the whole model, with the LoRA adapter merged in")
    export.add_argument("--dtype", choices=("fp32", "bf16", "fp16"), help="the dtype (default: a lossless one)")
    for each in (evaluate, export):
        each.add_argument("--task", metavar="FILE.py:NAME", help="the run's task, if it has moved or was an object")
    for each in (evaluate, sample, export):
        each.add_argument("--step", type=int, metavar="N", help="use this step's checkpoint, not best/ or the newest")
        base = each.add_argument_group("for a run with --adapters-only")
        base.add_argument("--base", metavar="DIR", help="a folder that holds its base model (default: where it was)")
        if each is not export:
            base.add_argument("--quantize", choices=typing.get_args(Quantize), help="as for a worker (default: none)")
            base.add_argument("--device", metavar="NAME", help="cpu, cuda, cuda:N or mps (default: the best one)")
    reshard = command("reshard", "weights:reshard_command", "split a stopped run's newest checkpoint into N shards")
    reshard.add_argument("--shards", type=int, required=True, metavar="N", help="one for each rank; 1 is unsharded")
    reshard.add_argument("--placement", metavar="FILE", help="which shard holds which tensors (default: balanced)")
    return parser


def _add_settings(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", metavar="FILE.toml", help="read settings from a file; flags override it")
    parser.add_argument("--dry-run", action="store_true", default=SUPPRESS, help="only print what the run will need")
    _add_fields(parser, Config)


def _add_fields(parser: argparse.ArgumentParser, settings: type[Config | Options]) -> None:
    """Flags that are not given stay out of the result, so that they override nothing."""
    hints = typing.get_type_hints(settings)
    for field in dataclasses.fields(settings):
        if title := field.metadata["group"]:
            group = parser.add_argument_group(title)
        kind = hints[field.name]
        options: dict[str, Any] = {"metavar": field.metadata["metavar"]}
        if kind in (bool, bool | None):
            options = {"action": argparse.BooleanOptionalAction}
        elif field.name == "dashboard":
            options |= {"nargs": "?", "const": DASHBOARD}
        elif kind == Sequence[str]:
            options |= {"nargs": "+", "action": "extend"}
        elif typing.get_origin(kind) is Literal:
            options["metavar"] = "|".join(typing.get_args(kind))
        default = ("on" if field.default else "off") if kind is bool else field.default
        text = field.metadata["help"] + ("" if default in (None, ()) else f" (default: {default})")
        group.add_argument(flag(field.name), default=SUPPRESS, help=text, **options)


def _add_worker(parser: argparse.ArgumentParser) -> None:
    text = "the join string, which is the coordinator's address and key, or a file that holds it (default: $SWARM_JOIN)"
    parser.add_argument("join", nargs="?", metavar="JOIN", help=text)
    parser.add_argument("--name", metavar="NAME", help="this worker's name (default: the host's, with a random suffix)")
    parser.add_argument("--task", metavar="FILE.py:NAME", help="the run's swarm.Task; built-in models need none")
    _add_fields(parser, Options)
    _add_connect(parser)
    for name, when in (("connect", "at the start (default: 600)"), ("reconnect", "after a break (default: 3600)")):
        text = f"how long to keep trying to connect {when}"
        parser.add_argument(f"--{name}-timeout", type=float, default=SUPPRESS, metavar="SECONDS", help=text)
    levels = typing.get_args(Config.__annotations__["log_level"])
    parser.add_argument("--log-level", default="info", choices=levels, help="the lowest level logged (default: info)")
    parser.add_argument("--log-file", metavar="FILE", help="append the log to this file too")


def _add_connect(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--connect", metavar="HOST:PORT", help="connect here instead of the join string's address")


def _add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", dest="as_json", action="store_true", help="print JSON")


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)  # an abbreviation would break as soon as a flag is added

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        """Each subcommand refuses unknown arguments itself, so that the error suggests its own flags and help."""
        parsed, unknown = super().parse_known_args(args, namespace)
        if unknown:
            near = get_close_matches(unknown[0].partition("=")[0], self._option_string_actions, 1, cutoff=0.8)
            if any(map(holds_key, args or ())):  # after a space in a join string, the rest of the key is an argument
                unknown = [each if re.fullmatch(r"--[a-z_-]+", each) else "<not shown>" for each in unknown]
            self.error(f"unrecognized arguments: {' '.join(unknown)}" + "".join(f"; did you mean {n}?" for n in near))
        self._refuse_misplaced_keys(parsed)
        return parsed, unknown

    def _refuse_misplaced_keys(self, parsed: argparse.Namespace) -> None:
        takes_join = self.prog.rpartition(" ")[2] in ("status", *_CONTROLS)  # as RUN
        for action in self._actions:
            if action.dest == "join" or (action.dest == "run" and takes_join):
                continue
            given = getattr(parsed, action.dest, None)
            try:
                for value in given if isinstance(given, list) else [given]:
                    refuse_key(value, str(next(iter(action.option_strings), action.metavar)))
            except UsageError as error:
                self.error(str(error))

    def error(self, message: str) -> NoReturn:
        print(f"error: {redact(message)} (see {self.prog} --help)", file=sys.stderr)
        sys.exit(2)


class _Version(argparse.Action):
    """Looks the version up only when asked, which spares every other command the time."""

    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> NoReturn:
        from swarm.packages import version

        print(f"swarm {version()}")
        parser.exit()
