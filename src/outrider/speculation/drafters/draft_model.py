"""Drafts with a small model. Each forward pass drafts for all sequences together."""

import operator
from collections.abc import Collection

from outrider.sequence.sequence import Sequence
from outrider.speculation.drafters.draft_reader import DraftReader
from outrider.speculation.drafters.interface import BatchDrafter, DraftQuery, Proposal
from outrider.worker.model_worker import ModelWorker


class ModelDrafter(BatchDrafter):
    """A draft model with the target's vocabulary. `DraftReader` explains `skims`."""

    # Weights for 1, the log-odds of the model's own probability, and the temperature.
    prior = (0.75, 1.0, 0.3)
    typical_tokens = 1
    kind = "model"
    free = False
    verifies_expected = True

    def __init__(self, name: str, worker: ModelWorker, skims: bool) -> None:
        self.name, self.worker, self._reader = name, worker, DraftReader(worker, skims)

    def estimated_rows(self, query: DraftQuery) -> int:
        return self._reader.unread_tokens(query)

    def chains(self, queries: Collection[DraftQuery]) -> bool:
        return self.worker.queues and all(each.sequence.sampler.drafts_blindly for each in queries)

    def propose(self, queries: list[DraftQuery]) -> list[Proposal]:
        proposals = [Proposal() for _ in queries]
        for index, rows, output in self._reader.read(queries, sampled=True):
            query, proposal = queries[index], proposals[index]
            for row in range(rows):
                if any(map(operator.ne, proposal.tokens, query.expected)):
                    break  # The remaining rows follow an expected token that the model disputes.
                proposal.add_sample(query, output, row)
        for query, proposal in zip(queries, proposals, strict=True):
            if query.passes > 1:
                self._reader.note_fed(query, proposal.tokens[len(query.expected) : -1])
        return proposals

    def release(self, sequence: Sequence) -> None:
        self._reader.release(sequence)
