"""The bodies of Anthropic's routes, and the writer of their replies."""

import re
from typing import Annotated, Any, Literal

from pydantic import Field

from outrider.api.errors import RequestError
from outrider.api.results import TokenLogprob
from outrider.frontend.chat.conversation import MAX_TOOLS, Conversation
from outrider.frontend.frontend import Frontend
from outrider.frontend.outputs import RequestOutput
from outrider.frontend.requests import GenerateRequest
from outrider.server.dialects.anthropic.history import AnthropicTool, History, Turn, without_billing
from outrider.server.dialects.base import Defaults, Json, QueryBody, new_id
from outrider.server.dialects.blocks import BlockWriter, ContentBlock
from outrider.server.dialects.body import ListOf, RequestModel
from outrider.server.dialects.generation import Generation, Totals
from outrider.server.dialects.sampling import SamplingBody, TextPart
from outrider.server.dialects.structure import Format, of_format
from outrider.server.dialects.tools import Budget, exactly, tool_settings
from outrider.structured_output.source import Structure

_SESSION = re.compile(r',"session_id":"[\w-]*"')
_DELTAS = {
    "text": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}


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
    tools: Annotated[ListOf[AnthropicTool], Field(max_length=MAX_TOOLS)] | None = None
    tool_choice: ToolChoice | None = None
    thinking: ThinkingSettings | None = None
    output_config: OutputConfig | None = None
    chat_template_kwargs: Json | None = None

    def conversation(self) -> Conversation:
        given = self.system or ""
        texts = [given] if isinstance(given, str) else [part.text for part in given]
        system = "\n".join(filter(None, map(without_billing, texts)))
        history = History(self.tools or ())
        messages = [{"role": "system", "content": system}] if system else []
        messages += (message for turn in self.messages for message in history.messages(turn))
        last, thinking = messages[-1], self.thinking
        begun = last["role"] == "assistant" and not last.get("tool_calls")
        # Clients send these unasked, and each template knows other levels of effort.
        effort = self.output_config and self.output_config.effort
        optional: Json = {"reasoning_effort": effort} if effort else {}
        switch: Json = {}
        if thinking and thinking.type == "adaptive":  # It yields to the server's own setting.
            optional["enable_thinking"] = True
        elif thinking:
            switch["enable_thinking"] = thinking.type != "disabled"
        choice = self.tool_choice.settings() if self.tool_choice else {}
        if history.removed and not choice.get("callable_names"):
            choice["callable_names"] = {tool.name for tool in history.tools} - history.removed
        return Conversation(
            messages=messages,
            tools=history.tools,
            ending="continue" if begun else "reply",
            template_arguments=switch | (self.chat_template_kwargs or {}),
            optional_arguments=optional,
            thinking_budget=thinking.budget_tokens if thinking else None,
            **choice,
        )


class CountTokensBody(QueryBody, ConversationFields):
    """Count the tokens of a conversation's prompt."""

    def answer(self, frontend: Frontend) -> Json:
        return {"input_tokens": frontend.prompts.count(self.conversation())}


class MessagesBody(SamplingBody, ConversationFields):
    """Answer a conversation, in Anthropic's terms."""

    stop_sequences: ListOf[str] | None = None
    output_format: Format | None = None

    @property
    def end_user(self) -> list[str]:
        """Leave out Claude Code's session, or each new one would read the same prefix again."""
        return [_SESSION.sub("", name) for name in super().end_user]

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
    def __init__(self, generation: Generation) -> None:
        super().__init__(generation)
        self._header = {
            "id": new_id("msg_"),
            "type": "message",
            "role": "assistant",
            "model": self.generation.model_name,
        }

    def opening_events(self) -> list[Json]:
        usage = {"input_tokens": len(self.generation.engine_requests[0].prompt), "output_tokens": 0}
        empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
        return [{"type": "message_start", "message": self._header | empty}]

    def keep_alive_events(self) -> list[Json]:
        return [{"type": "ping"}]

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


def _content(block: ContentBlock) -> Json:
    if block.kind == "text":
        return {"type": "text", "text": block.text}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": ""}
    call = {"id": f"toolu_{block.id}", "name": block.name, "input": block.arguments}
    return {"type": "tool_use"} | call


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
