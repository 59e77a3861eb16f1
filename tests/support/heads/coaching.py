"""A random head is never right, so these tests tell it what to answer and note its own logits."""

import contextlib
import copy
from dataclasses import replace

import numpy as np

from outrider.backends.row_sampling import Sample
from outrider.service.service import Service
from outrider.speculation.drafters.interface import BatchDrafter
from outrider.worker.model_worker import ModelWorker
from tests.support.running import loaded

LONGEST_BLOCK = 16
TOLERANCE = 5e-4


class Coached(BatchDrafter):
    """Answers from `texts`. At two positions of every seven, only its runner-up is right.

    `seen` gains the head's logits under (committed tokens, guesses before this one).
    """

    def __init__(self, head, texts):
        self.head, self.texts, self.seen = head, texts, {}
        self.name, self.prior, self.free = head.name, head.prior, head.free
        self.typical_tokens, self.max_depth = head.typical_tokens, head.max_depth
        self.estimated_rows, self.release = head.estimated_rows, head.release

    def propose(self, queries):
        return self.head.propose(
            [replace(query, sequence=self._coached(query.sequence)) for query in queries]
        )

    def _coached(self, sequence):
        known = sequence.tokens
        text = next(text for text in self.texts if text[: len(known)] == known)

        def sample_draft(rows, index, earlier, _runners_up):
            room = min(self.head.worker.room(sequence.page_table), sequence.max_length - len(known))
            if room >= LONGEST_BLOCK:  # or the block may have been cut short
                row, previous = rows.logits.to_host()[index].copy(), (earlier or known)[-1]
                self.seen[tuple(known), tuple(earlier)] = self.head.readout.logits(row, previous)
            position = len(known) + len(earlier)
            token = text[min(position, len(text) - 1)] ^ (position % 7 in (0, 2))
            return Sample(token, 0.9, runners_up=[(token ^ 1, 0.9)])

        coached = copy.copy(sequence)
        coached.sampler = copy.copy(sequence.sampler)
        coached.sampler.sample_draft = sample_draft
        return coached


def texts_of(prompts, replies):
    return [[*prompt, *reply.token_ids] for prompt, reply in zip(prompts, replies, strict=True)]


def draft_setting(head):
    return {} if head.path == head.target else {"draft": str(head.path)}


@contextlib.contextmanager
def coaching(head, texts, pages=None, **settings):
    """A service, whose `coach` stands in for the head. With `pages`, it has only so many."""
    usual = {"speculation": "fixed", "max_draft_tokens": head.most_drafts, "lookup": False}
    with loaded(head.target, **usual | draft_setting(head) | settings) as model:
        *others, own = model.speculation.drafters
        coach = Coached(own, texts)
        model = replace(model, speculation=replace(model.speculation, drafters=[*others, coach]))
        if pages:
            capacity = replace(model.worker.capacity, pages=pages)
            model = replace(
                model, worker=ModelWorker(model.runner, capacity, model.worker.vocab_size)
            )
        with contextlib.closing(Service(model)) as service:
            service.coach = coach
            yield service
            assert not service.loop.engine.stats().speculation.drafter_failures


def worst_error(head, seen):
    """How far the logits that a coach has seen are from the reference's."""
    longest = {}
    for tokens, guesses in seen:
        longest[tokens] = max(longest.get(tokens, ()), guesses, key=len)
    expected = {tokens: head.logits(tokens, [*guesses, 0]) for tokens, guesses in longest.items()}
    pairs = [(logits, expected[tokens][len(guesses)]) for (tokens, guesses), logits in seen.items()]
    ours, theirs = np.nan_to_num(pairs, neginf=-1e3).swapaxes(0, 1)
    return np.abs(ours - theirs).max()
