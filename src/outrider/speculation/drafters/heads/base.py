"""What the drafters for all kinds of head share. None of them ever needs to catch up."""

from abc import abstractmethod
from collections.abc import Sequence

from outrider.kv_cache.page_table import PageTable
from outrider.models.heads.readout import Readout
from outrider.speculation.drafters.interface import DraftQuery, Proposal, Proposer
from outrider.speculation.estimates.survival import log_odds
from outrider.system.arrays import FloatArray
from outrider.worker.head_worker import HeadWorker

_DEPTH_UNIT = 4


class HeadDrafter(Proposer):
    # Weights for 1, the log-odds of the head's own probability, the temperature, and the depth.
    prior = (0.75, 1.0, 0.3, 0.0)
    free = False

    def __init__(self, name: str, worker: HeadWorker, readout: Readout) -> None:
        self.name, self.worker, self.readout = name, worker, readout

    @abstractmethod
    def rehearse(self, state: PageTable, tokens: Sequence[int]) -> None:
        """Run one pass for timing, which drafts from each token as if it followed the sequence.

        As whenever a head is asked, the target must have computed some of that sequence.
        """

    def _add_token(self, query: DraftQuery, proposal: Proposal, row: FloatArray) -> None:
        """Sample a draft token from a row of the head's output, and append it to the proposal."""
        sampler, earlier = query.sequence.sampler, [*query.drafted, *proposal.tokens]
        logits = self.readout.logits(row, (earlier or query.sequence.tokens)[-1])
        token, probability = sampler.guess(logits, earlier)
        proposal.tokens.append(token)
        depth = len(earlier) / _DEPTH_UNIT
        proposal.signals.append((1.0, log_odds(probability), min(sampler.temperature, 2), depth))
