"""Detects a chat template's capabilities and its model's parsers, by rendering sample chats."""

import json
import re
from collections.abc import Mapping
from itertools import product
from typing import Any

from outrider.api.errors import RequestError
from outrider.frontend.chat.conversation import Tool
from outrider.frontend.chat.messages import TemplateCapabilities, normalized
from outrider.frontend.chat.reasoning_parsers.base import ReasoningParser
from outrider.frontend.chat.reasoning_parsers.gemma4 import Gemma4ReasoningParser
from outrider.frontend.chat.reasoning_parsers.harmony import HarmonyReasoningParser
from outrider.frontend.chat.reasoning_parsers.think_tags import ThinkTagsReasoningParser
from outrider.frontend.chat.template import ChatTemplate
from outrider.frontend.chat.tool_parsers import deepseek, kimi
from outrider.frontend.chat.tool_parsers.base import ToolParser
from outrider.frontend.chat.tool_parsers.dsml import DsmlToolParser
from outrider.frontend.chat.tool_parsers.gemma4 import CALL_TOKENS, Gemma4ToolParser
from outrider.frontend.chat.tool_parsers.glm import GlmToolParser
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
_RESULT = {"role": "tool", "tool_call_id": _CALL["id"], "content": "PROBE_RESULT"}
_THOUGHTFUL = _ASSISTANT | {"content": "PROBE_ANSWER", "reasoning_content": "PROBE_THOUGHT"}
_DSML_CALL = re.compile(rf'<({control.DSML} ?)(\w+)>\n<\1invoke name="probe">')


def detect_capabilities(
    template: ChatTemplate, tool_template: ChatTemplate, tool_parser: ToolParser | None
) -> TemplateCapabilities:
    system = "PROBE_SYSTEM" in _try(template, [_SYSTEM, _USER])
    opening = [_SYSTEM] * system
    # Some templates move every system message to the top, which would change the cached prefix.
    late = _try(template, [*opening, _USER, _THOUGHTFUL, _SYSTEM, _USER]).partition("PROBE_ANSWER")
    after_user, after_result = (_try(template, [_USER, _THOUGHTFUL, m]) for m in (_USER, _RESULT))
    keeps_thought = "PROBE_THOUGHT" in after_result and "PROBE_RESULT" in after_result
    is_deepseek = isinstance(tool_parser, deepseek.DeepSeekToolParser)
    return TemplateCapabilities(
        repeated_roles=bool(_try(template, [_USER, _USER])),
        several_calls=is_deepseek or _try_calls(tool_template, 2).count("PROBE_VALUE") == 2,
        system=system,
        late_system="PROBE_SYSTEM" in late[2],
        user_drops_reasoning=keeps_thought and "PROBE_THOUGHT" not in after_user,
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
    return ThinkTagsReasoningParser(template.source)


def detect_tool_parser(
    template: ChatTemplate, reasoning: ReasoningParser, tokens: Mapping[str, int]
) -> ToolParser | None:
    text = _try_calls(template, 1)
    unspaced = "".join(text.split())
    if "PROBE_TOOL" not in text:
        return _deepseek_parser(template) if deepseek.CALLS_OPEN in tokens else None
    if dsml := _DSML_CALL.search(text):
        return DsmlToolParser(*dsml.groups())
    if kimi.CALLS_OPEN in text and "PROBE_VALUE" in text:
        return kimi.KimiToolParser()
    if glm := re.search(f"{control.CALL_OPEN}probe(\n?)<arg_key>key</arg_key>\\1<arg_value>", text):
        return GlmToolParser(glm[1])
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


def _deepseek_parser(template: ChatTemplate) -> ToolParser | None:
    """Try each of the ways in which DeepSeek's templates take and write a call."""
    for fenced, as_text in product((False, True), repeat=2):
        parser = deepseek.DeepSeekToolParser(fenced, as_text)
        calling = {"role": "assistant", "tool_calls": [_CALL]}
        text = _render(template, parser.adapt_messages(normalized([_USER, calling, _RESULT])))
        if parser.spelled("probe", json.dumps({"key": "PROBE_VALUE"})) in text:
            return parser
    return None


def _try_calls(template: ChatTemplate, count: int) -> str:
    calling = {"role": "assistant", "content": "", "tool_calls": [_CALL] * count}
    return _try(template, [_USER, calling, _RESULT], tools=[_TOOL.described()])


def _try(template: ChatTemplate, messages: list[Any], **variables: Any) -> str:
    return _render(template, normalized(messages), **variables)


def _render(template: ChatTemplate, messages: list[Any], **variables: Any) -> str:
    """Render the messages, or return the empty string if the template rejects them."""
    try:
        return template.render(messages, 1 << 20, variables)
    except RequestError:
        return ""
