"""What a worker makes of its own copy of a task: differences, frozen weights, and too little memory."""

import dataclasses
import random

import pytest
import torch
from torch import nn

import swarm
from swarm.recipes import fingerprint
from swarm.recipes.forward import seeded_model
from tests import tasks
from tests.harness import PATIENCE_S, until


def with_data(change):
    task = tasks.regression()
    return dataclasses.replace(task, data=torch.utils.data.TensorDataset(*change(*task.data.tensors)))


DIFFERENT = {
    "inputs": (with_data(lambda x, y: (x * 1.1, y)), "sample 0 of the data differs"),
    "order": (with_data(lambda x, y: (x.flip(0), y.flip(0))), "sample 0 of the data"),
    "second half": (with_data(lambda x, y: (x, torch.cat([y[:256], -y[256:]]))), "sample 511 of the data"),
    "length": (with_data(lambda x, y: (x[1:], y[1:])), "511 samples here and 512 in the run"),
    "loss": (tasks.regression(loss=lambda *given: 2 * tasks.squared_error(*given)), "the loss is .* here and"),
    "activation": (
        tasks.regression(lambda: nn.Sequential(nn.Linear(16, 32), nn.Softplus(), nn.Linear(32, 1))),
        "the model has 1 Softplus here and 0 in the run",
    ),
    "optimizer": (
        tasks.regression(optimizer=lambda parameters: torch.optim.SGD(parameters, lr=0.5)),
        r"the optimizer is SGD\(lr=0.5, momentum=0, weight_decay=0\) here and the built-in one in the run",
    ),
}


@pytest.mark.parametrize("name", DIFFERENT)
def test_a_worker_with_another_task_is_refused_with_the_difference(fleet, caplog, name):
    task, message = DIFFERENT[name]
    fleet.start(tasks.regression())
    with pytest.raises(swarm.UsageError, match=message):
        fleet.add(task, "odd").result(PATIENCE_S)
    until(lambda: "odd did not join: it failed: this worker's task is not the run's" in caplog.text)
    fleet.add(tasks.regression())
    assert fleet.finish().state == "finished"


def test_a_worker_with_a_task_is_refused_by_a_run_of_the_built_in_one(fleet):
    fleet.start(None)
    with pytest.raises(swarm.UsageError, match="start the worker without --task"):
        fleet.add(tasks.regression()).result(PATIENCE_S)


class Augmented:
    def __init__(self, folder, labels):
        self._folder, self._labels = folder, labels

    def __len__(self):
        return len(self._labels)

    def __getitem__(self, index):
        image = torch.arange(16.0) / 16 * random.choice([1, -1])
        return {"image": image, "label": self._labels[index], "path": f"{self._folder}/{index}.png"}


def test_rounding_augmentation_and_paths_are_no_difference_but_labels_are(fleet, tmp_path):
    def task(*given):
        return swarm.Task(tasks.mlp, Augmented(*given), lambda model, batch: model(batch["image"]).square().mean())

    assert fleet.train(tasks.regression(), [with_data(lambda x, y: (x * (1 + 1e-6), y))], steps=4).step == 4
    fleet.start(task("/here", [0, 1] * 20), run_dir=tmp_path / "augmented")
    with pytest.raises(swarm.UsageError, match="of the data differs"):
        fleet.add(task("/here", [1, 0] * 20)).result(PATIENCE_S)
    fleet.add(task("/there", [0, 1] * 20))
    assert fleet.finish().state == "finished"


def test_a_resume_with_other_data_of_the_same_length_is_refused(fleet):
    fleet.train(tasks.regression(), workers=1, steps=4)
    with pytest.raises(swarm.UsageError, match="cannot resume this run: sample 0"):
        swarm.Coordinator(DIFFERENT["inputs"][0], fleet.config)


def test_a_collate_that_tosses_a_coin_leaves_the_loss_uncompared():
    def collate(samples):
        return torch.utils.data.default_collate(samples[:: 1 if random.random() < 0.999 else 2])

    steady, tossing = tasks.regression(), tasks.regression(collate=collate)
    assert [fingerprint.fingerprint_task(task, seeded_model(task, 0)).loss is None for task in (steady, tossing)] == [
        False,
        True,
    ]


def cramped(room, error, in_backward):
    def fail(_=None):
        raise error

    def loss(model, batch):
        if len(batch[0]) <= room or not torch.is_grad_enabled():
            return tasks.squared_error(model, batch)
        if not in_backward:
            fail()
        hidden = model[:2](batch[0])
        hidden.register_hook(fail)  # when the last layer's gradient has been added already
        return model[2](hidden).square().mean()

    return tasks.regression(loss=loss)


@pytest.mark.parametrize("mode", ["delta", "gradient"])
@pytest.mark.parametrize("in_backward", [False, True])
def test_a_worker_out_of_memory_halves_its_micro_batch_and_learns_the_same(fleet, tmp_path, caplog, mode, in_backward):
    with pytest.raises(RuntimeError) as real:
        torch.empty(2**60, dtype=torch.uint8)
    error, ends = torch.OutOfMemoryError("CUDA") if in_backward else real.value, []
    for room in (3, 12):
        settings = {"mode": mode, "steps": 4, "up_codec": "none", "down_codec": "none", "optimizer": "sgd"}
        fleet.start(tasks.regression(), run_dir=tmp_path / str(room), **settings)
        fleet.add(cramped(room, error, in_backward), micro_batch=12)
        ends.append(fleet.finish())
    assert (ends[0].validation_loss, ends[0].loss) == pytest.approx((ends[1].validation_loss, ends[1].loss), rel=1e-5)
    assert "with 12 samples in a pass; going on with 6" in caplog.text and "going on with 3" in caplog.text


def test_a_worker_with_no_room_for_one_sample_says_so(fleet):
    fleet.start(tasks.regression())
    with pytest.raises(swarm.SwarmError, match="runs out of memory on one sample"):
        fleet.add(cramped(0, MemoryError(), False)).result(PATIENCE_S)
