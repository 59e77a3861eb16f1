"""The interface of the batch-invariant kernels, which replace PyTorch's own where those are not.

Inputs may be of any float type, and slices of wider rows. All sums are in float32.
"""

from typing import NamedTuple, Protocol, cast

import torch
from torch import Tensor

from outrider.backends.torch.weights import Weight
from outrider.models.specs import (
    Activation,
    AttentionSpec,
    DeltaRule,
    HyperConnection,
    Indexer,
    LatentAttention,
    Norm,
    Routing,
)

KV_BLOCK = 32


def with_limit(function: Activation, limit: float | None) -> Activation:
    """Name a clamped activation, as in "silu:10.0", since a kernel is compiled for each name."""
    return function if limit is None else cast(Activation, f"{function}:{limit}")


class AttentionMetadata(NamedTuple):
    """Row i sees the positions from `firsts[i]` up to `stops[i]`, in `pages[page_lists[i]:]`.

    Its segment has `rows_before[i]` before it, and `rows_left[i]` from it on. Within a segment,
    `firsts` never falls. A leaf is alone in its segment, and finds its own key and value
    `displacements[i]` positions further on.
    """

    firsts: Tensor
    stops: Tensor
    rows_before: Tensor
    rows_left: Tensor
    displacements: Tensor
    page_lists: Tensor
    pages: Tensor


class KvCache(NamedTuple):
    """One layer's keys and values, by slot, key or value, head and feature.

    An 8-bit cache has a scale for each `KV_BLOCK` features. Attention computes in `dtype`.
    """

    entries: Tensor
    scales: Tensor | None
    dtype: torch.dtype


class HeadNorms(NamedTuple):
    """The gains of RMS norms for each head of the queries and of the keys."""

    queries: Tensor | None = None
    keys: Tensor | None = None
    epsilon: float = 0.0


class RopeTable(NamedTuple):
    """A table of RoPE cosines and sines, and the entry of each of the batch's rows in it."""

    cos_sin: Tensor
    positions: Tensor


class RecurrenceMetadata(NamedTuple):
    """For each row, where a recurrent layer resumes its segment, and where it saves checkpoints.

    Attributes:
        starts, stops: The positions that the segment covers.
        resumed_positions, resumed_slots: The checkpoint that it resumes from, or 0 and -1.
        page_lists: Where in `lists` its window pages begin.
        save_lists: Likewise the slots that are saved at the end of each page, with -1 for none.
    """

    positions: Tensor
    starts: Tensor
    stops: Tensor
    resumed_positions: Tensor
    resumed_slots: Tensor
    page_lists: Tensor
    save_lists: Tensor
    lists: Tensor


class RuleWeights(NamedTuple):
    convolution: Tensor
    decay: Tensor
    forgetting_bias: Tensor


class IndexerMetadata(NamedTuple):
    """Row i's sequence lies in `pages[page_lists[i]:]`. No sequence is longer than `longest`."""

    positions: Tensor
    page_lists: Tensor
    pages: Tensor
    longest: int


class Selection(NamedTuple):
    """Row i attends over `slots[i, :counts[i]]`, which are in the order of their positions."""

    slots: Tensor
    counts: Tensor


class DrawSettings(NamedTuple):
    """The parts of a `RowSampling` that remain once its logits are processed.

    The temperature is the bits of a float32, and a `forced_token` of -1 means none.
    """

    key_low: int
    key_high: int
    temperature: int
    forced_token: int
    from_drafter: int


class Kernels(Protocol):
    def linear(
        self,
        x: Tensor,
        weight: Weight,
        residual: Tensor | None = None,
        bounds: Tensor | None = None,
    ) -> Tensor:
        """Do a matmul. Expert e takes rows `bounds[e]` up to `bounds[e + 1]`; the rest get 0."""

    def gated(
        self,
        x: Tensor,
        weight: Weight,
        function: Activation,
        dtype: torch.dtype,
        bounds: Tensor | None = None,
    ) -> Tensor:
        """Do a matmul, and `activate` the first half of its outputs times the second."""

    def norm(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, kind: Norm, dtype: torch.dtype
    ) -> Tensor:
        """Normalize each stretch of a row that is as long as `weight`."""

    def activate(
        self, x: Tensor, function: Activation, times: Tensor | None, dtype: torch.dtype
    ) -> Tensor: ...

    def rotate(self, x: Tensor, rope: RopeTable, head_size: int, dtype: torch.dtype) -> Tensor: ...

    def rotate_and_store(
        self,
        queries: Tensor | None,
        keys: Tensor,
        values: Tensor,
        rope: RopeTable,
        cache: KvCache,
        slots: Tensor,
        norms: HeadNorms,
    ) -> Tensor | None:
        """Apply the norms and RoPE to queries and keys, fill the cache, and return the queries."""

    def attend(
        self,
        queries: Tensor,
        cache: KvCache,
        metadata: AttentionMetadata,
        layer: AttentionSpec,
        sinks: Tensor | None = None,
    ) -> Tensor: ...

    def store_index_keys(
        self, keys: Tensor, gates: Tensor, gate_bias: Tensor, pools: Tensor, slots: Tensor
    ) -> None:
        """Fill `Pages.index_cache`, and make the key of each pool whose last position this is."""

    def select_positions(
        self,
        queries: Tensor,
        head_weights: Tensor,
        pools: Tensor,
        metadata: IndexerMetadata,
        indexer: Indexer,
    ) -> Selection: ...

    def attend_latent(
        self,
        queries: Tensor | None,
        key_queries: Tensor | None,
        entries: Tensor,
        metadata: AttentionMetadata,
        selection: Selection | None,
        layer: LatentAttention,
    ) -> Tensor:
        """Attend over a cache whose `entries` have a latent and then a key for each slot."""

    def stream_coefficients(
        self, logits: Tensor, base: Tensor, scales: Tensor, connection: HyperConnection
    ) -> Tensor: ...

    def read_streams(self, streams: Tensor, coefficients: Tensor, count: int) -> Tensor: ...

    def write_streams(
        self, streams: Tensor, x: Tensor, coefficients: Tensor, count: int
    ) -> Tensor: ...

    def store_inputs(
        self, x: Tensor, forgetting: Tensor, writing: Tensor, stored: Tensor, slots: Tensor
    ) -> None:
        """Store a recurrent layer's inputs and gates, side by side, in the window pages."""

    def gated_delta_rule(
        self,
        stored: Tensor,
        checkpoints: Tensor,
        metadata: RecurrenceMetadata,
        weights: RuleWeights,
        rule: DeltaRule,
    ) -> Tensor:
        """Run the recurrence on stored inputs alone, so new rows round as replayed ones do."""

    def route(self, logits: Tensor, bias: Tensor | None, routing: Routing) -> tuple[Tensor, Tensor]:
        """Return each row's experts, the best first, and their weights."""

    def draw(
        self, logits: Tensor, processed: Tensor, floors: Tensor | None, settings: Tensor
    ) -> Tensor:
        """Return each row's token or failure, and its probability, as float64.

        The token is drawn from those `processed` logits that reach the row's floor. `settings` has
        a row of int32 for each, in the order of `DrawSettings`.
        """
