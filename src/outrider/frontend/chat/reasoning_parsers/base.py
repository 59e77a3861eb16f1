"""What a framing provides: its part in the prompt, the grammar and the reading of a reply."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from outrider.frontend.chat.rules import Rules
from outrider.frontend.chat.scanner import Reading, Scanner
from outrider.text.marks import NO_MARKS, Marks

if TYPE_CHECKING:
    from outrider.frontend.chat.shape import ReplyShape

# Under "answering", the prompt has got as far as the answer's own text.
Reasoning = Literal["never", "possible", "begun", "answering"]


class Bounds(NamedTuple):
    """What reasoning begins and ends with, and what is said to cut it short. Marks are signs."""

    opening: str
    close: str
    interruption: str


class Framing(ABC):
    marks: Marks = NO_MARKS

    def variables(self, given: Mapping[str, Any]) -> Mapping[str, Any]:
        """The request's variables, in the template's terms."""
        return given

    def lead_in(self, variables: Mapping[str, Any]) -> str:
        """What follows the template's own request for a reply."""
        return ""

    @abstractmethod
    def reasoning(self, prompt: str, reply_so_far: str | None) -> Reasoning:
        """Where the prompt leaves off. There is a `reply_so_far` if it continues a message."""

    @abstractmethod
    def bounds(self, shape: "ReplyShape") -> Bounds: ...

    @abstractmethod
    def define(self, rules: Rules, shape: "ReplyShape") -> None:
        """Add the rule `start`."""

    @abstractmethod
    def read(self, scanner: Scanner, shape: "ReplyShape") -> Reading[None]: ...
