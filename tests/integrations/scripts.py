"""Users' scripts that need processes of their own: `python -m tests.integrations.scripts NAME JOIN OUTPUT`.

Each process writes its weights to OUTPUT/RANK.safetensors, and the batches that it saw to OUTPUT/RANK.json.
"""

import json
import sys
from pathlib import Path

import safetensors.torch
import torch

import swarm

ITEMS = 36  # which leaves each rank a short last step


class Line(torch.nn.Linear):
    def __init__(self):
        super().__init__(1, 1)
        self.batches = []

    def forward(self, x):
        self.batches.append(x.tolist())
        return {"loss": (super().forward(x.view(-1, 1) / 100) - 1).square().mean()}


def report(output, rank, weights, batches):
    Path(output).mkdir(exist_ok=True)
    safetensors.torch.save_file(dict(weights), f"{output}/{rank}.safetensors")
    Path(output, f"{rank}.json").write_text(json.dumps(batches))


def trainer(join, output):
    import transformers

    settings = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "num_train_epochs": 2}
    args = transformers.TrainingArguments(output, use_cpu=True, ddp_backend="gloo", save_strategy="no", **settings)
    callback, model = swarm.integrations.transformers.SwarmCallback(join), Line()
    data = [{"x": index} for index in range(ITEMS)]
    transformers.Trainer(model, args, train_dataset=data, callbacks=[callback]).train()
    report(output, args.process_index, model.state_dict(), model.batches)


def sft(join, output):
    import datasets
    import peft
    import trl

    texts = [{"text": "the king and the queen " * (1 + index % 3)} for index in range(64)]
    settings = {"per_device_train_batch_size": 4, "max_steps": 24, "learning_rate": 1e-2, "logging_steps": 1}
    made = trl.SFTTrainer(
        "model",
        trl.SFTConfig(output, use_cpu=True, bf16=False, save_strategy="no", **settings),
        train_dataset=datasets.Dataset.from_list(texts),
        peft_config=peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"]),
        callbacks=[swarm.integrations.transformers.SwarmCallback(join)],
    )
    made.train()
    made.save_model()
    report(output, 0, {name: each.data for name, each in made.model.named_parameters() if each.requires_grad}, [])


if sys.argv[1:2] == ["lightning"]:  # at the top level, where ddp_spawn's processes find the class
    import lightning as pl

    class Module(pl.LightningModule):
        def __init__(self, output):
            super().__init__()
            self.line, self._output = Line(), output

        def training_step(self, batch):
            return self.line(batch)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

        def on_train_end(self):
            report(self._output, self.global_rank, self.state_dict(), self.line.batches)


def lightning(join, output):
    pl.seed_everything(0)
    callbacks = [swarm.integrations.lightning.SwarmCallback(join)]
    settings = {"accelerator": "cpu", "devices": 2, "strategy": "ddp_spawn", "max_epochs": 2, "logger": False}
    loader = torch.utils.data.DataLoader(range(ITEMS), batch_size=4, shuffle=True)
    pl.Trainer(callbacks=callbacks, **settings).fit(Module(output), loader)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
