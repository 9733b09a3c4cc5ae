"""Workers with unlike data and optimizers, copies of one script, and a worker that is really broken."""

import pytest
import torch

from tests.harness import FOREVER, PATIENCE_S, until, warnings
from tests.loop import loops
from tests.loop.loops import final_weights, finish, in_thread, mlp, seeded, start, train


def final_model(fleet):
    (model := mlp()).load_state_dict(final_weights(fleet.run_dir))
    return model


@pytest.mark.parametrize("sites", [[(0, 1, 2), (3, 4, 5)], [(0, 1), (2, 3), (4, 5)]])
def test_sites_with_disjoint_classes_end_with_one_model_that_knows_all(fleet, caplog, sites):
    join, running = start(fleet, steps=1500, local_steps=10, min_workers=len(sites)), []
    for index, classes in enumerate(sites):
        model = seeded(mlp, index)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9) if index == 1 else None
        running.append(in_thread(train, join, model, size=4 + 2 * index, classes=classes, optimizer=optimizer))
    finish(fleet, *running)
    assert min(loops.accuracy(final_model(fleet), [each]) for each in range(loops.CLASSES)) > 0.9
    assert warnings(caplog) == []
    assert all(not worker.refused and worker.agreement is not None for worker in fleet.coordinator.status().workers)


def test_a_site_with_new_classes_may_join_a_run_that_has_converged(fleet, caplog):
    def site(name, classes):
        optimizer = torch.optim.SGD((model := seeded(mlp)).parameters(), lr=0.05)
        return in_thread(train, join, model, name, classes=classes, optimizer=optimizer)

    join = start(fleet, steps=FOREVER, min_workers=2)
    running = [site("first", (0, 1)), site("second", (0, 1))]
    fleet.wait_for_step(1000)
    running.append(site("late", (2, 3, 4, 5)))
    until(lambda: fleet.state_of("late") and fleet.coordinator.status().worker("late").contributions > 40)
    fleet.coordinator.stop()
    finish(fleet, *running)
    assert loops.accuracy(final_model(fleet)) > 0.95
    assert warnings(caplog) == []


def test_a_site_that_diverges_is_clipped_and_removed(fleet):
    join, model = start(fleet, steps=FOREVER, min_workers=2), seeded(mlp)
    healthy = [in_thread(train, join, seeded(mlp)) for _ in range(2)]
    fleet.wait_for_step(100)
    broken = in_thread(train, join, model, optimizer=torch.optim.Adam(model.parameters(), lr=1e4))
    assert "wrong 3 times in a row: check its learning rate and data" in str(broken.exception(PATIENCE_S))
    fleet.coordinator.stop()
    finish(fleet, *healthy)
    assert loops.accuracy(final_model(fleet)) > 0.9


def test_copies_that_train_on_the_same_batches_are_named(fleet, caplog):
    join = start(fleet, steps=FOREVER, min_workers=2)
    running = [in_thread(train, join, seeded(mlp), name, seed=7) for name in ("one", "two")]
    fleet.wait_for_step(40)
    (warning,) = fleet.coordinator.status().warnings
    assert "nearly identical" in warning and "one" in warning and "two" in warning and "run.seed" in warning
    fleet.coordinator.stop()
    finish(fleet, *running)
    assert warnings(caplog) == [warning]


@pytest.mark.parametrize("seed", [7, None])
def test_copies_that_start_one_after_the_other_are_known_by_their_seed(fleet, caplog, seed):
    """The threads share torch's seed, as copies of a script would. Without a `seed`, the loops take the run's."""
    join = start(fleet, steps=FOREVER)
    running = [in_thread(train, join, seeded(mlp), "one", seed=seed)]
    fleet.wait_for_step(40)
    running.append(in_thread(train, join, seeded(mlp), "two", seed=seed))
    until(lambda: fleet.state_of("two") and fleet.coordinator.status().worker("two").contributions > 2)
    fleet.coordinator.stop()
    finish(fleet, *running)
    assert caplog.text.count("one and two have given torch the same seed") == (seed is not None)
