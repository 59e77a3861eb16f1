"""Runs steps of one model over its KV cache. The target and a draft model have a worker each."""

from collections.abc import Callable, Mapping, Sequence

from outrider.backends.model_runner import Capacity, ModelRunner
from outrider.backends.step import QueuingPass, Segment, StepInput, StepOutput
from outrider.kv_cache.boundaries import EVERY_POSITION, Boundaries
from outrider.kv_cache.hybrid import HybridPagePool, HybridPageTable
from outrider.kv_cache.page_table import PageTable
from outrider.kv_cache.pages import PagePool
from outrider.models.heads.readout import Readout
from outrider.worker.pass_chain import PassChain

_STRIDE = 1009


class ModelWorker:
    """If its runner `queues` work, `forward` calls `while_waiting` once a pass is under way."""

    def __init__(self, runner: ModelRunner, capacity: Capacity, vocab_size: int) -> None:
        """Logits are cut to `vocab_size`, so that a model's padding rows are never sampled."""
        self.capacity = capacity
        self.vocab_size = vocab_size
        self.pages: PagePool
        if capacity.window_pages:
            self.pages = HybridPagePool(capacity, runner)
        else:
            self.pages = PagePool(capacity.pages, capacity.idle_pages, runner)
        self.while_waiting: Callable[[], None] | None = None
        self._runner, self._queuing = runner, runner if isinstance(runner, QueuingPass) else None
        self.queues = self._queuing is not None
        self._readout = Readout(vocab_size=vocab_size, logit_count=vocab_size)

    def new_page_table(
        self, scope: str | None = None, boundaries: Boundaries = EVERY_POSITION
    ) -> PageTable:
        if isinstance(self.pages, HybridPagePool):
            return HybridPageTable(self.pages, scope, boundaries, self.capacity.short_context)
        return PageTable(self.pages, scope, boundaries, self.capacity.short_context)

    def forward(self, segments: Mapping[PageTable, Segment]) -> StepOutput:
        """Run each page table's segment, and move the table's length past it."""
        step = StepInput(list(segments.values()), self._readout)
        if self._queuing and self.while_waiting:
            queued = self._queuing.queue(step)
            self.while_waiting()
            self._queuing.wait()
            output = queued.output()
        else:
            output = self._runner.execute_model(step)
        for table, segment in segments.items():
            table.advance(len(segment.tokens))
        return output

    def new_chain(self) -> PassChain:
        """Start a chain of passes. The caller moves the page tables' lengths."""
        assert self._queuing
        return PassChain(self._queuing, self._readout)

    def extend(
        self, table: PageTable, tokens: Sequence[int], outputs: int = 0, drafts: int = 0
    ) -> StepOutput:
        """Run a step of one sequence, which has reserved the room, and sample nothing."""
        return self.forward({table: table.segment(tokens, outputs, drafts)})

    def made_up_tokens(self, count: int) -> list[int]:
        """Return tokens for timing, far apart since neighbouring ids choose the same experts."""
        return [_STRIDE * (index + 1) % self.vocab_size for index in range(count)]

    def rehearse(self, table: PageTable, tokens: Sequence[int], /) -> None:
        """Run a step for timing, in which every token gets logits, and then undo it."""
        length = table.length
        table.reserve(length + len(tokens))
        self.extend(table, tokens, outputs=len(tokens), drafts=len(tokens))
        table.rewind(length)
