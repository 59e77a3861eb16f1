"""Extends sequences through one model. The target and a draft model have a runner each."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, pairwise

from outrider.backends.model_runner import Capacity, ModelRunner
from outrider.kv_cache.boundaries import EVERY_POSITION, Boundaries
from outrider.kv_cache.hybrid import HybridPagePool, HybridPageTable
from outrider.kv_cache.page_table import PageTable
from outrider.kv_cache.pages import PagePool
from outrider.system.arrays import FloatArray

_STRIDE = 1009


@dataclass(frozen=True, slots=True)
class Extension:
    """Append `tokens` to a state that has reserved room, and get logits for the last `outputs`.

    Of the text that results, only the last `guesses` tokens may be undone.
    """

    state: PageTable
    tokens: Sequence[int]
    outputs: int
    guesses: int = 0


class ModelWorker:
    def __init__(self, runner: ModelRunner, capacity: Capacity, vocab_size: int) -> None:
        """Logits are cut to `vocab_size`, so that a model's padding rows are never sampled."""
        self.capacity = capacity
        self.vocab_size = vocab_size
        self.pages: PagePool
        self._new_state: Callable[[str | None, Boundaries, int], PageTable]
        if capacity.window_pages:
            self.pages = HybridPagePool(capacity, runner)
            self._new_state = partial(HybridPageTable, self.pages)
        else:
            self.pages = PagePool(capacity.pages, capacity.idle_pages, runner)
            self._new_state = partial(PageTable, self.pages)
        self._runner = runner

    def new_state(
        self, scope: str | None = None, boundaries: Boundaries = EVERY_POSITION
    ) -> PageTable:
        return self._new_state(scope, boundaries, self.capacity.short_context)

    def made_up_tokens(self, count: int) -> list[int]:
        """For timing. They lie far apart, since neighbouring ids would choose the same experts."""
        return [_STRIDE * (index + 1) % self.vocab_size for index in range(count)]

    def rehearse(self, state: PageTable, tokens: Sequence[int]) -> None:
        """For timing: a pass in which every row gets its logits, and that leaves no trace."""
        length = state.length
        state.reserve(length + len(tokens))
        self.forward([Extension(state, tokens, outputs=len(tokens), guesses=len(tokens))])
        state.rewind(length)

    def experts_touched(self) -> float:
        """In the last pass, by the mean layer that has any."""
        return self._runner.experts_touched()

    def forward(self, extensions: Sequence[Extension]) -> list[FloatArray]:
        """Each extension's logits, which are valid until the next call."""
        logits = self._runner.run(
            [e.state.segment(e.tokens, e.outputs, e.guesses) for e in extensions]
        )
        for extension in extensions:
            extension.state.advance(len(extension.tokens))
        bounds = accumulate((extension.outputs for extension in extensions), initial=0)
        return [logits[start:stop, : self.vocab_size] for start, stop in pairwise(bounds)]
