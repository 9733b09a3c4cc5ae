"""The settings of a run. Each field of `Config` defines a Python argument, a flag, a TOML key and its help."""

import math
import os
import re
import typing
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields
from difflib import get_close_matches
from functools import wraps
from typing import Annotated, Any, Literal, TypeVar

from msgspec import Meta

from swarm.bus.address import Address
from swarm.codec.spec import CodecSpec
from swarm.errors import UsageError
from swarm.limits import MAX_FACTOR, MAX_LAYERS, MAX_LORA_RANK, MAX_RUN_SAMPLES
from swarm.options import Count, Options, check_at_most, convert, flag, option, short_repr

Natural = Annotated[int, Meta(ge=0, le=2**50)]
Positive = Annotated[float, Meta(gt=0)]
NonNegative = Annotated[float, Meta(ge=0)]
Fraction = Annotated[float, Meta(ge=0, lt=1)]
_T = TypeVar("_T")

DASHBOARD = "127.0.0.1:8600"
OPTIMIZER_SETTINGS = ("optimizer", "lr", "beta1", "beta2", "eps", "weight_decay")  # Task.optimizer replaces them
TEXT_ONLY = (
    *("model", "lora_rank", "adapters_only", "data", "text_column", "prompt_column", "reply_column"),
    *("validation_data", "tokens", "z_loss"),
)
SIZES = {"layers": 4, "heads": 4, "width": 128}
# What a resume cannot change.
FIXED_SETTINGS = (
    *("seed", "model", *SIZES, "context", "tokenizer"),
    *("lora_rank", "lora_alpha", "lora_targets", "adapters_only"),
)
LLAMA_ONLY = (
    *("kv_heads", "head_size", "ffn_width", "tie_embeddings", "qkv_bias", "qk_norm"),
    *("rope_theta", "rope_scaling", "zero_init"),
)
FINE_TUNING_LR = 5e-5
DEFAULT_OUTER_MOMENTUM = 0.4

_LOCAL_STEPS = 10
_HF = "hf:"
_HUB_WORD = r"\w[\w.-]*"
_BUILT_IN = {"model": ("gpt", "llama"), "tokenizer": ("char", "byte")}
_ALTERNATIVES = (  # the settings of each tuple exclude each other
    ("steps", "epochs", "tokens"),
    ("init_from", "resume_from"),
    ("text_column", "prompt_column"),
    ("text_column", "reply_column"),
    ("validation_data", "validation_fraction"),
)
_WITH_OWN_LOOP = (  # every other setting is about the model, the data or the optimizer, which the workers' scripts own
    *("own_loop", "run_dir", "bind", "advertise", "open_port", "resume_from", "steps", "batch_size", "placement"),
    *("local_steps", "up_codec", "down_codec", "outer_lr", "outer_momentum", "quorum", "max_staleness"),
    *("min_workers", "max_workers", "heartbeat_timeout", "rejoin"),
    *("checkpoint_every", "keep_checkpoints", "dashboard", "tensorboard", "log_level", "log_file"),
)
_DEFAULT_CODECS = {"delta": ("topk:0.03:2", "topk:0.1:2"), "gradient": ("topk:0.1:16", "dense:2")}
_SECONDS = {"s": 1, "m": 60, "h": 3600}


def _remembering_keywords(kind: type[_T]) -> type[_T]:
    """Make instances remember which keywords they were made with, for `explicit_settings`."""
    generated = kind.__init__

    @wraps(generated)
    def init(self: _T, **settings: Any) -> None:
        _check_known(settings)
        generated(self, **settings)
        vars(self)["_named"] = tuple(settings)

    kind.__init__ = init  # type: ignore[method-assign, assignment]
    return kind


@_remembering_keywords
@dataclass(frozen=True, kw_only=True)
class Config:
    """The settings of a run. `None` means that swarm derives the value; docs/options.md lists every default."""

    run_dir: str = option("runs/default", "DIR", "where the run is stored; starting there again resumes it", "general")
    seed: Annotated[int, Meta(ge=0, lt=2**63 - 1)] = option(0, "N", "seed of the initial weights and the data order")
    bind: str = option("127.0.0.1:0", "HOST:PORT", "where the coordinator listens; 0.0.0.0 admits other machines")
    advertise: str | None = option(None, "HOST:PORT", "the address that workers connect to, if it is not --bind's")
    open_port: bool = option(False, "", "ask the home router by UPnP to forward the port, and advertise its address")

    model: str = option("gpt", "gpt|llama|hf:NAME_OR_DIR", "a built-in model, or a Hugging Face causal LM", "what")
    layers: Count | None = option(None, "N", "transformer blocks of a built-in model (4)")
    heads: Count | None = option(None, "N", "attention heads of a built-in model (4)")
    width: Count | None = option(None, "N", "hidden size of a built-in model (128)")
    context: Count | None = option(None, "N", "sequence length, in tokens (64; for a Hugging Face model 512)")
    lora_rank: Count | None = option(None, "N", "train only LoRA adapters of this rank, on a Hugging Face model")
    lora_alpha: Positive | None = option(None, "X", "LoRA's alpha: adapters are scaled by alpha / rank (2 x rank)")
    lora_targets: Sequence[str] = option((), "LAYER", "layers to adapt, such as q_proj (every linear one but the head)")
    adapters_only: bool = option(
        False, "", "with LoRA: the coordinator neither loads nor stores the base model, and workers fetch it themselves"
    )
    data: Sequence[str] = option(
        (),
        "PATH[:WEIGHT]",
        "training data: files, folders or glob patterns of text, JSONL, CSV, Parquet, Arrow or tokens; WEIGHT sets a "
        "path's share of the samples (Python's help topics)",
    )
    text_column: str | None = option(None, "NAME", "the table column that holds the text or the chat messages")
    prompt_column: str | None = option(None, "NAME", "or: the column of prompts, which are masked out of the loss")
    reply_column: str | None = option(None, "NAME", "the column of replies to those prompts, which are trained on")
    tokenizer: str | None = option(None, "char|byte|hf:NAME_OR_DIR", "the tokenizer (char, or an hf: model's own)")
    task: str | None = option(None, "FILE.py:NAME", "train your own swarm.Task instead; MODULE:NAME works too")
    own_loop: bool = option(False, "", "or: workers train in loops of their own, by swarm.join, and bring the model")
    init_from: str | None = option(
        None,
        "WEIGHTS",
        "initial weights: a run, a checkpoint, a file or a LoRA adapter, or for a Llama a Hugging Face folder or name",
    )
    allow_lossy_cast: bool = option(False, "", "let --init-from round values that the model's dtypes cannot hold")
    resume_from: str | None = option(None, "CHECKPOINT", "resume from a checkpoint that is outside the run directory")

    kv_heads: Count | None = option(None, "N", "key-value heads, for grouped-query attention (as --heads)", "llama")
    head_size: Count | None = option(None, "N", "dimension of an attention head (width / heads)")
    ffn_width: Count | None = option(None, "N", "SwiGLU's intermediate size (8/3 of width, up to a multiple of 64)")
    tie_embeddings: bool | None = option(None, "", "share the input embedding's weights with the output head (on)")
    qkv_bias: bool | None = option(None, "", "biases on queries, keys and values, as in Qwen2 (off)")
    qk_norm: bool | None = option(None, "", "RMSNorm on each head's queries and keys, as in Qwen3 (off)")
    rope_theta: Annotated[float, Meta(ge=1, le=1e38)] | None = option(None, "X", "RoPE's base (10000)")
    rope_scaling: str | None = option(None, "FACTOR:LOW:HIGH:CONTEXT", "Llama 3's RoPE scaling, as 8:1:4:8192 (none)")
    zero_init: bool | None = option(None, "", "initialize each block's two output projections to zero (off)")

    validation_data: Sequence[str] = option((), "PATH", "files to validate on, in the formats of --data", "validation")
    validation_fraction: Fraction | None = option(
        None, "X", "or: hold out this fraction from the end of the training data (0.1; less of a large corpus)"
    )
    eval_every: Count | None = option(None, "STEPS", "validate this often, as well as at the end")
    validate_on: Literal["auto", "coordinator", "workers"] = option(
        "auto",
        "",
        "who validates; auto is the coordinator, unless it lacks the base model or would take over 5 minutes",
    )
    keep_best: str | None = option(
        None,
        "METRIC[:max]",
        "keep the weights that validate best in best/: by validation_loss or one of Task.metrics; add :max if higher "
        "is better",
    )
    patience: Count | None = option(None, "N", "finish early after N validations in a row that are not the best")

    steps: Count | None = option(None, "N", "optimizer steps to train (1000 if no length is given)", "length")
    epochs: Positive | None = option(None, "X", "or: passes over the data")
    tokens: Count | None = option(None, "N", "or: tokens to train on")
    batch_size: Count = option(32, "N", "the global batch: samples in one step, summed over all workers")

    optimizer: Literal["adamw", "soap", "muon", "sgd", "lbfgs"] = option(
        "adamw",
        "",
        "soap and muon step the hidden layers' matrices, at AdamW's --lr, and leave the rest to AdamW; soap is best "
        "for pretraining, and muon suits gradient mode or up to two workers; sgd uses --beta1 as its momentum; lbfgs "
        "needs --mode gradient and a batch of all the data, and defaults to a constant learning rate of 1 with no "
        "warm-up, weight decay, clipping or compression",
        "optimizer",
    )
    lr: Positive | None = option(
        None,
        "X",
        "the peak learning rate, unless the Task sets it (1e-3; fine-tuning 5e-5, with LoRA 3e-4)",
    )
    schedule: Literal["cosine", "linear", "wsd", "constant"] = option(
        "cosine",
        "",
        "how the learning rate falls after the warm-up; wsd holds the peak, and falls linearly over --decay-steps",
    )
    decay_steps: Count | None = option(
        None, "N", "steps at the end in which --schedule wsd decays (a fifth of the run)"
    )
    min_lr: NonNegative | None = option(None, "X", "the learning rate at the end of the decay (a tenth of the peak)")
    warmup_steps: Natural | None = option(None, "N", "steps of linear warm-up (a tenth of the run, up to 100)")
    beta1: Fraction | None = option(None, "X", "decay rate of Adam's first moment (0.6; gradient mode 0.9)")
    beta2: Fraction = option(0.99, "X", "decay rate of Adam's second moment")
    eps: Positive = option(1e-8, "X", "added to Adam's denominator")
    weight_decay: NonNegative | None = option(None, "X", "weight decay of tensors with two or more dimensions (0.1)")
    clip_norm: NonNegative | None = option(None, "X", "clip the gradient's global norm to this; 0 is off (1)")
    lbfgs_history: Count = option(10, "N", "past steps that L-BFGS keeps; each takes twice the model's memory")
    placement: str | None = option(
        None, "FILE", "which rank of a sharded coordinator holds which tensors (the checkpoint's, or a balanced one)"
    )
    z_loss: NonNegative = option(0.0, "X", "weight of the z-loss, which penalizes large logits, such as 1e-4; 0 is off")

    mode: Literal["delta", "gradient"] = option(
        "delta", "", "workers send their weight change after local steps, as in DiLoCo, or every gradient", "exchange"
    )
    local_steps: Count | Literal["auto"] = option(
        "auto", "N|auto", f"steps in a round, between exchanges; auto is {_LOCAL_STEPS}, or more on a slow network"
    )
    up_codec: str | None = option(
        None, "CODEC", "uploads' codec: none, topk:DENSITY:BITS or dense:BITS (topk:0.03:2; gradient mode topk:0.1:16)"
    )
    down_codec: str | None = option(None, "CODEC", "the same for downloads (topk:0.1:2; gradient mode dense:2)")
    outer_lr: Positive | None = option(None, "X", "a fixed outer learning rate, as in DiLoCo (derived each round)")
    outer_momentum: Fraction = option(DEFAULT_OUTER_MOMENTUM, "X", "Nesterov momentum of the outer optimizer")
    outer_whitening: Annotated[float, Meta(ge=0, le=1)] | Literal["auto"] = option(
        0.0,
        "X|auto",
        "how far to equalize the singular values of each hidden matrix's pseudo-gradient, from 0 to 1; auto rises "
        "from 0 at four workers to 1 at eight",
    )
    quorum: Count | None = option(None, "N", "end a round once N workers' updates are in; 1 is asynchronous training")
    max_staleness: Natural = option(8, "ROUNDS", "refuse a worker's update that is more than this many rounds late")

    min_workers: Count = option(1, "N", "train only while at least this many workers are connected", "workers")
    max_workers: Count | None = option(None, "N", "refuse workers beyond this many")
    heartbeat_timeout: Positive = option(30.0, "SECONDS", "silence after which a worker or coordinator counts as dead")
    rejoin: bool = option(True, "", "let a new worker replace a connected one of the same name")

    checkpoint_every: Count | str = option(
        "10m", "STEPS|TIME", "how often to save: steps, or a time such as 90s, 10m or 2h", "checkpoints and monitoring"
    )
    keep_checkpoints: Count = option(3, "N", "how many of the newest checkpoints to keep")
    dashboard: str | None = option(None, "HOST:PORT", f"serve a web page and /metrics, by default on {DASHBOARD}")
    tensorboard: bool = option(False, "", "write TensorBoard event files to the run directory")
    log_level: Literal["debug", "info", "warning", "error"] = option("info", "", "the lowest level that is logged")
    log_file: str | None = option(None, "FILE", "append the log to this file too")

    def __post_init__(self) -> None:
        if isinstance(self.dashboard, bool):
            object.__setattr__(self, "dashboard", DASHBOARD if self.dashboard else None)
        for name, kind in _TYPES.items():
            object.__setattr__(self, name, convert(name, getattr(self, name), kind))
        for address in (self.bind, self.advertise, self.dashboard):
            if address is not None:
                Address.parse(address)
        codecs(self)
        checkpoint_interval(self)
        if self.own_loop:
            _check_own_loop(self)
        _check_model(self)
        _check_combinations(self)
        # The model's size and the run's length depend on the data too, so they are checked when the run starts.
        check_at_most("layers", self.layers, MAX_LAYERS)
        check_at_most("lora_rank", self.lora_rank, MAX_LORA_RANK)
        for name in ("lr", "min_lr", "outer_lr", "weight_decay", "z_loss", "lora_alpha"):
            check_at_most(name, getattr(self, name), MAX_FACTOR)
        if self.rope_scaling is not None:
            parse_rope_scaling(self.rope_scaling)
        if not (self.init_from or self.resume_from):  # stored weights may supply the sizes that were not given
            head_sizes(self)


_TYPES = typing.get_type_hints(Config, include_extras=True)


def merge_settings(*layers: Mapping[str, Any]) -> Config:
    """A Config from mappings of settings, where later ones win.

    A setting also replaces its alternatives, as `epochs` does `steps`. An empty string brings the default back.
    """
    settings: dict[str, Any] = {}
    for layer in layers:
        _check_known(layer)
        replaced = {name for names in _ALTERNATIVES if layer.keys() & names for name in names}
        settings = {name: value for name, value in settings.items() if name not in replaced} | dict(layer)
    return Config(**{name: value for name, value in settings.items() if value not in ("", [""])})


def explicit_settings(config: Config) -> dict[str, Any]:
    """The settings that were passed explicitly, even those that equal their defaults."""
    return {name: getattr(config, name) for name in vars(config)["_named"]}


def is_non_default(config: Config, name: str) -> bool:
    return bool(getattr(config, name) != getattr(Config, name))


def model_sizes(config: Config) -> tuple[int, int, int]:
    """The layers, heads and width of a new built-in model."""
    layers, heads, width = (getattr(config, name) or default for name, default in SIZES.items())
    return layers, heads, width


def head_sizes(config: Config) -> tuple[int, int]:
    """The number of key-value heads and the size of a head, for a new built-in model."""
    (_, heads, width), is_llama = model_sizes(config), config.model == "llama"
    if width % heads and not config.head_size:
        hint = ", or give --head-size" if is_llama else ""
        raise UsageError(f"--width {width} must be a multiple of --heads {heads}{hint}")
    kv_heads, head_size = config.kv_heads or heads, config.head_size or width // heads
    if heads % kv_heads:
        raise UsageError(f"--heads {heads} must be a multiple of --kv-heads {kv_heads}")
    if is_llama and head_size % 2:
        raise UsageError(f"a head would have {head_size} features, and RoPE rotates pairs: give an even --head-size")
    return kv_heads, head_size


def parse_rope_scaling(scaling: str) -> tuple[float, float, float, int]:
    with suppress(ValueError):
        factor, low, high, context = map(float, scaling.split(":"))
        if 1 <= factor < 2**50 and 0 < low < high < math.inf and 1 <= context < 2**50 and context.is_integer():
            return factor, low, high, int(context)
    raise UsageError(
        f"--rope-scaling cannot be {scaling!r}: write FACTOR:LOW:HIGH:CONTEXT, such as 8:1:4:8192, "
        "with a factor of at least 1 and 0 < LOW < HIGH"
    )


def hf_source(name: str) -> str | None:
    """What follows `hf:` in the name of a model or tokenizer."""
    return os.path.expanduser(name.removeprefix(_HF)) or None if name.startswith(_HF) else None


def absolute_name(name: str) -> str:
    """The name of a model or tokenizer, made independent of the working directory."""
    return _HF + os.path.abspath(source) if (source := hf_source(name)) and os.path.isdir(source) else name


def absolute_task_spec(spec: str) -> str:
    """The name of a task, made independent of the working directory."""
    source, _, name = spec.rpartition(":")
    return f"{os.path.abspath(source)}:{name}" if source.endswith(".py") else spec


def weights_name(name: str, config: Config) -> str:
    """An absolute path, or `hf:NAME` for a model on the Hub. A name that could be a mistyped path counts as a path."""
    path = hf_source(name) or os.path.expanduser(name)
    if hf_source(name):
        is_name = bool(re.fullmatch(rf"({_HUB_WORD}/)?{_HUB_WORD}", path))
    else:
        is_name = config.model == "llama" and bool(re.fullmatch(f"{_HUB_WORD}/{_HUB_WORD}", path))
        is_name &= not (os.path.isdir(os.path.dirname(path)) or path.endswith(".safetensors") or config.resume_from)
    return _HF + path if is_name and not os.path.exists(path) else os.path.abspath(path)


def tokenizer_name(config: Config) -> str:
    return config.tokenizer or (config.model if hf_source(config.model) else "char")


def peak_lr(config: Config) -> float:
    if config.optimizer == "lbfgs":
        return config.lr or 1.0
    return config.lr or (3e-4 if config.lora_rank else FINE_TUNING_LR if hf_source(config.model) else 1e-3)


def min_local_steps(config: Config) -> int:
    """The steps of the shortest round. `--local-steps auto` lengthens rounds from there."""
    if config.mode == "gradient":
        return 1
    return _LOCAL_STEPS if config.local_steps == "auto" else config.local_steps


def codecs(config: Config) -> tuple[CodecSpec, CodecSpec]:
    """The codecs for uploads and for downloads."""
    up, down = ("none", "none") if config.optimizer == "lbfgs" else _DEFAULT_CODECS[config.mode]
    return CodecSpec.parse(config.up_codec or up), CodecSpec.parse(config.down_codec or down)


def bind_address(config: Config) -> Address:
    """A port that the router forwards must be open to the LAN, so --open-port changes the default."""
    return Address.parse("0.0.0.0:0" if config.open_port and config.bind == Config.bind else config.bind)


def checkpoint_interval(config: Config) -> tuple[int | None, float | None]:
    """Steps and seconds between checkpoints; one of the two is None."""
    if isinstance(every := config.checkpoint_every, int):
        return every, None
    match = re.fullmatch(r"(\d+(?:\.\d+)?)([smh])", every)
    if not match or not float(match[1]):
        raise UsageError(
            f"--checkpoint-every cannot be {short_repr(every)}: give steps, or a time such as 90s, 10m or 2h"
        )
    return None, float(match[1]) * _SECONDS[match[2]]


def _check_known(names: Iterable[str]) -> None:
    for name in names:
        if name in _TYPES:
            continue
        if name == "workers" or name in {each.name for each in fields(Options)}:
            raise UsageError(f"{name} is no setting of the run: give it as {flag(name)}, or to swarm.train")
        near = get_close_matches(name, _TYPES, 1)
        raise UsageError(f"there is no setting {name!r}" + (f"; did you mean {near[0]}?" if near else ""))


def _check_own_loop(config: Config) -> None:
    if config.mode != "delta":
        raise UsageError("--own-loop needs --mode delta, since each worker's own optimizer takes the steps")
    if config.steps is None:
        raise UsageError(
            "--own-loop needs --steps: the run ends after --steps x --batch-size samples, over all workers"
        )
    check_at_most("steps", config.steps, MAX_RUN_SAMPLES // config.batch_size)
    if given := [flag(name) for name in _TYPES if name not in _WITH_OWN_LOOP and is_non_default(config, name)]:
        raise UsageError(
            f"--own-loop does not take {', '.join(given)}: "
            "the workers' scripts have the model, the data, the optimizer and any validation"
        )


def _check_model(config: Config) -> None:
    for name, built_in in _BUILT_IN.items():
        if (value := getattr(config, name)) not in (None, *built_in) and not hf_source(value):
            raise UsageError(f"{flag(name)} cannot be {value!r}: choose {' or '.join(built_in)}, or hf:NAME_OR_DIR")
    is_hf = hf_source(config.model) is not None
    for names, is_allowed, reason in (
        (SIZES, not is_hf, "is for the built-in models; a Hugging Face model has its own shape"),
        (LLAMA_ONLY, config.model == "llama", "needs --model llama" + (", not --task" if config.task else "")),
        (("lora_rank",), is_hf, "needs --model hf:NAME_OR_DIR"),
        (("lora_alpha", "lora_targets"), config.lora_rank, "needs --lora-rank"),
        (("adapters_only",), config.lora_rank or config.init_from, "needs --lora-rank"),  # which an adapter brings
    ):
        if not is_allowed and (given := [name for name in names if is_non_default(config, name)]):
            raise UsageError(f"{flag(given[0])} {reason}")


def _check_combinations(config: Config) -> None:
    for names in (*_ALTERNATIVES, *(("task", other) for other in TEXT_ONLY)):
        given = [flag(name) for name in names if is_non_default(config, name)]
        if len(given) > 1:
            raise UsageError(f"{' and '.join(given)} exclude each other: give one")
    # In other cases the peak learning rate depends on the model or Task.optimizer, and is checked when the run starts.
    if config.lr and config.task is None and (config.min_lr or 0) > config.lr:
        raise UsageError(f"--min-lr {config.min_lr} is above --lr {config.lr}")
    if config.decay_steps is not None and config.schedule != "wsd":
        raise UsageError(
            f"--decay-steps is for --schedule wsd, not {config.schedule}: give that schedule, or unset it with "
            '--decay-steps ""'
        )
    if config.optimizer == "lbfgs" and config.mode != "gradient":
        raise UsageError("--optimizer lbfgs takes one gradient a round: add --mode gradient")
    if config.optimizer == "lbfgs" and config.quorum is not None:
        raise UsageError("--optimizer lbfgs needs the whole batch's gradient at the newest weights: drop --quorum")
    if config.adapters_only and config.validate_on == "coordinator":
        raise UsageError("with --adapters-only the coordinator has no model to validate: leave --validate-on out")
    if config.open_port and ((bind := bind_address(config)).is_loopback or bind.is_ipv6):
        raise UsageError(
            f"--open-port forwards a port to an IPv4 address in the LAN, and --bind is {bind}: "
            f"give --bind 0.0.0.0:{bind.port}, or --no-open-port"
        )
    if config.open_port and config.advertise and Address.parse(config.advertise).is_private:
        raise UsageError(
            f"--open-port would open the port to the internet, and --advertise {config.advertise} is not reached "
            "from there: give --advertise= to clear it"
        )
    if config.max_workers is not None and config.max_workers < config.min_workers:
        raise UsageError(f"--max-workers {config.max_workers} is below --min-workers {config.min_workers}")
