"""Examining this machine. Whatever is broken here becomes a note, never an exception."""

import os
import platform
import shutil

import zmq

from swarm.bus import wire
from swarm.bus.messages import Hardware
from swarm.checkpoint.files import FORMAT_VERSION
from swarm.codec import backend
from swarm.codec.cuda import CudaError, Kernels
from swarm.doctor.findings import Machine, Notes
from swarm.errors import SwarmError, first_line
from swarm.extras import outdated
from swarm.version import installed, version

_EXTRAS = ("transformers", "peft", "pyarrow", "tensorboard")


def examine(notes: Notes) -> Machine:
    codec, torch = _codec(notes), _torch(notes)
    hardware = _hardware(notes) if codec and torch else None
    if not (curve := bool(zmq.has("curve"))):
        notes.problems.append(
            "this libzmq has no CURVE, which every connection needs: "
            "run `pip install --force-reinstall --only-binary pyzmq pyzmq`"
        )
    notes.hints.extend(problem for name in _EXTRAS if (problem := outdated(name)))  # a run may not need it
    return Machine(
        swarm=version(),
        protocol=wire.VERSION,
        format=FORMAT_VERSION,
        python=platform.python_version(),
        system=platform.platform(),
        torch=torch,
        pyzmq=zmq.pyzmq_version(),
        libzmq=zmq.zmq_version(),
        curve=curve,
        extras={name: found for name in _EXTRAS if (found := installed(name))},
        codec=codec,
        cuda_codec=_has_cuda_codec(hardware, notes),
        hardware=hardware,
    )


def _codec(notes: Notes) -> str | None:
    try:
        name = backend()
    except SwarmError as error:
        notes.problems.append(str(error))
        return None
    if name == "numpy":
        notes.hints.append("the numpy codec is slow: install a C compiler, then install swarm again")
    return name


def _torch(notes: Notes) -> str | None:
    try:
        import torch

        return str(torch.__version__)
    except Exception as error:  # a broken install raises anything, often OSError
        notes.problems.append(
            f"torch does not import ({first_line(error)}): install it again, as https://pytorch.org/get-started says"
        )
        return None


def _hardware(notes: Notes) -> Hardware | None:
    try:
        import torch

        from swarm.worker import hardware

        found = hardware.describe(hardware.pick_device(None), hardware.pick_threads(None))
    except Exception as error:  # as does a broken driver
        notes.problems.append(f"a worker cannot use its device ({first_line(error)}): start it with --device cpu")
        return None
    if found.device == "cpu" and _has_nvidia_driver():
        notes.hints.append(f"an NVIDIA driver is here, but {_why_no_gpu(torch.version.cuda)}")
    return found


def _has_nvidia_driver() -> bool:
    return os.path.exists("/proc/driver/nvidia/version") or shutil.which("nvidia-smi") is not None


def _why_no_gpu(built_for: str | None) -> str:
    if built_for is None:
        return "torch is a CPU build: to use the GPU, install a CUDA build, as https://pytorch.org/get-started says"
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return f"torch finds no GPU with CUDA_VISIBLE_DEVICES={visible!r}: unset it"
    return f"torch finds no GPU: see whether nvidia-smi lists one, and a driver for CUDA {built_for}"


def _has_cuda_codec(hardware: Hardware | None, notes: Notes) -> bool:
    try:
        Kernels.load()
    except CudaError as error:
        if hardware and hardware.device.startswith("cuda"):
            notes.hints.append(f"the codec will run on the CPU, which is slower: {error}")
        return False
    return True
