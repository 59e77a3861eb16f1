"""The real engine and planner on a virtual clock, with recorded traces in place of models."""

import json
import math
import random
from dataclasses import dataclass, field, replace
from functools import cache
from types import SimpleNamespace

from outrider import PlannerControls, SamplingParams
from outrider.api.controls import read_step_costs
from outrider.api.options import Options
from outrider.backends.model_runner import Capacity
from outrider.backends.row_sampling import Sample
from outrider.backends.step import SegmentOutput, StepOutput
from outrider.engine.engine import Engine
from outrider.sequence.sequence import EngineRequest, Sequence
from outrider.speculation.drafters.draft_model import ModelDrafter
from outrider.speculation.drafters.heads.base import HeadDrafter
from outrider.speculation.drafters.interface import BatchDrafter, Proposal
from outrider.speculation.drafters.lookup import LookupDrafter
from outrider.speculation.estimates.costs import Costs, Load
from outrider.speculation.estimates.learned_costs import LearnedCosts
from outrider.speculation.estimates.seeding import seed_table
from outrider.speculation.estimates.survival import log_odds
from outrider.speculation.plan_log import PlanLog
from outrider.speculation.speculator import Speculator, SpeculatorSetup
from outrider.worker.model_worker import ModelWorker
from tests.replay.record import HELD_OUT, TRACES

NEVER_SAID, END = 0, 1
TOKEN_SECONDS = 0.07


def flat(rows):
    return TOKEN_SECONDS * (1 + (rows - 1) / 200)


def linear(rows):
    return TOKEN_SECONDS * rows


def staircase(rows):
    return TOKEN_SECONDS * math.ceil(rows / 4)


def roofline(rows):
    """Like a real processor: memory sets the cost of a few rows, and arithmetic that of many."""
    return TOKEN_SECONDS * max(1, 0.15 + 0.27 * rows)


@dataclass(frozen=True)
class Trace:
    kind: str
    prompt: list
    reply: list
    guesses: list
    probabilities: list
    head_guesses: list = ()

    def misguessed(self, start=0, stop=None):
        """The draft model is as sure as ever here, and always wrong."""
        wrong = range(len(self.reply))[start:stop]
        guesses = [NEVER_SAID if i in wrong else token for i, token in enumerate(self.guesses)]
        return replace(self, guesses=guesses)

    def cut(self, length):
        return replace(self, reply=self.reply[:length])


@cache
def _recorded():
    """The traces, renumbered into a small vocabulary, and the bytes of its tokens."""
    numbers, pieces, traces = {"never": NEVER_SAID, "end": END}, {}, []
    for line in (TRACES.read_text() + HELD_OUT.read_text()).splitlines():
        entry = json.loads(line)
        prompt, reply, guesses = (
            [numbers.setdefault(token, len(numbers)) for token in entry[name]]
            for name in ("prompt_tokens", "reply_tokens", "guesses")
        )
        pieces.update(zip(reply, entry["reply_pieces"], strict=True))
        heads = [
            [(numbers.get(token, NEVER_SAID), confidence) for token, confidence in at_one_depth]
            for at_one_depth in entry.get("head_guesses", ())
        ]
        traces.append(Trace(entry["kind"], prompt, reply, guesses, entry["probabilities"], heads))
    return traces, [pieces.get(token, " ").encode("latin-1") for token in range(len(numbers))]


def traces(*kinds):
    return [trace for trace in _recorded()[0] if trace.kind in kinds]


def joined(parts):
    """One long reply, made of several."""
    reply, guesses, probabilities = [], [], []
    for part in parts:
        reply += part.reply
        guesses += part.guesses[: len(part.reply)]
        probabilities += part.probabilities[: len(part.reply)]
    return Trace("joined", parts[0].prompt, reply, guesses, probabilities)


class _TimedRunner(ModelWorker):
    """Moves the clock instead of computing. It samples the next tokens of the trace."""

    def __init__(self, rig, model):
        capacity = Capacity(rows=256, positions=100_000, pages=100_000)
        runner = SimpleNamespace(discard_pages=len)
        super().__init__(runner, capacity, len(_recorded()[1]))
        self.texts, self.passes = {}, []
        self._rig, self._model = rig, model

    def forward(self, segments):
        load = Load.of(
            (len(each.tokens), each.start + len(each.tokens)) for each in segments.values()
        )
        self.passes.append((self._rig.now, load.rows))
        self._rig.run_pass(self._model, load)
        return StepOutput([self._output(*each) for each in segments.items()], experts_touched=0.0)

    def _output(self, table, segment):
        table.length += len(segment.tokens)
        following = self.texts.get(table, ())[table.length - segment.outputs + 1 : table.length + 1]
        return SegmentOutput(
            [map(Sample, following[: len(run)]) for run in segment.sampling], logits=None
        )


class _BlockHead(BatchDrafter):
    """Stands in for a head: it never catches up, and one pass gives a whole block of tokens.

    They are the draft model's recorded guesses, spoiled more often the deeper they lie. Its
    confidence does not show that, so the planner has to learn it.
    """

    name, prior, free = "head", HeadDrafter.prior, False
    typical_tokens = max_depth = 7

    def __init__(self, rig, share):
        self.traces, self._rig, self._share = {}, rig, share
        self._random, self._answered_at = random.Random(0), {}

    def seconds(self, blocks):
        return self._share * self._rig.cost(blocks * (1 + self.typical_tokens))

    def estimated_rows(self, query):
        return int(self._answered_at.get(query.sequence) != query.sequence.generated)

    def propose(self, queries):
        self._rig.spend(self.seconds(len(queries)))
        return list(map(self._block, queries))

    def release(self, sequence):
        pass

    def _block(self, query):
        trace, proposal = self.traces[query.sequence], Proposal()
        self._answered_at[query.sequence] = generated = query.sequence.generated
        for depth in range(query.depth, query.depth + query.limit):
            at = min(generated + depth, len(trace.reply) - 1)
            spoiled = self._random.random() < 0.05 * depth
            proposal.tokens.append(NEVER_SAID if spoiled else trace.guesses[at])
            proposal.signals.append((1.0, log_odds(trace.probabilities[at]), 0.0, depth / 4))
        return proposal


@dataclass
class Reply:
    """`quiet_seconds` leaves the noise out: the planner meets it, but it blurs no comparison."""

    sequence: Sequence
    started: float
    seconds: float = 0.0
    quiet_seconds: float = 0.0
    quiet_decoding: float = 0.0
    stats: object = None
    steps: list = field(default_factory=list)

    @property
    def decode_seconds(self):
        return self.steps[-1][0] - self.steps[0][0]


class Rig:
    """`cost` gives a step's seconds by its rows, and the draft model takes `draft_share` of that.

    Both may be changed at any time. Passes vary by `noise`, and one in a hundred takes double.
    With a `head_share`, there is a head that takes that much for the rows of its blocks.
    """

    def __init__(
        self,
        cost,
        draft_share=None,
        head_share=None,
        lookup=True,
        fixed=None,
        seed=0,
        noise=0.05,
        **controls,
    ):
        self.now, self.cost, self.draft_share = 0.0, cost, draft_share
        self.quiet_now = 0.0
        self._random, self._noise = random.Random(seed), noise
        self._pieces = _recorded()[1]
        self.target = _TimedRunner(self, "target")
        self.draft = _TimedRunner(self, "draft")
        drafters = [LookupDrafter(self._pieces, lambda text: [], reply_memory=False)] * lookup
        drafter_costs = {}
        if draft_share:
            # The guesses were recorded with the whole prompt, so it must pay for reading that.
            drafters.append(ModelDrafter("model", self.draft, skims=False))
            drafter_costs["model"] = self.seeded_costs("draft")
        self._head = self.new_head(head_share)
        if head_share:
            drafters.append(self._head)
            drafter_costs["head"] = self.seeded_costs("head")
        controls = PlannerControls(**controls)
        table = read_step_costs(controls.step_costs)
        self.target_costs = Costs(table) if table else self.seeded_costs("target")
        setup = SpeculatorSetup(
            drafters=drafters,
            target_costs=self.target_costs,
            drafter_costs=drafter_costs,
            max_draft_tokens=15 if fixed is None else fixed,
            fixed=fixed is not None,
            controls=controls,
            plan_log=controls.log_file and PlanLog(controls.log_file),
        )
        self.speculator = Speculator(setup, len(self._pieces), lambda: self.now)
        self.engine = Engine(self.target, self.speculator, max_running=64, tokenizer=None)

    def draft_seconds(self, rows):
        return self.draft_share * self.cost(rows)

    def new_head(self, share):
        return _BlockHead(self, share)

    def seeded_costs(self, model):
        if model == "head":
            return LearnedCosts(seed_table(self._head.seconds, 4))
        return LearnedCosts(seed_table(self.cost if model == "target" else self.draft_seconds))

    def run_pass(self, model, load):
        self.spend(self.cost(load.rows) if model == "target" else self.draft_seconds(load.rows))

    def spend(self, seconds):
        self.quiet_now += seconds
        hiccup = 2 if self._noise and self._random.random() < 0.01 else 1
        self.now += seconds * hiccup * self._random.lognormvariate(0, self._noise)

    def add(self, trace, speculation="auto", max_tokens=None):
        """The planner is not told the reply's length, unless `max_tokens` is."""
        text = [*trace.prompt, *trace.reply, END]
        tokenizer = SimpleNamespace(
            pieces=self._pieces, end_tokens={END}, special=(), special_tokens_among=list
        )

        def listen(update):
            chunk = update.chunk
            if not reply.steps:
                reply.quiet_decoding = -self.quiet_now
            reply.steps.append((self.now, len(chunk.token_ids)))
            if chunk.stats:
                reply.seconds, reply.stats = self.now - reply.started, chunk.stats
                reply.quiet_decoding += self.quiet_now
                reply.quiet_seconds = self.quiet_now - quiet_start
                assert sequence.tokens == text[: len(sequence.tokens)]

        def sample_draft(_rows, _index, earlier, _runners_up):
            at = min(sequence.generated + len(earlier), len(trace.reply) - 1)
            return Sample(trace.guesses[at], trace.probabilities[at])

        params = SamplingParams(temperature=0, max_tokens=max_tokens, speculation=speculation)
        request = EngineRequest(trace.prompt, params, Options(reuse_prefix=False))
        sequence = Sequence(request, listen, tokenizer, self.target)
        sequence.sampler.sample_draft = sample_draft
        self.target.texts[sequence.page_table] = text + [END] * 64
        self._head.traces[sequence] = trace
        self.engine.add([sequence])
        reply, quiet_start = Reply(sequence, self.now), self.quiet_now
        return reply

    def run(self, until=lambda: False):
        while not (self.engine.scheduler.idle or until()):
            self.engine.step()

    def serve(self, some_traces, at_once=1, **settings):
        """Each trace's reply, in waves of `at_once` requests."""
        replies = []
        for start in range(0, len(some_traces), at_once):
            replies += [self.add(t, **settings) for t in some_traces[start : start + at_once]]
            self.run()
        return replies
