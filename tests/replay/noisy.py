"""The rig on a recorded noisy machine, with a draft model or a self-taught head."""

import json
import random
from bisect import bisect
from functools import partial
from itertools import accumulate

import numpy as np

from outrider.speculation.drafters.heads.chain import CopyingDrafter
from outrider.speculation.drafters.interface import BatchDrafter, Proposal
from outrider.speculation.estimates.costs import Load
from outrider.speculation.estimates.learned_costs import LearnedCosts
from outrider.speculation.estimates.seeding import seed_table
from tests.replay.record import HEAD_DEPTHS
from tests.replay.record_times import CONTEXT, ROWS, TIMES
from tests.replay.rig import Rig

# The bytes of a token's keys and values over those of the weights, for the recorded models.
KV_SHARES = {"target": 197e3 / 1.05e9, "draft": 23e3 / 92e6}
# The head's passes are not in the recording. They take about this share of the draft model's.
HEAD_SHARE = 0.3


class NoisyMachine:
    """Gives each pass one of the times that were recorded at about the same moment, in a loop."""

    def __init__(self, seed):
        self._rounds = [json.loads(line) for line in TIMES.read_text().splitlines()]
        self._ends = list(accumulate(sum(map(sum, r.values())) / 1000 for r in self._rounds))
        self._means = {name: np.mean([r[name] for r in self._rounds], 0).tolist() for name in ROWS}
        self._random = random.Random(seed)
        self._offset = self._random.uniform(0, self._ends[-1])

    def seconds(self, model, rows, now):
        at = bisect(self._ends, (now + self._offset) % self._ends[-1]) + self._random.randint(-1, 1)
        return _interpolated(ROWS[model], self._rounds[at % len(self._rounds)][model], rows) / 1000

    def usual_seconds(self, model, rows):
        return _interpolated(ROWS[model], self._means[model], rows) / 1000


def _interpolated(counts, times, rows):
    if rows >= counts[-1]:
        return times[-1] * rows / counts[-1]
    upper = bisect(counts, rows)
    share = (rows - counts[upper - 1]) / (counts[upper] - counts[upper - 1])
    return times[upper - 1] + share * (times[upper] - times[upper - 1])


class RecordedHead(BatchDrafter):
    """Gives a real head's guesses. It takes a pass for each token that it has not yet run."""

    name, prior, free = "head", CopyingDrafter.prior, False
    typical_tokens, max_depth = 1, HEAD_DEPTHS

    def __init__(self, rig):
        self.traces, self._rig, self._ran = {}, rig, {}

    def estimated_rows(self, query):
        generated, depth = self._ran.get(query.sequence, (0, 0))
        return max(query.depth + 1 - depth * (generated == query.sequence.generated), 1)

    def propose(self, queries):
        for _ in range(max(map(self.estimated_rows, queries))):
            self._rig.run_pass("head", Load.of([(len(queries), CONTEXT)]))
        return list(map(self._guess, queries))

    def release(self, sequence):
        self._ran.pop(sequence, None)

    def _guess(self, query):
        sequence, depth = query.sequence, query.depth
        self._ran[sequence] = sequence.generated, depth + 1
        guesses = self.traces[sequence].head_guesses[depth]
        token, confidence = guesses[min(sequence.generated + depth, len(guesses) - 1)]
        return Proposal([token], [(1.0, confidence, 0.0, depth / 4)])


class NoisyRig(Rig):
    """It times its own seeds on the recorded machine. `drafter` is "model", "head" or None.

    Quiet time is the recording's mean for each pass, so runs at different moments can be compared.
    """

    def __init__(self, drafter=None, seed=0, **settings):
        self._machine = NoisyMachine(seed)
        cost = partial(self._machine.usual_seconds, "target")
        super().__init__(cost, drafter == "model", drafter == "head", seed=seed, **settings)

    def new_head(self, share):
        return RecordedHead(self)

    def seeded_costs(self, model):
        seed = seed_table(lambda rows: self.run_pass(model, Load.of([(rows, rows)])))
        return LearnedCosts(seed, seed[1] * KV_SHARES.get(model, 0))

    def run_pass(self, model, load):
        """The context is not in the recording. It costs 1.5 times what the planner expects."""
        machine, rows, recorded = self._machine, load.rows, model.replace("head", "draft")
        context = load.context + load.attended / 4 - CONTEXT * (1 + rows / 4)
        usual, one_row = (machine.usual_seconds(recorded, count) for count in (rows, 1))
        quiet = HEAD_SHARE * usual
        if model != "head":
            quiet = usual + 1.5 * KV_SHARES[model] * context * one_row
        self.quiet_now += quiet
        self.now += (seconds := quiet * machine.seconds(recorded, rows, self.now) / usual)
        return seconds
