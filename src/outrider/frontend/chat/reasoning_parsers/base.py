"""The interface of a reasoning parser, which has a part in the prompt and the grammar too."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from outrider.frontend.chat.answer import AnswerFormat
from outrider.frontend.chat.lark_builder import LarkBuilder
from outrider.frontend.chat.scanner import Parsing, Scanner
from outrider.text.marks import NO_MARKS, Marks

# Where a prompt leaves off. With "answering", it ends inside the text of the answer.
ReasoningState = Literal["never", "possible", "begun", "answering"]


class Delimiters(NamedTuple):
    """The texts that open reasoning, close it, and cut it short when its budget is spent."""

    opening: str
    close: str
    interruption: str


class ReasoningParser(ABC):
    marks: Marks = NO_MARKS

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
    def bounds(self, answer: AnswerFormat) -> Delimiters:
        """Return the delimiters of reasoning, with control tokens as their sentinels."""

    @abstractmethod
    def add_rules(self, grammar: LarkBuilder, state: ReasoningState, answer: AnswerFormat) -> None:
        """Add the rule `start`, which matches the whole reply."""

    @abstractmethod
    def parse(self, scanner: Scanner, state: ReasoningState, answer: AnswerFormat) -> Parsing[None]:
        """Emit the reply's reasoning and tool calls. What is left unread is answer text."""
