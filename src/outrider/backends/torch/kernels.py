"""The interface of the batch-invariant kernels, which replace PyTorch's own where those are not.

Inputs may be of any float type, and slices of wider rows. All sums are in float32.
"""

from typing import NamedTuple, Protocol

import torch

from outrider.backends.torch.weights import Weight
from outrider.models.ops import Activation, Attention, DeltaRule, Norm, Routing


class AttentionMetadata(NamedTuple):
    """Row i sees the positions from `firsts[i]` up to `stops[i]`, in `pages[page_lists[i]:]`.

    Its segment has `rows_before[i]` before it, and `rows_left[i]` from it on. Within a segment,
    `firsts` never falls.
    """

    firsts: torch.Tensor
    stops: torch.Tensor
    rows_before: torch.Tensor
    rows_left: torch.Tensor
    page_lists: torch.Tensor
    pages: torch.Tensor


class RopeTable(NamedTuple):
    """A table of RoPE cosines and sines, and the entry of each of the batch's rows in it."""

    cos_sin: torch.Tensor
    positions: torch.Tensor


class RecurrenceMetadata(NamedTuple):
    """For each row, where a recurrent layer resumes its segment, and where it saves checkpoints.

    Attributes:
        starts, stops: The positions that the segment covers.
        resumed_positions, resumed_slots: The checkpoint that it resumes from, or 0 and -1.
        page_lists: Where in `lists` its window pages begin.
        save_lists: Likewise the slots that are saved at the end of each page, with -1 for none.
    """

    positions: torch.Tensor
    starts: torch.Tensor
    stops: torch.Tensor
    resumed_positions: torch.Tensor
    resumed_slots: torch.Tensor
    page_lists: torch.Tensor
    save_lists: torch.Tensor
    lists: torch.Tensor


class RuleWeights(NamedTuple):
    convolution: torch.Tensor
    decay: torch.Tensor
    forgetting_bias: torch.Tensor


class Kernels(Protocol):
    def linear(
        self,
        x: torch.Tensor,
        weight: Weight,
        residual: torch.Tensor | None = None,
        bounds: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Do a matmul. Expert e takes rows `bounds[e]` up to `bounds[e + 1]`; the rest get 0."""

    def norm(
        self,
        x: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        kind: Norm,
        dtype: torch.dtype,
    ) -> torch.Tensor:
        """Normalize each stretch of a row that is as long as `weight`."""

    def activate(
        self, x: torch.Tensor, function: Activation, times: torch.Tensor | None, dtype: torch.dtype
    ) -> torch.Tensor: ...

    def rotate(
        self, x: torch.Tensor, rope: RopeTable, head_size: int, dtype: torch.dtype
    ) -> torch.Tensor: ...

    def rotate_and_store(
        self,
        queries: torch.Tensor | None,
        keys: torch.Tensor,
        values: torch.Tensor,
        rope: RopeTable,
        stored: torch.Tensor,
        slots: torch.Tensor,
    ) -> torch.Tensor | None:
        """Apply RoPE to queries and keys, store the keys and values, and return the queries."""

    def attend(
        self,
        queries: torch.Tensor,
        stored: torch.Tensor,
        metadata: AttentionMetadata,
        layer: Attention,
        sinks: torch.Tensor | None = None,
    ) -> torch.Tensor: ...

    def store_inputs(
        self,
        x: torch.Tensor,
        forgetting: torch.Tensor,
        writing: torch.Tensor,
        stored: torch.Tensor,
        slots: torch.Tensor,
    ) -> None:
        """Store a recurrent layer's inputs and gates, side by side, in the window pages."""

    def gated_delta_rule(
        self,
        stored: torch.Tensor,
        checkpoints: torch.Tensor,
        metadata: RecurrenceMetadata,
        weights: RuleWeights,
        rule: DeltaRule,
    ) -> torch.Tensor:
        """Run the recurrence on stored inputs alone, so new rows round as replayed ones do."""

    def route(
        self, logits: torch.Tensor, bias: torch.Tensor | None, routing: Routing
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Return each row's experts, the best first, and their weights."""

    def gumbel(self, keys: torch.Tensor, count: int) -> torch.Tensor:
        """Return Gumbel noise for `count` tokens. A row of `keys` is a low and a high half."""
