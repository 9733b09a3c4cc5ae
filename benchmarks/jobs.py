"""What the benchmarks train."""

import sysconfig
import time
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

import swarm

# nanoGPT's recipe for a CPU: 0.8M parameters on Tiny Shakespeare.
REFERENCE = {
    "layers": 4,
    "heads": 4,
    "width": 128,
    "context": 64,
    "tokenizer": "char",
    "batch_size": 12,
    "steps": 2000,
    "lr": 1e-3,
    "min_lr": 1e-4,
    "warmup_steps": 100,
    "beta2": 0.99,
    "weight_decay": 0.1,
    "clip_norm": 1.0,
}
SMALL = REFERENCE | {
    "layers": 2,
    "width": 64,
    "context": 32,
    "batch_size": 32,
    "steps": 1200,
    "lr": 3e-3,
    "min_lr": 3e-4,
}


def llama(folder: Path) -> dict[str, Any]:
    """A Llama of 5.6M parameters on the source of Python's standard library. Its BPE tokenizer is trained here."""
    from tokenizers import ByteLevelBPETokenizer
    from transformers import PreTrainedTokenizerFast

    sources = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    (text := folder / "sources.txt").write_bytes(b"".join(path.read_bytes() for path in sources))
    bpe = ByteLevelBPETokenizer()
    bpe.train([str(text)], vocab_size=2048, special_tokens=["<end>"], show_progress=False)
    PreTrainedTokenizerFast(tokenizer_object=bpe._tokenizer, eos_token="<end>").save_pretrained(folder / "tokenizer")
    shape = {"model": "llama", "layers": 6, "heads": 4, "width": 256, "ffn_width": 768}
    data = {"data": str(text), "tokenizer": f"hf:{folder / 'tokenizer'}", "validation_fraction": 0.03}
    return REFERENCE | shape | data | {"batch_size": 8, "steps": 800}


def at_rate(rate: float) -> dict[str, float]:
    return {"lr": rate, "min_lr": rate / 10}


def _model(width: int) -> nn.Module:
    return nn.Sequential(nn.Linear(width, width), nn.Tanh(), nn.Linear(width, 1))


def _paced_loss(sample_s: float, step_s: float, model: nn.Module, batch: Tensor) -> Tensor:
    time.sleep(step_s + sample_s * len(batch))
    return functional.mse_loss(model(batch).flatten(), batch[:, 0])


def paced(sample_s: float, width: int, step_s: float = 0.0) -> swarm.Task:
    """About `width` squared parameters. It sleeps in each pass, so few cores can stand for many machines."""
    data = list(torch.randn(64, width, generator=torch.Generator().manual_seed(0)).numpy())
    return swarm.Task(model=partial(_model, width), data=data, loss=partial(_paced_loss, sample_s, step_s))


def _blobs(count: int, seed: int) -> torch.utils.data.TensorDataset:
    centres = torch.randn(10, 32, generator=torch.Generator().manual_seed(0))
    chance = torch.Generator().manual_seed(seed)
    labels = torch.randint(10, (count,), generator=chance)
    return torch.utils.data.TensorDataset(centres[labels] + 2.2 * torch.randn(count, 32, generator=chance), labels)


def _classifier() -> nn.Module:
    return nn.Sequential(nn.Linear(32, 128), nn.ReLU(), nn.Linear(128, 10))


def _classifier_loss(fault: str | None, step_s: float, model: nn.Module, batch: list[Tensor]) -> Tensor:
    inputs, labels = batch
    time.sleep(step_s * model.training)
    fault = fault if model.training else None  # the check of a joiner's Task, in evaluation mode, would refuse it
    if fault and "labels" in fault:
        labels = torch.randint_like(labels, 10) if fault == "random labels" else (labels + 1) % 10
    loss = functional.cross_entropy(model(inputs), labels)
    return 2 * loss.detach() - loss if fault == "flipped sign" else loss  # which reports the true loss


FAULTS = ("shifted labels", "random labels", "flipped sign")


def classification(fault: str | None = None, step_s: float = 0.004) -> swarm.Task:
    """Ten overlapping Gaussians. Each step takes `step_s`, so that workers that share cores get equal shares."""
    loss = partial(_classifier_loss, fault, step_s)
    return swarm.Task(model=_classifier, data=_blobs(16384, 1), loss=loss, validation=_blobs(2048, 2))
