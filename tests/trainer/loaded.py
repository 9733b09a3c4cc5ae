"""Datasets that show where they were read."""

import dataclasses
import multiprocessing
import os
import random
import sys
import threading
from functools import partial
from pathlib import Path

import numpy as np
import torch

from tests import tasks
from tests.trainer import groups


def in_loader():
    return torch.utils.data.get_worker_info() is not None


class Mapped:
    """Each sample is `change(sample, index)`."""

    def __init__(self, data, change):
        self.data, self.change = data, change

    def __len__(self):
        return len(self.data)

    def __getitem__(self, index):
        return self.change(self.data[index], index)


class Marked(tuple):
    """A sample that a loader process has read."""


def mark(sample, index):
    return Marked(sample) if in_loader() else sample


def insist(samples, except_alone=False):
    """A collate function that lets no sample through to training that the worker has read itself."""
    if torch.is_grad_enabled() and not (except_alone and len(samples) == 1):
        assert all(isinstance(each, Marked) for each in samples)
    return torch.utils.data.default_collate(samples)


def prefetched(task):
    return dataclasses.replace(task, data=Mapped(task.data, mark), collate=insist)


def forking_stack():
    """For ranks, which then fork as under torchrun. One that has no sample in a pass of FSDP reads a stand-in."""
    if multiprocessing.parent_process() and sys.platform == "linux":
        multiprocessing.set_start_method("fork", force=True)
    return dataclasses.replace(prefetched(groups.stack()), collate=partial(insist, except_alone=True))


def drawing():
    """It seeds every process alike, and its dataset cannot be pickled."""
    tasks.seed_everything()
    draws = lambda *_: (random.random(), np.random.rand(), torch.rand((), dtype=torch.float64).item())  # noqa: E731
    return dataclasses.replace(tasks.regression(), data=Mapped(range(9), draws))


def regression():
    return prefetched(tasks.regression())


def hanging():
    """A loader process leaves a file, and never returns from its first sample."""

    def hang(sample, index):
        if in_loader():
            Path(f"hanging-{os.getpid()}").touch()
            threading.Event().wait()
        return sample

    return dataclasses.replace(tasks.regression(), data=Mapped(tasks.regression().data, hang))
