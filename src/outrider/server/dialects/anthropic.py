"""Anthropic's `/v1/messages` and `/v1/messages/count_tokens`."""

import json
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from outrider.api.errors import RequestError
from outrider.api.results import TokenLogprob
from outrider.frontend.chat.conversation import Conversation, Tool
from outrider.frontend.chat.messages import require_text
from outrider.frontend.frontend import Frontend
from outrider.frontend.outputs import RequestOutput
from outrider.frontend.requests import GenerateRequest
from outrider.server.dialects.base import Defaults, Json, QueryBody, new_id
from outrider.server.dialects.blocks import BlockWriter, ContentBlock
from outrider.server.dialects.body import ListOf, RequestModel
from outrider.server.dialects.generation import Generation, Totals
from outrider.server.dialects.sampling import SamplingBody, TextPart
from outrider.server.dialects.structure import Format, of_format
from outrider.server.dialects.tools import Budget, exactly, tool_settings
from outrider.structured_output.source import Structure

_DELTAS = {
    "text": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}


class TextBlock(RequestModel):
    type: Literal["text"]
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
    content: str | ListOf[TextPart] | None = None


InputBlock = Annotated[
    TextBlock | ThinkingBlock | ToolUseBlock | ToolResultBlock, Field(discriminator="type")
]


class Turn(RequestModel):
    role: Literal["user", "assistant", "system"]
    content: str | ListOf[InputBlock]

    @field_validator("content", mode="before")
    @classmethod
    def _only_text(cls, content: object) -> object:
        require_text(content, "it")
        for block in content if isinstance(content, list) else ():
            require_text(block.get("content") if isinstance(block, dict) else None, "it")
        return content

    def messages(self) -> Iterator[Json]:
        blocks = self.content
        if isinstance(blocks, str):
            yield {"role": self.role, "content": blocks}
            return
        results = [block for block in blocks if isinstance(block, ToolResultBlock)]
        for result in results:
            text = _joined(result.content or "")
            yield {"role": "tool", "tool_call_id": result.tool_use_id, "content": text}
        if len(results) < len(blocks) or not blocks:
            thoughts = [block.thinking for block in blocks if isinstance(block, ThinkingBlock)]
            yield {
                "role": self.role,
                "content": [block.text for block in blocks if isinstance(block, TextBlock)],
                "reasoning_content": "\n".join(thoughts) or None,
                "tool_calls": [
                    {"id": block.id, "function": {"name": block.name, "arguments": block.input}}
                    for block in blocks
                    if isinstance(block, ToolUseBlock)
                ],
            }


class CustomTool(RequestModel):
    type: Literal["custom"] | None = None
    name: str
    description: str | None = None
    input_schema: Json
    strict: bool | None = None


class ToolChoice(RequestModel):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None

    def settings(self) -> dict[str, Any]:
        if self.type == "tool":
            if not self.name:
                raise RequestError("tool_choice of type tool needs a name", "tool_choice")
            return exactly(self.name)
        choice = "required" if self.type == "any" else self.type
        return tool_settings(choice, not self.disable_parallel_tool_use)


class ThinkingSettings(RequestModel):
    type: str
    budget_tokens: Budget | None = None


class OutputConfig(RequestModel):
    format: Format | None = None
    effort: str | None = None


class ConversationFields(RequestModel):
    messages: Annotated[ListOf[Turn], Field(min_length=1)]
    system: str | ListOf[TextPart] | None = None
    tools: ListOf[CustomTool] | None = None
    tool_choice: ToolChoice | None = None
    thinking: ThinkingSettings | None = None
    output_config: OutputConfig | None = None
    chat_template_kwargs: Json | None = None

    def conversation(self) -> Conversation:
        messages = [{"role": "system", "content": _joined(self.system)}] if self.system else []
        messages += (message for turn in self.messages for message in turn.messages())
        last, thinking = messages[-1], self.thinking
        begun = last["role"] == "assistant" and not last.get("tool_calls")
        switches: Json = {"enable_thinking": thinking.type != "disabled"} if thinking else {}
        # Clients send it unasked, and each template knows other levels.
        effort = self.output_config and self.output_config.effort
        return Conversation(
            messages=messages,
            tools=[Tool(t.name, t.description, t.input_schema, t.strict) for t in self.tools or ()],
            ending="continue" if begun else "reply",
            template_arguments=switches | (self.chat_template_kwargs or {}),
            optional_arguments={"reasoning_effort": effort} if effort else {},
            thinking_budget=thinking.budget_tokens if thinking else None,
            **(self.tool_choice.settings() if self.tool_choice else {}),
        )


class CountTokensBody(QueryBody, ConversationFields):
    """Count the tokens of a conversation's prompt."""

    def answer(self, frontend: Frontend) -> Json:
        pieces, _ = frontend.prompts.render(self.conversation())
        return {"input_tokens": len(frontend.model.tokenizer.encode_chat_pieces(pieces, False))}


class MessagesBody(SamplingBody, ConversationFields):
    """Answer a conversation, in Anthropic's terms."""

    stop_sequences: ListOf[str] | None = None
    output_format: Format | None = None

    def to_request(self, defaults: Defaults) -> GenerateRequest:
        others = [self.stop] if isinstance(self.stop, str) else self.stop
        self.stop = [*(self.stop_sequences or ()), *(others or ())]
        return self._request([self.conversation()], defaults)

    def writer(self, generation: Generation) -> "MessagesWriter":
        return MessagesWriter(generation)

    def structures(self) -> list[tuple[str, Structure | None]]:
        asked = (self.output_config and self.output_config.format) or self.output_format
        return [*super().structures(), of_format("output_config", asked)]


class MessagesWriter(BlockWriter):
    keep_alive = 'event: ping\ndata: {"type":"ping"}\n\n'

    def __init__(self, generation: Generation) -> None:
        super().__init__(generation)
        self._header = {
            "id": new_id("msg_"),
            "type": "message",
            "role": "assistant",
            "model": self.model.config.name,
        }

    def opening_events(self) -> list[Json]:
        usage = {"input_tokens": len(self.generation.engine_requests[0].prompt), "output_tokens": 0}
        empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
        return [{"type": "message_start", "message": self._header | empty}]

    def _opened(self, block: ContentBlock) -> list[Json]:
        content = _content(block)
        return [{"type": "content_block_start", "index": block.index, "content_block": content}]

    def _extended(self, block: ContentBlock, text: str, logprobs: list[TokenLogprob]) -> list[Json]:
        kind, key = _DELTAS[block.kind]
        delta = {"type": kind, key: text}
        return [{"type": "content_block_delta", "index": block.index, "delta": delta}]

    def _closed(self, block: ContentBlock) -> list[Json]:
        return [{"type": "content_block_stop", "index": block.index}]

    def _last_events(self, output: RequestOutput, totals: Totals) -> list[Json]:
        delta = {"type": "message_delta", "delta": _stop(output), "usage": _usage(totals)}
        return [delta | totals.report(), {"type": "message_stop"}]

    def _finished(self, output: RequestOutput, totals: Totals) -> Json:
        said = {"content": [*map(_content, self.blocks)], "usage": _usage(totals)}
        return self._header | said | _stop(output) | totals.report()


def _joined(text: str | list[TextPart]) -> str:
    return text if isinstance(text, str) else "\n".join(part.text for part in text)


def _content(block: ContentBlock) -> Json:
    if block.kind == "text":
        return {"type": "text", "text": block.text}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": ""}
    try:
        arguments = json.loads(block.text)
    except (ValueError, RecursionError):  # it has only begun, or was cut off
        arguments = {}
    return {"type": "tool_use", "id": f"toolu_{block.id}", "name": block.name, "input": arguments}


def _stop(output: RequestOutput) -> Json:
    sequence = output.ending.stop_string if output.ending and output.finish == "stop" else None
    reasons = {"length": "max_tokens", "tool_calls": "tool_use"}
    reason = reasons.get(str(output.finish), "stop_sequence" if sequence else "end_turn")
    return {"stop_reason": reason, "stop_sequence": sequence}


def _usage(totals: Totals) -> Json:
    """Count tokens as Anthropic does, with the cached ones apart from the input tokens."""
    return {
        "input_tokens": totals.prompt_tokens - totals.cached_tokens,
        "cache_read_input_tokens": totals.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": totals.completion_tokens,
    }
