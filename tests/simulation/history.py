"""One history: random settings and random faults, after which everything heals and the run must finish."""

import random

from swarm.coordinator.core import events as e
from tests.simulation.learning import WRONG_KINDS
from tests.simulation.nodes import VALIDATION_SAMPLES
from tests.simulation.world import World


def random_rules(rng):
    mode, batch_size, local_steps = rng.choice(["delta", "gradient"]), rng.randint(1, 8), rng.randint(1, 4)
    rounds = rng.randint(6, 16)
    auto_steps = mode == "delta" and rng.random() < 0.25
    if auto_steps:  # long enough for rounds to grow, and short enough for a history to be quick
        batch_size, local_steps, rounds = rng.randint(1, 2), 1, rng.randint(40, 100)
    return {
        "mode": mode,
        "batch_size": batch_size,
        "local_steps": local_steps,
        "auto_steps": auto_steps,
        "total_samples": batch_size * (rounds * local_steps + rng.randint(0, 3) if mode == "delta" else 2 * rounds),
        "quorum": rng.choice([None, None, None, 1, 2]),
        "max_staleness": rng.choice([1, 8]),
        "min_workers": rng.choice([1, 1, 2]),
        "rejoin": rng.random() < 0.8,
    }


def on_worker(fault):
    return lambda world: fault(world, world.random.choice(world.machines)) if world.machines else None


def _set(name, values):
    return lambda world: setattr(world, name, world.random.choice(values))


def _corrupt(world, machine):
    machine.node.replica.append(-1)
    machine.node.corrupted = True


def _restart(world, machine):
    world.kill(machine, noticed=world.random.random() < 0.5)
    world.start_worker(machine.name)


def _restart_coordinator(world):
    world.kill_coordinator(noticed=world.random.random() < 0.7)
    world.later(world.random.uniform(0, 3), world.start_coordinator)


def _crash_at_commit(world):
    if world.coordinator:
        world.coordinator.crash_at_commit = True
    world.later(world.random.uniform(1, 4), world.start_coordinator)


def _pause(world):
    world.tell(e.PauseSet(True))
    world.later(world.random.uniform(0, 3), world.tell, e.PauseSet(False))


def _validate(world):
    """No fault, but it comes at any moment as they do."""
    if not world.rules.own_loop:
        world.tell(e.ValidationAsked(VALIDATION_SAMPLES, batch_size=3))


def _make_wrong(world, machine):
    """Only one worker in a history is made wrong, since two that are wrong alike could outvote a healthy one."""
    while len(world.machines) < 3:
        world.start_worker()
    if world.wrong_instances <= {machine.instance}:
        world.make_wrong(machine, world.random.choice(WRONG_KINDS))


def _change_link(world, machine):
    machine.latency_s, machine.jitter_s = world.random.choice([0.015, 0.165, 0.7]), world.random.choice([0, 0.1])
    machine.up_bytes_per_s, machine.down_bytes_per_s = world.random.choice([(2e4, 2e5), (2e3, 1e6), (1e6, 1e5)])


BAD_CONTRIBUTIONS = ("nan", "garbage", "huge")
FAULTS = {
    "join": lambda world: world.start_worker(),
    "namesake": on_worker(lambda world, machine: world.start_worker(machine.name)),
    "kill": on_worker(lambda world, machine: world.kill(machine, noticed=world.random.random() < 0.7)),
    "restart": on_worker(_restart),
    "leave": on_worker(World.ask_to_leave),
    "kick": on_worker(lambda world, machine: world.tell(e.KickAsked(machine.name))),
    "cut": on_worker(lambda world, machine: world.cut(machine, noticed=world.random.random() < 0.5)),
    "freeze": on_worker(lambda world, machine: world.freeze(machine, world.random.uniform(0, 7))),
    "partition": on_worker(lambda world, machine: world.partition(machine, world.random.uniform(0, 7))),
    "corrupt": on_worker(_corrupt),
    "nan": on_worker(lambda world, machine: setattr(machine.node, "next_fault", "nan")),
    "garbage": on_worker(lambda world, machine: setattr(machine.node, "next_fault", "garbage")),
    "huge": on_worker(lambda world, machine: setattr(machine.node, "next_fault", "huge")),
    "wrong": on_worker(_make_wrong),
    "link": on_worker(_change_link),
    "loss": _set("loss", [0, 0.01, 0.05]),
    "duplication": _set("duplication", [0, 0.2]),
    "delay": _set("jitter_s", [0, 0.3, 3]),
    "checkpoint": World.checkpoint,
    "restart coordinator": _restart_coordinator,
    "crash at commit": _crash_at_commit,
    "pause": _pause,
    "validate": _validate,
}


def finish(world, bad_contributions):
    """Heal everything, replace workers that are gone, and require the run to end."""
    for _ in range(40):
        if world.ended:
            break
        world.heal()
        while len(world.machines) < world.rules.min_workers:
            world.start_worker()
        if all(worker.trust.flagged for worker in world.coordinator.core.roster.connected()):
            world.start_worker()
        world.run(30)
    assert world.ended, f"no progress: waiting for {world.coordinator.core.waiting_for(world.now)}"
    if world.ended.failure:
        assert bad_contributions >= 3, (
            f"the run failed after only {bad_contributions} bad contributions: {world.ended.failure}"
        )
    elif world.rules.own_loop:
        assert len(world.coordinator.model) >= world.rules.total_samples
    else:
        assert sorted(world.coordinator.model) == list(range(world.rules.total_samples))


def play(seed, own_loop=False):
    """Raises if a promise is broken. Each history has only some kinds of fault, so that rare mixtures come up."""
    rng = random.Random(seed)
    rules, kinds = random_rules(rng), rng.sample(sorted(FAULTS), rng.randint(1, 7))
    if own_loop:
        rules |= {"mode": "delta", "own_loop": True, "total_samples": 3 * rules["total_samples"]}
    wrong_from_the_start = "wrong" in kinds and rng.random() < 0.3
    if wrong_from_the_start:  # flagging a worker and clearing it take a dozen rounds
        rules["total_samples"] *= 4
    world = World(seed, **rules)
    world.mixes_quantizations = "validate" in kinds
    for _ in range(rng.randint(1, 4)):
        world.start_worker()
    faults = ["wrong"] * wrong_from_the_start + rng.choices(kinds, k=rng.randint(3, 25))
    for kind in faults:
        world.run(rng.expovariate(rng.choice([1, 5])))
        if not world.ended:
            FAULTS[kind](world)
    finish(world, bad_contributions=sum(kind in BAD_CONTRIBUTIONS for kind in faults))
    return world
