"""Who validates, in simulation. The world itself checks that each sample counts once, and on which weights."""

from swarm.coordinator.core import events as e
from tests.coordinator.core.test_outliers import DELTA, record, rounds, start
from tests.simulation.nodes import VALIDATION_SAMPLES


def validate(world):
    world.tell(e.ValidationAsked(VALIDATION_SAMPLES, batch_size=2))
    return world.coordinator.core.validation


def test_a_suspect_that_is_left_alone_validates():
    world = start(DELTA, 3)
    rounds(world, 3)
    record(world, 0).trust.suspicion = "bad luck"
    validation = validate(world)
    for machine in world.machines[1:]:
        world.kill(machine)
    world.run(5)
    assert not validation.is_open


def test_workers_of_another_quantization_take_over_from_one_that_hangs():
    world = start(DELTA, 1, total_samples=10**6)
    world.start_worker(sample_s=0.05, quantize="nf4")
    rounds(world, 5)
    world.machines[0].sample_s = 10**6
    validation = validate(world)
    world.run(250)
    assert validation.is_open
    world.run(100)
    assert not validation.is_open and record(world, 0).state == "active"


def test_no_lease_is_lost_to_a_long_validation():
    world = start(DELTA, 3)
    rounds(world, 5)
    for machine in world.machines:
        machine.sample_s = 2.0
    validation, version = validate(world), len(world.disk.commits)
    world.run(10)
    assert validation.is_open and len(world.disk.commits) == version
    for machine in world.machines:
        machine.sample_s = 0.005
    rounds(world, 10)
    assert not world.seen["refused"]
