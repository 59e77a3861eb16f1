"""From a conversation to its prompt, with the messages adapted to what the template can take."""

import contextlib
import uuid
from collections.abc import Collection, Mapping
from dataclasses import replace

from outrider.api.errors import RequestError
from outrider.frontend.chat.conversation import Conversation
from outrider.frontend.chat.escaping import Reserved, Shield
from outrider.frontend.chat.messages import (
    Messages,
    normalized,
    with_one_call_each,
    with_roles_alternating,
    with_system_as_user,
    with_tools_in_words,
)
from outrider.frontend.chat.probing import find_abilities, find_framing, find_tool_format
from outrider.frontend.chat.shape import ReplyShape
from outrider.frontend.chat.template import ChatTemplate
from outrider.frontend.chat.tool_formats.hermes import Hermes
from outrider.structured_output.source import Structure

_RESERVED_ARGUMENTS = {"messages", "tools", "add_generation_prompt"}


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
        self.framing = find_framing(template, tokens)
        self.native_tools = find_tool_format(self._tool_template, self.framing, tokens)
        control = {*special, *self.framing.marks.signs}
        self._reserved = Reserved([text for text in tokens if tokens[text] in control], tokens)
        self._takes = find_abilities(template, self._tool_template)

    def render(
        self, conversation: Conversation, structure: Structure | None, max_length: int
    ) -> tuple[list[str], ReplyShape]:
        """The prompt, in pieces to be tokenized apart, and the shape of the reply to it."""
        if taken := _RESERVED_ARGUMENTS & conversation.template_arguments.keys():
            param = "chat_template_kwargs"
            raise RequestError(f"{param} cannot set {', '.join(sorted(taken))}", param)
        if optional := conversation.optional_arguments:
            merged = {**optional, **conversation.template_arguments}
            with contextlib.suppress(RequestError):
                trial = replace(conversation, template_arguments=merged, optional_arguments={})
                return self.render(trial, structure, max_length)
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
        if not self._takes.several_calls:
            messages = with_one_call_each(messages)
        if not self._takes.system:
            messages = with_system_as_user(messages, start=0)
        elif not self._takes.late_system:
            messages = with_system_as_user(messages, start=int(messages[0]["role"] == "system"))
        return messages if self._takes.repeated_roles else with_roles_alternating(messages)
