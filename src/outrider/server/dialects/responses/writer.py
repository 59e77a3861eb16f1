"""Writes a response, whole or as events."""

import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from itertools import count
from typing import Any

from outrider.api.results import TokenLogprob
from outrider.frontend.outputs import RequestOutput
from outrider.server.dialects.base import Json, described_logprob, described_progress, new_id
from outrider.server.dialects.blocks import BlockWriter, ContentBlock
from outrider.server.dialects.generation import Generation, Totals
from outrider.server.dialects.responses.tools import Callee, InputReader

# For each kind of item: the start of its id, and of the names of the events that carry its text.
_KINDS = {
    "text": ("msg", "output_text"),
    "reasoning": ("rs", "reasoning_text"),
    "function": ("fc", "function_call_arguments"),
    "custom": ("ctc", "custom_tool_call_input"),
    "tool_search": ("tsc", ""),
}
_ID_DIGITS = 32


def response_id_of(item_id: str) -> str:
    """Return the id of the response that wrote an item. An item's id begins with its digits."""
    return f"resp_{item_id.partition('_')[2][:_ID_DIGITS]}"


class Envelope:
    """Holds all of a response but its output, and numbers its events."""

    def __init__(self, model: str, echoed: Json) -> None:
        self.digits, self._numbers = new_id(""), count()
        self.header = {
            "id": f"resp_{self.digits}",
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "tools": [],
            "tool_choice": "auto",
            "status": "in_progress",
            "output": [],
            "error": None,
            "incomplete_details": None,
        }
        # Events that may be repeated many times leave out the request's own, which may be large.
        self.brief = self.header | {"parallel_tool_calls": echoed["parallel_tool_calls"]}
        self.header |= echoed

    def event(self, kind: str, **fields: Any) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}

    def opening_events(self) -> list[Json]:
        return [self.event(name, response=self.header) for name in ("created", "in_progress")]

    def failed(self, message: str, code: str | None = None) -> Json:
        error = {"code": code or "server_error", "message": message}
        return self.event("failed", response=self.header | {"status": "failed", "error": error})


class ResponsesWriter(BlockWriter):
    """Gives the finished response to `keep` before the client can learn of it."""

    def __init__(
        self,
        generation: Generation,
        envelope: Envelope,
        callees: Mapping[str, Callee],
        keep: Callable[[Json], None],
    ) -> None:
        super().__init__(generation)
        self._envelope, self._event = envelope, envelope.event
        self._callees, self._keep = callees, keep
        self._inputs = defaultdict[int, InputReader](InputReader)

    def opening_events(self) -> list[Json]:
        return self._envelope.opening_events()

    def keep_alive_events(self) -> list[Json]:
        """Repeat an event, since Codex does not count a comment as a sign of life."""
        if self.generation.totals:
            return []
        return [self._event("in_progress", response=self._envelope.brief)]

    def progress_events(self, output: RequestOutput) -> list[Json]:
        progress = described_progress(output)
        return [self._event("in_progress", response=self._envelope.brief, **progress)]

    def failure_events(self, error: Json) -> list[Json]:
        return [self._envelope.failed(error["error"]["message"])]

    def _opened(self, block: ContentBlock) -> list[Json]:
        item = self._item(block, "in_progress")
        if block.kind != "call":
            item["content"] = []
        events = [self._event("output_item.added", output_index=block.index, item=item)]
        if block.kind != "call":
            events.append(self._block_event(block, "content_part.added", part=_part(block)))
        return events

    def _extended(self, block: ContentBlock, text: str, logprobs: list[TokenLogprob]) -> list[Json]:
        kind = self._kind(block)
        more = {"logprobs": [*map(described_logprob, logprobs)]} if kind == "text" else {}
        delta = self._inputs[block.index].read(text) if kind == "custom" else text
        if not (delta and (name := _KINDS[kind][1])):
            return []
        return [self._block_event(block, f"{name}.delta", delta=delta, **more)]

    def _closed(self, block: ContentBlock) -> list[Json]:
        kind, item, events = self._kind(block), self._item(block), []
        done = f"{_KINDS[kind][1]}.done"
        if kind == "function":
            events = [self._block_event(block, done, name=item["name"], arguments=block.text)]
        elif kind == "custom":
            events = [self._block_event(block, done, input=item["input"])]
        elif block.kind != "call":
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
        said = {"output": [*map(self._item, self.blocks)], "usage": _usage(totals)}
        self._keep(response := self._envelope.header | outcome | said | totals.report())
        return response

    def _block_event(self, block: ContentBlock, kind: str, **fields: Any) -> Json:
        place: Json = {"item_id": self._item_id(block), "output_index": block.index}
        place |= {} if block.kind == "call" else {"content_index": 0}
        return self._event(kind, **place, **fields)

    def _kind(self, block: ContentBlock) -> str:
        return self._callee(block).kind if block.kind == "call" else block.kind

    def _callee(self, block: ContentBlock) -> Callee:
        return self._callees.get(block.name) or Callee("function", block.name, None)

    def _item_id(self, block: ContentBlock) -> str:
        return f"{_KINDS[self._kind(block)][0]}_{self._envelope.digits}{block.index}"

    def _item(self, block: ContentBlock, status: str | None = None) -> Json:
        status = status or ("incomplete" if block.cut_off else "completed")
        item: Json = {"id": self._item_id(block), "status": status}
        if block.kind == "reasoning":
            return item | {"type": "reasoning", "summary": [], "content": [_part(block)]}
        if block.kind == "text":
            return item | {"type": "message", "role": "assistant", "content": [_part(block)]}
        kind, name, namespace = self._callee(block)
        item["call_id"] = f"call_{block.id}"
        if kind == "tool_search":
            search = {"execution": "client", "arguments": block.arguments}
            return item | {"type": "tool_search_call"} | search
        item |= {"name": name} | ({"namespace": namespace} if namespace else {})
        if kind == "custom":
            return item | {"type": "custom_tool_call", "input": InputReader().read(block.text)}
        return item | {"type": "function_call", "arguments": block.text}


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
