"""Detects a chat template's capabilities and its model's parsers, by rendering sample chats."""

from collections.abc import Mapping
from typing import Any

from outrider.api.errors import RequestError
from outrider.frontend.chat.conversation import Tool
from outrider.frontend.chat.messages import TemplateCapabilities, normalized
from outrider.frontend.chat.reasoning_parsers.base import ReasoningParser
from outrider.frontend.chat.reasoning_parsers.gemma4 import Gemma4ReasoningParser
from outrider.frontend.chat.reasoning_parsers.harmony import HarmonyReasoningParser
from outrider.frontend.chat.reasoning_parsers.think_tags import ThinkTagsReasoningParser
from outrider.frontend.chat.template import ChatTemplate
from outrider.frontend.chat.tool_parsers.base import ToolParser
from outrider.frontend.chat.tool_parsers.gemma4 import CALL_TOKENS, Gemma4ToolParser
from outrider.frontend.chat.tool_parsers.granite import GraniteToolParser
from outrider.frontend.chat.tool_parsers.harmony import NAMESPACE, HarmonyToolParser
from outrider.frontend.chat.tool_parsers.hermes import HermesToolParser
from outrider.frontend.chat.tool_parsers.llama3 import PYTHON_TAG, Llama3ToolParser
from outrider.frontend.chat.tool_parsers.qwen_xml import QwenXmlToolParser
from outrider.text import control_tokens as control

_USER, _ASSISTANT = {"role": "user", "content": "?"}, {"role": "assistant", "content": "!"}
_SYSTEM = {"role": "system", "content": "PROBE_SYSTEM"}
_KEY = {"type": "string", "description": "a key"}
_TOOL = Tool("probe", "PROBE_TOOL", {"properties": {"key": _KEY}})
_CALL = {"id": "a23456789", "function": {"name": "probe", "arguments": {"key": "PROBE_VALUE"}}}
_RESULT = {"role": "tool", "tool_call_id": _CALL["id"], "content": "done"}
_THINK_TAGS = (control.THINK_OPEN, control.THINK_CLOSE)


def detect_capabilities(
    template: ChatTemplate, tool_template: ChatTemplate
) -> TemplateCapabilities:
    system = "PROBE_SYSTEM" in _try(template, [_SYSTEM, _USER])
    opening = [_SYSTEM] * system
    late = _try(template, [*opening, _USER, _ASSISTANT, _SYSTEM, _USER])
    return TemplateCapabilities(
        repeated_roles=bool(_try(template, [_USER, _USER])),
        several_calls=_try_calls(tool_template, 2).count("PROBE_VALUE") == 2,
        system=system,
        late_system=late.count("PROBE_SYSTEM") == len(opening) + 1,
    )


def detect_reasoning_parser(template: ChatTemplate, tokens: Mapping[str, int]) -> ReasoningParser:
    answer = f"{control.CHANNEL}final{control.MESSAGE}{_ASSISTANT['content']}"
    has_channels = tokens.keys() >= set(control.HARMONY_TOKENS)
    if has_channels and answer in _try(template, [_USER, _ASSISTANT, _USER]):
        return HarmonyReasoningParser(tokens)
    if all(
        m in template.source and m in tokens for m in (control.THOUGHT_OPEN, control.THOUGHT_CLOSE)
    ):
        return Gemma4ReasoningParser(tokens)
    return ThinkTagsReasoningParser(any(tag in template.source for tag in _THINK_TAGS))


def detect_tool_parser(
    template: ChatTemplate, reasoning: ReasoningParser, tokens: Mapping[str, int]
) -> ToolParser | None:
    text = _try_calls(template, 1)
    unspaced = "".join(text.split())
    if "PROBE_TOOL" not in text:
        return None
    if isinstance(reasoning, HarmonyReasoningParser) and f"to={NAMESPACE}probe" in text:
        return HarmonyToolParser(tokens)
    is_gemma = isinstance(reasoning, Gemma4ReasoningParser) and tokens.keys() >= set(CALL_TOKENS)
    if is_gemma and f"{control.TOOL_CALL_OPEN}call:probe{{key:{control.QUOTE}PROBE_VALUE" in text:
        return Gemma4ToolParser(tokens)
    if f"{control.CALL_OPEN}<function=probe><parameter=key>PROBE_VALUE" in unspaced:
        return QwenXmlToolParser()
    if f'{control.CALL_OPEN}{{"name":"probe","arguments":{{"key":"PROBE_VALUE"}}' in unspaced:
        return HermesToolParser()
    if '{"name":"probe","parameters":{"key":"PROBE_VALUE"}' in unspaced:
        return Llama3ToolParser(tokens.get(PYTHON_TAG))
    if control.CALL_LIST_OPEN in text and "PROBE_VALUE" not in text:
        return GraniteToolParser()
    return None


def _try_calls(template: ChatTemplate, count: int) -> str:
    calling = {"role": "assistant", "content": "", "tool_calls": [_CALL] * count}
    return _try(template, [_USER, calling, _RESULT], tools=[_TOOL.described()])


def _try(template: ChatTemplate, messages: list[Any], **variables: Any) -> str:
    """Render the messages, or return the empty string if the template rejects them."""
    try:
        return template.render(normalized(messages), 1 << 20, variables)
    except RequestError:
        return ""
