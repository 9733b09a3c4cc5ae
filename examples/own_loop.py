"""A plain PyTorch loop as a worker. Only the lines that are marked `# swarm` differ from a single-machine script.

swarm coordinator --own-loop --steps 600 --batch-size 32 --run-dir runs/loop
SWARM_JOIN=runs/loop python examples/own_loop.py runs/loop-1    # and runs/loop-2 for a second worker
"""

import sys
from pathlib import Path

import torch
from safetensors.torch import save_model
from torch import nn

import swarm  # swarm

output = Path(sys.argv[1] if sys.argv[1:] else "runs/loop-1")
torch.manual_seed(0)

# Points in 16 dimensions, and the quadrant that the first two put them in. Put your own data here.
points = torch.randn(4096, 16)
labels = 2 * (points[:, 0] > 0) + (points[:, 1] > 0)

model = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 4))
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

with swarm.join(None, model) as run:  # swarm
    torch.manual_seed(run.seed)  # swarm
    while not run.finished:  # swarm, in place of `for _ in range(600):`
        batch = torch.randint(len(points), (32,))
        loss = nn.functional.cross_entropy(model(points[batch]), labels[batch])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        run.step(samples=len(batch), loss=loss)  # swarm

output.mkdir(parents=True, exist_ok=True)
save_model(model, str(output / "model.safetensors"))
print(f"accuracy {(model(points).argmax(1) == labels).float().mean():.3f}")
