"""The body of a request for a response, with the stored responses that it refers to."""

import json
from collections.abc import Sequence
from functools import cache
from typing import Annotated, Any, Literal

from pydantic import Field, PrivateAttr

from outrider.api.errors import ContextLengthError, RequestError
from outrider.frontend.chat.content import medium_of
from outrider.frontend.chat.conversation import MAX_TOOLS, Conversation, effort_arguments
from outrider.frontend.frontend import Frontend
from outrider.frontend.requests import GenerateRequest
from outrider.server.dialects.base import Defaults, Json, QueryBody, first_given, new_id
from outrider.server.dialects.body import ListOf, RequestModel
from outrider.server.dialects.generation import Generation
from outrider.server.dialects.responses.items import messages_of
from outrider.server.dialects.responses.tools import Toolbox, Tools, qualified
from outrider.server.dialects.responses.writer import Envelope, ResponsesWriter, response_id_of
from outrider.server.dialects.sampling import Alternatives, SamplingBody, TokenLimit
from outrider.server.dialects.store import ResponseStore, StoredResponse
from outrider.server.dialects.structure import Format, of_format
from outrider.server.dialects.tools import Budget, ToolMode, exactly, tool_settings
from outrider.structured_output.source import Structure

MAX_RECALLED_BYTES = 16 << 20
_UNSUPPORTED = ("conversation", "prompt", "background")
_ECHOED = {"instructions", "max_output_tokens", "metadata", "tools", "tool_choice"}


class NamedTool(RequestModel):
    type: Literal["function", "custom"]
    name: str
    namespace: str | None = None

    @property
    def qualified_name(self) -> str:
        return qualified(self.name, self.namespace)


class AllowedResponsesTools(RequestModel):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: Annotated[ListOf[Json], Field(max_length=MAX_TOOLS)]


class TextSettings(RequestModel):
    format: Format | None = None


class ReasoningSettings(RequestModel):
    effort: str | None = None


class ResponsesInput(RequestModel):
    """Holds all that makes a response's prompt."""

    tolerated = _UNSUPPORTED

    input: str | ListOf[Json] | None = None
    instructions: str | None = None
    previous_response_id: str | None = None
    tools: Tools | None = None
    tool_choice: ToolMode | NamedTool | AllowedResponsesTools | None = None
    parallel_tool_calls: bool | None = None
    reasoning: ReasoningSettings | None = None
    chat_template_kwargs: Json | None = None
    thinking_token_budget: Budget | None = None

    _recalled: dict[str, StoredResponse] = PrivateAttr(default_factory=dict)
    _toolbox: Toolbox = PrivateAttr(default_factory=Toolbox)
    _items: list[Json] = PrivateAttr(default_factory=list)

    def recall(self, store: ResponseStore, key: int | None) -> int:
        if (previous := self.previous_response_id) and not store.get(key, previous):
            raise _not_stored("previous_response_id", previous, "previous_response_not_found")
        references = [*filter(None, map(_reference, self._given_items()))]
        for wanted in {*filter(None, [previous]), *map(response_id_of, references)}:
            if stored := store.get(key, wanted):
                self._recalled[wanted] = stored
        size = sum(len(stored.response) for stored in self._recalled.values())
        size += len(self._recalled[previous].input) if previous in self._recalled else 0
        if size > MAX_RECALLED_BYTES:
            limit = f"the limit of {MAX_RECALLED_BYTES >> 20} MiB"
            raise RequestError(f"the stored responses that it refers to are over {limit}", "input")
        return size

    def conversation(self) -> Conversation:
        for name in _UNSUPPORTED:
            if (self.model_extra or {}).get(name):
                advice = "send the whole input, or a previous_response_id"
                raise RequestError(f"{name} is not supported here; {advice}", name)
        system = [{"role": "system", "content": self.instructions}] if self.instructions else []
        self._items = self._whole_input()
        self._toolbox.add(self.tools or ())
        # Agents send an effort unasked, and each template knows other levels.
        effort = effort_arguments(self.reasoning.effort if self.reasoning else None)
        switch = {"enable_thinking": False} if effort.get("enable_thinking") is False else {}
        return Conversation(
            messages=system + messages_of(self._items, self._toolbox),
            tools=self._toolbox.tools,
            template_arguments=switch | (self.chat_template_kwargs or {}),
            optional_arguments=effort,
            thinking_budget=self.thinking_token_budget,
            **self._choice_of_tools(),
        )

    def _given_items(self) -> Sequence[Json]:
        if self.input is None and not self.previous_response_id:
            raise RequestError("input is required, unless there is a previous_response_id", "input")
        given = [] if self.input is None else self.input
        return [{"role": "user", "content": given}] if isinstance(given, str) else given

    def _whole_input(self) -> list[Json]:
        @cache
        def output_of(response_id: str) -> dict[str, Json]:
            stored = self._recalled.get(response_id)
            return {i["id"]: i for i in json.loads(stored.response)["output"]} if stored else {}

        items, referenced = list[Json](), set[str]()
        if (previous := self.previous_response_id) in self._recalled:
            items = [*json.loads(self._recalled[previous].input), *output_of(previous).values()]
        for item in self._given_items():
            if not (wanted := _reference(item)):
                items.append(item)
            elif wanted in referenced:  # Or a small body could stand for a huge conversation.
                raise RequestError("input refers to one stored item twice", "input")
            elif found := output_of(response_id_of(wanted)).get(wanted):
                referenced.add(wanted)
                items.append(found)
            else:
                raise _not_stored("input", wanted)
        return items

    def _choice_of_tools(self) -> dict[str, Any]:
        choice = self.tool_choice or "auto"
        if isinstance(choice, NamedTool):
            return exactly(choice.qualified_name)
        parallel = self.parallel_tool_calls is not False
        if isinstance(choice, str):
            return tool_settings(choice, parallel)
        names, callees = set[str](), self._toolbox.callees
        for each in choice.tools:  # The hosted ones among them are skipped.
            if (kind := each.get("type")) in ("function", "custom"):
                names.add(qualified(each.get("name"), each.get("namespace")))
            elif kind == "namespace":
                names |= {name for name, it in callees.items() if it.namespace == each.get("name")}
            else:
                names |= {name for name, it in callees.items() if it.kind == kind}
        return tool_settings(choice.mode, parallel, names)


class InputTokensBody(ResponsesInput, QueryBody):
    """Count the tokens of a response's prompt."""

    def answer(self, frontend: Frontend) -> Json:
        count = frontend.prompts.count(self.conversation())
        return {"object": "response.input_tokens", "input_tokens": count}


class ResponsesBody(ResponsesInput, SamplingBody):
    """Answer a conversation, in the terms of OpenAI's Responses.

    `recall`, `to_request` and `writer` are called in this order, and each prepares the next.
    """

    max_output_tokens: TokenLimit | None = None
    text: TextSettings | None = None
    top_logprobs: Alternatives | None = None
    include: ListOf[str] | None = None
    metadata: dict[str, str] | None = None
    store: bool | None = None

    _shelf: tuple[ResponseStore, int | None] = PrivateAttr()
    _stored_input: bytes = PrivateAttr()
    _echoed: Json = PrivateAttr()

    def recall(self, store: ResponseStore, key: int | None) -> int:
        self._shelf = store, key
        return super().recall(store, key)

    def to_request(self, defaults: Defaults) -> GenerateRequest:
        conversation = self.conversation()
        self.max_tokens = first_given(self.max_output_tokens, self.max_tokens)
        included = "message.output_text.logprobs" in (self.include or ())
        logprobs = (self.top_logprobs or 0) if included or self.top_logprobs else None
        request = self._request([conversation], defaults, logprobs=logprobs)
        # What grows with the body is done here, off the event loop.
        if self.store is not False:
            self._stored_input = json.dumps([*map(_listed, self._items)]).encode()
        self._echoed = self.model_dump(include=_ECHOED, exclude_none=True) | {
            "temperature": request.params.temperature,
            "top_p": request.params.top_p,
            "parallel_tool_calls": self.parallel_tool_calls is not False,
            "previous_response_id": self.previous_response_id,
            "store": self.store is not False,
        }
        return request

    def writer(self, generation: Generation) -> ResponsesWriter:
        envelope = Envelope(generation.model_name, self._echoed)
        return ResponsesWriter(generation, envelope, self._toolbox.callees, self._keep)

    def overflow_events(self, error: ContextLengthError, frontend: Frontend) -> list[Json]:
        """Report it in the stream, which is the only form that Codex knows for it."""
        envelope = Envelope(frontend.model.config.name, self._echoed)
        return [*envelope.opening_events(), envelope.failed(str(error), error.code)]

    def structures(self) -> list[tuple[str, Structure | None]]:
        return [*super().structures(), of_format("text", self.text.format if self.text else None)]

    def _keep(self, response: Json) -> None:
        if self.store is not False:
            store, key = self._shelf
            stored = StoredResponse(json.dumps(response).encode(), self._stored_input)
            store.put(key, response["id"], stored)


def _reference(item: Json) -> str | None:
    """Return the id that an item stands for, if it is only a reference. Its type is optional."""
    is_reference = item.get("type") == "item_reference" or (
        item.get("type") is None and "role" not in item
    )
    return item["id"] if is_reference and isinstance(item.get("id"), str) else None


def _listed(item: Json) -> Json:
    """Give an item the id, the type and the parts with which it is listed.

    Of an image or a file only the type is kept, since the model sees no more.
    """
    listed = {"type": "message"} | item | {"id": item.get("id") or new_id("item_")}
    if listed["type"] == "message" and isinstance(text := item.get("content"), str):
        side = "output" if item.get("role") == "assistant" else "input"
        listed["content"] = [{"type": f"{side}_text", "text": text}]
    for key in ("content", "output"):
        if isinstance(parts := listed.get(key), list):
            listed[key] = [{"type": kind} if (kind := medium_of(p)) else p for p in parts]
    return listed


def _not_stored(param: str, wanted: str, code: str | None = None) -> RequestError:
    reason = "responses are kept in memory, until the server restarts or needs the room"
    return RequestError(
        f"{param} names {wanted[:100]!r}, which is not found: {reason}", param, code
    )
