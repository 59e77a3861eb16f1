"""What the engine's steps add up to. Its thread counts, and a scrape reads."""

import time
from collections import Counter
from dataclasses import dataclass, field

from outrider.server.exposition import Histogram
from outrider.speculation.step import Step

SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160, 640, 2560)
TOKENS = tuple(first * 10**power for power in range(6) for first in (1, 2, 5))


@dataclass(slots=True)
class Decoding:
    """The steps that read no prompt, which alone show what speculation costs and gains.

    Attributes:
        plain_seconds: The part of `verify_seconds` that the passes would have taken without drafts.
        by_rows: How many of the steps had each number of rows.
    """

    replies: int = 0
    kept: int = 0
    seconds: float = 0.0
    draft_seconds: float = 0.0
    verify_seconds: float = 0.0
    plain_seconds: float = 0.0
    by_rows: Counter[int] = field(default_factory=Counter)

    def note_step(self, step: Step, seconds: float, kept: int) -> None:
        self.replies += len(step.bids)
        self.kept += kept
        self.seconds += seconds
        self.draft_seconds += step.draft_seconds
        self.verify_seconds += step.verify_seconds
        self.plain_seconds += step.plain_seconds
        self.by_rows[sum([1 + bid.verified for bid in step.bids])] += 1


class Tally:
    """
    Attributes:
        started_at: Tells these counts from those of an engine that ran before a restart.
        step_replies: The replies in each step, added up.
        drafts: Steps of a reply that had drafts.
        prefill_seconds: A step's time, once for each prompt that it read from.
        step_seconds: A step's time, once for each reply that it added to.
        step_tokens: The tokens that a step read from prompts and added to replies.
    """

    def __init__(self, max_draft_tokens: int) -> None:
        self.started_at = time.time()
        self.steps = self.step_replies = self.drafts = self.guessed = self.longest_context = 0
        self.draft_seconds = self.verify_seconds = self.plain_seconds = self.prefill_seconds = 0.0
        self.step_seconds, self.step_tokens = Histogram(SECONDS), Histogram(TOKENS)
        self.verified_at = Counter(dict.fromkeys(range(max_draft_tokens), 0))
        self.accepted_at = self.verified_at.copy()
        self.verified_by, self.accepted_by = Counter[str](), Counter[str]()
        self.stood_down = Counter[str]()
        self.decoding = Decoding()

    def note_step(self, step: Step) -> None:
        seconds = time.perf_counter() - step.started
        decoding = [bid for bid in step.bids if bid.decoding]
        kept = sum(bid.accepted for bid in decoding)
        self.steps += 1
        self.step_replies += len(step.bids)
        self.step_tokens.observe(sum(bid.rows for bid in step.bids) + kept)
        self.longest_context = max(self.longest_context, *(bid.context for bid in step.bids))
        self.draft_seconds += step.draft_seconds
        self.verify_seconds += step.verify_seconds
        self.prefill_seconds += seconds * (len(step.bids) - len(decoding))
        self.plain_seconds += step.plain_seconds + kept / len(step.bids) * step.plain_token_seconds
        if len(decoding) == len(step.bids):
            self.decoding.note_step(step, seconds, kept)
        for bid in decoding:
            self.step_seconds.observe(seconds)
            self.guessed += len(bid.guesses)
            self.drafts += bid.verified > 0
            if not bid.verified:
                self.stood_down[bid.reason.value] += 1
            for position, guess in enumerate(bid.guesses[: bid.verified]):
                self.verified_at[position] += 1
                self.verified_by[guess.drafter] += 1
                self.accepted_at[position] += position < bid.accepted
                self.accepted_by[guess.drafter] += position < bid.accepted
