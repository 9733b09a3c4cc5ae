"""One rank of a baseline: a plain training loop, alone or under DDP, to which DiLoCo or SparseLoCo may be hooked.

It gets swarm's model, initial weights, order of samples, schedule and optimizer, so that only the exchange differs.
"""

import os
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch
from torch import distributed, nn
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook
from torch.nn.parallel import DistributedDataParallel

import swarm
from swarm.optim import schedule
from swarm.optim.inner import built_in_optimizers
from swarm.recipes.factory import build_job
from swarm.recipes.forward import seeded_model, validation_loss
from swarm.recipes.job import optimizer_settings
from swarm.recipes.order import sample_indices

POWERSGD_RANK = 4
TIMEOUT = timedelta(minutes=10)

os.environ["TORCH_CPP_LOG_LEVEL"] = "ERROR"


class Peer:
    """One rank. `reducer` is what runs forward: the model, or a wrapper that reduces its gradients."""

    def __init__(self, settings: dict[str, Any], rank: int = 0, ranks: int = 1) -> None:
        self._config, self._rank, self._ranks = swarm.Config(**settings), rank, ranks
        self._job = build_job(None, self._config)
        torch.manual_seed(self._config.seed)
        self.reducer = self.model = self._job.task.model()
        flat = seeded_model(self._job.task, self._config.seed)
        self._schedule = optimizer_settings(self._job, self._config, flat, is_resumed=False)
        self.optimizers = built_in_optimizers(dict(self.model.named_parameters()), self._schedule)

    def steps(self) -> Iterator[float]:
        """Yields this rank's loss after each step."""
        config, task, share = self._config, self._job.task, self._config.batch_size // self._ranks
        torch.set_flush_denormal(True)
        for step in range(self._schedule.steps):
            first = step * config.batch_size + self._rank * share
            indices = sample_indices(((first, first + share),), len(task.data), config.seed)
            loss, _ = task.loss(self.reducer, (task.collate or torch.stack)([task.data[index] for index in indices]))
            self.model.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(self.model.parameters(), self._schedule.clip_norm, foreach=True)
            for optimizer in self.optimizers:
                for group in optimizer.param_groups:
                    group["lr"] = schedule.lr_at(self._schedule, step)
                optimizer.step()
            yield loss.item()

    def weights(self) -> dict[str, torch.Tensor]:
        return dict(self.model.named_parameters())

    def validation_loss(self) -> float | None:
        model = seeded_model(self._job.task, self._config.seed)
        model.load(self.model.state_dict(), "the peer's model")
        return validation_loss(self._job.task, model, 64)

    def use_gloo(self, store: distributed.Store) -> None:
        distributed.init_process_group("gloo", store=store, rank=self._rank, world_size=self._ranks, timeout=TIMEOUT)

    def use_ddp(self, store: distributed.Store, powersgd: bool = False) -> None:
        self.use_gloo(store)
        # One bucket, because PowerSGD's chained collectives hang on gloo with more. Dense DDP keeps its default.
        self.reducer = DistributedDataParallel(
            self.model, init_sync=False, gradient_as_bucket_view=True, bucket_cap_mb=100 if powersgd else None
        )
        if powersgd:
            state = powerSGD_hook.PowerSGDState(None, POWERSGD_RANK, start_powerSGD_iter=2)
            self.reducer.register_comm_hook(state, powerSGD_hook.powerSGD_hook)

    def powersgd_bytes_saved_ratio(self) -> float:
        """Two thin factors for each matrix, and vectors whole, against every parameter."""
        shapes = [parameter.shape for parameter in self.model.parameters()]
        sent = sum(POWERSGD_RANK * sum(shape) if len(shape) == 2 else shape.numel() for shape in shapes)
        return sum(shape.numel() for shape in shapes) / sent
