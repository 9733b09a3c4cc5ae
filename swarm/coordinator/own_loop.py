"""What the coordinator has of a run whose workers train in their own loops: named tensors, and logged metrics."""

import math
from collections.abc import Mapping
from typing import Self

import msgspec
import safetensors.torch
import torch
from torch import Tensor, nn

from swarm.bus.messages import MAX_METRICS, Manifest, Metrics, Model, ModelOffer, Payload
from swarm.config import Config
from swarm.coordinator.recipe import Recipe, warn_if_short
from swarm.errors import UsageError, first_line
from swarm.optim import schedule
from swarm.storage.checkpoints import CheckpointRecord
from swarm.sync.flat import FlatWeights

_MAX_RUN_METRICS = 4 * MAX_METRICS  # names, over all workers


class LoopRecipe(Recipe):
    def __init__(self, config: Config, offer: ModelOffer, values: Mapping[str, Tensor]) -> None:
        tensors = {
            spec.name: values[spec.name]
            if spec.role == "buffer"
            else nn.Parameter(values[spec.name], requires_grad=spec.role == "trained")
            for spec in offer.manifest.tensors
        }
        tensors |= {name: tensors[first] for name, first in offer.spec.tied.items()}
        assert config.steps is not None
        super().__init__(FlatWeights(tensors), schedule.resolve(config, config.steps, peak=0.0))
        self.loop, self._config = offer.spec, config

    def on_training_start(self) -> None:
        warn_if_short(self._config, self.settings.steps)

    @classmethod
    def offered(cls, config: Config, header: Model, payload: Payload) -> Self:
        """From the first worker's message. Raises UsageError unless it is a whole model with finite weights."""
        payload = memoryview(payload)
        try:
            offer = msgspec.msgpack.decode(payload[: header.split], type=ModelOffer)
            recipe = cls(config, offer, safetensors.torch.load(bytes(payload[header.split :])))
        except (msgspec.MsgspecError, safetensors.SafetensorError, KeyError, ValueError, RuntimeError) as error:
            raise UsageError(f"its model cannot be read: {first_line(error):.200}") from None
        if difference := recipe.manifest().difference(offer.manifest):
            raise UsageError(f"its tensors are not the ones that it lists: {difference}")
        for name, view in recipe.weights.views(recipe.weights.weights).items():
            if not view.isfinite().all():
                raise UsageError(f"its {name} is not finite")
        return recipe

    @classmethod
    def resumed(cls, config: Config, record: CheckpointRecord) -> Self:
        """With empty tensors, into which the coordinator loads the checkpoint."""
        assert record.loop is not None
        return cls(config, ModelOffer(record.manifest, record.loop), _empty(record.manifest))


def _empty(manifest: Manifest) -> dict[str, Tensor]:
    return {spec.name: torch.empty(spec.shape, dtype=getattr(torch, spec.dtype)) for spec in manifest.tensors}


class LoggedMetrics:
    """What the workers pass to `JoinedRun.log`. A commit carries the mean of each name's values since the last one."""

    def __init__(self, newest: Mapping[str, float]) -> None:
        self.newest = dict(newest)
        self._round: dict[str, tuple[float, int]] = {}  # a running mean, and its count

    def add(self, message: Metrics) -> None:
        for name, value in message.means.items():
            has_room = name in self.newest or len(self.newest) < _MAX_RUN_METRICS
            if has_room and name.isprintable() and math.isfinite(value):
                mean, count = self._round.get(name, (0.0, 0))
                self.newest[name] = mean = mean * (count / (count + 1)) + value / (count + 1)
                self._round[name] = mean, count + 1

    def take_round(self) -> dict[str, float]:
        means, self._round = {name: mean for name, (mean, _) in self._round.items()}, {}
        return means
