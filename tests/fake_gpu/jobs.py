"""Each kind of job, as a run of a real coordinator and one worker. This runs in the process that has the fake GPU."""

import logging
from collections import Counter
from dataclasses import dataclass, field
from logging.handlers import BufferingHandler
from pathlib import Path
from unittest.mock import patch

import torch
import transformers
from torch import nn

import swarm
from swarm.trainer.local_steps import LocalTrainer
from tests import hf, tasks
from tests.harness import FOREVER, PATIENCE_S, Fleet, metrics, until
from tests.processes import TINY_GPT

# With these, it does not matter when commits arrive, and so a run can be repeated.
REPEATABLE = {"up_codec": "dense:32", "down_codec": "none", "outer_momentum": 0, "outer_lr": 1}
TEXT = TINY_GPT | {"layers": 2, "lr": 3e-3, "validation_fraction": 0}
# To the size of these models, so that a model has many chunks and pieces, as a real one does.
SCALED_DOWN = {
    "swarm.optim.gradient._DEVICE_CHUNK": 2**15,
    "swarm.sync.weight_codec._DECAY_CHUNK": 2**15,
    "swarm.sync.pinned._LARGEST_PIECE": 2**18,
    "swarm.sync.pinned._SMALLEST_PIECE": 2**12,
    "swarm.trainer.gpu_memory._DRIVER_BYTES": 2**16,
}
PROMPTS = [[5, 6], [7], [8, 9, 10], [11]]


def conversations():
    rows = [hf.chat("Say " + "hello " * (1 + number % 5), "hello " * (1 + number % 3)) for number in range(32)]
    return str(hf.write_rows(Path("chats.jsonl"), rows))


def qwen(**more):
    return f"hf:{hf.llama(Path('qwen'), 'qwen2', **more)}"


class Bigram(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Embedding(16, 16), nn.Linear(16, 16))


def policy():
    shape = hf.SHAPE | hf.MORE["qwen2"] | {"num_hidden_layers": 1}
    return transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model("qwen2", vocab_size=16, **shape)
    )


def share_of_high_tokens(prompt, completion):
    return sum(token >= 8 for token in completion) / max(1, len(completion))


def grpo(model, tokens=8):
    task = swarm.grpo(model, PROMPTS, share_of_high_tokens, max_new_tokens=tokens, end_token=0, group_size=4)
    return task, {"batch_size": 4, "lr": 3e-2, "local_steps": 2}


def images():
    """With a convolution, buffers, and an optimizer of its own."""

    def model():
        layers = nn.Unflatten(1, (1, 4, 4)), nn.Conv2d(1, 8, 3), nn.BatchNorm2d(8), nn.Flatten(), nn.Linear(32, 1)
        return nn.Sequential(*layers)

    return tasks.regression(model, optimizer=lambda given: torch.optim.Adam(given, lr=3e-2)), {"lr": None}


def wide(layers=3, **more):
    """Its state is far larger than its activations."""

    def model():
        inner = (nn.Linear(512, 512) for _ in range(layers))
        return nn.Sequential(nn.Linear(tasks.WIDTH, 512), *inner, nn.Linear(512, 1))

    return tasks.regression(model, **more), {"lr": None if "optimizer" in more else 1e-4}


def adapters(context=64, lora_rank=4, shape=None, **more):
    """With a validation, which the worker does."""
    model = qwen(dtype=torch.bfloat16, max_position_embeddings=context, **shape or {})
    return None, {"model": model, "lora_rank": lora_rank, "adapters_only": True, "context": context} | more


def lora_on_chats():
    """At a higher learning rate, bf16's rounding alone moves the loss by 0.5%, and by other amounts on other CPUs."""
    settings = {"lora_rank": 4, "context": 64, "lr": 3e-3, "validation_fraction": 0}
    return None, {"model": qwen(), "data": conversations()} | settings


def with_two_copies():
    """As GRPO keeps an old policy and a reference."""
    copies = []

    def before_lease(model):
        copies[:] = copies or [[each.detach().clone() for each in model.parameters()] for _ in range(2)]

    return wide(before_lease=before_lease)


def long_context(context=256, **more):
    """Its activations are far larger than its state."""
    return None, TEXT | {"model": "llama", "layers": 4, "context": context, "steps": 8} | more


def grouped_heads():
    model = qwen(max_position_embeddings=512, num_hidden_layers=4)
    return None, {"model": model, "context": 512, "batch_size": 1, "steps": 1, "validation_fraction": 0}


# Each gives a Task, or None for the built-in one, and the run's settings.
JOBS = {
    "gpt": lambda: (None, TEXT),
    "llama": lambda: (None, TEXT | {"model": "llama", "kv_heads": 1}),
    "gradient mode": lambda: (None, TEXT | {"mode": "gradient", "outer_lr": None}),
    "soap": lambda: (None, TEXT | {"optimizer": "soap"}),
    "muon": lambda: (None, TEXT | {"optimizer": "muon"}),
    "hugging face": lambda: (None, {"model": qwen(), "context": 32, "batch_size": 8, "validation_fraction": 0}),
    "lora on chats": lora_on_chats,
    "task": images,
    "grpo": lambda: grpo(Bigram),
    "grpo on hugging face": lambda: grpo(policy),
}


@dataclass
class Report:
    losses: list = field(default_factory=list)  # of each round
    warnings: list = field(default_factory=list)
    error: str | None = None
    # Of each step, or in gradient mode each micro-batch:
    waits: list = field(default_factory=list)
    launches: list = field(default_factory=list)
    options: object = None  # at the end
    micro_batch: int | None = None
    parameters: int = 0
    peak: int = 0
    pinned: int = 0
    bytes_crossed: int = 0
    products: set = field(default_factory=set)
    validation_loss: float | None = None


def collect_warnings():
    handler = BufferingHandler(10**6)
    handler.setLevel(logging.WARNING)
    logging.getLogger("swarm").addHandler(handler)
    return lambda: [each.getMessage() for each in handler.buffer if "coordinator" not in each.name]


def train(gpu, job, settings=None, before_step=None, **options):
    """`job` is a key of JOBS, or a function like theirs. `before_step(gpu, number)` may change the machine."""
    if gpu and gpu.card.spills:
        patch("platform.release", lambda: "6.6.87.2-microsoft-standard-WSL2").start()
    for name, value in SCALED_DOWN.items():
        patch(name, value).start()
    patch("swarm.parallel.states.seed_randomly", lambda: tasks.seed_everything(0)).start()  # for GRPO's draws
    task, own = JOBS.get(job, job)()
    report, warnings, real_train = Report(), collect_warnings(), LocalTrainer.train

    def counting(trainer, *arguments):
        if gpu and not report.waits:  # from the first step on
            gpu.bytes_crossed, gpu.products = 0, set()
        if before_step:
            before_step(gpu, len(report.waits))
        waits, launches = (Counter(gpu.waits), gpu.launches.total()) if gpu else (None, 0)
        stop = real_train(trainer, *arguments)
        report.waits.append(gpu and gpu.waits - waits)
        report.launches.append(gpu and gpu.launches.total() - launches)
        report.options, report.micro_batch = trainer.runner.options, trainer.runner.micro_batch
        report.parameters = trainer.model.layout.size
        return stop

    with Fleet(Path("run")) as fleet, patch.object(LocalTrainer, "train", counting):
        fleet.start(task, **REPEATABLE | {"steps": 16, "warmup_steps": 0} | own | (settings or {}))
        try:
            fleet.add(task, "gamer", device=None, **options).result(PATIENCE_S)
            report.validation_loss = fleet.finish().validation_loss
        except swarm.SwarmError as error:
            report.error = str(error)
    return _completed(report, gpu, warnings())


def own_loop(gpu):
    report, warnings, device = Report(), collect_warnings(), gpu.device if gpu else "cpu"
    torch.manual_seed(0)
    model, (inputs, targets) = tasks.mlp(300).to(device), (each.to(device) for each in tasks.regression().data.tensors)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    with Fleet(Path("run")) as fleet:
        coordinator = fleet.start(None, own_loop=True, steps=16, batch_size=len(inputs), lr=None, **REPEATABLE)
        with swarm.join(coordinator.join_string, model) as run:
            while not run.finished:
                optimizer.zero_grad()
                (loss := tasks.squared_error(model, (inputs, targets))).backward()
                optimizer.step()
                waits = gpu and Counter(gpu.waits)
                run.step(samples=len(inputs), loss=loss)
                report.waits.append(gpu and gpu.waits - waits)
        until(lambda: coordinator.status().state == "finished")
    report.parameters = sum(each.numel() for each in model.parameters())
    return _completed(report, gpu, warnings())


def restarted(gpu, options):
    """A stop that keeps the worker, and a restart with another rate. Returns also whether its model was kept."""
    report, warnings, (task, _) = Report(), collect_warnings(), wide(layers=1)
    with Fleet(Path("run")) as fleet:
        fleet.start(task, steps=FOREVER, lr=1e-3, warmup_steps=0)
        worker = fleet.add(task, "gamer", device=None, **options)
        fleet.wait_for_step(16)
        stopped, trainer = fleet.coordinator.stop(keep_workers=True), worker.worker._client.local
        steps_before = trainer._steps_taken
        fleet.start(task, steps=stopped.step + 40, lr=3e-4, warmup_steps=0, up_codec="topk:0.1:2")
        summary = fleet.finish()
        worker.result(PATIENCE_S)
    is_kept = trainer._steps_taken >= steps_before + 36 and summary.snapshot_bytes == stopped.snapshot_bytes
    return _completed(report, gpu, warnings()), is_kept


def _completed(report, gpu, warnings):
    report.losses, report.warnings = [line["loss"] for line in metrics("run")], warnings
    if gpu:
        report.peak, report.pinned = gpu.memory.peak, gpu.pinned.peak
        report.bytes_crossed, report.products = gpu.bytes_crossed, gpu.products
    return report
