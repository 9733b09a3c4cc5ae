"""Lists every name that a user's program can rely on: `python -m tests.compatibility.names`."""

import argparse
import inspect

import msgspec

import swarm
from swarm.cli import doctor
from swarm.cli.parser import build_parser
from swarm.monitor import prometheus
from swarm.options import Options


def commands():
    (choice,) = (action for action in build_parser()._actions if isinstance(action, argparse._SubParsersAction))
    return choice.choices


def command_line_names():
    for name, parser in {"": build_parser(), **commands()}.items():
        prefix = f"swarm {name}".strip()
        for action in parser._actions:
            for flag in action.option_strings:
                yield f"{prefix} {flag}"
        places = [action.metavar for action in parser._actions if not action.option_strings]
        yield from (" ".join([prefix, *places[: count + 1]]) for count in range(len(places)))


def call_names(name, call):
    """A parameter that may be given by position is listed with it."""
    parameters = [each for each in inspect.signature(call).parameters.values() if each.name != "self"]
    yield f"{name}()"
    for index, each in enumerate(parameters):
        if each.kind is each.VAR_KEYWORD and each.name != "options":
            yield f"{name}(**{each.name})"
        elif each.kind is each.VAR_KEYWORD:
            yield from (f"{name}({option}=)" for option in inspect.signature(Options).parameters)
        else:
            place = "" if each.kind is each.KEYWORD_ONLY else f"{index}: "
            yield f"{name}({place}{each.name}{'=' * (each.default is not each.empty)})"


def class_names(name, kind):
    if issubclass(kind, Exception):
        yield from (f"{name} is {base.__name__}" for base in kind.__mro__[1:-3])
        yield name
        return
    if not issubclass(kind, msgspec.Struct | swarm.JoinedRun):  # swarm makes those
        yield from call_names(name, kind)
    for member, value in vars(kind).items():
        if not member.startswith("_"):
            yield from call_names(f"{name}.{member}", value) if inspect.isfunction(value) else [f"{name}.{member}"]


def python_names():
    for module in (swarm, swarm.parallel):
        for name in module.__all__:
            value, whole = getattr(module, name), f"{module.__name__}.{name}"
            if inspect.isclass(value):
                yield from class_names(whole, value)
            else:
                yield from call_names(whole, value) if callable(value) else [whole]


def callback_names():
    for library in ("transformers", "lightning"):
        callback = getattr(swarm.integrations, library).SwarmCallback
        yield from call_names(f"swarm.integrations.{library}.SwarmCallback", callback)


def metric_names():
    yield from (f"/metrics swarm_{name}" for name, _, _ in prometheus._RUN_METRICS)
    yield from (f"/metrics swarm_worker_{name}" for name, _, _ in prometheus._WORKER_METRICS)


def doctor_names():
    for kind in (doctor.Report, doctor.Machine, doctor.Coordinator):
        yield from (f"doctor's JSON: {kind.__name__.lower()}.{key}" for key in kind.__struct_fields__)


def names():
    return {*command_line_names(), *python_names(), *callback_names(), *metric_names(), *doctor_names()}


if __name__ == "__main__":
    print(*sorted(names()), sep="\n")
