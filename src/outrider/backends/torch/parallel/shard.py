"""One rank's shard of a model: an architecture and tensors that a back end loads as any other."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, cast

from outrider.backends.interface import inventory_of
from outrider.backends.torch.parallel.gathering import AllGather, GatheringOps
from outrider.backends.torch.parallel.ops import Sharded, ShardOps
from outrider.backends.torch.parallel.split import Split
from outrider.models.inventory import Inventory
from outrider.models.ops import Architecture, DraftHead, Ops, Target
from outrider.models.specs import Matrix
from outrider.weights.quantization import Use
from outrider.weights.tensor import StoredTensor


@dataclass(frozen=True)
class Shard:
    """A `Target` or a `DraftHead`, as its `model` is. It needs `all_gather` only to compute."""

    model: Architecture
    rank: int
    ranks: int
    splits: Mapping[Matrix, Split] = field(default_factory=dict)
    all_gather: AllGather | None = None

    @classmethod
    def of(cls, model: Architecture, use: Use, rank: int, ranks: int) -> "Shard":
        """Split each matrix as the op that reads its result is split: attention's by KV head."""
        return cls(model, rank, ranks, cls(model, rank, ranks).dry_run(use).wanted)

    @property
    def vocab_size(self) -> int:
        return self.model.vocab_size

    @property
    def max_positions(self) -> int:
        return self.model.max_positions

    @property
    def aux_layers(self) -> Sequence[int]:
        return cast(DraftHead, self.model).aux_layers

    @property
    def borrowed(self) -> Sequence[Matrix]:
        ops = self._wrapped(inventory_of(self.model, "head"))
        return [ops.shard_of(matrix) for matrix in cast(DraftHead, self.model).borrowed]

    def forward(self, ops: Ops[Any]) -> Any:
        wrapped = self._wrapped(ops)
        return wrapped.whole(self.model.forward(wrapped))

    def forward_with_hidden_states(
        self, ops: Ops[Any], aux_layers: Sequence[int]
    ) -> tuple[Any, list[Any]]:
        wrapped = self._wrapped(ops)
        logits, states = cast(Target, self.model).forward_with_hidden_states(wrapped, aux_layers)
        return wrapped.whole(logits), list(map(wrapped.whole, states))

    def draft_extend(self, ops: Ops[Any], states: Sequence[Any]) -> None:
        cast(DraftHead, self.model).draft_extend(self._wrapped(ops), list(map(Sharded, states)))

    def dry_run(self, use: Use) -> ShardOps:
        """Run the model with no tensors, and return the ops with all that they have noted."""
        ops = self._wrapped(Inventory(self.model))
        ops.whole(self.model.forward(ops))
        if use == "head":
            cast(DraftHead, self.model).draft_extend(ops, [Sharded(None) for _ in self.aux_layers])
        return ops

    def tensors(self, whole: Mapping[str, StoredTensor], use: Use) -> dict[str, StoredTensor]:
        """Return views that read only this rank's rows."""
        ops = self.dry_run(use)
        splits, heads = ops.weights, {own: whole[name] for own, name in ops.stored_as.items()}
        return {
            name: _rows_of(tensor, splits[name].ranges[self.rank]) if name in splits else tensor
            for name, tensor in whole.items()
        } | heads

    def _wrapped(self, ops: Ops[Any]) -> ShardOps:
        if isinstance(ops, Inventory):
            return ShardOps(ops, self.rank, self.ranks, self.splits)
        assert self.all_gather
        return GatheringOps(ops, self.rank, self.ranks, self.splits, all_gather=self.all_gather)


def _rows_of(tensor: StoredTensor, ranges: Sequence[range]) -> StoredTensor:
    def read(offset: int, count: int) -> bytes:
        parts, first, last = [], offset // tensor.row_bytes, (offset + count) // tensor.row_bytes
        for each in ranges:
            if rows := each[max(first, 0) : max(last, 0)]:
                parts.append(tensor.rows(rows.start, rows.stop).tobytes())
            first, last = first - len(each), last - len(each)
        return b"".join(parts)

    shape = sum(map(len, ranges)), *tensor.shape[1:]
    return replace(tensor, shape=shape, read=read, interleaved_head_size=0)
