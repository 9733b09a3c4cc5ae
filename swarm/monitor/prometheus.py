"""A run's status in Prometheus's text format."""

from collections.abc import Iterator, Mapping
from typing import get_args

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from swarm.events import RunState, Status, WorkerState

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

# The metric's name, the status's field, and the help. A name that ends in _total is a counter.
_OF_THE_RUN = (
    ("step", "step", "The step that the run has reached"),
    ("planned_steps", "steps", "The step at which it ends"),
    ("rounds_total", "version", "Committed rounds"),
    ("samples_total", "samples", "Committed samples"),
    ("samples_per_second", "samples_per_s", "Over the last ten seconds"),
    ("loss", "loss", "The training loss of the last round"),
    ("validation_loss", "validation_loss", "The last validation loss"),
    ("learning_rate", "lr", "In the last round"),
    ("remaining_seconds", "remaining_s", "At the present speed"),
    ("bytes_saved_ratio", "bytes_saved_ratio", "How many times fewer bytes than dense fp32"),
)
_OF_A_WORKER = (
    ("samples_total", "samples", "Samples credited to it"),
    ("samples_per_second", "samples_per_s", "Its measured speed"),
    ("contributions_total", "contributions", "Its committed results"),
    ("refused_total", "refused", "Its refused results"),
    ("loss", "loss", "The training loss of its last contribution"),
    ("agreement", "agreement", "The cosine of its updates with the other workers', as a moving average"),
    ("sent_bytes_total", "bytes_up", "To the coordinator"),
    ("received_bytes_total", "bytes_down", "From the coordinator"),
    ("round_trip_seconds", "round_trip_s", "Of its last heartbeat"),
    ("exchange_seconds", "exchange_s", "From a hand-in to its commit, less the wait for other workers"),
    ("memory_bytes", "memory_bytes", "Its process's resident memory"),
)


def exposition(status: Status) -> bytes:
    registry = CollectorRegistry(auto_describe=False)
    registry.register(_Collector(status))
    return generate_latest(registry)


class _Collector(Collector):
    def __init__(self, status: Status) -> None:
        self._status = status

    def collect(self) -> Iterator[Metric]:
        run = self._status
        for name, field, text in _OF_THE_RUN:
            yield _family(name, text, None, {"": getattr(run, field)})
        yield _family("warnings", "As in the status", None, {"": len(run.warnings)})
        yield _family("state", "1 for the run's", "state", {each: each == run.state for each in get_args(RunState)})
        counts = {each: sum(worker.state == each for worker in run.workers) for each in get_args(WorkerState)}
        yield _family("workers", "How many are in each state", "state", counts)
        for name, field, text in _OF_A_WORKER:
            yield _family(f"worker_{name}", text, "worker", {each.name: getattr(each, field) for each in run.workers})


def _family(name: str, text: str, label: str | None, values: Mapping[str, float | None]) -> Metric:
    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    family = kind(f"swarm_{name}", text, labels=[label] if label else [])
    for key, value in values.items():
        if value is not None:
            family.add_metric([key] if label else [], value)
    return family
