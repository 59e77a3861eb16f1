"""What a model's template can take and how the model replies, found by trying the template out."""

import contextlib
import uuid
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from outrider.core.errors import RequestError
from outrider.core.grammar import Structure
from outrider.core.markers import CALL_LIST_OPEN, CALL_OPEN, THINK_CLOSE, THINK_OPEN
from outrider.text import marks
from outrider.text.chat.conversation import Conversation, Tool
from outrider.text.chat.framing.base import Framing
from outrider.text.chat.framing.harmony import Harmony
from outrider.text.chat.framing.think_tags import ThinkTags
from outrider.text.chat.framing.thought_channel import ThoughtChannel
from outrider.text.chat.messages import (
    Messages,
    normalized,
    with_one_call_each,
    with_roles_alternating,
    with_system_as_user,
    with_tools_in_words,
)
from outrider.text.chat.shape import ReplyShape
from outrider.text.chat.shield import Reserved, Shield
from outrider.text.chat.template import ChatTemplate
from outrider.text.chat.tool_formats.base import ToolFormat
from outrider.text.chat.tool_formats.gemma import CALL_MARKS, GemmaCalls
from outrider.text.chat.tool_formats.granite import Granite
from outrider.text.chat.tool_formats.harmony import NAMESPACE, HarmonyCalls
from outrider.text.chat.tool_formats.hermes import Hermes
from outrider.text.chat.tool_formats.llama3 import PYTHON_TAG, Llama3
from outrider.text.chat.tool_formats.qwen_xml import QwenXml

_RESERVED_ARGUMENTS = {"messages", "tools", "add_generation_prompt"}
_USER, _ASSISTANT = {"role": "user", "content": "?"}, {"role": "assistant", "content": "!"}
_SYSTEM = {"role": "system", "content": "PROBE_SYSTEM"}
_KEY = {"type": "string", "description": "a key"}
_TOOL = Tool("probe", "PROBE_TOOL", {"properties": {"key": _KEY}})
_CALL = {"id": "a23456789", "function": {"name": "probe", "arguments": {"key": "PROBE_VALUE"}}}
_RESULT = {"role": "tool", "tool_call_id": _CALL["id"], "content": "done"}


class ChatFormat:
    """`native_tools` is None if the template has no tools, or writes them in an unknown way.

    Args:
        tokens: The tokenizer's added tokens, by their text.
        special: Those of them that are special.
    """

    def __init__(
        self,
        template: ChatTemplate,
        tool_template: ChatTemplate | None = None,
        tokens: Mapping[str, int] | None = None,
        special: Collection[int] = (),
    ) -> None:
        self.template, self._tool_template = template, tool_template or template
        tokens = tokens or {}
        self.framing = _framing(template, tokens)
        self.native_tools = _tool_format(self._try_calls(1), self.framing, tokens)
        control = {*special, *self.framing.marks.signs}
        self._reserved = Reserved([text for text in tokens if tokens[text] in control], tokens)
        self._takes_repeated_roles = bool(_try(template, [_USER, _USER]))
        self._takes_several_calls = self._try_calls(2).count("PROBE_VALUE") == 2
        self._takes_system = "PROBE_SYSTEM" in _try(template, [_SYSTEM, _USER])
        opening = [_SYSTEM] * self._takes_system
        late = _try(template, [*opening, _USER, _ASSISTANT, _SYSTEM, _USER])
        self._takes_late_system = late.count("PROBE_SYSTEM") == len(opening) + 1

    def render(
        self, conversation: Conversation, structure: Structure | None, max_length: int
    ) -> tuple[list[str], ReplyShape]:
        """The prompt, in pieces to be tokenized apart, and the shape of the reply to it."""
        if taken := _RESERVED_ARGUMENTS & conversation.template_arguments.keys():
            param = "chat_template_kwargs"
            raise RequestError(f"{param} cannot set {', '.join(sorted(taken))}", param)
        if wishes := conversation.wishes:
            granted = {**wishes, **conversation.template_arguments}
            with contextlib.suppress(RequestError):
                wishful = replace(conversation, template_arguments=granted, wishes={})
                return self.render(wishful, structure, max_length)
        if self._tool_template is self.template:
            return self._render(conversation, structure, max_length, bool(self.native_tools))
        # A template just for tools needs some, and Hermes's fails on many a schema.
        if conversation.tools and self.native_tools:
            with contextlib.suppress(RequestError):
                return self._render(conversation, structure, max_length, native=True)
        return self._render(conversation, structure, max_length, native=False)

    def _render(
        self, conversation: Conversation, structure: Structure | None, max_length: int, native: bool
    ) -> tuple[list[str], ReplyShape]:
        shield, framing = Shield(self._reserved), self.framing
        calls = (self.native_tools if native else None) or Hermes()
        tools = [calls.described(shield.cover(tool.described())) for tool in conversation.tools]
        messages = [shield.cover(each, each["role"]) for each in normalized(conversation.messages)]
        messages = calls.history(messages) if native else with_tools_in_words(messages, tools)
        messages = self._adapted(messages)
        last_words, end_mark = messages[-1]["content"], uuid.uuid4().hex
        if continuing := conversation.ending == "continue":
            messages[-1]["content"] += end_mark
        replying, shown = conversation.ending == "reply", tools if native else []
        variables = framing.variables(shield.cover(conversation.template_arguments))
        text = (self._tool_template if shown else self.template).render(
            messages,
            max_length,
            {**variables, "tools": shown or None, "add_generation_prompt": replying},
        )
        shape = ReplyShape(
            framing=framing,
            structure=structure,
            tools=conversation.callable_tools,
            tool_format=calls,
            must_call=conversation.tool_choice == "required",
            # A call that is made of marks could not be passed on as text.
            must_not_call=bool(shown and framing.marks.signs and not conversation.callable_tools),
            parallel_calls=conversation.parallel_calls,
        )
        if len(text) > max_length:  # it has ended early, and stays too long to be taken
            return [text], shape
        if continuing and end_mark not in text:
            raise RequestError("the chat template leaves no last message to continue", "messages")
        text = calls.finished(text.partition(end_mark)[0]) + framing.lead_in(variables) * replying
        reasoning = framing.reasoning(text, last_words if continuing else None)
        return shield.pieces(text), replace(shape, reasoning=reasoning)

    def _adapted(self, messages: Messages) -> Messages:
        if not self._takes_several_calls:
            messages = with_one_call_each(messages)
        if not self._takes_system:
            messages = with_system_as_user(messages, start=0)
        elif not self._takes_late_system:
            messages = with_system_as_user(messages, start=int(messages[0]["role"] == "system"))
        return messages if self._takes_repeated_roles else with_roles_alternating(messages)

    def _try_calls(self, count: int) -> str:
        calling = {"role": "assistant", "content": "", "tool_calls": [_CALL] * count}
        return _try(self._tool_template, [_USER, calling, _RESULT], tools=[_TOOL.described()])


def _try(template: ChatTemplate, messages: list[Any], **variables: Any) -> str:
    with contextlib.suppress(RequestError):
        return template.render(normalized(messages), 1 << 20, variables)
    return ""


def _framing(template: ChatTemplate, tokens: Mapping[str, int]) -> Framing:
    answer = f"{marks.CHANNEL}final{marks.MESSAGE}{_ASSISTANT['content']}"
    has_channels = tokens.keys() >= set(marks.HARMONY_MARKS)
    if has_channels and answer in _try(template, [_USER, _ASSISTANT, _USER]):
        return Harmony(tokens)
    if all(m in template.source and m in tokens for m in (marks.THOUGHT_OPEN, marks.THOUGHT_CLOSE)):
        return ThoughtChannel(tokens)
    return ThinkTags(THINK_OPEN in template.source or THINK_CLOSE in template.source)


def _tool_format(text: str, framing: Framing, tokens: Mapping[str, int]) -> ToolFormat | None:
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
        return Granite()
    return None
