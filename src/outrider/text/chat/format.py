"""What a model's template can take and how the model replies, found by trying the template out."""

import contextlib
import uuid
from typing import Any

from outrider.core.errors import RequestError
from outrider.core.grammar import Structure
from outrider.core.markers import CALL_LIST_OPEN, CALL_OPEN, THINK_CLOSE, THINK_OPEN
from outrider.text.chat.conversation import Conversation, Tool
from outrider.text.chat.messages import (
    Messages,
    normalized,
    with_objects_as_arguments,
    with_one_call_each,
    with_system_as_user,
    with_tools_in_words,
)
from outrider.text.chat.shape import Reasoning, ReplyShape
from outrider.text.chat.template import ChatTemplate
from outrider.text.chat.tool_formats.base import ToolFormat
from outrider.text.chat.tool_formats.granite import Granite, with_calls_as_lists
from outrider.text.chat.tool_formats.hermes import Hermes
from outrider.text.chat.tool_formats.llama3 import Llama3
from outrider.text.chat.tool_formats.qwen_xml import QwenXml

_RESERVED_ARGUMENTS = {"messages", "tools", "add_generation_prompt"}
_USER, _ASSISTANT = {"role": "user", "content": "?"}, {"role": "assistant", "content": "!"}
_SYSTEM = {"role": "system", "content": "PROBE_SYSTEM"}
_KEY = {"type": "string", "description": "a key"}
_TOOL = Tool("probe", "PROBE_TOOL", {"properties": {"key": _KEY}})
_CALL = {"id": "a23456789", "function": {"name": "probe", "arguments": {"key": "PROBE_VALUE"}}}
_RESULT = {"role": "tool", "tool_call_id": _CALL["id"], "content": "done"}


class ChatFormat:
    """`native_tools` is None if the template has no tools, or writes them in an unknown way."""

    def __init__(
        self,
        template: ChatTemplate,
        tool_template: ChatTemplate | None = None,
        python_tag: int | None = None,
    ) -> None:
        self.template, self._tool_template = template, tool_template or template
        self.reasons = THINK_OPEN in template.source or THINK_CLOSE in template.source
        self.native_tools = _tool_format(self._try_calls(1), python_tag)
        self._takes_several_calls = self._try_calls(2).count("PROBE_VALUE") == 2
        self._takes_system = "PROBE_SYSTEM" in _try(template, [_SYSTEM, _USER])
        opening = [_SYSTEM] * self._takes_system
        late = _try(template, [*opening, _USER, _ASSISTANT, _SYSTEM, _USER])
        self._takes_late_system = late.count("PROBE_SYSTEM") == len(opening) + 1

    def render(
        self, conversation: Conversation, structure: Structure | None, max_length: int
    ) -> tuple[str, ReplyShape]:
        """The prompt, and the shape of the reply to it. The prompt ends early past `max_length`."""
        if taken := _RESERVED_ARGUMENTS & conversation.template_arguments.keys():
            param = "chat_template_kwargs"
            raise RequestError(f"{param} cannot set {', '.join(sorted(taken))}", param)
        if self._tool_template is self.template:
            return self._render(conversation, structure, max_length, bool(self.native_tools))
        # A template just for tools needs some, and Hermes's fails on many a schema.
        if conversation.tools and self.native_tools:
            with contextlib.suppress(RequestError):
                return self._render(conversation, structure, max_length, native=True)
        return self._render(conversation, structure, max_length, native=False)

    def _render(
        self, conversation: Conversation, structure: Structure | None, max_length: int, native: bool
    ) -> tuple[str, ReplyShape]:
        messages = self._adapted(normalized(conversation.messages), conversation, native)
        last_words, end_mark = messages[-1]["content"], uuid.uuid4().hex
        if continuing := conversation.ending == "continue":
            messages[-1]["content"] += end_mark
        tools = [tool.described() for tool in conversation.tools] if native else []
        text = (self._tool_template if tools else self.template).render(
            messages,
            max_length,
            {
                **conversation.template_arguments,
                "tools": tools or None,
                "add_generation_prompt": conversation.ending == "reply",
            },
        )
        if continuing and end_mark not in text and len(text) <= max_length:
            raise RequestError("the chat template leaves no last message to continue", "messages")
        text = text.partition(end_mark)[0]
        return text, ReplyShape(
            reasoning=self._reasoning(text, last_words if continuing else ""),
            structure=structure,
            tools=conversation.callable_tools,
            tool_format=(self.native_tools if native else None) or Hermes(),
            must_call=conversation.tool_choice == "required",
            parallel_calls=conversation.parallel_calls,
        )

    def _adapted(self, messages: Messages, conversation: Conversation, native: bool) -> Messages:
        if not native:
            messages = with_tools_in_words(messages, conversation.tools)
        if isinstance(self.native_tools, QwenXml):
            messages = with_objects_as_arguments(messages)
        if isinstance(self.native_tools, Granite):
            messages = with_calls_as_lists(messages)
        if not self._takes_several_calls:
            messages = with_one_call_each(messages)
        if not self._takes_system:
            return with_system_as_user(messages, start=0)
        if not self._takes_late_system:
            return with_system_as_user(messages, start=int(messages[0]["role"] == "system"))
        return messages

    def _reasoning(self, prompt: str, reply_so_far: str) -> Reasoning:
        ending = prompt.rstrip()
        still_open = THINK_OPEN in reply_so_far and THINK_CLOSE not in reply_so_far
        if self.reasons and (still_open or ending.endswith(THINK_OPEN)):
            return "begun"
        over = reply_so_far or ending.endswith(THINK_CLOSE)
        return "possible" if self.reasons and not over else "never"

    def _try_calls(self, count: int) -> str:
        calling = {"role": "assistant", "content": "", "tool_calls": [_CALL] * count}
        return _try(self._tool_template, [_USER, calling, _RESULT], tools=[_TOOL.described()])


def _try(template: ChatTemplate, messages: list[Any], **variables: Any) -> str:
    with contextlib.suppress(RequestError):
        return template.render(normalized(messages), 1 << 20, variables)
    return ""


def _tool_format(text: str, python_tag: int | None) -> ToolFormat | None:
    unspaced = "".join(text.split())
    if "PROBE_TOOL" not in text:
        return None
    if f"{CALL_OPEN}<function=probe><parameter=key>PROBE_VALUE" in unspaced:
        return QwenXml()
    if f'{CALL_OPEN}{{"name":"probe","arguments":{{"key":"PROBE_VALUE"}}' in unspaced:
        return Hermes()
    if '{"name":"probe","parameters":{"key":"PROBE_VALUE"}' in unspaced:
        return Llama3(python_tag)
    if CALL_LIST_OPEN in text and "PROBE_VALUE" not in text:
        return Granite()
    return None
