"""Finds out what a template takes and how its model replies, by rendering sample conversations."""

import contextlib
from collections.abc import Mapping
from typing import Any, NamedTuple

from outrider.api.errors import RequestError
from outrider.frontend.chat.conversation import Tool
from outrider.frontend.chat.messages import (
    normalized,
)
from outrider.frontend.chat.reasoning_parsers.base import Framing
from outrider.frontend.chat.reasoning_parsers.harmony import Harmony
from outrider.frontend.chat.reasoning_parsers.think_tags import ThinkTags
from outrider.frontend.chat.reasoning_parsers.thought_channel import ThoughtChannel
from outrider.frontend.chat.template import ChatTemplate
from outrider.frontend.chat.tool_formats.base import ToolFormat
from outrider.frontend.chat.tool_formats.gemma import CALL_MARKS, GemmaCalls
from outrider.frontend.chat.tool_formats.granite import GraniteCalls
from outrider.frontend.chat.tool_formats.harmony import NAMESPACE, HarmonyCalls
from outrider.frontend.chat.tool_formats.hermes import Hermes
from outrider.frontend.chat.tool_formats.llama3 import PYTHON_TAG, Llama3
from outrider.frontend.chat.tool_formats.qwen_xml import QwenXml
from outrider.text import marks
from outrider.text.markers import CALL_LIST_OPEN, CALL_OPEN, THINK_CLOSE, THINK_OPEN

_USER, _ASSISTANT = {"role": "user", "content": "?"}, {"role": "assistant", "content": "!"}
_SYSTEM = {"role": "system", "content": "PROBE_SYSTEM"}
_KEY = {"type": "string", "description": "a key"}
_TOOL = Tool("probe", "PROBE_TOOL", {"properties": {"key": _KEY}})
_CALL = {"id": "a23456789", "function": {"name": "probe", "arguments": {"key": "PROBE_VALUE"}}}
_RESULT = {"role": "tool", "tool_call_id": _CALL["id"], "content": "done"}


class Abilities(NamedTuple):
    """Which conversations a template renders without an error, and without dropping any part."""

    repeated_roles: bool
    several_calls: bool
    system: bool
    late_system: bool


def find_abilities(template: ChatTemplate, tool_template: ChatTemplate) -> Abilities:
    system = "PROBE_SYSTEM" in _try(template, [_SYSTEM, _USER])
    opening = [_SYSTEM] * system
    late = _try(template, [*opening, _USER, _ASSISTANT, _SYSTEM, _USER])
    return Abilities(
        repeated_roles=bool(_try(template, [_USER, _USER])),
        several_calls=_try_calls(tool_template, 2).count("PROBE_VALUE") == 2,
        system=system,
        late_system=late.count("PROBE_SYSTEM") == len(opening) + 1,
    )


def find_framing(template: ChatTemplate, tokens: Mapping[str, int]) -> Framing:
    answer = f"{marks.CHANNEL}final{marks.MESSAGE}{_ASSISTANT['content']}"
    has_channels = tokens.keys() >= set(marks.HARMONY_MARKS)
    if has_channels and answer in _try(template, [_USER, _ASSISTANT, _USER]):
        return Harmony(tokens)
    if all(m in template.source and m in tokens for m in (marks.THOUGHT_OPEN, marks.THOUGHT_CLOSE)):
        return ThoughtChannel(tokens)
    return ThinkTags(THINK_OPEN in template.source or THINK_CLOSE in template.source)


def find_tool_format(
    template: ChatTemplate, framing: Framing, tokens: Mapping[str, int]
) -> ToolFormat | None:
    text = _try_calls(template, 1)
    unspaced = "".join(text.split())
    if "PROBE_TOOL" not in text:
        return None
    if isinstance(framing, Harmony) and f"to={NAMESPACE}probe" in text:
        return HarmonyCalls(tokens)
    marked = isinstance(framing, ThoughtChannel) and tokens.keys() >= set(CALL_MARKS)
    if marked and f"{marks.TOOL_CALL_OPEN}call:probe{{key:{marks.QUOTE}PROBE_VALUE" in text:
        return GemmaCalls(tokens)
    if f"{CALL_OPEN}<function=probe><parameter=key>PROBE_VALUE" in unspaced:
        return QwenXml()
    if f'{CALL_OPEN}{{"name":"probe","arguments":{{"key":"PROBE_VALUE"}}' in unspaced:
        return Hermes()
    if '{"name":"probe","parameters":{"key":"PROBE_VALUE"}' in unspaced:
        return Llama3(tokens.get(PYTHON_TAG))
    if CALL_LIST_OPEN in text and "PROBE_VALUE" not in text:
        return GraniteCalls()
    return None


def _try_calls(template: ChatTemplate, count: int) -> str:
    calling = {"role": "assistant", "content": "", "tool_calls": [_CALL] * count}
    return _try(template, [_USER, calling, _RESULT], tools=[_TOOL.described()])


def _try(template: ChatTemplate, messages: list[Any], **variables: Any) -> str:
    """Empty if the template rejects the messages."""
    with contextlib.suppress(RequestError):
        return template.render(normalized(messages), 1 << 20, variables)
    return ""
