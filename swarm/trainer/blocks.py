"""Activation recomputation (gradient checkpointing), offloading and torch.compile for any model, block by block.

Only each block's `forward` is replaced, so tensors keep their names. Compiling by block lets one graph serve all
blocks, and lets each gradient be accumulated as soon as it is computed.
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase
from torch.utils._pytree import tree_leaves, tree_map_only

from swarm.errors import first_line
from swarm.options import Options
from swarm.recipes.forward import recomputed, side_call
from swarm.sync.pinned import HostVector

log = logging.getLogger(__name__)

Forward = Callable[..., Any]


class BlockWrapper:
    def __init__(self, module: nn.Module, options: Options, device: torch.device) -> None:
        self._module, self._device, self.blocks = module, device, list(blocks_of(module))
        self._compiled: Forward | None = _run if options.compile else None
        self._cuda_graphs: bool | None = None
        self._is_wrapped = self._is_eager = self._is_probe = False
        self._is_pure: dict[nn.Module, bool] = {}
        # The kernels that are compiled for the first block assume its alignment in the others.
        misaligned = (parameter.data_ptr() % 16 for block in self.blocks for parameter in block.parameters())
        if options.compile and device.type == "cuda" and options.parallel != "fsdp" and any(misaligned):
            log.warning("not compiling: a block's parameters do not all start at a multiple of 16 bytes")
            self._compiled = None
        if "block" in options.recompute and not self.blocks:
            log.warning("not recomputing: the model has no nn.ModuleList of blocks")
        self.use(options)

    def use(self, options: Options) -> None:
        """Between passes, a worker that is short of memory may turn on recomputation and offloading."""
        self._offloads = "residuals" in options.offload
        self._recomputes = "block" in options.recompute and bool(self.blocks)
        # A CUDA graph holds on to its inputs, and needs the weights to stay at their addresses.
        cuda_graphs = self._device.type == "cuda" and options.parallel != "fsdp" and not self._offloads
        if self._compiled and cuda_graphs != self._cuda_graphs:
            self._compiled = torch.compile(_run, mode="reduce-overhead" if cuda_graphs else None)
        self._cuda_graphs = cuda_graphs
        for each in self._module.modules() if self._recomputes else ():
            if hasattr(getattr(each, "config", None), "use_cache"):  # transformers would fill it twice
                each.config.use_cache = False  # type: ignore[union-attr]
        if (self._compiled or self._recomputes) and not self._is_wrapped:
            self._is_wrapped = True
            for block in self.blocks or [self._module]:
                block.forward = partial(self._forward, block, block.forward)

    @contextmanager
    def around_pass(self, is_measured: bool, is_probe: bool) -> Iterator[None]:
        """A pass whose memory is measured is not compiled. The probe, which counts what is saved, offloads nothing."""
        if self._cuda_graphs and self._compiled:
            torch.compiler.cudagraph_mark_step_begin()  # type: ignore[no-untyped-call]
        self._is_eager, self._is_probe = is_measured, is_probe
        try:
            yield
        finally:
            self._is_eager = self._is_probe = False

    def is_compile_error(self, error: Exception) -> bool:
        return self._compiled is not None and isinstance(error, torch._dynamo.exc.TorchDynamoException)

    def disable_compile(self, error: Exception) -> None:
        log.warning("cannot compile, so going on without: %s", first_line(error))
        self._compiled = None

    def _forward(self, block: nn.Module, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        # A call without gradients saves nothing, and one that fills a KV cache of transformers must run only once.
        recompute = self._recomputes and torch.is_grad_enabled()
        recompute = recompute and not any(hasattr(each, "get_seq_length") for each in (*args, *kwargs.values()))
        if recompute and block not in self._is_pure:
            is_first = all(self._is_pure.values())
            self._is_pure[block] = _has_no_side_effects(block, forward, args, kwargs)
            if is_first and not self._is_pure[block]:
                kind = type(block).__name__.removeprefix("FSDP")
                log.warning("not recomputing blocks that change their buffers or inputs, such as a %s", kind)
        recompute = recompute and self._is_pure[block]
        offloads = self._offloads and recompute and not self._is_probe and args and isinstance(args[0], Tensor)
        run = self._compiled if self._compiled and not self._is_eager else _run
        with _offloading(args[0].data_ptr()) if offloads else nullcontext():
            return run(forward, recompute, args, kwargs)


def blocks_of(module: nn.Module) -> Iterator[nn.Module]:
    """A model's blocks: those entries of its outermost nn.ModuleLists that have layers of their own."""
    for child in module.children():
        if isinstance(module, nn.ModuleList) and type(child).forward is not nn.Module.forward:
            if next(child.children(), None) is not None:
                yield child
        else:
            yield from blocks_of(child)


@torch.no_grad()
def _has_no_side_effects(block: nn.Module, forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether the block leaves its inputs and buffers unchanged. It runs on copies, and the buffers are restored."""
    if any(isinstance(each, _NormBase) and each.track_running_stats for each in block.modules()):
        return False  # even if this pass is too small to update the statistics
    buffers = [
        (owner, name, buffer, buffer.clone())
        for owner in block.modules()
        for name, buffer in owner.named_buffers(recurse=False)
    ]
    copies = tree_map_only(Tensor, Tensor.clone, (args, kwargs))
    side_call(forward, *copies[0], **copies[1])
    is_pure = not any(each._version for each in tree_leaves(copies) if isinstance(each, Tensor))
    for owner, name, buffer, before in buffers:
        if not getattr(owner, name).equal(before):
            setattr(owner, name, buffer.copy_(before))
            is_pure = False
    return is_pure


def _run(forward: Forward, recompute: bool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if not recompute:
        return forward(*args, **kwargs)
    count = len(args)
    # Keyword tensors are passed by position too, so that the random state of their devices is restored.
    extra = [each for each in kwargs.values() if isinstance(each, Tensor)]
    return recomputed(lambda *given: forward(*given[:count], **kwargs), *args, *extra)


def _offloading(address: int) -> AbstractContextManager[None]:
    """If the tensor at this address is saved for backward, keep it in host memory until then."""

    def pack(tensor: Tensor) -> Callable[[], Tensor]:
        if tensor.data_ptr() != address:
            return tensor.detach().detach
        dense = tensor.detach() if tensor.is_contiguous() else tensor.detach().clone()  # a clone has no gaps
        host = HostVector(dense.numel(), dense.dtype, dense.device)
        host.write(0, dense.as_strided([len(host)], [1]))
        shape, strides, device = dense.shape, dense.stride(), dense.device
        return lambda: host.read(0, torch.empty(len(host), dtype=host.dtype, device=device)).as_strided(shape, strides)

    return torch.autograd.graph.saved_tensors_hooks(pack, lambda restore: restore())
