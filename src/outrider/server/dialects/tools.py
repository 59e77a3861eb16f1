"""What the chat dialects share in asking for tools and for reasoning."""

from typing import Annotated, Any

from pydantic import Field

from outrider.frontend.chat.conversation import Tool
from outrider.server.dialects.base import Json
from outrider.server.dialects.fields import RequestModel

Budget = Annotated[int, Field(ge=0)]


class FunctionDefinition(RequestModel):
    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None

    def tool(self) -> Tool:
        return Tool(self.name, self.description, self.parameters, self.strict)


def exactly(name: str) -> dict[str, Any]:
    """The settings of a `Conversation` that make it call this tool once."""
    return {"tool_choice": "required", "callable_names": {name}, "parallel_calls": False}
