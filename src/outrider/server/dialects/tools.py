"""What the chat dialects share in asking for tools and for reasoning."""

import logging
from collections.abc import Collection
from functools import lru_cache
from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from outrider.api.suggestions import did_you_mean
from outrider.frontend.chat.conversation import Tool
from outrider.server.dialects.base import Json
from outrider.server.dialects.body import RequestModel

logger = logging.getLogger(__name__)

Budget = Annotated[int, Field(ge=0)]
ToolMode = Literal["none", "auto", "required"]


class FunctionDefinition(RequestModel):
    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None

    def tool(self) -> Tool:
        return Tool(self.name, self.description, self.parameters, self.strict)


class HostedTool(RequestModel):
    """A tool that OpenAI's or Anthropic's servers run or define, such as a web search."""

    type: str

    @field_validator("type")
    @classmethod
    def _is_no_slip(cls, kind: str) -> str:
        if is_a_slip(kind[:100], ("function", "custom", "namespace")):
            raise ValueError(f"{kind[:100]!r} is not a type of tool in this API")
        return kind


@lru_cache(256)
def is_a_slip(kind: str, known: tuple[str, ...]) -> bool:
    """Tell a mistake from a type that is only unknown here, and so is skipped."""
    return bool(did_you_mean(kind, known))


def log_skipped(kinds: Collection[str]) -> None:
    if kinds:
        _log_once(ascii(sorted({*kinds}))[1:-1][:200])


@lru_cache(256)
def _log_once(kinds: str) -> None:
    """Log a line, though not again for each turn of an agent."""
    logger.warning("Skipping tools that this server cannot run: %s", kinds)


def tool_settings(mode: str, parallel: bool, names: set[str] | None = None) -> dict[str, Any]:
    """Return a `Conversation`'s settings for a `tool_choice`. `names` limits what is callable."""
    return {"tool_choice": mode, "parallel_calls": parallel, "callable_names": names}


def exactly(name: str) -> dict[str, Any]:
    """Return a `Conversation`'s settings that make the model call this tool once."""
    return tool_settings("required", False, {name})
