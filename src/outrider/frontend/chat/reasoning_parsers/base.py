"""The interface of a reasoning parser, which has a part in the prompt and the grammar too."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, NamedTuple

from outrider.frontend.chat.lark_builder import LarkBuilder
from outrider.frontend.chat.reply_options import ReasoningState, ReplyOptions
from outrider.frontend.chat.scanner import Parsing, Scanner
from outrider.text.control_tokens import NO_CONTROL_TOKENS, ControlTokens


class Delimiters(NamedTuple):
    """The texts that open reasoning, close it, and cut it short when its budget is spent."""

    opening: str
    close: str
    interruption: str


class ReasoningParser(ABC):
    control_tokens: ControlTokens = NO_CONTROL_TOKENS

    def template_variables(self, given: Mapping[str, Any]) -> Mapping[str, Any]:
        """Translate a request's template arguments into those that the template reads."""
        return given

    def prompt_suffix(self, variables: Mapping[str, Any]) -> str:
        """Return the text to append to the template's generation prompt."""
        return ""

    @abstractmethod
    def initial_state(self, prompt: str, reply_so_far: str | None) -> ReasoningState:
        """Return where the prompt leaves off. `reply_so_far` is the message that it continues."""

    @abstractmethod
    def delimiters(self, options: ReplyOptions) -> Delimiters:
        """Return the delimiters of reasoning, with control tokens as their sentinels."""

    @abstractmethod
    def add_rules(self, grammar: LarkBuilder, options: ReplyOptions) -> None:
        """Add the rule `start`, which matches the whole reply."""

    @abstractmethod
    def parse(self, scanner: Scanner, options: ReplyOptions) -> Parsing[None]:
        """Emit the reply's reasoning and tool calls. What is left unread is answer text."""
