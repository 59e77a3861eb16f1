"""The planner's choice of a chain's passes, on recorded traces under a virtual clock."""

from functools import cache

import pytest

from outrider.speculation.drafters.interface import BatchDrafter, Proposal
from outrider.speculation.estimates.learned_costs import LearnedCosts
from outrider.speculation.estimates.survival import log_odds
from tests.replay.rig import TOKEN_SECONDS, Rig, flat, roofline, traces


class ChainingHead(BatchDrafter):
    """Gives the recorded guesses. Each pass takes `share` of a step, and the wait as much again."""

    name, prior, free, typical_tokens = "head", (0.75, 1.0), False, 1

    def __init__(self, rig, share):
        self.traces, self.passes, self._rig, self.share = {}, [], rig, share

    def estimated_rows(self, query):
        return 1

    def chains(self, queries):
        return True

    def propose(self, queries):
        self.passes.append(max(query.passes for query in queries))
        self._rig.spend((1 + self.passes[-1]) * self.share * TOKEN_SECONDS)
        return list(map(self._guesses, queries))

    def release(self, sequence):
        pass

    def _guesses(self, query):
        assert query.passes <= query.limit
        trace, first = self.traces[query.sequence], query.sequence.generated + query.depth
        places = [min(first + number, len(trace.reply) - 1) for number in range(query.passes)]
        signals = [(1.0, log_odds(trace.probabilities[at])) for at in places]
        return Proposal([trace.guesses[at] for at in places], signals)


class ChainRig(Rig):
    def new_head(self, share):
        self.head = ChainingHead(self, share)
        return self.head

    def seeded_costs(self, model):
        if model == "head":
            return LearnedCosts(dict.fromkeys((1, 64), 2 * self.head.share * TOKEN_SECONDS))
        return super().seeded_costs(model)


@cache
def served(cost, share, at_once, fixed=None, useless=False):
    """Return the seconds that the replies took, and the passes of each chain."""
    rig = ChainRig(cost, head_share=share, lookup=False, fixed=fixed)
    rig.speculator.learns_late = True
    texts = [(trace.misguessed() if useless else trace).cut(120) for trace in traces("held out")]
    return sum(reply.quiet_seconds for reply in rig.serve(texts[:8], at_once)), rig.head.passes


@pytest.mark.parametrize("at_once", [1, 8])
@pytest.mark.parametrize(("cost", "share"), [(flat, 0.03), (flat, 0.12), (roofline, 0.03)])
def test_a_chain_is_about_as_quick_as_the_best_fixed_length(cost, share, at_once):
    best = min(served(cost, share, at_once, fixed)[0] for fixed in (1, 2, 3, 5, 8))
    best = min(best, served(cost, None, at_once)[0])
    assert served(cost, share, at_once)[0] < 1.05 * best


def test_cheaper_passes_make_longer_chains():
    cheap, dear = (served(flat, share, 1)[1] for share in (0.03, 0.12))
    assert sum(cheap) / len(cheap) > 1 + sum(dear) / len(dear)


@pytest.mark.parametrize("at_once", [1, 8])
def test_a_useless_drafter_is_given_up(at_once):
    plain, _ = served(flat, None, at_once)
    assert served(flat, 0.06, at_once, useless=True)[0] < 1.03 * plain
