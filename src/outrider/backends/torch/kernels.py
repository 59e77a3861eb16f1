"""The work whose result PyTorch would let depend on a row's neighbours.

Rows of features may be of any float type, and stretches of wider rows. All sums are in float32.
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
    """A `rotation_table`, and each row's position in it."""

    waves: torch.Tensor
    positions: torch.Tensor


class RecurrenceMetadata(NamedTuple):
    """For each row, the way that a recurrent layer takes through its segment.

    Attributes:
        starts, stops: The positions that the segment covers.
        origins, resumed: The position and the slot of the snapshot that it resumes, or 0 and -1.
        page_lists: Where in `lists` its recent pages begin.
        save_lists: Likewise the slots that are saved at the end of each page, with -1 for none.
    """

    positions: torch.Tensor
    starts: torch.Tensor
    stops: torch.Tensor
    origins: torch.Tensor
    resumed: torch.Tensor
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
        """With `bounds`, expert e takes the rows from `bounds[e]` to the next; the rest get 0."""

    def norm(
        self,
        x: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        kind: Norm,
        dtype: torch.dtype,
    ) -> torch.Tensor:
        """Of each stretch that is as long as `weight`."""

    def activate(
        self, x: torch.Tensor, function: Activation, times: torch.Tensor | None, dtype: torch.dtype
    ) -> torch.Tensor: ...

    def rotate(
        self, x: torch.Tensor, turning: RopeTable, head_size: int, dtype: torch.dtype
    ) -> torch.Tensor: ...

    def rotate_and_store(
        self,
        queries: torch.Tensor | None,
        keys: torch.Tensor,
        values: torch.Tensor,
        turning: RopeTable,
        stored: torch.Tensor,
        slots: torch.Tensor,
    ) -> torch.Tensor | None:
        """Gives the rotated queries."""

    def attend(
        self,
        queries: torch.Tensor,
        stored: torch.Tensor,
        sight: AttentionMetadata,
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
        """Those of a recurrent layer, side by side."""

    def gated_delta_rule(
        self,
        stored: torch.Tensor,
        state_checkpoints: torch.Tensor,
        course: RecurrenceMetadata,
        weights: RuleWeights,
        rule: DeltaRule,
    ) -> torch.Tensor:
        """Over stored inputs alone, so that new rows are rounded as replayed ones are."""

    def route(
        self, logits: torch.Tensor, bias: torch.Tensor | None, routing: Routing
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Each row's experts, the best first, and their weights."""

    def gumbel(self, keys: torch.Tensor, count: int) -> torch.Tensor:
        """The noise of `count` tokens for each key, which is a row of its low and high half."""
