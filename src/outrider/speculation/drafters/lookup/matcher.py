"""One native call that brings a batch of texts up to date and drafts for them all."""

from array import array
from collections.abc import Sequence

from outrider.speculation.drafters.interface import Ask, Draft
from outrider.speculation.drafters.lookup.kernels.ballot import BALLOT_WORDS
from outrider.speculation.drafters.lookup.kernels.library import load_library
from outrider.speculation.drafters.lookup.signals import signals_for
from outrider.speculation.drafters.lookup.text import IndexedText


def question(ask: Ask, text: IndexedText, new: Sequence[int], *sources: IndexedText) -> list[int]:
    """The words that append `new` to the text and draft from `sources`. They must be run."""
    guesses, limit = ask.guesses, ask.limit
    needed = text.length + len(new) + len(guesses) + limit
    if needed > text.capacity:
        text.reserve(needed)
    text.length += len(new)
    main, quoted, replies = sources
    addresses = text.address, main.address, quoted.address, replies.address
    return [*addresses, limit, len(new), len(guesses), *new, *guesses]


class Matcher:
    def __init__(self) -> None:
        self._answer_all = load_library().builtin("answer_all")
        self._scratch = array("q", [0]) * BALLOT_WORDS
        self._answers = array("i")

    def match(self, questions: "array[int]", count: int, total_limit: int) -> "array[int]":
        """Arrays in and out, as `layout.Question` describes. The next call reuses the answers."""
        if len(self._answers) < count + 2 * total_limit:
            self._answers = array("i", [0]) * (count + 2 * total_limit)
        self._answer_all(
            questions.buffer_info()[0],
            count,
            self._answers.buffer_info()[0],
            self._scratch.buffer_info()[0],
        )
        return self._answers

    def drafts(self, asks: Sequence[Ask], questions: list[int]) -> list[Draft]:
        total_limit = 0
        for ask in asks:
            total_limit += ask.limit
        answers = self.match(array("q", questions), len(asks), total_limit)
        drafts, start = [], 1
        for ask in asks:
            count, middle = answers[start - 1], start + ask.limit
            signals = list(map(signals_for, answers[middle : middle + count]))
            drafts.append(Draft(answers[start : start + count].tolist(), signals))
            start = middle + ask.limit + 1
        return drafts
