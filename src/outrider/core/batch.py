"""The input of one forward pass."""

from collections.abc import Sequence
from dataclasses import dataclass

PAGE_TOKENS = 16


@dataclass(frozen=True, slots=True)
class Segment:
    """Extend one sequence by `tokens`: a prefill chunk, or a decode row and its drafts.

    The tokens take the positions from `start` on. Position p keeps its keys and values in page
    `pages[p // PAGE_TOKENS]`. Logits are returned for the last `outputs` tokens.
    """

    tokens: Sequence[int]
    start: int
    pages: Sequence[int]
    outputs: int


Batch = Sequence[Segment]
