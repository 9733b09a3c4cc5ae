"""Lightning's Trainer as a worker. Only the lines that are marked `# swarm` differ from a single-machine script.

swarm coordinator --own-loop --steps 512 --batch-size 32 --run-dir runs/lightning
SWARM_JOIN=runs/lightning python examples/lightning_trainer.py runs/lightning-1    # and -2 for a second worker
"""

import sys

import lightning
import torch
from safetensors.torch import save_model
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from swarm.integrations.lightning import SwarmCallback  # swarm


class Classifier(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(16, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Linear(64, 4))

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        points, labels = batch
        logits = self.layers(points)
        self.log("train_accuracy", (logits.argmax(1) == labels).float().mean())
        return nn.functional.cross_entropy(logits, labels)

    def configure_optimizers(self) -> dict:
        optimizer = torch.optim.AdamW(self.parameters(), lr=1e-2)
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, self.trainer.estimated_stepping_batches)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


output = sys.argv[1] if sys.argv[1:] else "runs/lightning-1"
lightning.seed_everything(0)

# Points in 16 dimensions, and the quadrant that the first two put them in. Put your own data here.
points = torch.randn(4096, 16)
labels = 2 * (points[:, 0] > 0) + (points[:, 1] > 0)

model = Classifier()
trainer = lightning.Trainer(
    max_epochs=4,
    devices=1,
    default_root_dir=output,
    callbacks=[SwarmCallback()],  # swarm
)
trainer.fit(model, DataLoader(TensorDataset(points, labels), batch_size=32, shuffle=True))

save_model(model, f"{output}/model.safetensors")
print(f"accuracy {(model.eval().layers(points).argmax(1) == labels).float().mean():.3f}")
