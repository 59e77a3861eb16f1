"""Writes replies as Ollama does: one JSON object, or a stream of them, one to a line."""

import json
import time
from abc import abstractmethod
from collections.abc import Sequence
from datetime import UTC, datetime

from outrider.frontend.outputs import RequestOutput
from outrider.server.dialects.base import Json, Writer, described_logprob, new_id
from outrider.server.dialects.generation import Generation, Totals

_NANOSECONDS = 10**9


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat().replace("+00:00", "Z")


def heading(model: str) -> Json:
    return {"model": model, "created_at": timestamp(time.time())}


class OllamaWriter(Writer):
    framing = "lines"

    def __init__(self, generation: Generation, model: str | None) -> None:
        super().__init__(generation)
        self._name, self._started = model or generation.model_name, time.perf_counter()

    @abstractmethod
    def _content(self, output: RequestOutput) -> Json: ...

    def whole(self, replies: Sequence[RequestOutput], totals: Totals) -> Json:
        return self._event(replies[0]) | self._ending(replies[0], totals)

    def events(self, output: RequestOutput) -> list[Json]:
        """Send the last text apart from the ending, whose text some clients do not read."""
        event, totals = self._event(output), self.generation.totals
        if not (output.last and totals):
            return [event]
        return [event, self._event(_NOTHING) | self._ending(output, totals)]

    def keep_alive_events(self) -> list[Json]:
        return [self._event(_NOTHING)]

    def _event(self, output: RequestOutput) -> Json:
        event = heading(self._name) | self._content(output) | {"done": False}
        logprobs = [*map(described_logprob, output.logprobs)]
        return event | {"logprobs": logprobs} if logprobs else event

    def _ending(self, output: RequestOutput, totals: Totals) -> Json:
        assert output.ending
        stats, loading = output.ending.stats, self.generation.load_seconds
        durations = {
            "total_duration": loading + time.perf_counter() - self._started,
            "load_duration": loading,
            "prompt_eval_duration": stats.prefill_seconds,
            # Clients divide every token by this, though the first came with the prompt.
            "eval_duration": stats.completion_tokens / rate
            if (rate := stats.tokens_per_second)
            else 0,
        }
        return {
            "done": True,
            "done_reason": "length" if output.finish == "length" else "stop",
            **{name: max(round(seconds * _NANOSECONDS), 1) for name, seconds in durations.items()},
            "prompt_eval_count": totals.prompt_tokens,
            "eval_count": totals.completion_tokens,
            **totals.report(),
        }


class OllamaGenerateWriter(OllamaWriter):
    def __init__(self, generation: Generation, model: str | None, with_context: bool) -> None:
        super().__init__(generation, model)
        self._context = [*generation.engine_requests[0].prompt] if with_context else None

    def _content(self, output: RequestOutput) -> Json:
        if self._context is not None:
            self._context += output.token_ids
        return {"response": output.text_of("text")} | _thinking(output)

    def _ending(self, output: RequestOutput, totals: Totals) -> Json:
        ending = super()._ending(output, totals)
        return ending if self._context is None else ending | {"context": self._context}


class OllamaChatWriter(OllamaWriter):
    """Holds a tool call back until it is whole, since its arguments are sent as an object."""

    def __init__(self, generation: Generation, model: str | None) -> None:
        super().__init__(generation, model)
        self._open_call: list[str] = []  # Its name, and then the pieces of its arguments.
        self._calls_made = 0

    def _content(self, output: RequestOutput) -> Json:
        calls: list[Json] = []
        for kind, text in output.parts:
            if kind == "call":
                calls += self._close_call()
            if kind in ("call", "arguments"):
                self._open_call.append(text)
        if output.finish:
            calls += self._close_call()
        message = {"role": "assistant", "content": output.text_of("text")} | _thinking(output)
        return {"message": message | {"tool_calls": calls} if calls else message}

    def _close_call(self) -> list[Json]:
        if not self._open_call:
            return []
        (name, *pieces), self._open_call = self._open_call, []
        try:
            arguments = json.loads("".join(pieces))
        except ValueError:  # It was cut off, as `done_reason` will say.
            return []
        function = {"index": self._calls_made, "name": name, "arguments": arguments}
        self._calls_made += 1
        return [{"id": new_id("call_"), "function": function}]


_NOTHING = RequestOutput(0, 0, first=False, last=False)


def _thinking(output: RequestOutput) -> Json:
    return {"thinking": text} if (text := output.text_of("reasoning")) else {}
