"""A GPU without a GPU: every operator runs the CPU's kernel on the device's memory, under a GPU's rules.

Mixed devices, `.numpy()`, a generator of another device and float64 on MPS raise. Memory runs out. An asynchronous copy
to the host arrives only when the host has waited. Launches and waits are counted, the waits by source line.

It cannot show speed, real kernels, fragmentation, gaps in MPS's operators, `--compile`, CUDA graphs or NCCL.
"""

import ctypes
import sys
from collections import Counter
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from swarm import packages

packages.require("bitsandbytes", "the fake GPU")  # while there is no GPU, so that it loads only its CPU's kernels
aten = torch.ops.aten

_METADATA_ONLY = {"as_strided", "view", "_reshape_alias", "unfold", "set_", "resize_", "is_set_to"}
_METADATA_ONLY |= {"view_as_real", "view_as_complex"}
_READ_BY_HOST = {"_local_scalar_dense", "nonzero", "equal", "masked_select", "_unique2", "bincount", "_linalg_eigh"}
_INDEXING = {"index", "index_put_", "_index_put_impl_"}  # whose indices may be on the host
_FUSED_ON_A_GPU = ("native_layer_norm", "native_group_norm", "convolution", "convolution_backward")
_OF_BITSANDBYTES = ("quantize_4bit", "dequantize_4bit", "quantize_blockwise", "dequantize_blockwise")
_OF_BITSANDBYTES += ("int8_vectorwise_quant",)
_OUR_PACKAGES = {"swarm", "transformers", "peft"}
_UNLIMITED = 2**62


@dataclass(frozen=True)
class Card:
    kind: str = "cuda"
    name: str = "NVIDIA GeForce RTX 3060"
    capability: tuple = (8, 6)
    memory: int = 2**33
    pinnable: int = _UNLIMITED
    spills: bool = False  # into host memory in place of raising, as under Windows' driver
    amd_architecture: str | None = None


class Usage(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_int64) for name in ("live", "peak", "peak_since_reset", "limit"))


class FakeGpu:
    """Installs itself, once in a process and for good."""

    def __init__(self, library, card):
        self.card, self.device = card, torch.device(card.kind, 0)
        self.waits, self.launches, self.products = Counter(), Counter(), set()
        self.bytes_crossed = 0
        self.taken_by_others, self._fraction = 0, 1.0
        self._queued_to_host = []
        native = ctypes.CDLL(str(library))
        native.install(card.kind == "cuda")
        self.memory, self.pinned = (Usage.in_dll(native, name) for name in ("device_usage", "pinned_usage"))
        self.pinned.limit = card.pinnable
        self.set_limit()
        self._register_operators()
        self._answer_for_the_driver()

    def set_limit(self, fraction=None, device=None):
        """Call it after a change to `taken_by_others`."""
        self._fraction = fraction or self._fraction
        physical = _UNLIMITED if self.card.spills else self.card.memory - self.taken_by_others
        self.memory.limit = min(physical, int(self._fraction * self.card.memory) if self._fraction < 1 else _UNLIMITED)

    def _register_operators(self):
        key = self.card.kind.upper()
        self._keys = torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, key))
        self._libraries = everything, own = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
        everything.fallback(self._run, key)
        own.impl("copy_", self._copy, key)
        own.impl("scaled_dot_product_attention", self._attention, f"Autograd{key}")
        for name in _FUSED_ON_A_GPU:  # torch would otherwise take these apart, or look for cuDNN
            own.impl(name, partial(self._run, getattr(aten, name).default), key)
        self._libraries += (quantizing := torch.library.Library("bitsandbytes", "IMPL"),)
        for name in _OF_BITSANDBYTES:
            quantizing.impl(name, partial(self._run, getattr(torch.ops.bitsandbytes, name).default), key)

    def _run(self, operator, *arguments, **keywords):
        name, schema = operator._schema.name.partition("::")[2], operator._schema
        if name in _METADATA_ONLY:
            return operator.redispatch(torch._C.DispatchKeySet(torch._C.DispatchKey.CPU), *arguments, **keywords)
        self._check_and_count(name, arguments, keywords)
        # The dispatcher has turned Python's scalars back from tensors into numbers.
        arguments = [
            torch.tensor(value, dtype=torch.float64 if isinstance(value, float) else None)
            if str(formal.type) == "Tensor" and isinstance(value, int | float)
            else value
            for formal, value in zip(schema.arguments, arguments, strict=False)
        ]
        keywords |= {key: own for key, own in (("generator", None), ("device", "cpu")) if key in keywords}
        outputs = [keywords.get(formal.name) for formal in schema.arguments if formal.is_out]
        unsized = {id(each) for each in outputs if torch.is_tensor(each) and not each.numel()}
        originals = {}

        def lower(tensor):
            view = torch.empty(0, dtype=tensor.dtype) if id(tensor) in unsized else self._as_cpu(tensor)
            originals[id(view)] = view, tensor
            return view

        def lift(result):
            if id(result) in originals:
                return originals[id(result)][1]
            made = torch.empty_strided(result.shape, result.stride(), dtype=result.dtype, device=self.device)
            self._as_cpu(made).copy_(result)
            return made

        on_cpu, keywords = tree_map_only(torch.Tensor, lower, (arguments, keywords))
        with torch._C._AutoDispatchBelowADInplaceOrView(), torch.autocast("cpu", enabled=False):
            results = operator(*on_cpu, **keywords)
        for view, tensor in originals.values():
            if id(tensor) in unsized:
                self._as_cpu(tensor.resize_(view.shape)).copy_(view)
        return tree_map_only(torch.Tensor, lift, results)

    def _check_and_count(self, name, arguments, keywords):
        tensors = [each for each in tree_leaves((arguments, keywords)) if torch.is_tensor(each)]
        if name not in _INDEXING and any(each.is_cpu and each.dim() for each in tensors):
            raise RuntimeError(f"Expected all tensors to be on the same device, but {name} got one on the CPU")
        if (generator := keywords.get("generator")) and generator.device.type != self.card.kind:
            raise RuntimeError(f"Expected a '{self.card.kind}' device type for generator")
        if name.startswith("_scaled_mm") and any(size % 16 for size in arguments[1].shape):
            raise RuntimeError("mat2 shape must be divisible by 16")
        indices = [each for each in arguments[1] if each is not None] if name in _INDEXING else []
        if name in _READ_BY_HOST or any(each.is_cpu or each.dtype == torch.bool for each in indices):
            self._wait()
        if name in ("mm", "addmm") or name.startswith("_scaled_mm"):
            is_tf32 = tensors[-1].dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
            self.products.add("tf32" if is_tf32 else str(tensors[0].dtype).removeprefix("torch."))
        self.launches[name] += 1

    def _copy(self, into, source, non_blocking=False):
        self.launches["copy_"] += 1
        if into.device != source.device and into.numel():
            self.bytes_crossed += into.nbytes
            if non_blocking and into.is_cpu and into.is_pinned():
                self._queued_to_host.append((into, self._as_cpu(source).clone()))
                return into
            self._finish_copies()  # the stream keeps its order
            if not non_blocking or into.is_cpu:
                self._wait()
        self._as_cpu(into).copy_(self._as_cpu(source))
        return into

    def _attention(self, query, key, value, mask=None, dropout_p=0.0, is_causal=False, *, scale=None, enable_gqa=False):
        """Only the flash kernel takes grouped heads. MPS has no fused kernel for training, and the CPU's no dropout."""
        has_flash = query.element_size() == 2 and self.card.capability >= (8, 0) and not self.card.spills
        if mask is not None and mask.dtype == torch.bool:
            mask = torch.zeros_like(mask, dtype=query.dtype).masked_fill(~mask, -1e4)
        if self.card.kind == "mps" or dropout_p or (enable_gqa and not (has_flash and mask is None)):
            unfused = aten._scaled_dot_product_attention_math
            return unfused(query, key, value, mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)[0]
        fused = aten._scaled_dot_product_flash_attention_for_cpu
        return fused(query, key, value, 0.0, is_causal, attn_mask=mask, scale=scale)[0]

    def _as_cpu(self, tensor):
        return tensor if tensor.is_cpu else torch.ops.fake_gpu.as_cpu.default.redispatch(self._keys, tensor)

    def _wait(self, device=None):
        self._finish_copies()
        frame = sys._getframe()
        while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] not in _OUR_PACKAGES:
            frame = frame.f_back
        self.waits[f"{Path(frame.f_code.co_filename).name}:{frame.f_code.co_name}"] += 1

    def _finish_copies(self):
        while self._queued_to_host:
            into, values = self._queued_to_host.pop(0)
            into.copy_(values)

    def _answer_for_the_driver(self):
        card, memory = self.card, self.memory

        def reset_peak(device=None):
            memory.peak_since_reset = memory.live

        def always(value):
            return lambda *arguments, **keywords: value

        answers = {
            "is_available": always(True),
            "device_count": always(1),
            "manual_seed": always(None),
            "get_rng_state": lambda *device, **keywords: torch.get_rng_state(),  # the CPU's generator draws for both
            "set_rng_state": lambda state, *device, **keywords: torch.set_rng_state(state),
            "synchronize": lambda device=None: self._wait(),
            "set_per_process_memory_fraction": lambda fraction, device=None: self.set_limit(fraction),
        }
        if card.kind == "mps":
            torch.backends.mps.is_available, torch.backends.mps.is_macos_or_newer = always(True), always(True)
            vars(torch.mps).update(
                answers,
                empty_cache=reset_peak,
                current_allocated_memory=lambda: memory.live,
                driver_allocated_memory=lambda: memory.peak_since_reset,
                recommended_max_memory=always(card.memory),
            )
            return
        properties = SimpleNamespace(name=card.name, total_memory=card.memory, gcnArchName=card.amd_architecture)
        torch.version.cuda, torch.version.hip = (None, "7.2") if card.amd_architecture else ("13.0", None)
        vars(torch.cuda).update(
            answers | {name: always(None) for name in ("_lazy_init", "manual_seed_all", "set_device", "empty_cache")},
            **{name: always(0) for name in ("current_device", "_exchange_device", "_maybe_exchange_device")},
            get_device_capability=always(card.capability),
            get_device_name=always(card.name),
            get_device_properties=always(properties),
            is_bf16_supported=always(True),
            is_current_stream_capturing=always(False),
            current_stream=always(SimpleNamespace(cuda_stream=0)),
            mem_get_info=lambda device=None: (max(0, card.memory - self.taken_by_others - memory.live), card.memory),
            memory_allocated=lambda device=None: memory.live,
            memory_reserved=lambda device=None: memory.live,
            max_memory_allocated=lambda device=None: memory.peak_since_reset,
            reset_peak_memory_stats=reset_peak,
            get_per_process_memory_fraction=lambda device=None: self._fraction,
        )
