"""Hugging Face's Trainer as a worker. Only the lines that are marked `# swarm` differ from a single-machine script.

swarm coordinator --own-loop --steps 200 --batch-size 16 --run-dir runs/trainer
SWARM_JOIN=runs/trainer python examples/hf_trainer.py runs/trainer-1    # and runs/trainer-2 for a second worker
"""

import sys

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments, set_seed

from swarm.integrations.transformers import SwarmCallback  # swarm

output = sys.argv[1] if sys.argv[1:] else "runs/trainer-1"
set_seed(0)

# A tiny GPT-2 learns to count to 31 and start again. Put your own model and data here.
rows = (torch.randint(32, (1024, 1)) + torch.arange(8)) % 32
data = [{"input_ids": row, "labels": row} for row in rows]
config = GPT2Config(vocab_size=32, n_positions=8, n_embd=32, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
model = GPT2LMHeadModel(config)

args = TrainingArguments(
    output,
    max_steps=200,
    per_device_train_batch_size=16,
    learning_rate=1e-2,
    warmup_steps=10,
    logging_steps=20,
    use_cpu=not torch.cuda.is_available(),
)
trainer = Trainer(model, args, train_dataset=data)
trainer.add_callback(SwarmCallback())  # swarm
trainer.train()

trainer.save_model()
guesses = model.eval().cpu()(rows).logits.argmax(-1)
print(f"accuracy {(guesses[:, :-1] == rows[:, 1:]).float().mean():.3f}")
