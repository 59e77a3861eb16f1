"""A model that is loaded on a back end, as the layers above see it."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from outrider.api.config import PAGE_TOKENS
from outrider.backends.step import Batch, StepInput, StepOutput
from outrider.models.adapters import AdapterWeights
from outrider.system.arrays import FloatArray


@dataclass(frozen=True, kw_only=True)
class Capacity:
    """The most that a model runner will be asked to hold.

    Attributes:
        rows: The tokens in one step.
        prefill_beside_decoding: How many of those may be prefill while any sequence is decoding.
        positions: The context length of one sequence.
        pages: The size of the KV cache. The prefix cache may keep `idle_pages` that nobody uses.
        short_context: Under LongRoPE, a sequence of up to this many tokens uses the short factors.
            A RoPE table begins with as many rows for those, and goes on with the long factors.
        window_pages, state_checkpoints: The side pools of sliding-window and recurrent layers.
        reach: The number of positions that a token reads from the window pages.
        has_leaves: A segment may have `leaves`, which recurrent and sparse layers do not allow.
        has_adapters: LoRA adapters may be added.
    """

    rows: int
    positions: int
    pages: int
    prefill_beside_decoding: int = 64
    idle_pages: int = 0
    short_context: int = 0
    window_pages: int = 0
    state_checkpoints: int = 0
    reach: int = 0
    has_leaves: bool = False
    has_adapters: bool = False


class Slot(NamedTuple):
    """Where one token's state lies: at the same `place` in a page and in a window page."""

    page: int
    window_page: int
    place: int

    @classmethod
    def of(cls, position: int, pages: Sequence[int], window_pages: Sequence[int] = ()) -> "Slot":
        index, place = divmod(position, PAGE_TOKENS)
        return cls(pages[index], window_pages[index] if window_pages else 0, place)


class ForwardPass(Protocol):
    """Runs steps of one network: a model, or the draft head that shares its KV cache."""

    def execute_model(self, step: StepInput) -> StepOutput: ...

    def all_logits(self, batch: Batch) -> FloatArray:
        """Run a step, and return a copy of all its logits. Only checks and tests need those."""
        outputs = self.execute_model(StepInput(batch)).segments
        return np.vstack([output.logits.to_host() for output in outputs])


class ModelRunner(ForwardPass, Protocol):
    """One loaded model, with the memory of its KV cache."""

    def copy_page(self, source: int, destination: int) -> None:
        """Copy a page's keys and values. The two may be the same page."""

    def copy_window_page(self, source: int, destination: int) -> None: ...

    def copy_slot(self, source: Slot, destination: Slot) -> None:
        """Copy one token's state, a draft head's included. The model must have leaves."""

    def discard_pages(self, pages: Collection[int]) -> None:
        """Let the system take back the memory of pages that are no longer in use."""

    def add_adapter(self, weights: AdapterWeights) -> None:
        """Load a LoRA adapter, which gets the next id. The model's capacity must allow for it."""
        raise ValueError("the model cannot take adapters")
