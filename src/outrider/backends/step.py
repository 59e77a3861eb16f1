"""The input of one forward pass."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple


class StateCheckpoint(NamedTuple):
    """A `slot` for every recurrent layer's state after `position` tokens, which end a page."""

    position: int
    slot: int


@dataclass(frozen=True, slots=True)
class Segment:
    """Extend one sequence by `tokens`: a prefill chunk, or a decode row and its drafts.

    The tokens take the positions from `start` on. Position p keeps its keys and values in page
    `pages[p // PAGE_TOKENS]`. Logits are returned for the last `outputs` tokens.

    Attributes:
        window_pages: Like `pages`, for `windowed` state, in a pool of its own. An entry that
            no row reaches may be any page. By default the same numbers as `pages`.
        resumes: Recurrent layers start from this, or else from zeros at position 0, and run through
            the inputs in the recent pages up to `start`. It is only read.
        saves: Written on the way. They lie past `resumes`, and perhaps before `start`.
        anchor: For a head, the length of the sequence that the target has computed.
        short: The whole sequence uses LongRoPE's short factors, and ends within `short_context`.
    """

    tokens: Sequence[int]
    start: int
    pages: Sequence[int]
    outputs: int
    window_pages: Sequence[int] | None = None
    resumes: StateCheckpoint | None = None
    saves: Sequence[StateCheckpoint] = ()
    anchor: int = 0
    short: bool = False

    @property
    def window_table(self) -> Sequence[int]:
        return self.pages if self.window_pages is None else self.window_pages


Batch = Sequence[Segment]
