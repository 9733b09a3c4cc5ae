"""The Task of the stored runs. They remember its samples and its tensors, so it never changes."""

import torch
from torch import nn

import swarm

INPUTS = ((torch.arange(24 * 4).view(24, 4) * 37) % 23 - 11) / 8
DATA = torch.utils.data.TensorDataset(INPUTS, INPUTS[:, :1] * INPUTS[:, 1:2] / 2 + INPUTS[:, 2:3])


def model():
    """With a frozen tensor and buffers."""
    made = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Tanh(), nn.Linear(6, 1))
    made[0].bias.requires_grad_(False)
    return made


def loss(model, batch):
    return nn.functional.mse_loss(model(batch[0]), batch[1])


task = swarm.Task(model=model, data=DATA, loss=loss, validation=DATA)


def policy():
    return nn.Sequential(nn.Embedding(4, 4), nn.Linear(4, 4))


def reward(prompt, completion):
    return sum(completion)


grpo = swarm.grpo(policy, [[1], [2, 3]], reward, group_size=2, max_new_tokens=2)
