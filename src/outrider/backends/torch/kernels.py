"""The work whose result PyTorch would let depend on a row's neighbours.

Rows of features are float32, and may be stretches of wider rows.
"""

from typing import NamedTuple, Protocol

import torch

from outrider.backends.torch.weights import Weight
from outrider.core.ops import Activation, Attention, Routing


class Sight(NamedTuple):
    """Row i sees the positions from `firsts[i]` up to `stops[i]`, in `pages[page_lists[i]:]`."""

    firsts: torch.Tensor
    stops: torch.Tensor
    page_lists: torch.Tensor
    pages: torch.Tensor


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
        epsilon: float,
        centered: bool,
    ) -> torch.Tensor:
        """Of each stretch that is as long as `weight`."""

    def activate(
        self, x: torch.Tensor, function: Activation, times: torch.Tensor | None
    ) -> torch.Tensor: ...

    def rotate(
        self, x: torch.Tensor, waves: torch.Tensor, positions: torch.Tensor, head_size: int
    ) -> torch.Tensor:
        """`waves` is a `rotation_table`."""

    def store(
        self, keys: torch.Tensor, values: torch.Tensor, stored: torch.Tensor, slots: torch.Tensor
    ) -> None: ...

    def attend(
        self, queries: torch.Tensor, stored: torch.Tensor, sight: Sight, layer: Attention
    ) -> torch.Tensor: ...

    def route(
        self, logits: torch.Tensor, bias: torch.Tensor | None, routing: Routing
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Each row's experts, the best first, and their weights."""

    def draw(self, logits: torch.Tensor, temperature: float, floor: float, key: int) -> int: ...
