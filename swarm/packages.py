"""Other packages: their installed versions, importing the optional ones, and importing torch quickly."""

import gc
import logging
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module, metadata
from typing import Any

from swarm.errors import UsageError

_EXTRAS = {
    "transformers": "hf",
    "tokenizers": "hf",
    "huggingface_hub": "hf",
    "peft": "hf",
    "accelerate": "hf",
    "lightning": "lightning",
    "pytorch_lightning": "lightning",
    "pyarrow": "parquet",
    "tensorboard": "tensorboard",
    "torchao": "fp8",
    "bitsandbytes": "quantize",
    "async_upnp_client": "upnp",
}
_PIP_ARGUMENTS = {
    "fp8": "--upgrade torchao",
    "hf": "--upgrade transformers peft",  # peft brings accelerate
    "lightning": "lightning",
    "parquet": "pyarrow",
    "quantize": "--upgrade bitsandbytes",
    "tensorboard": "tensorboard",
    "upnp": "async-upnp-client",
}
# pip enforces an extra's floors only when the extra is named. These are checked here as well: older versions of the
# first two load a model without complaint and then compute something else, torchao's has renamed its classes, and
# bitsandbytes' are untried.
# A test keeps them equal to pyproject.toml's.
FLOORS = {"transformers": "5.21", "peft": "0.20", "torchao": "0.18", "bitsandbytes": "0.50"}


def require(module: str, purpose: str) -> Any:
    """`load` for swarm's own use of a package. It also keeps Hugging Face's libraries from running the Hub's code."""
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)  # or it asks for `kernels`
    if _EXTRAS[module.partition(".")[0]] == "hf" and "transformers" not in sys.modules:
        # If `kernels` is installed, importing bitsandbytes or some of transformers' models runs code from the Hub.
        sys.modules.setdefault("kernels", None)  # type: ignore[arg-type]
        os.environ.setdefault("USE_HUB_KERNELS", "NO")  # or the caller's own from_pretrained would miss it
        os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    if module.startswith("bitsandbytes") and "bitsandbytes" not in sys.modules:
        with _hidden("kernels"):  # even from a program that has imported transformers itself
            return load(module, purpose)
    return load(module, purpose)


@contextmanager
def _hidden(package: str) -> Iterator[None]:
    before = {package: sys.modules[package]} if package in sys.modules else {}
    sys.modules[package] = None  # type: ignore[assignment]
    try:
        yield
    finally:
        del sys.modules[package]
        sys.modules.update(before)


def load(module: str, purpose: str) -> Any:
    """Import an optional module as it is, or tell the user that `purpose` needs it and how to install it."""
    package = module.partition(".")[0]
    if problem := outdated(package):
        raise UsageError(problem)
    try:
        import_module(package)
    except ModuleNotFoundError as error:
        if error.name != package:
            raise
        raise UsageError(f"{purpose} needs {package}: {_install_hint(package)}") from None
    return import_module(module)


def outdated(package: str) -> str | None:
    """What to tell the user if the installed version is below its floor."""
    found = installed(package) if package in FLOORS else None
    if found is None or _release(found) >= _release(FLOORS[package]):
        return None
    return f"{package} {found} is installed, and swarm needs {FLOORS[package]} or later: {_install_hint(package)}"


def installed(package: str) -> str | None:
    """The version of a package, read without importing it."""
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def version() -> str:
    """swarm's own version. A clone that was never installed has none."""
    return installed("swarm-train") or "unknown"


def _release(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)]


def _install_hint(package: str) -> str:
    extra = _EXTRAS[package]
    return f"run `pip install {_PIP_ARGUMENTS[extra]}`, or in a clone of swarm `pip install '.[{extra}]'`"


def load_torch() -> None:
    """Import torch, and exempt all objects so far from garbage collection. Only for swarm's own processes."""
    with gc_paused():
        import_module("torch")
        gc.freeze()


@contextmanager
def gc_paused() -> Iterator[None]:
    """Importing torch makes a million objects and no garbage. Collecting meanwhile takes a third of the start-up."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()
