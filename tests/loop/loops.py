"""Training loops as users write them, in threads of the test's process."""

import threading
from concurrent.futures import Future

import safetensors.torch
import torch
from torch import nn
from torch.nn import functional

import swarm
from tests.harness import PATIENCE_S

CLASSES, FEATURES = 6, 16
_CENTRES = 2 * torch.randn(CLASSES, FEATURES, generator=torch.Generator().manual_seed(0))
_BUILDING = threading.RLock()  # threads share torch's generator


def seeded(build, seed=0):
    with _BUILDING, torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        return build()


def mlp():
    return nn.Sequential(nn.Linear(FEATURES, 32), nn.ReLU(), nn.Linear(32, CLASSES))


def batches(seed, size=6, classes=range(CLASSES)):
    """Endless draws from a Gaussian for each class."""
    generator, classes = torch.Generator().manual_seed(seed), torch.tensor(classes)
    while True:
        labels = classes[torch.randint(len(classes), (size,), generator=generator)]
        yield _CENTRES[labels] + torch.randn(size, FEATURES, generator=generator), labels


@torch.no_grad()
def accuracy(model, classes=range(CLASSES)):
    inputs, labels = next(batches(12345, 600, classes))
    return float((model.eval()(inputs.to(next(model.parameters()).dtype)).argmax(1) == labels).float().mean())


def train_step(model, optimizer, batch):
    inputs, labels = batch
    loss = functional.cross_entropy(model(inputs.to(next(model.parameters()).dtype)), labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss


def train(join, model, name=None, size=6, classes=range(CLASSES), seed=None, optimizer=None, each_step=None):
    """To the end of the run, or until `each_step` returns true. Returns the JoinedRun."""
    optimizer = optimizer or torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-2)
    with swarm.join(join, model, name=name) as run:
        for step, batch in enumerate(batches(run.seed if seed is None else seed, size, classes), 1):
            run.step(samples=size, loss=train_step(model, optimizer, batch))
            if run.finished or (each_step and each_step(run, step)):
                break
    return run


def in_thread(function, *arguments, **keywords):
    ended = Future()

    def run():
        try:
            ended.set_result(function(*arguments, **keywords))
        except BaseException as error:
            ended.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return ended


def start(fleet, **settings):
    """Returns the join string."""
    return fleet.start(None, **{"own_loop": True, "lr": None, "steps": 120} | settings).join_string


def finish(fleet, *loops):
    """Returns the summary."""
    for loop in loops:
        assert loop.result(PATIENCE_S).finished
    return fleet.finish()


def final_weights(run_dir):
    return safetensors.torch.load_file(run_dir / "final" / "model.safetensors")


def assert_holds(model, weights):
    state = model.state_dict()
    for name, tensor in weights.items():
        assert torch.equal(state[name], tensor.to(state[name].dtype)), name
