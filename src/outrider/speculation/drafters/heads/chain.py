"""Drafts with an autoregressive head, such as EAGLE or MTP: one batched pass for each token."""

from collections import abc

from outrider.backends.row_sampling import Bias
from outrider.backends.step import Segment
from outrider.kv_cache.page_table import PageTable
from outrider.models.heads.copying import WINDOW, CopyMechanism
from outrider.models.heads.readout import Readout
from outrider.sequence.sequence import Sequence
from outrider.speculation.drafters.heads.base import HeadDrafter
from outrider.speculation.drafters.interface import DraftQuery, Proposal, common_length
from outrider.worker.head_worker import HeadWorker
from outrider.worker.pass_chain import UNKNOWN

# To carry on from other drafters' tokens takes a pass for each, and the head does worse with each.
_MAX_PASSES = 4


class ChainDrafter(HeadDrafter):
    typical_tokens = 1

    def __init__(self, name: str, worker: HeadWorker, readout: Readout) -> None:
        super().__init__(name, worker, readout)
        # For each sequence, where the target's KV cache ended, and what the head has run since.
        self._chains: dict[int, tuple[int, list[int]]] = {}

    def estimated_rows(self, query: DraftQuery) -> int:
        passes = 1 + query.depth - len(self._still_valid(query))
        fits = query.depth < self.worker.room(query.sequence.page_table)
        return passes if fits and passes <= _MAX_PASSES else 0

    def chains(self, queries: abc.Collection[DraftQuery]) -> bool:
        samples_on_host = self.readout.selector or self.readout.clusters
        blind = all(query.sequence.sampler.drafts_blindly for query in queries)
        return self.worker.queues and blind and not samples_on_host

    def propose(self, queries: list[DraftQuery]) -> list[Proposal]:
        proposals = [Proposal() for _ in queries]
        waiting = [pair for pair in zip(queries, proposals, strict=True) if self._prepare(pair[0])]
        if any(query.passes > 1 for query, _ in waiting):
            self._draft_in_a_chain(waiting)
            return proposals
        while waiting:
            self._draft([(query, proposal, self._next_row(query)) for query, proposal in waiting])
            waiting = [(query, proposal) for query, proposal in waiting if not proposal.tokens]
        return proposals

    def release(self, sequence: Sequence) -> None:
        self._chains.pop(sequence.id, None)

    def rehearse(self, page_table: PageTable, tokens: abc.Sequence[int], /) -> None:
        page_table.reserve(page_table.length + 1)
        segments = [page_table.draft_segment([token], page_table.length, 1) for token in tokens]
        list(self.worker.forward(segments, self.readout))

    def _still_valid(self, query: DraftQuery) -> list[int]:
        """Return the tokens that need not run again. The target's next pass overwrites them all."""
        start, ran = self._chains.get(query.sequence.id, (None, []))
        if start != query.sequence.page_table.length:
            return []
        return ran[: common_length(ran, _tokens_of(query)[:-1])]

    def _prepare(self, query: DraftQuery) -> bool:
        """Roll the chain back and reserve pages for the query. Say whether there were enough."""
        page_table = query.sequence.page_table
        self._chains[query.sequence.id] = page_table.length, self._still_valid(query)
        return page_table.reserve(page_table.length + 1 + query.depth)

    def _draft_in_a_chain(self, pending: list[tuple[DraftQuery, Proposal]]) -> None:
        """Queue the passes that catch up and those that draft, and wait once for them all."""
        depths = [self._depths_to_run(query) for query, _ in pending]
        chain = self.worker.new_chain(self.readout)
        for number in range(max(map(len, depths))):
            now = {key: own[number] for key, own in enumerate(depths) if number < len(own)}
            segments = {key: _row_at(depth, pending[key][0]) for key, depth in now.items()}
            chain.queue(segments, {key for key in now if now[key] > pending[key][0].depth})
        for key, output in chain.outputs():
            if output.samples:
                self._add_sample(*pending[key], output, row=0)
        for query, proposal in pending:
            _, ran = self._chains[query.sequence.id]
            ran[:] = [*_tokens_of(query), *proposal.tokens[:-1]]

    def _depths_to_run(self, query: DraftQuery) -> range:
        """Reserve pages for as many of the query's passes as fit. The last committed token is 0."""
        page_table, (_, ran) = query.sequence.page_table, self._chains[query.sequence.id]
        stop = min(query.depth + query.passes, self.worker.room(page_table))
        page_table.reserve(page_table.length + stop)
        return range(len(ran), stop)

    def _next_row(self, query: DraftQuery) -> Segment:
        (start, ran), wanted = self._chains[query.sequence.id], _tokens_of(query)
        ran.append(wanted[len(ran)])
        is_the_last = len(ran) == len(wanted)
        return query.sequence.page_table.draft_segment(
            ran[-1:], start + len(ran) - 1, int(is_the_last)
        )


class CopyingDrafter(ChainDrafter):
    """A self-taught head, whose logits are mixed with those of copying from the recent text."""

    # It is trained on the target's probabilities, so its own are close to the truth.
    prior = (0.5, 1.0, 0.0, 0.0)

    def __init__(
        self, name: str, worker: HeadWorker, readout: Readout, copying: CopyMechanism
    ) -> None:
        super().__init__(name, worker, readout)
        self._copying = copying

    def chains(self, queries: abc.Collection[DraftQuery]) -> bool:
        """The copy mechanism needs each token on the host."""
        return False

    def _with_sampling(self, query: DraftQuery, segment: Segment) -> Segment:
        segment = super()._with_sampling(query, segment)
        for [row] in segment.sampling:
            text = [*query.sequence.tokens[-WINDOW:], *query.drafted]
            row.mixed_in = Bias(*self._copying.logits(text))
        return segment


def _row_at(depth: int, query: DraftQuery) -> Segment:
    """Return a chain's segment for the token at this depth, which past the query's is unknown."""
    tokens = [*_tokens_of(query), *[UNKNOWN] * (depth - query.depth)]
    page_table, drafts = query.sequence.page_table, depth >= query.depth
    segment = page_table.draft_segment([tokens[depth]], page_table.length + depth, int(drafts))
    if drafts:
        segment.sampling = [query.plan_rows(tokens[1:])]
    return segment


def _tokens_of(query: DraftQuery) -> list[int]:
    return [query.sequence.tokens[-1], *query.drafted]
