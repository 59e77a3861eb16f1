"""Tokens that give a reply its structure, told apart from text that merely spells them.

In a reply's text each becomes a sign: a lone surrogate, to which no bytes ever decode.
"""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

# Gemma 4's
THOUGHT_OPEN, THOUGHT_CLOSE, QUOTE = "<|channel>", "<channel|>", '<|"|>'
TOOL_CALL_OPEN, TOOL_CALL_CLOSE = "<|tool_call>", "<tool_call|>"
RESULT_OPEN, TURN_CLOSE = "<|tool_response>", "<turn|>"
GEMMA_MARKS = (
    *(THOUGHT_OPEN, THOUGHT_CLOSE, QUOTE, TOOL_CALL_OPEN, TOOL_CALL_CLOSE, RESULT_OPEN, TURN_CLOSE),
    *("<tool_response|>", "<|turn>", "<|tool>", "<tool|>", "<|think|>"),
)
# Harmony's
START, CHANNEL, CONSTRAIN, MESSAGE = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>"
END, CALL, RETURN = "<|end|>", "<|call|>", "<|return|>"
HARMONY_MARKS = (START, CHANNEL, CONSTRAIN, MESSAGE, END, CALL, RETURN)

SIGNS = {mark: chr(0xD800 + index) for index, mark in enumerate(GEMMA_MARKS + HARMONY_MARKS)}
ANY_SIGN = re.compile(f"[{''.join(SIGNS.values())}]")


@dataclass(frozen=True)
class Marks:
    """The sign of each token. A header, in which no stop string counts, follows a `heading`.

    A reply that begins with `first_header` carries on one that its prompt has opened.
    """

    signs: Mapping[int, str] = field(default_factory=dict)
    heading: Collection[int] = ()
    first_header: str = ""


NO_MARKS = Marks()


def with_turn_ends(listed: Collection[int], added: Mapping[str, int]) -> frozenset[int]:
    """Files often leave out the mark with which a model waits for a tool."""
    ends = set(listed)
    if all(mark in added for mark in HARMONY_MARKS):  # here END only ends one message of several
        ends = ends - {added[END]} | {added[CALL], added[RETURN]}
    if RESULT_OPEN in added and TURN_CLOSE in added:
        ends |= {added[RESULT_OPEN], added[TURN_CLOSE]}
    return frozenset(ends)
