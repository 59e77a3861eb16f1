"""What the leader and the followers do alike: plan a shard, and load it in step with the others."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import cast

import xxhash

from outrider.backends.interface import Backend, ModelPlan, Platform, RunnerWithHead
from outrider.backends.model_runner import Capacity
from outrider.backends.step import Segment, StateCheckpoint
from outrider.backends.torch.parallel.collectives import Collectives
from outrider.backends.torch.parallel.gathering import AllGather
from outrider.backends.torch.parallel.links import Message
from outrider.backends.torch.parallel.shard import Shard
from outrider.models.ops import Architecture
from outrider.weights.checkpoint import Checkpoint
from outrider.weights.quantization import Use
from outrider.weights.tensor import StoredTensor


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


def pack(segment: Segment) -> Message:
    """Return a segment as plain data. Only the leader samples, so its sampling is left out."""
    window_pages = segment.window_pages
    return {name: getattr(segment, name) for name in Segment.__slots__ if name != "sampling"} | {
        "tokens": list(segment.tokens),
        "pages": list(segment.pages),
        "window_pages": None if window_pages is None else list(window_pages),
    }


def unpack(fields: Message) -> Segment:
    resumes = fields["resumes"] and StateCheckpoint(*fields["resumes"])
    saves = [StateCheckpoint(*each) for each in fields["saves"]]
    return replace(Segment(**fields), resumes=resumes, saves=saves)
