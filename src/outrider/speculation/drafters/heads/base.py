"""What the drafters for all kinds of head share."""

from abc import abstractmethod
from collections.abc import Sequence

from outrider.kv_cache.page_table import PageTable
from outrider.models.heads.readout import Readout
from outrider.speculation.drafters.interface import Ask, Draft, Proposer, Signals
from outrider.speculation.estimates.survival import log_odds
from outrider.system.arrays import FloatArray
from outrider.worker.head_worker import HeadWorker

_DEPTH_UNIT = 4


class HeadDrafter(Proposer):
    # For 1, the log-odds of its own probability, the temperature, and how far ahead the guess is.
    prior: Signals = (0.75, 1.0, 0.3, 0.0)
    free = False

    def __init__(self, name: str, worker: HeadWorker, readout: Readout) -> None:
        self.name, self.worker, self.readout = name, worker, readout

    @abstractmethod
    def rehearse(self, state: PageTable, tokens: Sequence[int]) -> None:
        """For timing: one pass, with an answer to each token as if it followed the sequence.

        As whenever a head is asked, the target must have computed some of that sequence.
        """

    def _guess(self, ask: Ask, draft: Draft, row: FloatArray) -> None:
        """Add the token that a row of the head's output stands for."""
        sampler, earlier = ask.subject.sampler, [*ask.guesses, *draft.tokens]
        logits = self.readout.logits(row, (earlier or ask.subject.tokens)[-1])
        token, probability = sampler.guess(logits, earlier)
        draft.tokens.append(token)
        depth = len(earlier) / _DEPTH_UNIT
        draft.signals.append((1.0, log_odds(probability), min(sampler.temperature, 2), depth))
