"""`ShardOps` on real tensors. It never looks at a value, so a CUDA graph can capture a pass."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from outrider.backends.torch.fusion import computed
from outrider.backends.torch.ops import TorchOps
from outrider.backends.torch.parallel.ops import ShardOps
from outrider.backends.torch.parallel.split import Split
from outrider.models.specs import Experts, Matrix

# It returns every rank's tensor, stacked in the order of the ranks.
AllGather = Callable[[Tensor], Tensor]


@dataclass(kw_only=True)
class GatheringOps(ShardOps):
    all_gather: AllGather

    def _gather(self, data: Any, split: Split) -> Any:
        if split.is_whole:
            return data
        shards = self.all_gather(computed(data))
        return torch.cat([shards[rank, :, own] for rank, own in split.pieces()], dim=1)

    def _select(self, data: Any, split: Split) -> Any:
        if (x := computed(data)).shape[1] == 1:  # a gate that is broadcast
            return x
        parts = [x[:, each.start : each.stop] for each in split.ranges[self.rank]]
        return torch.cat(parts, dim=1) if parts[1:] else parts[0]

    def _embed(self, shard: Matrix, split: Split) -> Any:
        """Look every token up on every rank, and keep the row from the rank that has the token."""
        ops, [own] = self._torch_ops, split.ranges[self.rank]
        tokens = ops.rows.tokens
        rows = ops.rows._replace(tokens=(tokens - own.start).clamp(0, split.share - 1))
        found = self.all_gather(computed(replace(ops, rows=rows).embed(shard)))
        return found.take_along_dim((tokens.long() // split.share)[None, :, None], dim=0)[0]

    def _moe(self, x: Any, router_logits: Any, shard: Experts, middle: Split) -> Any:
        return self._torch_ops.moe(x, router_logits, shard, lambda y: self._gather(y, middle))

    @property
    def _torch_ops(self) -> TorchOps:
        assert isinstance(self.ops, TorchOps)
        return self.ops
