"""OpenAI's `/v1/responses`, without its stored state: each request brings its whole input."""

from collections.abc import Sequence
from itertools import count
from typing import Any, Literal

from outrider.api.errors import RequestError
from outrider.api.results import TokenLogprob
from outrider.frontend.chat.conversation import Conversation, effort_arguments
from outrider.frontend.chat.messages import require_text
from outrider.frontend.outputs import RequestOutput
from outrider.frontend.requests import GenerateRequest
from outrider.server.dialects.base import Defaults, Json, described_logprob, first_given, new_id
from outrider.server.dialects.blocks import BlockWriter, ContentBlock
from outrider.server.dialects.body import ListOf, RequestModel
from outrider.server.dialects.generation import Generation, Totals
from outrider.server.dialects.sampling import Alternatives, SamplingBody, TokenLimit
from outrider.server.dialects.structure import Format, of_format
from outrider.server.dialects.tools import (
    Budget,
    FunctionDefinition,
    ToolMode,
    exactly,
    tool_settings,
)
from outrider.structured_output.source import Structure

_NEEDS_STATE = ("previous_response_id", "conversation", "prompt", "background")
_ID_PREFIXES = {"text": "msg_", "reasoning": "rs_", "call": "fc_"}
_EVENTS = {"text": "output_text", "reasoning": "reasoning_text", "call": "function_call_arguments"}


class ResponsesTool(FunctionDefinition):
    type: Literal["function"]


class AllowedResponsesTools(RequestModel):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: ListOf[ResponsesTool]


class TextSettings(RequestModel):
    format: Format | None = None


class ReasoningSettings(RequestModel):
    effort: str | None = None


class ResponsesBody(SamplingBody):
    """Answer a conversation, in the terms of OpenAI's Responses."""

    tolerated = _NEEDS_STATE

    input: str | ListOf[Json]
    instructions: str | None = None
    max_output_tokens: TokenLimit | None = None
    tools: ListOf[ResponsesTool] | None = None
    tool_choice: ToolMode | ResponsesTool | AllowedResponsesTools | None = None
    parallel_tool_calls: bool | None = None
    text: TextSettings | None = None
    reasoning: ReasoningSettings | None = None
    chat_template_kwargs: Json | None = None
    thinking_token_budget: Budget | None = None
    top_logprobs: Alternatives | None = None
    include: ListOf[str] | None = None
    metadata: dict[str, str] | None = None

    def to_request(self, defaults: Defaults) -> GenerateRequest:
        for name in _NEEDS_STATE:
            if (self.model_extra or {}).get(name):
                reason = "this server stores no responses, so send the whole input each time"
                raise RequestError(f"{name} is not supported: {reason}", name)
        system = [{"role": "system", "content": self.instructions}] if self.instructions else []
        given = self.input
        items = [{"role": "user", "content": given}] if isinstance(given, str) else given
        effort = self.reasoning.effort if self.reasoning else None
        conversation = Conversation(
            messages=system + _messages(items),
            tools=[tool.tool() for tool in self.tools or ()],
            template_arguments=effort_arguments(effort) | (self.chat_template_kwargs or {}),
            thinking_budget=self.thinking_token_budget,
            **self._choice_of_tools(),
        )
        self.max_tokens = first_given(self.max_output_tokens, self.max_tokens)
        included = "message.output_text.logprobs" in (self.include or ())
        logprobs = (self.top_logprobs or 0) if included or self.top_logprobs else None
        return self._request([conversation], defaults, logprobs=logprobs)

    def writer(self, generation: Generation) -> "ResponsesWriter":
        return ResponsesWriter(generation, self)

    def structures(self) -> list[tuple[str, Structure | None]]:
        return [*super().structures(), of_format("text", self.text.format if self.text else None)]

    def _choice_of_tools(self) -> dict[str, Any]:
        choice = self.tool_choice or "auto"
        if isinstance(choice, ResponsesTool):
            return exactly(choice.name)
        parallel = self.parallel_tool_calls is not False
        if isinstance(choice, str):
            return tool_settings(choice, parallel)
        return tool_settings(choice.mode, parallel, {tool.name for tool in choice.tools})


def _messages(items: Sequence[Json]) -> list[Json]:
    """Convert items to chat messages. The assistant's reasoning, text and calls make one."""
    messages: list[Json] = []

    def assistant(*unless_it_has: str) -> Json:
        last = messages[-1] if messages else {}
        if last.get("role") != "assistant" or any(key in last for key in unless_it_has):
            messages.append({"role": "assistant"})
        return messages[-1]

    for index, item in enumerate(items):
        for content in (item, item.get("content"), item.get("output")):
            require_text(content, f"input[{index}]")
        match {"type": "message"} | item:
            case {"type": "message", "role": "assistant", "content": content}:
                assistant("content", "tool_calls")["content"] = content
            case {"type": "message", "role": role, "content": content}:
                messages.append({"role": role, "content": content})
            case {"type": "reasoning"}:
                assistant("content", "tool_calls")["reasoning_content"] = _reasoning(item)
            case {"type": "function_call", "call_id": call_id, "name": name, "arguments": given}:
                call = {"id": call_id, "function": {"name": name, "arguments": given}}
                assistant().setdefault("tool_calls", []).append(call)
            case {"type": "function_call_output", "call_id": call_id, "output": output}:
                messages.append({"role": "tool", "tool_call_id": call_id, "content": output})
            case _:
                kinds = "message, reasoning, function_call or function_call_output"
                raise RequestError(f"input[{index}] must be a whole {kinds}", "input")
    return messages


def _reasoning(item: Json) -> str:
    parts = item.get("content") or item.get("summary")
    if not isinstance(parts, list):
        return ""
    texts = (part.get("text") for part in parts if isinstance(part, dict))
    return "\n".join(text for text in texts if isinstance(text, str))


class ResponsesWriter(BlockWriter):
    def __init__(self, generation: Generation, body: ResponsesBody) -> None:
        super().__init__(generation)
        self._numbers, params = count(), generation.request.params
        echoed = {"instructions", "max_output_tokens", "metadata", "tools", "tool_choice"}
        self._header = {
            "id": new_id("resp_"),
            "object": "response",
            "created_at": self.created,
            "model": self.model.config.name,
            "temperature": params.temperature,
            "top_p": params.top_p,
            "parallel_tool_calls": body.parallel_tool_calls is not False,
            "tools": [],
            "tool_choice": "auto",
            "store": False,
            "error": None,
            "incomplete_details": None,
        } | body.model_dump(include=echoed, exclude_none=True)

    def opening_events(self) -> list[Json]:
        response = self._header | {"status": "in_progress", "output": []}
        return [self._event(name, response=response) for name in ("created", "in_progress")]

    def failure_events(self, error: Json) -> list[Json]:
        details = {"code": "server_error", "message": error["error"]["message"]}
        response = self._header | {"status": "failed", "output": [], "error": details}
        return [self._event("failed", response=response)]

    def _opened(self, block: ContentBlock) -> list[Json]:
        item: Json = _item(block, "in_progress") | ({} if block.kind == "call" else {"content": []})
        events = [self._event("output_item.added", output_index=block.index, item=item)]
        if block.kind != "call":
            events.append(self._block_event(block, "content_part.added", part=_part(block)))
        return events

    def _extended(self, block: ContentBlock, text: str, logprobs: list[TokenLogprob]) -> list[Json]:
        more = {"logprobs": [*map(described_logprob, logprobs)]} if block.kind == "text" else {}
        return [self._block_event(block, f"{_EVENTS[block.kind]}.delta", delta=text, **more)]

    def _closed(self, block: ContentBlock) -> list[Json]:
        done, item = f"{_EVENTS[block.kind]}.done", _item(block)
        if block.kind == "call":
            events = [self._block_event(block, done, name=block.name, arguments=block.text)]
        else:
            [part] = item["content"]
            events = [
                self._block_event(block, done, text=block.text, logprobs=part.get("logprobs", [])),
                self._block_event(block, "content_part.done", part=part),
            ]
        return [*events, self._event("output_item.done", output_index=block.index, item=item)]

    def _last_events(self, output: RequestOutput, totals: Totals) -> list[Json]:
        response = self._finished(output, totals)
        return [self._event(response["status"], response=response)]

    def _finished(self, output: RequestOutput, totals: Totals) -> Json:
        outcome: Json = {"status": "completed"}
        if output.finish == "length":
            details = {"reason": "max_output_tokens"}
            outcome = {"status": "incomplete", "incomplete_details": details}
        said = {"output": [*map(_item, self.blocks)], "usage": _usage(totals)}
        return self._header | outcome | said | totals.report()

    def _block_event(self, block: ContentBlock, kind: str, **fields: Any) -> Json:
        place: Json = {"item_id": _ID_PREFIXES[block.kind] + block.id, "output_index": block.index}
        place |= {} if block.kind == "call" else {"content_index": 0}
        return self._event(kind, **place, **fields)

    def _event(self, kind: str, **fields: Any) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}


def _item(block: ContentBlock, status: str | None = None) -> Json:
    status = status or ("incomplete" if block.cut_off else "completed")
    item: Json = {"id": _ID_PREFIXES[block.kind] + block.id, "status": status}
    if block.kind == "call":
        call = {"call_id": f"call_{block.id}", "name": block.name, "arguments": block.text}
        return item | {"type": "function_call"} | call
    if block.kind == "reasoning":
        return item | {"type": "reasoning", "summary": [], "content": [_part(block)]}
    return item | {"type": "message", "role": "assistant", "content": [_part(block)]}


def _part(block: ContentBlock) -> Json:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    logprobs = [*map(described_logprob, block.logprobs)]
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": logprobs}


def _usage(totals: Totals) -> Json:
    return {
        "input_tokens": totals.prompt_tokens,
        "input_tokens_details": {"cached_tokens": totals.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": totals.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": totals.reasoning_tokens},
        "total_tokens": totals.prompt_tokens + totals.completion_tokens,
    }
