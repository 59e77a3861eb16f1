"""The two drafters that copy: they differ only in which texts they copy from."""

import math
from collections.abc import Callable, Sequence

from outrider.api.results import PREDICTION
from outrider.speculation.drafters.interface import Ask, Draft, Proposer, Signals, Subject
from outrider.speculation.drafters.lookup.matcher import Matcher, question
from outrider.speculation.drafters.lookup.quoting import MOST_QUOTED_TOKENS_PER_TOKEN, Quoter
from outrider.speculation.drafters.lookup.reply_memory import ReplyMemory
from outrider.speculation.drafters.lookup.signals import PRIOR
from outrider.speculation.drafters.lookup.text import BYTES_PER_SLOT, GROWTH, IndexedText

# The request with its room to grow, its quoted prompt, and a prediction with the reply's copy.
BYTES_PER_TOKEN = math.ceil(BYTES_PER_SLOT * (2 * GROWTH + MOST_QUOTED_TOKENS_PER_TOKEN))
_REACH = 8


class LookupDrafter(Proposer):
    """Guesses that text which has begun to repeat will go on repeating.

    Args:
        pieces: The bytes of each token.
        encode: Tokenizes, adding no special tokens.
        reply_memory: Whether to copy from earlier replies with the same drafter salt too.
    """

    name = "lookup"
    prior: Signals = PRIOR
    reach = _REACH
    free = True

    def __init__(
        self, pieces: Sequence[bytes], encode: Callable[[str], list[int]], reply_memory: bool
    ) -> None:
        self._matcher = Matcher()
        self._quoter = Quoter(pieces, encode)
        self._remembers = reply_memory
        self._memory = ReplyMemory()
        self._nothing = IndexedText()
        self._texts: dict[int, IndexedText] = {}
        self._quoted: dict[int, IndexedText] = {}

    def work(self, ask: Ask) -> int:
        return 1

    def propose(self, asks: Sequence[Ask]) -> Sequence[Draft]:
        words: list[int] = []
        for ask in asks:
            words += self._question(ask)
        return self._matcher.drafts(asks, words)

    def release(self, subject: Subject) -> None:
        self._texts.pop(subject.id, None)
        self._quoted.pop(subject.id, None)
        if self._remembers and subject.finished and not subject.has_unique_salt:
            self._memory.remember(subject.drafter_salt, subject.tokens[subject.prompt_length :])

    def _question(self, ask: Ask) -> list[int]:
        subject = ask.subject
        text = self._texts.get(subject.id)
        if text is None:
            text = self._texts[subject.id] = IndexedText(subject.tokens[: subject.prompt_length])
        new = subject.tokens[text.length :]
        if not self._quoter.backslashes.isdisjoint(new):
            self._quote_if_needed(subject)
        quoted = self._quoted.get(subject.id, self._nothing)
        replies = self._memory.by_salt.get(subject.drafter_salt, self._nothing)
        return question(ask, text, new, text, quoted, replies)

    def _quote_if_needed(self, subject: Subject) -> None:
        if subject.id not in self._quoted and self._quoter.is_quoting(subject):
            self._quoted[subject.id] = IndexedText(self._quoter.quoted_prompt(subject))


class PredictionDrafter(Proposer):
    """Guesses that the reply will be what the client predicted, but for some edits."""

    name = PREDICTION
    prior: Signals = PRIOR
    reach = _REACH
    free = True

    def __init__(self) -> None:
        self._matcher = Matcher()
        self._nothing = IndexedText()
        self._texts: dict[int, tuple[IndexedText, IndexedText]] = {}

    def work(self, ask: Ask) -> int:
        return 1 if ask.subject.prediction else 0

    def propose(self, asks: Sequence[Ask]) -> Sequence[Draft]:
        words: list[int] = []
        for ask in asks:
            subject = ask.subject
            reply, prediction = self._texts.get(subject.id) or self._start(subject)
            new = subject.tokens[subject.prompt_length + reply.length :]
            words += question(ask, reply, new, prediction, self._nothing, self._nothing)
        return self._matcher.drafts(asks, words)

    def release(self, subject: Subject) -> None:
        self._texts.pop(subject.id, None)

    def _start(self, subject: Subject) -> tuple[IndexedText, IndexedText]:
        reply = IndexedText(searchable=False)
        reply.expect_copy_of_main_source()
        self._texts[subject.id] = reply, IndexedText(subject.prediction[: subject.max_length])
        return self._texts[subject.id]
