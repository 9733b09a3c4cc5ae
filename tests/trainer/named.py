"""Tasks with `optimizer_for`, and the plain loop that they must equal."""

import torch
from torch.utils.data import default_collate

from swarm.recipes.order import sample_indices
from tests import reference
from tests.trainer import groups

PEAK = 0.05  # the highest rate in each of these optimizers


def marked():
    model = groups.Stack()
    model.rare.bias._is_decayed = True
    return model


def by_name(model):
    """It has the frozen block's parameters too, and goes by a mark, and by shapes that no rank of FSDP has."""
    blocks = {name: p for name, p in model.named_parameters() if name.startswith("blocks.")}
    rest = {name: p for name, p in model.named_parameters() if name not in blocks}
    decayed = {name: p for name, p in rest.items() if p.shape == (7, 7) or hasattr(p, "_is_decayed")}
    others = [(name, p) for name, p in rest.items() if name not in decayed]
    return [
        torch.optim.Adagrad(blocks.items(), lr=0.02, initial_accumulator_value=0.1),
        torch.optim.AdamW([{"params": decayed.items(), "lr": 0.01}, {"params": others, "weight_decay": 0}], lr=PEAK),
    ]


def with_muon(model, for_muon=("rare.weight", "idle.weight")):
    named = dict(model.named_parameters())
    matrices = [named.pop(name) for name in for_muon]
    return torch.optim.Muon(matrices, lr=PEAK), torch.optim.AdamW(named.values(), lr=0.01)


def grouped():
    return groups.stack(marked, optimizer_for=by_name)


def muon():
    return groups.stack(optimizer_for=with_muon)


def assert_equals_a_plain_loop(task, config, atol=1e-5):
    """`config.lr` must be the optimizers' highest rate."""
    model = reference.build(task, config)
    start = {name: each.clone() for name, each in model.state_dict().items()}
    optimizers = task.optimizer_for(model)
    schedules = [
        torch.optim.lr_scheduler.LambdaLR(each, lambda step: reference.rate(config, step) / config.lr)
        for each in optimizers
    ]
    for step in range(config.steps):
        positions = ((step * config.batch_size, (step + 1) * config.batch_size),)
        batch = default_collate([task.data[i] for i in sample_indices(positions, len(task.data), config.seed)])
        model.zero_grad()
        task.loss(model, batch)[0].backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for each in (*optimizers, *schedules):
            each.step()
    assert (model.rare.weight - start["rare.weight"]).abs().max() > 20 * atol, "too little training to tell"
    torch.testing.assert_close(reference.final_weights(config.run_dir), dict(model.state_dict()), rtol=1e-4, atol=atol)
