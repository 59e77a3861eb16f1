"""What the chat dialects share in asking for tools and for reasoning."""

from typing import Annotated, Any, Literal

from pydantic import Field

from outrider.frontend.chat.conversation import Tool
from outrider.server.dialects.base import Json
from outrider.server.dialects.body import RequestModel

Budget = Annotated[int, Field(ge=0)]
ToolMode = Literal["none", "auto", "required"]


class FunctionDefinition(RequestModel):
    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None

    def tool(self) -> Tool:
        return Tool(self.name, self.description, self.parameters, self.strict)


def tool_settings(mode: str, parallel: bool, names: set[str] | None = None) -> dict[str, Any]:
    """Return a `Conversation`'s settings for a `tool_choice`. `names` limits what is callable."""
    return {"tool_choice": mode, "parallel_calls": parallel, "callable_names": names}


def exactly(name: str) -> dict[str, Any]:
    """Return a `Conversation`'s settings that make the model call this tool once."""
    return tool_settings("required", False, {name})
