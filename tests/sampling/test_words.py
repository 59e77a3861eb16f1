"""A banned word is never written, and no token is banned that would not write one."""

import random
import re

import numpy as np
import pytest

from outrider.sampling.words import Spellings

SIGNS = "abé猫 ._"


def holds(text, word):
    """Whether the word is there, and no part of a longer one."""
    before, after = (word[at] in "abé" for at in (0, -1))
    return re.search("(?<![abé])" * before + re.escape(word) + "(?![abé])" * after, text)


def allowed(words, reply, pieces):
    logits = np.zeros(len(pieces), np.float32)
    for tokens, values in words.after(reply, pieces):
        logits[tokens] += values
    return np.flatnonzero(logits == 0).tolist()


@pytest.mark.parametrize("seed", range(30))
def test_no_way_of_spelling_gets_through(seed):
    rng = random.Random(seed)

    def some(most):
        return "".join(rng.choices(SIGNS, k=rng.randint(1, most)))

    whole = {some(4).encode() for _ in range(150)}
    pieces = sorted(whole | {bytes([byte]) for byte in SIGNS.encode()})
    words = [word for _ in range(4) if (word := some(4).strip())]
    banned, reply = Spellings(pieces).ban(words), []
    for _ in range(150):
        so_far = b"".join(pieces[token] for token in reply)
        left = allowed(banned, reply, pieces)
        for token in set(range(len(pieces))) - set(left):
            assert any(word.encode() in so_far[-16:] + pieces[token] for word in words)
        reply.append(rng.choice(left))
        text = (so_far + pieces[reply[-1]]).decode(errors="replace")
        assert not [word for word in words if holds(text, word)]


def test_longer_words_are_left_alone():
    texts = [
        "c",
        "at",
        "at.",
        "atalog",
        " cat",
        "(cat",
        " category",
        "scat",
        "s",
        " кот",
        " который",
    ]
    pieces = [text.encode() for text in texts]
    words = Spellings(pieces).ban(["cat", "кот"])

    def banned_after(*said):
        left = allowed(words, [*map(texts.index, said)], pieces)
        return set(texts) - {texts[token] for token in left}

    assert banned_after() == banned_after("s", "c") == {" cat", "(cat", " кот"}
    assert banned_after("c") == {" cat", "(cat", " кот", "at", "at."}
