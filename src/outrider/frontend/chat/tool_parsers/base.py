"""The interface of a tool-call parser, which has a part in the prompt and the grammar too."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

from outrider.frontend.chat.conversation import Tool
from outrider.frontend.chat.lark_builder import LarkBuilder
from outrider.frontend.chat.messages import Messages
from outrider.frontend.chat.scanner import Parsing, Scanner


class ToolParser(ABC):
    name: str
    # The rule that replaces `calls` where the other possible answer is a regex or a choice.
    calls_beside_regex = "calls"
    # What the model writes between </think> and a call.
    after_reasoning = "\n\n"

    @abstractmethod
    def add_rules(self, grammar: LarkBuilder, tools: Sequence[Tool], parallel: bool) -> None:
        """Add the rules `calls` and `text_or_calls`, which allows any text until a call begins."""

    @abstractmethod
    def parse(self, scanner: Scanner, tools: Sequence[Tool], after_text: bool) -> Parsing[None]:
        """Emit any tool calls, and with `after_text` the text that may come before them."""

    def adapt_messages(self, messages: Messages) -> Messages:
        """Rewrite earlier calls and their results for the template, perhaps in place."""
        return messages

    def introduce_tools(self, messages: Messages, tools: Sequence[Mapping[str, Any]]) -> Messages:
        """Describe the tools in the messages, for a template that lists none itself."""
        return messages

    def adapt_tool(self, tool: dict[str, Any]) -> dict[str, Any]:
        """Rewrite a tool's description for the template, perhaps in place."""
        return tool

    def finish_prompt(self, prompt: str) -> str:
        """Remove from the rendered prompt any placeholder that `adapt_messages` put in."""
        return prompt
