import gc
import logging
import os
import sys

import pytest
from hypothesis import HealthCheck, settings

os.environ["OMP_NUM_THREADS"] = "1"  # here, and in every process that a test starts
os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "TOKENIZERS_PARALLELISM": "false"}
os.environ["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
os.environ.pop("SWARM_JOIN", None)
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each of hundreds of processes would compile swarm
sys.modules.setdefault("kernels", None)  # as swarm does, but tests import transformers first
os.environ["USE_HUB_KERNELS"] = "NO"  # or a plain from_pretrained asks for that package
# Importing torchao, as transformers and peft do when it is installed, logs warnings that tests would take for swarm's.
logging.getLogger("torch.utils._pytree").addFilter(lambda record: "register_constant" not in str(record.msg))
logging.getLogger("torchao").addFilter(lambda record: "Failed to load" not in str(record.msg))
logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)

settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
settings.load_profile("seeded")


def pytest_collection():
    gc.disable()  # collecting imports torch and transformers, which are no garbage


def pytest_collection_finish():
    gc.freeze()
    gc.enable()


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("SWARM_CACHE", str(folder))
    return folder


@pytest.fixture
def fleet(tmp_path):
    """A coordinator and workers in threads of this process, on real sockets."""
    from tests.harness import Fleet

    with Fleet(tmp_path / "run") as made:
        yield made


@pytest.fixture
def shell(tmp_path):
    """Real processes, started as a user would, and ended with the test."""
    from tests.processes import Shell

    with Shell(tmp_path) as made:
        yield made


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def where(request, monkeypatch):
    """Here the CPU offloads too, with real copies."""
    import torch

    from swarm.trainer import hardware
    from tests.cuda.conftest import need_gpu

    if request.param == "cuda":
        need_gpu()
    monkeypatch.setattr(hardware, "has_own_memory", lambda device: True)
    return torch.device(request.param)
