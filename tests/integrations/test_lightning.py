"""SwarmCallback in a real Lightning Trainer, with a coordinator in this process."""

import importlib
import pickle

import datasets
import lightning
import pytest
import torch
from lightning.pytorch.callbacks import BackboneFinetuning, LambdaCallback, ModelCheckpoint
from lightning.pytorch.strategies import SingleDeviceStrategy
from lightning.pytorch.tuner import Tuner
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, DistributedSampler

import swarm
from swarm.integrations.lightning import SwarmCallback
from tests.integrations.runs import key_of

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:.*lightning", "ignore::FutureWarning")


class Recording:
    """Records each training batch, its rate and loss, and what dropout would have drawn."""

    def __init__(self, scheduler=None, interval="step"):
        super().__init__()
        self.line, self.lr, self._scheduler, self._interval = nn.Linear(1, 1), 0.1, scheduler, interval
        self.batches, self.draws, self.rates, self.losses = [], [], [], []

    def training_step(self, batch):
        x = batch["x"] if isinstance(batch, dict) else batch
        loss = (self.line(x.view(-1, 1) / 100) - 1).square().mean()
        self.batches.append(x.view(-1).tolist())
        self.draws.append(torch.rand(()).item())
        self.rates.append(self.trainer.optimizers[0].param_groups[0]["lr"])
        self.losses.append(loss.item())
        self.log("own", 3.0)
        return loss

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), self.lr)
        if not self._scheduler:
            return optimizer
        return [optimizer], [{"scheduler": self._scheduler(optimizer), "interval": self._interval}]


class Model(Recording, lightning.LightningModule):
    pass


class Manual(Model):
    """Two optimizers, which both step after every second batch."""

    def __init__(self, *arguments, wrapped=True):
        super().__init__(*arguments)
        self.automatic_optimization, self._wrapped = False, wrapped

    def training_step(self, batch, batch_idx):
        self.manual_backward(super().training_step(batch))
        if batch_idx % 2 or self.trainer.is_last_batch:
            for optimizer in self.optimizers(use_pl_optimizer=self._wrapped):
                optimizer.step()
                optimizer.zero_grad()
            if self._scheduler and (self._interval == "step" or self.trainer.is_last_batch):
                self.lr_schedulers().step()

    def configure_optimizers(self):
        optimizers = [torch.optim.SGD([each], self.lr) for each in self.parameters()]
        return optimizers, [self._scheduler(optimizers[0])] if self._scheduler else []


class Fetching(Model):
    def training_step(self, dataloader_iter):
        return self.line(torch.cat([next(dataloader_iter)[0] for _ in range(2)]).view(-1, 1) / 100).square().mean()


def loader(count=64, **options):
    return DataLoader(range(count), **{"batch_size": 4, "shuffle": "sampler" not in options} | options)


@pytest.fixture
def make(tmp_path):
    def trainer(join, callbacks=(), package=lightning, **settings):
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        defaults = quiet | {"max_epochs": 5, "enable_checkpointing": False, "accelerator": "cpu"}
        torch.manual_seed(0)
        callbacks = [*callbacks, *([SwarmCallback(join)] if join else [])]
        return package.Trainer(default_root_dir=tmp_path, callbacks=callbacks, **defaults | settings)

    return trainer


def test_it_stops_when_the_run_ends_and_saves_the_final_weights(runs, make, tmp_path, caplog):
    join, saving = runs.start(steps=6), ModelCheckpoint(tmp_path / "saved")
    trainer = make(join, [saving], enable_checkpointing=True, min_epochs=3, min_steps=20)
    trainer.fit(model := Model(warm_then_cosine), loader())
    assert trainer.global_step == 6
    runs.assert_final(model.state_dict())
    runs.assert_final(torch.load(saving.best_model_path, weights_only=True)["state_dict"])
    assert [record.message for record in caplog.records if record.name.startswith("swarm.integrations")] == []
    callback = trainer.callbacks[0]
    written = next((tmp_path / "saved").iterdir()).read_bytes()
    for content in (written, pickle.dumps(callback), f"{callback!r} {vars(callback)} {caplog.text}".encode()):
        assert key_of(join).encode() not in content


class Items(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(range(19))


@pytest.mark.parametrize(
    ("model", "data", "settings"),
    [
        (Model, lambda: loader(19), {"accumulate_grad_batches": 2}),
        (Model, lambda: loader(19, collate_fn=lambda items: torch.tensor([items])), {}),
        (Model, lambda: DataLoader(Items(), batch_size=4), {"accumulate_grad_batches": 2}),
        (Manual, lambda: loader(19), {}),
        (lambda: Manual(wrapped=False), lambda: loader(19), {}),
        (Fetching, lambda: loader(19, batch_size=5), {}),
    ],
    ids=["accumulation", "flattened", "iterable", "two optimizers", "torch's own optimizers", "dataloader_iter"],
)
def test_it_counts_each_sample_once(runs, make, model, data, settings):
    make(runs.start(steps=100), max_epochs=2, **settings).fit(model(), data())
    runs.has_samples(38)


def test_the_run_gets_the_loss_the_rate_and_each_metric_once(runs, make):
    class Validating(Model):
        def validation_step(self, batch):
            self.log("validation", -1.0 if self.trainer.sanity_checking else float(self.current_epoch))
            self.log("x" * 65, 1.0)

        def on_train_epoch_end(self):
            self.log("by_epoch", float(self.current_epoch))

    trainer = make(runs.start(steps=12, batch_size=8), accumulate_grad_batches=2)
    trainer.fit(model := Validating(), loader(32), loader(4, shuffle=False))
    commits = runs.commits()
    assert commits[0]["loss"] == pytest.approx(torch.tensor(model.losses[: commits[0]["samples"] // 4]).mean().item())
    assert commits[0]["lr"] == pytest.approx(0.1) and commits[0]["metrics"]["own"] == 3
    for name in ("validation", "by_epoch"):
        assert [each["metrics"][name] for each in commits if name in each.get("metrics", {})] == [0, 1]


def stream():
    return datasets.Dataset.from_dict({"x": range(64)}).to_iterable_dataset().shuffle(seed=0, buffer_size=64)


LOADERS = {
    "shuffle": loader,
    "own generator": lambda: loader(generator=torch.Generator().manual_seed(0)),
    "DistributedSampler": lambda: loader(sampler=DistributedSampler(range(64), num_replicas=1, rank=0)),
    "stream": lambda: DataLoader(stream(), batch_size=4),
    "persistent workers": lambda: loader(num_workers=1, persistent_workers=True),
}


@pytest.mark.parametrize(("kind", "reload"), [*((kind, 0) for kind in LOADERS), ("own generator", 1)])
def test_copies_of_one_script_see_different_batches_and_dropout(runs, make, caplog, kind, reload):
    class WithLoader(Model):
        def train_dataloader(self):
            return LOADERS[kind]()

    def seen(join):
        make(join, max_epochs=2, limit_train_batches=2, reload_dataloaders_every_n_epochs=reload).fit(
            model := WithLoader()
        )
        return [*model.batches, *model.draws]

    assert seen(None) == seen(None)
    join = runs.start(steps=100)
    assert all(one != other for one, other in zip(seen(join), seen(join), strict=True))
    assert "no shuffling" not in caplog.text


def chained(optimizer):
    return lr_scheduler.ChainedScheduler([lr_scheduler.ExponentialLR(optimizer, 0.9), lr_scheduler.LinearLR(optimizer)])


def warm_then_cosine(optimizer):
    parts = [lr_scheduler.LinearLR(optimizer, total_iters=4), lr_scheduler.CosineAnnealingLR(optimizer, 16)]
    return lr_scheduler.SequentialLR(optimizer, parts, [4])


@pytest.mark.parametrize(
    ("scheduler", "interval"),
    [
        (lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / 20), "step"),
        (lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 20), "step"),
        (lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=20), "step"),
        (chained, "step"),
        (warm_then_cosine, "step"),
        (lambda optimizer: lr_scheduler.StepLR(optimizer, 1, 0.5), "epoch"),
    ],
    ids=["lambda", "cosine", "one cycle", "chained", "sequential", "by epoch"],
)
def test_a_late_joiner_has_the_rates_that_one_machine_would_have(runs, make, scheduler, interval):
    make(None).fit(alone := Model(scheduler, interval), loader(16))
    join = runs.start(steps=20)
    runs.advance(Model(), samples=40)
    make(join).fit(late := Model(scheduler, interval), loader(16))
    assert late.rates == pytest.approx(alone.rates[10:])


@pytest.mark.parametrize(("interval", "unknown_for"), [("step", 2), ("epoch", 0)])
def test_a_schedule_that_the_module_steps_itself_follows_the_run(runs, make, interval, unknown_for):
    def halving(optimizer):
        return lr_scheduler.StepLR(optimizer, 1, 0.5)

    make(None).fit(alone := Manual(halving, interval), loader(16))
    join = runs.start(steps=10, batch_size=8)
    runs.advance(Model(), samples=48)
    make(join).fit(late := Manual(halving, interval), loader(16))
    assert late.rates[unknown_for:] == pytest.approx(alone.rates[12 + unknown_for :])


def test_a_schedule_is_held_back_when_the_run_is_slower_than_the_trainer(runs, make):
    model = Model(lambda optimizer: lr_scheduler.StepLR(optimizer, 1, 0.5))
    make(runs.start(steps=8, batch_size=8), max_steps=8).fit(model, loader())
    assert model.rates == pytest.approx([0.1 * 0.5 ** (step // 2) for step in range(8)])


def test_with_two_workers_one_cycle_ends_with_the_run(runs, make):
    join = runs.start(steps=64, min_workers=2, local_steps=4)
    take_turn = runs.add_twin(Model(), samples=4)
    trainer = make(join, [LambdaCallback(on_train_batch_start=lambda *_: take_turn())], max_epochs=4)
    trainer.fit(model := Model(lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=64)), loader())
    assert trainer.global_step < 54 and model.rates[-1] < 0.025 and max(model.rates) > 0.08
    assert trainer.optimizers[0].param_groups[0]["lr"] == pytest.approx(0.1 / 25 / 1e4)
    runs.assert_final(model.state_dict())


def test_a_plateau_scheduler_is_left_alone(runs, make):
    class Plateau(Model):
        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), 0.1)
            scheduler = lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
            return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "monitor": "own"}}

    join = runs.start(steps=8)
    runs.advance(Model(), samples=16)
    make(join, max_epochs=8).fit(model := Plateau(), loader(4))
    assert model.rates == [0.1, 0.1, 0.05, 0.025]


def test_a_schedule_of_unknown_length_follows_the_trainer_with_a_warning(runs, make, caplog):
    model = Model(lambda optimizer: lr_scheduler.StepLR(optimizer, 1, 0.5))
    make(runs.start(steps=3), max_epochs=-1).fit(model, loader())
    assert model.rates == [0.1, 0.05, 0.025] and "set its max_steps or max_epochs" in caplog.text


def test_an_exception_leaves_the_run_and_a_checkpoint_resumes_in_it(runs, make, tmp_path):
    def fail(trainer, *arguments):
        if trainer.global_step == 5:
            runs.has_samples(16)
            raise ValueError("a bad batch")

    def linear(optimizer):
        return lr_scheduler.LinearLR(optimizer, 1, 0, total_iters=20)

    join, saving = runs.start(steps=20), ModelCheckpoint(tmp_path / "saved")
    with pytest.raises(ValueError, match="a bad batch"):
        failing = [saving, LambdaCallback(on_train_batch_start=fail)]
        make(join, failing, enable_checkpointing=True).fit(Model(linear), loader(16))
    runs.wait_until_deserted()
    runs.advance(Model(), samples=24)
    make(join).fit(model := Model(linear), loader(16), ckpt_path=saving.best_model_path)
    assert model.rates == pytest.approx([0.1 * left / 20 for left in range(10, 0, -1)])
    runs.assert_final(model.state_dict())


def test_the_tuner_and_a_debugging_run_do_not_join(runs, make):
    join = runs.start(steps=4)
    make(join, fast_dev_run=True).fit(Model(), loader())
    trainer, model = make(join), Model()
    Tuner(trainer).lr_find(model, loader(), num_training=5, update_attr=False)
    assert len(model.batches) == 5 and runs.coordinator.status().samples == 0 and not runs.left
    trainer.fit(model, loader())
    assert len(model.batches) == 9
    runs.assert_final(model.state_dict())


def test_a_trainer_that_joins_as_the_run_ends_takes_no_step(runs, make, monkeypatch):
    def join_and_see_the_end(*args, **options):
        run = swarm.join(*args, **options)
        while not run.finished:
            run.step(4)
        return run

    monkeypatch.setattr("swarm.integrations.participation.join", join_and_see_the_end)
    make(runs.start(steps=2)).fit(model := Model(), loader())
    assert model.batches == []
    runs.assert_final(model.state_dict())


@pytest.mark.parametrize("name", ["FSDPStrategy", "DeepSpeedStrategy", "ModelParallelStrategy"])
def test_sharding_is_refused_before_the_trainer_dials(make, name):
    assert hasattr(lightning.pytorch.strategies, name)
    strategy = type(name, (SingleDeviceStrategy,), {})()  # the real ones need a GPU
    with pytest.raises(swarm.UsageError, match=r"does not work with (FSDP|DeepSpeed).*use DDP"):
        make("join.txt", strategy=strategy).fit(Model(), loader())


def test_it_works_in_a_trainer_of_pytorch_lightning(runs, make):
    package = importlib.import_module("pytorch_lightning")
    model = type("Old", (Recording, package.LightningModule), {})()
    make(runs.start(steps=4), package=package).fit(model, loader())
    assert len(model.batches) == 4
    runs.assert_final(model.state_dict())


def test_it_needs_no_lightning_where_only_pytorch_lightning_is_installed(monkeypatch):
    monkeypatch.setattr("swarm.packages.installed", {"pytorch-lightning": "2.6"}.get)
    assert swarm.integrations.lightning._load_lightning().__name__ == "pytorch_lightning"


def test_weights_that_another_callback_loads_after_an_early_stop_are_not_sent_as_training(runs, make):
    def stop_after_three(trainer, *_):
        trainer.should_stop = trainer.global_step == 3

    def load_others(trainer, model):  # as WeightAveraging does
        model.line.bias.data += 100

    def bias_of_run(**hooks):
        join = runs.start(steps=100, local_steps=5)
        trainer = make(join, [LambdaCallback(on_train_batch_end=stop_after_three, **hooks)])
        trainer.fit(Model(), loader(shuffle=False))
        runs.has_samples(12)
        with swarm.join(join, model := Model()):
            return model.line.bias.item()

    assert bias_of_run(on_train_end=load_others) == bias_of_run()


def test_a_backbone_that_is_unfrozen_later_is_trained_from_then_on(runs, make):
    class Staged(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.backbone, self.head = nn.Linear(1, 1), nn.Linear(1, 1)

        def training_step(self, batch):
            seen.append(self.backbone.bias.item())
            return (self.head(self.backbone(batch.view(-1, 1) / 100)) - 1).square().mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.head.parameters(), 0.1)

    seen = []
    make(runs.start(steps=12), [BackboneFinetuning(unfreeze_backbone_at_epoch=1)]).fit(model := Staged(), loader(16))
    runs.assert_final(model.state_dict())
    assert set(seen[:5]) == {seen[0]} and model.backbone.bias.item() != seen[0]
