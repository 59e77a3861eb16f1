"""Suggests the name that was meant, but only if one is close."""

import difflib
import re
from collections.abc import Iterable
from itertools import takewhile


def did_you_mean(given: str, known: Iterable[str]) -> str:
    """Return the end of a message that suggests a known name, or nothing.

    The name must be a few slips away, or be the only one with the same words, longer or shorter.
    """
    words, names = _words(given), {name: _words(name) for name in known}
    # A prefix that they all have, such as OUTRIDER_, would make any two look alike.
    columns = zip(words[:-1], *names.values(), strict=False)
    shared = len([*takewhile(lambda column: len({*column}) == 1, columns)])
    by_letters = {"".join(own[shared:]): name for name, own in reversed(names.items())}
    letters = "".join(words[shared:])
    similar = difflib.get_close_matches(letters, by_letters, n=10, cutoff=0.7)
    nearest = min(similar, key=lambda each: _slips(letters, each), default=None)
    if nearest is not None and _slips(letters, nearest) <= 1 + min(len(letters) // 8, 2):
        return f"; did you mean {by_letters[nearest]}?"
    alike = {(*own,): name for name, own in names.items() if _has_the_words(own, words)}
    shortest = [name for own, name in alike.items() if len(own) == min(map(len, alike))]
    return f"; did you mean {shortest[0]}?" if len(shortest) == 1 else ""


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", name[:100].lower())


def _slips(given: str, known: str) -> int:
    """Count the letters that are missing, extra, wrong, or swapped with their neighbour."""
    rows = [list(range(len(known) + 1))]
    for i, letter in enumerate(given):
        rows.append(row := [i + 1])
        for j, other in enumerate(known):
            ways = [row[j] + 1, rows[i][j + 1] + 1, rows[i][j] + (letter != other)]
            if i and j and (given[i - 1], letter) == (other, known[j - 1]):
                ways.append(rows[i - 1][j - 1] + 1)
            row.append(min(ways))
    return rows[-1][-1]


def _has_the_words(known: list[str], words: list[str]) -> bool:
    """Say whether the words or their beginnings are a name's, in order, give or take one word."""

    def is_alike(word: str, other: str) -> bool:
        is_spelled_out = len(words) > 1 and len(other) > 2 and word.startswith(other)
        return other.startswith(word) or is_spelled_out

    has_one_more = (words[:at] + words[at + 1 :] == known for at in range(len(words)))
    if len(known) > 1 and any(has_one_more):
        return True
    rest = iter(known)
    fits = all(any(is_alike(word, other) for other in rest) for word in words)
    return fits and len("".join(words)) > 3 and len(known) - len(words) <= (len(words) > 1)
