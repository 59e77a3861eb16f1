"""Turns the many kinds of tools in Responses into functions, which are all that a model knows."""

import json
import re
from collections.abc import Iterable
from dataclasses import replace
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Discriminator, Field, Tag

from outrider.api.errors import RequestError
from outrider.frontend.chat.conversation import MAX_TOOLS, Tool
from outrider.server.dialects.base import Json
from outrider.server.dialects.body import ListOf, RequestModel
from outrider.server.dialects.tools import FunctionDefinition, HostedTool, log_skipped
from outrider.structured_output.source import Structure

TOOL_SEARCH = "tool_search"
_INPUT = {"properties": {"input": {"type": "string"}}, "required": ["input"]}
_BEFORE_INPUT = re.compile(r'\s*\{\s*"input"\s*:\s*"')
_WHOLE_CHARACTERS = re.compile(r'(?:[^"\\]+|\\[^u]|\\u....)*')


class ResponsesFunction(FunctionDefinition):
    type: Literal["function"]


class InputFormat(RequestModel):
    type: Literal["text"]


class InputGrammar(RequestModel):
    type: Literal["grammar"]
    syntax: Literal["lark", "regex"]
    definition: str


class FreeformTool(RequestModel):
    """Takes text in place of JSON. To the model it is a function of one string, `input`."""

    type: Literal["custom"]
    name: str
    description: str | None = None
    format: InputGrammar | InputFormat | None = None

    def tool(self) -> Tool:
        if not isinstance(given := self.format, InputGrammar):
            return Tool(self.name, self.description, _INPUT)
        is_regex = given.syntax == "regex"
        rule = f"The input must match this {'regex' if is_regex else 'Lark grammar'}:"
        description = f"{self.description or ''}\n{rule}\n{given.definition}".strip()
        grammar = Structure("regex" if is_regex else "gbnf", given.definition)
        return Tool(self.name, description, _INPUT, text_grammar=grammar)


class ClientToolSearch(RequestModel):
    """Asks the client for more tools. Codex keeps most of its own behind this."""

    type: Literal["tool_search"]
    description: str | None = None
    parameters: Json | None = None

    def tool(self) -> Tool:
        return Tool(TOOL_SEARCH, self.description, self.parameters)


class ToolNamespace(RequestModel):
    type: Literal["namespace"]
    name: str
    description: str | None = None
    tools: ListOf[Annotated[ResponsesFunction | FreeformTool, Discriminator("type")]]


def _kind_of(tool: Any) -> str:
    fields = tool if isinstance(tool, dict) else getattr(tool, "__dict__", {})
    kind = fields.get("type", "function")
    if isinstance(tool, ClientToolSearch) or (kind, fields.get("execution")) == _CLIENT_SEARCH:
        return "Search"
    return kind.title() if kind in ("function", "custom", "namespace") else "Hosted"


_CLIENT_SEARCH = (TOOL_SEARCH, "client")
AnyTool = Annotated[
    Annotated[ResponsesFunction, Tag("Function")]
    | Annotated[FreeformTool, Tag("Custom")]
    | Annotated[ToolNamespace, Tag("Namespace")]
    | Annotated[ClientToolSearch, Tag("Search")]
    | Annotated[HostedTool, Tag("Hosted")],
    Discriminator(_kind_of),
]

Tools = Annotated[ListOf[AnyTool], Field(max_length=MAX_TOOLS)]


class Callee(NamedTuple):
    """Says how to report a call of a tool: as which `kind` of item, and under which names."""

    kind: Literal["function", "custom", "tool_search"]
    name: str
    namespace: str | None


class Toolbox:
    """Collects a request's `tools`, and the `callees` by the names that the model knows."""

    def __init__(self) -> None:
        self.tools: list[Tool] = []
        self.callees: dict[str, Callee] = {}

    def add(self, given: Iterable[AnyTool], deferred: bool = False) -> list[str]:
        """Add tools, and return the names that they get. A `deferred` one may be known already."""
        names, skipped = [], []
        for each in given:
            if isinstance(each, HostedTool):
                skipped.append(each.type)
                continue
            group = each if isinstance(each, ToolNamespace) else None
            members = each.tools if isinstance(each, ToolNamespace) else [each]
            for place, member in enumerate(members):
                tool, namespace = member.tool(), group.name if group else None
                names.append(name := qualified(tool.name, namespace))
                if deferred and name in self.callees:
                    continue
                if len(self.tools) == MAX_TOOLS:
                    raise RequestError(f"tools has more than the limit of {MAX_TOOLS}", "tools")
                # The namespace is described once, since every token of a prompt takes time.
                about = group.description if group and not place else None
                text = "\n".join(filter(None, (about, tool.description)))
                self.tools.append(replace(tool, name=name, description=text, deferred=deferred))
                self.callees[name] = Callee(member.type, tool.name, namespace)
        log_skipped(skipped)
        return names


def qualified(name: object, namespace: object) -> str:
    return f"{namespace}.{name}" if namespace else str(name)


class InputReader:
    """Takes a freeform tool's text out of the JSON arguments of its call, as those arrive."""

    def __init__(self) -> None:
        self._unread, self._begun = "", False

    def read(self, arguments: str) -> str:
        self._unread += arguments
        if not self._begun and (opening := _BEFORE_INPUT.match(self._unread)):
            self._unread, self._begun = self._unread[opening.end() :], True
        if not (self._begun and (found := _WHOLE_CHARACTERS.match(self._unread))):
            return ""
        self._unread = self._unread[found.end() :]
        return str(json.loads(f'"{found[0]}"', strict=False))
