"""Renders a conversation into its prompt, adapting the messages to what the template takes."""

import contextlib
import logging
import os
import uuid
from collections.abc import Collection, Mapping
from dataclasses import replace

from outrider.api.config import RESERVED_TEMPLATE_VARIABLES
from outrider.api.errors import ConfigError, RequestError
from outrider.frontend.chat import probing
from outrider.frontend.chat.conversation import Conversation
from outrider.frontend.chat.escaping import SpecialTokenEscaper, escape_patterns
from outrider.frontend.chat.messages import normalized, with_tools_as_text
from outrider.frontend.chat.named_templates import NAMED_TEMPLATES
from outrider.frontend.chat.shape import ReplyShape
from outrider.frontend.chat.template import ChatTemplate, read_template
from outrider.frontend.chat.tool_parsers.hermes import HermesToolParser
from outrider.structured_output.source import Structure
from outrider.text.control_tokens import TAGS
from outrider.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)


class ChatFormat:
    """A model's chat template, with the reasoning parser and the tool parser detected from it.

    `tokens` are the tokenizer's added tokens by their text, and `special` the ids of the special
    ones. `tool_parser` is None if the template has no tools, or writes calls in an unknown way.
    `stop` ends a reply, for a template that may not be the model's own.
    """

    def __init__(
        self,
        template: ChatTemplate,
        tool_template: ChatTemplate | None = None,
        tokens: Mapping[str, int] | None = None,
        special: Collection[int] = (),
        stop: str = "",
    ) -> None:
        self.stop = stop
        self.template, self._tool_template = template, tool_template or template
        tokens = tokens or {}
        self.reasoning_parser = probing.detect_reasoning_parser(template, tokens)
        self.tool_parser = probing.detect_tool_parser(
            self._tool_template, self.reasoning_parser, tokens
        )
        # DeepSeek's tokenizer does not call the markers of its turns special.
        markers = (t for t in tokens if t[:2] in ("<|", "<｜") and t not in TAGS)
        control = {tokens[t] for t in markers if t in template.source}
        control |= {*special, *self.reasoning_parser.control_tokens.sentinels}
        self._patterns = escape_patterns([t for t in tokens if tokens[t] in control], tokens)
        self._capabilities = probing.detect_capabilities(
            template, self._tool_template, self.tool_parser
        )

    def render(
        self, conversation: Conversation, structure: Structure | None, max_length: int
    ) -> tuple[list[str], ReplyShape]:
        """Return the prompt, in pieces to be tokenized separately, and the shape of its reply."""
        if taken := RESERVED_TEMPLATE_VARIABLES & conversation.template_arguments.keys():
            param = "chat_template_kwargs"
            raise RequestError(f"{param} cannot set {', '.join(sorted(taken))}", param)
        if optional := conversation.optional_arguments:
            merged = {**optional, **conversation.template_arguments}
            with contextlib.suppress(RequestError):
                trial = replace(conversation, template_arguments=merged, optional_arguments={})
                return self.render(trial, structure, max_length)
        if self._tool_template is self.template:
            return self._render(conversation, structure, max_length, bool(self.tool_parser))
        # A separate template for tools needs at least one, and Hermes's fails on many schemas.
        if conversation.tools and self.tool_parser:
            with contextlib.suppress(RequestError):
                return self._render(conversation, structure, max_length, native=True)
        return self._render(conversation, structure, max_length, native=False)

    def _render(
        self, conversation: Conversation, structure: Structure | None, max_length: int, native: bool
    ) -> tuple[list[str], ReplyShape]:
        escaper, reasoning_parser = SpecialTokenEscaper(self._patterns), self.reasoning_parser
        tool_parser = (self.tool_parser if native else None) or HermesToolParser()
        described = (escaper.escape(tool.described()) for tool in conversation.listed_tools)
        tools = [*map(tool_parser.adapt_tool, described)]
        given = normalized(conversation.messages, conversation.tools)
        given = [escaper.escape(each, each["role"]) for each in given]
        messages = tool_parser.adapt_messages(given) if native else with_tools_as_text(given, tools)
        messages = self._capabilities.adapt(messages)
        if tools:
            messages = tool_parser.introduce_tools(messages, tools)
        last_text, end_marker = messages[-1]["content"], uuid.uuid4().hex
        if continuing := conversation.ending == "continue":
            messages[-1]["content"] += end_marker
        replying, shown = conversation.ending == "reply", tools if native else []
        arguments = escaper.escape(conversation.template_arguments)
        variables = reasoning_parser.template_variables(arguments)
        text = (self._tool_template if shown else self.template).render(
            messages,
            max_length,
            {**variables, "tools": shown or None, "add_generation_prompt": replying},
        )
        callable_tools = conversation.callable_tools
        shape = ReplyShape(
            reasoning_parser=reasoning_parser,
            structure=structure,
            tools=callable_tools,
            tool_parser=tool_parser,
            must_call=conversation.tool_choice == "required",
            # A call that is made of control tokens could not be passed on as text.
            must_not_call=bool(
                shown and reasoning_parser.control_tokens.sentinels and not callable_tools
            ),
            parallel_calls=conversation.parallel_calls,
        )
        if len(text) > max_length:  # Rendering stopped early. The caller refuses it for its length.
            return [text], shape
        if continuing and end_marker not in text:
            raise RequestError("the chat template leaves no last message to continue", "messages")
        text = tool_parser.finish_prompt(text.partition(end_marker)[0])
        text += reasoning_parser.prompt_suffix(variables) * replying
        reasoning = reasoning_parser.initial_state(text, last_text if continuing else None)
        return text.split(escaper.separator), replace(shape, reasoning=reasoning)


def chat_format_of(tokenizer: Tokenizer, chosen: str | None = None) -> ChatFormat | None:
    """Return the format of the `chosen` template, a name, file or text, or else the model's own."""
    names, tokens = tokenizer.named_tokens, (tokenizer.added_by_text, tokenizer.special)
    if chosen in NAMED_TEMPLATES and not os.path.isfile(chosen):  # noqa: PTH113 (Path's can raise)
        named, added = NAMED_TEMPLATES[chosen], tokenizer.decode(tokenizer.encode("", True)[:1])
        start = "{{ bos_token }}" if added == names.get("bos_token") else ""
        return ChatFormat(ChatTemplate(start + named.source, names), None, *tokens, named.stop)
    if chosen is not None:
        template = ChatTemplate(read_template(chosen), names)
        return ChatFormat(template.require_working(), None, *tokens)
    if tokenizer.chat_template:
        try:
            template = ChatTemplate(tokenizer.chat_template, names).require_working()
            source = tokenizer.tool_template
            return ChatFormat(template, ChatTemplate(source, names) if source else None, *tokens)
        except ConfigError as error:  # Completions can still be served.
            logger.warning("Chat needs --chat-template: %s", error)
    return None
