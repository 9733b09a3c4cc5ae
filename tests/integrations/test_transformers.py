"""SwarmCallback in a real Trainer, with a coordinator in this process."""

import copy
import pickle

import datasets
import pytest
import safetensors.torch
import torch
import transformers
from torch import nn

import swarm
from swarm.integrations.transformers import SwarmCallback
from tests.integrations.runs import key_of


class Model(nn.Module):
    """Records what each training batch held, and what dropout would have drawn."""

    def __init__(self):
        super().__init__()
        self.line, self.batches, self.draws, self.losses, self.fault = nn.Linear(1, 1), [], [], [], None

    def forward(self, x, labels):
        if self.fault:
            self.fault(self)
        loss = (self.line(x.view(-1, 1) / 100).view(-1) - labels.view(-1)).square().mean()
        if self.training:
            self.batches.append(x.view(-1).int().tolist())
            self.draws.append(torch.rand(()).item())
            self.losses.append(loss.item())
        return {"loss": loss}


def rows(count):
    return [{"x": float(index), "labels": 1.0} for index in range(count)]


class Rates(transformers.TrainerCallback):
    def __init__(self, after_step=lambda: None):
        self.used, self._after_step = [], after_step

    def on_optimizer_step(self, args, state, control, optimizer, **kwargs):
        self.used.append(optimizer.param_groups[0]["lr"])
        self._after_step()


@pytest.fixture
def make(tmp_path):
    def trainer(join, data=None, callbacks=(), collator=None, kind=transformers.Trainer, **settings):
        defaults = {"per_device_train_batch_size": 4, "max_steps": 20, "learning_rate": 0.1, "save_strategy": "no"}
        args = transformers.TrainingArguments(tmp_path / "out", use_cpu=True, disable_tqdm=True, **defaults | settings)
        transformers.set_seed(0)
        callbacks = [*callbacks, *([SwarmCallback(join)] if join else [])]
        data = rows(64) if data is None else data
        return kind(Model(), args, collator, data, rows(4), callbacks=callbacks)

    return trainer


def test_it_stops_when_the_run_ends_and_saves_the_final_weights(runs, make, tmp_path, caplog):
    join = runs.start(steps=6)
    trainer = make(join, save_strategy="steps", eval_strategy="steps", eval_steps=100, logging_steps=1)
    assert trainer.train().global_step == 6
    trainer.save_model()
    for folder in ("out", "out/checkpoint-6"):
        runs.assert_final(safetensors.torch.load_file(tmp_path / folder / "model.safetensors"))
    assert [line["step"] for line in trainer.state.log_history if "eval_loss" in line] == [6]
    assert [record.message for record in caplog.records if record.name.startswith("swarm.integrations")] == []
    assert "training_step" not in vars(trainer) and "step" not in vars(trainer.lr_scheduler)

    callback = trainer.pop_callback(SwarmCallback)
    written = [path.read_bytes() for path in (tmp_path / "out").rglob("*") if path.is_file()]
    for content in (*written, pickle.dumps(callback), f"{callback!r} {vars(callback)} {caplog.text}".encode()):
        assert key_of(join).encode() not in content


def flattened(items):
    return {name: torch.tensor([[item[name] for item in items]]) for name in ("x", "labels")}


def doubled(items):
    return {name: torch.tensor([item[name] for item in items * 2]) for name in ("x", "labels")}


@pytest.mark.parametrize(
    ("collator", "settings"),
    [(None, {}), (flattened, {}), (doubled, {"dataloader_num_workers": 1})],
    ids=["padded", "padding-free", "pairs, from a loader's process"],
)
def test_it_counts_the_datasets_items_through_accumulation_and_a_short_last_batch(runs, make, collator, settings):
    settings = settings | {"max_steps": -1, "num_train_epochs": 2, "gradient_accumulation_steps": 2}
    make(runs.start(steps=100), rows(19), collator=collator, **settings).train()
    runs.has_samples(38)


def test_the_run_gets_the_loss_the_rate_and_the_metrics_that_are_numbers(runs, make, caplog):
    class Chatty(transformers.Trainer):
        def log(self, logs, start_time=None):
            odd = {"text": "a", "list": [1], "x" * 65: 1, "line\n": 1, "own": torch.tensor(3.0)}
            super().log(logs | odd | {f"many/{n}": n for n in range(200) if self.state.global_step > 3}, start_time)

    settings = {"logging_steps": 1, "eval_strategy": "steps", "eval_steps": 1, "lr_scheduler_type": "constant"}
    trainer = make(runs.start(steps=6, batch_size=8), kind=Chatty, gradient_accumulation_steps=2, **settings)
    trainer.train()
    first = runs.commits()[0]
    assert first["loss"] == pytest.approx(torch.tensor(trainer.model.losses[: first["samples"] // 4]).mean().item())
    assert first["lr"] == pytest.approx(0.1)
    logged = runs.coordinator.status().metrics
    assert logged["own"] == 3 and {"eval_loss", "grad_norm", "many/0"} <= logged.keys() and "text" not in logged
    assert caplog.text.count("is not sent") == 1


def stream():
    return datasets.Dataset.from_list(rows(64)).to_iterable_dataset().shuffle(seed=0, buffer_size=64)


@pytest.mark.parametrize(
    ("data", "settings"),
    [
        (lambda: rows(64), {}),
        (lambda: rows(64), {"data_seed": 7}),
        (lambda: rows(64), {"accelerator_config": {"use_seedable_sampler": False}}),
        (stream, {}),
    ],
    ids=["default", "data_seed", "torch's sampler", "stream"],
)
def test_copies_of_one_script_see_different_batches_and_dropout(runs, make, caplog, data, settings):
    def seen(join):
        trainer = make(join, data(), max_steps=16, **settings)
        trainer.train()
        assert sorted(item for batch in trainer.model.batches for item in batch) == list(range(64))
        return trainer.model.batches, trainer.model.draws

    assert seen(None) == seen(None)
    join = runs.start(steps=100)
    (batches, draws), (other_batches, other_draws) = seen(join), seen(join)
    assert batches[:2] != other_batches[:2] and draws[0] != other_draws[0]
    assert "no shuffling" not in caplog.text


def test_it_warns_of_data_that_is_not_shuffled(runs, make, caplog):
    make(runs.start(steps=2), train_sampling_strategy="sequential").train()
    assert caplog.text.count("no shuffling") == 1


def test_a_late_joiner_starts_in_the_middle_of_the_schedule(runs, make):
    trainer = make(runs.start(steps=20), callbacks=[rates := Rates()])
    runs.advance(trainer.model, samples=40)
    trainer.train()
    assert rates.used == pytest.approx([0.01 * left / 2 for left in range(10, 0, -1)])


def test_with_two_workers_the_schedule_ends_with_the_run(runs, make):
    join = runs.start(steps=60, min_workers=2, local_steps=4)
    trainer = make(join, callbacks=[rates := Rates(runs.add_twin(Model(), samples=4))], max_steps=60)
    assert trainer.train().global_step < 50
    assert rates.used == sorted(rates.used, reverse=True) and rates.used[-1] < 0.025
    assert trainer.lr_scheduler.get_last_lr()[0] == 0
    runs.assert_final(trainer.model.state_dict())


def test_a_trainer_that_joins_as_the_run_ends_returns_with_the_final_weights(runs, make, monkeypatch):
    def join_and_see_the_end(*args, **options):
        run = swarm.join(*args, **options)
        while not run.finished:
            run.step(4)
        return run

    monkeypatch.setattr("swarm.integrations.participation.join", join_and_see_the_end)
    trainer = make(runs.start(steps=2), lr_scheduler_type="constant")
    assert trainer.train().global_step == 1
    runs.assert_final(trainer.model.state_dict())


def test_the_best_checkpoint_is_loaded_as_asked_and_never_sent_to_the_run(runs, make, caplog):
    def biases(load_best):
        """Of the trainer and of the run, after early stopping has left three steps unsent."""
        every_step = {"eval_strategy": "steps", "eval_steps": 1, "save_strategy": "steps", "save_steps": 1}
        first_is_best = {"metric_for_best_model": "loss", "greater_is_better": True}
        settings = every_step | first_is_best | {"train_sampling_strategy": "sequential"}
        join, stopping = runs.start(steps=100, local_steps=5), transformers.EarlyStoppingCallback(2)
        trainer = make(join, callbacks=[stopping], load_best_model_at_end=load_best, **settings)
        trainer.train()
        runs.has_samples(12)
        with swarm.join(join, model := Model()):
            return trainer.model.line.bias.item(), model.line.bias.item()

    (last, of_run), (best, of_run_with_best) = biases(load_best=False), biases(load_best=True)
    assert best != last and of_run_with_best == of_run
    assert caplog.text.count("checkpoint-1, so the model does not have the run's final weights") == 1


@pytest.mark.parametrize("place", ["training", "evaluation", "collator"])
def test_an_exception_leaves_the_run_and_a_second_train_joins_again(runs, make, place):
    def fail(here):
        if here == place and not runs.left:
            raise ValueError("a bad batch")

    def collator(items):
        fail("collator" if trainer.model.batches else None)
        return flattened(items)

    trainer = make(runs.start(steps=6), collator=collator, eval_on_start=True)
    trainer.model.fault = lambda model: fail("training" if model.training else "evaluation")
    with pytest.raises(ValueError, match="a bad batch"):
        trainer.train()
    runs.wait_until_deserted()
    trainer.train()
    runs.assert_final(trainer.model.state_dict())


def test_a_second_train_also_leaves_the_run_after_an_exception_that_the_callback_could_not_see(runs, make):
    class Failing(transformers.TrainerCallback):
        def on_train_begin(self, args, state, control, **kwargs):
            raise ValueError("no account")

    (trainer := make(runs.start(steps=6))).add_callback(Failing)
    with pytest.raises(ValueError, match="no account"):
        trainer.train()
    trainer.remove_callback(Failing)
    trainer.train()
    runs.assert_final(trainer.model.state_dict())
    runs.assert_workers_came_in_turn(2)


def test_the_search_for_a_batch_size_leaves_no_worker_behind(runs, make):
    def run_out_of_memory(model):
        if trainer.state.train_batch_size > 2:
            raise RuntimeError("CUDA out of memory.")

    trainer = make(runs.start(steps=6), auto_find_batch_size=True)
    trainer.model.fault = run_out_of_memory
    assert trainer.train().global_step == 12
    runs.assert_final(trainer.model.state_dict())
    runs.assert_workers_came_in_turn(3)


def test_a_resumed_trainer_takes_the_runs_weights_and_schedule_and_its_own_dropout(runs, make, tmp_path):
    class Interrupt(transformers.TrainerCallback):
        def on_save(self, args, state, control, **kwargs):
            control.should_training_stop = True

    def resumed(*callbacks):
        trainer = make(join, callbacks=[rates := Rates(), *callbacks], save_strategy="steps", save_steps=4)
        trainer.train(resume_from_checkpoint=str(tmp_path / "out/checkpoint-4"))
        return trainer, rates.used

    join = runs.start(steps=20)
    make(join, callbacks=[Interrupt()], save_strategy="steps", save_steps=4).train()
    runs.has_samples(16)
    first, _ = resumed(Interrupt())
    runs.has_samples(32)
    second, rates = resumed()
    assert rates[0] == pytest.approx(0.1 * 12 / 20) and len(rates) == 12
    assert first.model.draws[0] != second.model.draws[0]
    runs.assert_final(second.model.state_dict())


@pytest.mark.parametrize(("flag", "name"), [("is_fsdp_enabled", "FSDP"), ("is_deepspeed_enabled", "DeepSpeed")])
def test_sharding_is_refused_before_the_trainer_dials(make, flag, name):
    class Sharded(transformers.Trainer):  # neither can be set up on a CPU
        def create_accelerator_and_postprocess(self):
            super().create_accelerator_and_postprocess()
            setattr(self, flag, True)

    with pytest.raises(swarm.UsageError, match=f"does not work with {name}.*use DDP"):
        make("join.txt", kind=Sharded)


def test_a_schedule_free_optimizer_is_refused(make):
    with pytest.raises(swarm.UsageError, match="choose another `optim`"):
        make("join.txt", optim="schedule_free_adamw")


def test_a_copy_of_the_callback_can_join(runs, make):
    trainer = make(None, callbacks=[copy.deepcopy(SwarmCallback(runs.start(steps=2)))])
    trainer.train()
    runs.assert_final(trainer.model.state_dict())
