"""`--reduce all-to-all`: FSDP's reduce-scatter as one exchange and a local sum."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, distributed


class AllToAllReduce:
    """For `set_custom_reduce_scatter`. Each rank sends every other its shard of the gradient, and sums what it gets.

    The bytes are those of a ring, but they take one hop in place of one for each rank, and they are summed in fp32.
    """

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)

    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: Any, op: Any, async_op: bool = False
    ) -> None:
        """FSDP asks for the mean, or in fp16 for the sum, which it divides itself."""
        if async_op or op not in (distributed.ReduceOp.AVG, distributed.ReduceOp.SUM):
            raise NotImplementedError(f"an all-to-all reduction cannot do {op} with async_op={async_op}")
        shards = torch.empty_like(input_tensor)
        distributed.all_to_all_single(shards, input_tensor, group=group)
        total = shards.view(group.size(), len(output_tensor)).sum(0, dtype=torch.float32)
        output_tensor.copy_(total.div_(group.size()) if op == distributed.ReduceOp.AVG else total)
