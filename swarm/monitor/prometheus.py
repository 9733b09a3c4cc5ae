"""A run's status as metrics for Prometheus."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import get_args

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from swarm.events import RunState, Status, WorkerState

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

# The metric's name, the status's field, and the help. A name that ends in _total is a counter.
_RUN_METRICS = (
    ("step", "step", "The step that the run has reached"),
    ("planned_steps", "steps", "The step at which the run ends"),
    ("rounds_total", "version", "Committed rounds"),
    ("samples_total", "samples", "Committed samples"),
    ("samples_per_second", "samples_per_s", "Throughput over the last ten seconds of training"),
    ("loss", "loss", "The training loss of the last round"),
    ("validation_loss", "validation_loss", "The last validation loss"),
    ("learning_rate", "lr", "The learning rate of the last round"),
    ("remaining_seconds", "remaining_s", "The time left at the current throughput"),
    ("bytes_saved_ratio", "bytes_saved_ratio", "How many times fewer bytes than dense fp32"),
)
_WORKER_METRICS = (
    ("samples_total", "samples", "The worker's committed samples"),
    ("samples_per_second", "samples_per_s", "The worker's throughput"),
    ("contributions_total", "contributions", "The worker's updates that were merged"),
    ("refused_total", "refused", "The worker's updates that were refused"),
    ("loss", "loss", "The training loss of the worker's last update"),
    ("agreement", "agreement", "The cosine of the worker's updates with the others', as a moving average"),
    ("sent_bytes_total", "bytes_up", "Bytes sent to the coordinator"),
    ("received_bytes_total", "bytes_down", "Bytes received from the coordinator"),
    ("round_trip_seconds", "round_trip_s", "The round trip of the worker's last heartbeat"),
    ("exchange_seconds", "exchange_s", "From sending an update to getting the commit, less the wait for others"),
    ("memory_bytes", "memory_bytes", "The resident memory of the worker's process"),
)


def exposition(status: Status) -> bytes:
    """The status in Prometheus's text format."""
    return generate_latest(_Collector(status))


@dataclass
class _Collector(Collector):
    status: Status

    def collect(self) -> Iterator[Metric]:
        run = self.status
        for name, field, text in _RUN_METRICS:
            is_unknown = field == "lr" and not run.lr  # workers with loops of their own may not report one
            yield _family(name, text, None, {"": None if is_unknown else getattr(run, field)})
        yield _family("metric", "The newest value of each of the Task's or the workers' metrics", "name", run.metrics)
        yield _family("warnings", "The number of warnings in the status", None, {"": len(run.warnings)})
        yield _family("state", "1 for the run's state", "state", {s: s == run.state for s in get_args(RunState)})
        counts = {each: sum(worker.state == each for worker in run.workers) for each in get_args(WorkerState)}
        yield _family("workers", "The number of workers in each state", "state", counts)
        for name, field, text in _WORKER_METRICS:
            yield _family(f"worker_{name}", text, "worker", {each.name: getattr(each, field) for each in run.workers})


def _family(name: str, text: str, label: str | None, values: Mapping[str, float | None]) -> Metric:
    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    family = kind(f"swarm_{name}", text, labels=[label] if label else [])
    for key, value in values.items():
        if value is not None:
            family.add_metric([key] if label else [], value)
    return family
