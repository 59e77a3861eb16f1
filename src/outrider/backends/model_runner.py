"""What the layers above a back end may ask of it."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Protocol

from outrider.backends.step import Batch
from outrider.system.arrays import FloatArray


@dataclass(frozen=True, kw_only=True)
class Capacity:
    """The most that a program will be asked to hold. `idle_pages` may be kept for reuse.

    Under LongRoPE, a sequence of up to `short_context` tokens uses the short factors. A table of
    rotations begins with that many rows for those, and goes on with the rows for other sequences.

    Windowed and recurrent layers have the last three. A row reads `reach` recent positions.
    """

    rows: int
    positions: int
    pages: int
    idle_pages: int = 0
    short_context: int = 0
    window_pages: int = 0
    state_checkpoints: int = 0
    reach: int = 0


class ForwardPass(Protocol):
    def run(self, batch: Batch) -> FloatArray:
        """Logits, a row for each output of each segment. The next run overwrites them."""


class ModelRunner(ForwardPass, Protocol):
    """One model, loaded, with the memory for its keys and values, and for those of its head."""

    def experts_touched(self) -> float:
        """In the last run, by the mean layer that has any."""

    def copy_page(self, source: int, destination: int) -> None:
        """They may be the same page."""

    def copy_window_page(self, source: int, destination: int) -> None: ...

    def discard_pages(self, pages: Collection[int]) -> None:
        """Nobody holds these pages any more, so their memory may go back to the system."""


class Draws(Protocol):
    def draw(self, logits: FloatArray, temperature: float, floor: float, key: int) -> int:
        """The token with the largest `logit + temperature * gumbel(key, token)`.

        Only tokens with `logit >= floor` compete. The noise is a function of the 64-bit key and
        the token id, so a drafter that uses the target's key meets the target's noise.
        """

    def expect_draws(self, keys: Iterable[int], vocab_size: int) -> None:
        """These keys may be drawn with after the next pass. That only ever saves time."""
