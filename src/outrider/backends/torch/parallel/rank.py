"""What the leader and the followers do alike: plan a shard, and load it in step with the others."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import cast

import xxhash

from outrider.backends.interface import Backend, ModelPlan, Platform, RunnerWithHead
from outrider.backends.model_runner import Capacity
from outrider.backends.step import Batch, Segment, StateCheckpoint
from outrider.backends.torch.parallel.collectives import Collectives
from outrider.backends.torch.parallel.gathering import AllGather
from outrider.backends.torch.parallel.links import Message
from outrider.backends.torch.parallel.shard import Shard
from outrider.models.ops import Architecture
from outrider.weights.checkpoint import Checkpoint
from outrider.weights.quantization import Use
from outrider.weights.tensor import StoredTensor

_SENT = [name for name in Segment.__slots__ if name != "sampling"]
_TABLES, _BLOCK = ("pages", "window_pages"), 32
_Blocks = list[tuple[int, list[int]]]


@dataclass(frozen=True, kw_only=True)
class ShardPlan(ModelPlan):
    """A plan with the whole model's architecture and arithmetic, and the sizes of one `shard`."""

    shard: Shard


@dataclass(frozen=True)
class ShardPlanner:
    platform: Platform
    rank: int
    ranks: int

    def plan(
        self,
        architecture: Architecture,
        checkpoint: Checkpoint,
        tensors: Mapping[str, StoredTensor],
        use: Use,
    ) -> ModelPlan:
        shard = Shard.of(architecture, use, self.rank, self.ranks)
        own = self.platform.plan(shard, checkpoint, shard.tensors(tensors, use), use)
        whole = self.platform.plan(architecture, checkpoint, tensors, use)
        own = replace(own, architecture=architecture, arithmetic=whole.arithmetic)
        return ShardPlan(**vars(own), shard=shard)


def identity_of(plan: ModelPlan, head: ModelPlan | None) -> dict[str, str]:
    """Return what the ranks must agree on before they load a model, by its name in an error."""
    identity: dict[str, str] = {}
    for each in filter(None, (plan, head)):
        owner = f"the {each.weights.use}'s"
        identity |= {
            f"{owner} weights": each.checkpoint.content_digest,
            f"{owner} config": xxhash.xxh3_64_hexdigest(ascii(each.architecture).encode()),
            f"{owner} device or types": each.arithmetic,
        }
    return identity


def of_shard(whole: ModelPlan, all_gather: AllGather) -> ModelPlan:
    """Return the plan that this rank runs."""
    shard = replace(cast(ShardPlan, whole).shard, all_gather=all_gather)
    return replace(whole, architecture=shard)


def load_shard(
    backend: Backend,
    collectives: Collectives,
    plan: ModelPlan,
    capacity: Capacity,
    head: ModelPlan | None,
) -> RunnerWithHead:
    gather = collectives.all_gather
    collectives.is_loading = True
    runner = backend.load(of_shard(plan, gather), capacity, head and of_shard(head, gather))
    collectives.is_loading = False
    return runner


class SegmentCodec:
    """One end of one network's segments as plain data. Only the leader samples, so that is omitted.

    Both ends keep the last page tables of each place in the batch, and only changes are sent.
    """

    def __init__(self) -> None:
        self._tables = defaultdict[tuple[int, str], list[int]](list)

    def pack(self, batch: Batch) -> list[Message]:
        packed = []
        for place, segment in enumerate(batch):
            fields = {name: getattr(segment, name) for name in _SENT}
            for name in _TABLES:
                if fields[name] is not None:
                    fields[name] = _changes(self._tables[place, name], fields[name])
                    _apply(self._tables[place, name], *fields[name])
            packed.append(fields | {"tokens": list(segment.tokens)})
        return packed

    def unpack(self, packed: Sequence[Message]) -> Batch:
        """The segments are valid until the next call, which changes their page tables."""
        batch = []
        for place, fields in enumerate(packed):
            for name in _TABLES:
                if fields[name] is not None:
                    fields[name] = _apply(self._tables[place, name], *fields[name])
            resumes = fields["resumes"] and StateCheckpoint(*fields["resumes"])
            saves = [StateCheckpoint(*each) for each in fields["saves"]]
            fields["adapters"] = tuple(map(tuple, fields["adapters"]))
            batch.append(replace(Segment(**fields), resumes=resumes, saves=saves))
        return batch


def _changes(known: list[int], pages: Sequence[int]) -> tuple[int, _Blocks]:
    """Return the new length, and the blocks that differ. A window's table changes in its middle."""
    new = pages if isinstance(pages, list) else list(pages)
    starts = () if new == known else range(0, len(new), _BLOCK)
    blocks = ((at, new[at : at + _BLOCK]) for at in starts)
    return len(new), [(at, block) for at, block in blocks if block != known[at : at + len(block)]]


def _apply(table: list[int], length: int, blocks: _Blocks) -> list[int]:
    del table[length:]
    for at, block in blocks:
        table[at : at + len(block)] = block
    return table
