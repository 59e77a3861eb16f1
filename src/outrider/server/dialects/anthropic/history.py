"""Converts the turns and tools of Anthropic's messages to chat messages and functions."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import Discriminator, Field, Tag

from outrider.frontend.chat.content import reference_to, unseen
from outrider.frontend.chat.conversation import Tool
from outrider.server.dialects.base import Json
from outrider.server.dialects.body import ListOf, RequestModel
from outrider.server.dialects.tools import HostedTool, log_skipped

# Claude Code begins its system prompt with this line, which changes from request to request.
_BILLING_LINE = re.compile(r"^x-anthropic-billing-header:.*\n?", re.MULTILINE)
# The calls and results of tools that are skipped here, in a conversation that began elsewhere.
_OF_SERVER_TOOLS = re.compile(r"\w+_tool_(use|result|listing)")


def _type_of(value: Any) -> object:
    return value.get("type") if isinstance(value, dict) else getattr(value, "type", None)


class CustomTool(RequestModel):
    type: Literal["custom"] | None = None
    name: str
    description: str | None = None
    input_schema: Json
    strict: bool | None = None
    defer_loading: bool | None = None

    def tool(self) -> Tool:
        deferred = bool(self.defer_loading)
        return Tool(self.name, self.description, self.input_schema, self.strict, deferred=deferred)


AnthropicTool = Annotated[
    Annotated[CustomTool, Tag("Custom")] | Annotated[HostedTool, Tag("Hosted")],
    Discriminator(lambda tool: "Custom" if _type_of(tool) in (None, "custom") else "Hosted"),
]


class TextBlock(RequestModel):
    type: Literal["text"] = "text"
    text: str


class ThinkingBlock(RequestModel):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class ToolUseBlock(RequestModel):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Json


class ToolResultBlock(RequestModel):
    type: Literal["tool_result"]
    tool_use_id: str
    content: str | ListOf[Json] | None = None


class ChangedTool(RequestModel):
    name: str = ""
    definition: AnthropicTool | None = None


class ToolChangeBlock(RequestModel):
    type: Literal["tool_addition", "tool_removal"]
    tool: ChangedTool


class OtherBlock(RequestModel):
    """An image, a document, or a block that only Anthropic's servers write."""

    type: Annotated[
        str,
        Field(
            pattern=r"^(image|document|search_result|tool_reference|compaction|container_upload"
            rf"|fallback|{_OF_SERVER_TOOLS.pattern})$"
        ),
    ]


_BLOCK_TAGS: dict[object, str] = {
    "text": "Text",
    "tool_use": "Use",
    "tool_result": "Result",
    **dict.fromkeys(("thinking", "redacted_thinking"), "Thinking"),
    **dict.fromkeys(("tool_addition", "tool_removal"), "Change"),
}
InputBlock = Annotated[
    Annotated[TextBlock, Tag("Text")]
    | Annotated[ThinkingBlock, Tag("Thinking")]
    | Annotated[ToolUseBlock, Tag("Use")]
    | Annotated[ToolResultBlock, Tag("Result")]
    | Annotated[ToolChangeBlock, Tag("Change")]
    | Annotated[OtherBlock, Tag("Other")],
    Discriminator(lambda block: _BLOCK_TAGS.get(str(_type_of(block)), "Other")),
]


class Turn(RequestModel):
    role: Literal["user", "assistant", "system"]
    content: str | ListOf[InputBlock]


class History:
    """Converts turns in order, since they may add to the `tools`, and have some `removed`."""

    def __init__(self, given: Sequence[AnthropicTool]) -> None:
        self.tools = [each.tool() for each in given if isinstance(each, CustomTool)]
        self.removed: set[str] = set()
        log_skipped(skipped := [each.type for each in given if isinstance(each, HostedTool)])
        if any(kind.startswith("tool_search") for kind in skipped):  # Nothing else could find them.
            self.tools = [replace(tool, deferred=False) for tool in self.tools]
        self._names = {tool.name for tool in self.tools}

    def messages(self, turn: Turn) -> Iterator[Json]:
        blocks = [TextBlock(text=turn.content)] if isinstance(turn.content, str) else turn.content
        results = [block for block in blocks if isinstance(block, ToolResultBlock)]
        for result in results:
            given = result.content or ""
            content = given if isinstance(given, str) else [*self._parts(given)]
            yield {"role": "tool", "tool_call_id": result.tool_use_id, "content": content}
        if len(results) == len(blocks) and blocks:
            return
        thoughts = [block.thinking for block in blocks if isinstance(block, ThinkingBlock)]
        yield {
            "role": turn.role,
            "content": [part for block in blocks for part in self._shown(block, turn.role)],
            "reasoning_content": "\n".join(thoughts) or None,
            "tool_calls": [
                {"id": block.id, "function": {"name": block.name, "arguments": block.input}}
                for block in blocks
                if isinstance(block, ToolUseBlock)
            ],
        }

    def _shown(self, block: InputBlock, role: str) -> Iterable[object]:
        if isinstance(block, TextBlock):
            return [without_billing(block.text) if role == "system" else block.text]
        if isinstance(block, ToolChangeBlock):
            return self._changed(block)
        if isinstance(block, OtherBlock) and not _OF_SERVER_TOOLS.fullmatch(block.type):
            return self._parts([block.model_dump()])
        return []

    def _parts(self, parts: Iterable[Json]) -> Iterator[object]:
        for part in parts:
            match {"type": "text"} | part:
                case {"type": "tool_reference", "tool_name": str(name)}:
                    yield reference_to(name)
                case {"type": "search_result", "content": list(texts)}:
                    yield from (f"{part.get('title')} ({part.get('source')})", *texts)
                case {"type": "compaction", "content": str(summary)}:
                    yield summary
                case {"type": "document", "source": {"type": "text", "data": str(text)}}:
                    yield text
                case {"type": "text" | "image" | "document"}:
                    yield part
                case {"type": kind}:
                    yield unseen(str(kind))

    def _changed(self, block: ToolChangeBlock) -> list[object]:
        definition = block.tool.definition
        name = definition.name if isinstance(definition, CustomTool) else block.tool.name
        if isinstance(definition, CustomTool) and name not in self._names:
            self._names.add(name)
            self.tools.append(replace(definition.tool(), deferred=True))
        if name not in self._names:
            return []
        if block.type == "tool_removal":
            self.removed.add(name)
            return [f"You can no longer call {name}."]
        self.removed.discard(name)
        return [reference_to(name)]


def without_billing(text: str) -> str:
    return _BILLING_LINE.sub("", text)
