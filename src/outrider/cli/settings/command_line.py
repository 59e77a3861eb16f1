"""Picks the settings out of a command line.

argparse cannot: it would take llama.cpp's `-mg` for `-m g`, and it forgets the order of flags.
"""

import re
from collections import deque
from collections.abc import Sequence

from outrider.cli.settings.flag import FlagTable, Given, Spelled, problem
from outrider.cli.settings.kinds import TRUTHS, Raw
from outrider.cli.settings.own import FLAGS

_FLAG = re.compile(r"--?[A-Za-z][\w.-]*(=.*)?", re.DOTALL)
_WORD = re.compile(r"""(?:'[^']*'|"[^"]*"|\S)+""")
_QUOTED = re.compile(r"""(-[\w.-]+=)?(['"])(.*)\2""", re.DOTALL)


def scan(
    words: Sequence[str], table: FlagTable, awaits_model: bool = False
) -> tuple[list[Given], list[str]]:
    """Return the flags that the table knows, in order, and the other words.

    While it `awaits_model`, a flag that could take several words takes only one.
    """
    waiting, givens, others = deque(words), list[Given](), list[str]()
    while waiting and waiting[0] != "--":
        name, equals, attached = (word := waiting.popleft()).partition("=")
        if not (is_flag(word) and (spelled := table.find(name))):
            others.append(word)
            continue
        if not (equals or spelled.flag.kind.words == "none" or _has_value(waiting)):
            givens.append(problem(f"{name} needs a value"))
            continue
        raw = attached if equals else _take(waiting, spelled, bool(others) or not awaits_model)
        if name == "--draft" and str(raw).isdecimal():  # In llama.cpp, this once gave a length.
            spelled = table.find("--draft-max") or spelled
        givens.append(spelled.given(raw, name))
    return givens, [*others, *waiting]


def is_flag(word: str) -> bool:
    return bool(_FLAG.fullmatch(word))


def split_words(text: str) -> list[str]:
    """Split at spaces. Only quotes around a whole word are removed, so those in JSON survive."""
    words = _WORD.findall(text)
    return [m.expand(r"\1\3") if (m := _QUOTED.fullmatch(word)) else word for word in words]


def _take(waiting: deque[str], spelled: Spelled, several_allowed: bool) -> Raw:
    words = spelled.flag.kind.words
    if words == "none":
        # Peers' switches may be followed by a word such as `on`, where ours may be by a prompt.
        is_a_peers = spelled.flag not in FLAGS.values()
        has_word = is_a_peers and waiting and waiting[0].lower() in TRUTHS
        return waiting.popleft() if has_word else "true"
    values = [waiting.popleft()]
    while words == "several" and several_allowed and _has_value(waiting):
        values.append(waiting.popleft())
    return values if len(values) > 1 else values[0]


def _has_value(waiting: deque[str]) -> bool:
    return bool(waiting) and waiting[0] != "--" and not is_flag(waiting[0])
