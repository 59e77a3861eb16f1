"""Cuts transcripts into batches of examples, each of which asks for a reply's next tokens."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from outrider.models.heads.copying import PADDING, WINDOW
from outrider.training.corpus import Transcript

# Examples of one transcript share the tokens that may be copied, which keeps the softmax small.
_PER_TRANSCRIPT = 8

# A transcript, and the place in its reply of the last token that the head is given.
Example = tuple[Transcript, int]


class Guesses(NamedTuple):
    """One guess for each example: the text before it, and what the target made of that text."""

    texts: NDArray[np.int64]
    states: NDArray[np.float16]
    top_tokens: NDArray[np.int64]
    top_logprobs: NDArray[np.float16]

    @classmethod
    def of(cls, examples: Sequence[Example]) -> "Guesses":
        length = min(max(len(each.prompt) + at + 1 for each, at in examples), WINDOW)
        texts = np.full((len(examples), length), PADDING, np.int64)
        for row, (each, at) in zip(texts, examples, strict=True):
            text = np.concatenate([each.prompt[-length:], each.reply[: at + 1]])[-length:]
            row[-len(text) :] = text
        return cls(
            texts,
            np.stack([each.states[at + 1] for each, at in examples]),
            np.stack([each.top_tokens[at + 1] for each, at in examples], dtype=np.int64),
            np.stack([each.top_logprobs[at + 1] for each, at in examples]),
        )


def examples_in(transcript: Transcript, guesses: int) -> list[Example]:
    """List the examples after which the reply goes on for this many guesses."""
    return [(transcript, at) for at in range(len(transcript.reply) - guesses)]


def endless_batches(
    transcripts: Sequence[Transcript], size: int, guesses: int, dice: np.random.Generator
) -> Iterator[list[Example]]:
    """Yield shuffled batches, epoch after epoch. Some transcript must have an example."""
    batch: list[Example] = []
    while True:
        groups = []
        for transcript in transcripts:
            dice.shuffle(own := examples_in(transcript, guesses))
            groups += [own[at : at + _PER_TRANSCRIPT] for at in range(0, len(own), _PER_TRANSCRIPT)]
        dice.shuffle(groups)
        for group in groups:
            batch += group
            if len(batch) >= size:
                yield batch
                batch = []
