"""The tags and control tokens with which chat models delimit reasoning and tool calls.

A tag such as <think> counts however it is tokenized. A control token must be told apart from text
that spells its name, so in a reply's text it becomes a sentinel: a lone surrogate, to which no
bytes ever decode.
"""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

THINK_OPEN, THINK_CLOSE = "<think>", "</think>"
CALL_OPEN, CALL_CLOSE, CALL_LIST_OPEN = "<tool_call>", "</tool_call>", "<|tool_call|>"
GLM_TAGS = ("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>")
# These two open and close the calls, open and close one call, and come before its arguments.
DEEPSEEK_TAGS = tuple(
    f"<｜tool▁{name}｜>" for name in ("calls▁begin", "calls▁end", "call▁begin", "call▁end", "sep")
)
KIMI_TAGS = tuple(
    f"<|tool_call{name}|>"
    for name in ("s_section_begin", "s_section_end", "_begin", "_end", "_argument_begin")
)
DSML = "｜DSML｜"
# Tags reach a reply's text even where a tokenizer calls them special.
TAGS = (
    *(THINK_OPEN, THINK_CLOSE, CALL_OPEN, CALL_CLOSE, CALL_LIST_OPEN),
    *(*GLM_TAGS, *DEEPSEEK_TAGS, *KIMI_TAGS, DSML),
)
# GLM ends its turn by beginning the next: a tool's result, or the user's message.
_GLM_TOKEN, _GLM_TURNS = "[gMASK]", ("<|observation|>", "<|user|>")
# By a token that marks the format, the end of a turn. Kimi's and Gemma 2's configs may omit it.
_TURN_ENDS = {"<|im_middle|>": "<|im_end|>", "<start_of_turn>": "<end_of_turn>"}

# Gemma 4's control tokens.
THOUGHT_OPEN, THOUGHT_CLOSE, QUOTE = "<|channel>", "<channel|>", '<|"|>'
TOOL_CALL_OPEN, TOOL_CALL_CLOSE = "<|tool_call>", "<tool_call|>"
RESULT_OPEN, TURN_CLOSE = "<|tool_response>", "<turn|>"
GEMMA_TOKENS = (
    *(THOUGHT_OPEN, THOUGHT_CLOSE, QUOTE, TOOL_CALL_OPEN, TOOL_CALL_CLOSE, RESULT_OPEN, TURN_CLOSE),
    *("<tool_response|>", "<|turn>", "<|tool>", "<tool|>", "<|think|>"),
)
# The control tokens of gpt-oss's Harmony format.
START, CHANNEL, CONSTRAIN, MESSAGE = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>"
END, CALL, RETURN = "<|end|>", "<|call|>", "<|return|>"
HARMONY_TOKENS = (START, CHANNEL, CONSTRAIN, MESSAGE, END, CALL, RETURN)

SENTINELS = {name: chr(0xD800 + i) for i, name in enumerate(GEMMA_TOKENS + HARMONY_TOKENS)}
ANY_SENTINEL = re.compile(f"[{''.join(SENTINELS.values())}]")


@dataclass(frozen=True)
class ControlTokens:
    """Maps a model's control tokens to their sentinels, for the detokenizer.

    Each of `header_starts` opens a message header, in which no stop string counts. A reply that
    begins with `first_header` continues a header that its prompt has opened.
    """

    sentinels: Mapping[int, str] = field(default_factory=dict)
    header_starts: Collection[int] = ()
    first_header: str = ""


NO_CONTROL_TOKENS = ControlTokens()


def with_turn_ends(listed: Collection[int], added: Mapping[str, int]) -> frozenset[int]:
    """Add the end tokens at which a model waits for a tool, which its files often leave out."""
    ends = set(listed)
    if all(name in added for name in HARMONY_TOKENS):  # Here END only ends one message of several.
        ends = ends - {added[END]} | {added[CALL], added[RETURN]}
    if RESULT_OPEN in added and TURN_CLOSE in added:
        ends |= {added[RESULT_OPEN], added[TURN_CLOSE]}
    if _GLM_TOKEN in added:
        ends |= {added[name] for name in _GLM_TURNS if name in added}
    ends |= {added[end] for mark, end in _TURN_ENDS.items() if mark in added and end in added}
    return frozenset(ends)
