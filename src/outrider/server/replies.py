"""The JSON of OpenAI's replies, with llama.cpp's `timings`."""

import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any, ClassVar

from outrider.core.results import PREDICTION, Chunk, Completion, DraftCount, Stats, TokenLogprob

Json = dict[str, Any]


class ReplyWriter(ABC):
    """Writes one reply, whole or as the events of a stream."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, model: str, fingerprint: str, include_usage: bool) -> None:
        self._include_usage = include_usage
        self._header = {
            "id": f"{self.id_prefix}-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": model,
            "system_fingerprint": fingerprint,
        }

    def whole(self, completion: Completion) -> Json:
        choice = self._choice(completion, self._whole_text(completion.text))
        closing = {"usage": _usage(completion.stats)} | _report(completion.stats)
        return self._header | {"object": self.whole_object, "choices": [choice]} | closing

    def opening_events(self) -> list[Json]:
        return []

    def events(self, chunk: Chunk) -> list[Json]:
        if not (chunk.text or chunk.logprobs or chunk.finish_reason):
            return []
        events = [self._event([self._choice(chunk, self._partial_text(chunk.text))])]
        if chunk.stats:
            if self._include_usage:
                events.append(self._event([]) | {"usage": _usage(chunk.stats)})
            events[-1] |= _report(chunk.stats)
        return events

    def _event(self, choices: list[Json]) -> Json:
        usage = {"usage": None} if self._include_usage else {}
        return self._header | {"object": self.chunk_object, "choices": choices} | usage

    def _choice(self, part: Chunk | Completion, text: Json) -> Json:
        logprobs = self._logprobs(part.logprobs) if part.logprobs else None
        return {"index": 0, **text, "logprobs": logprobs, "finish_reason": part.finish_reason}

    @abstractmethod
    def _whole_text(self, text: str) -> Json: ...

    @abstractmethod
    def _partial_text(self, text: str) -> Json: ...

    @abstractmethod
    def _logprobs(self, entries: Sequence[TokenLogprob]) -> Json: ...


class CompletionWriter(ReplyWriter):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"
    _text_offset = 0

    def _whole_text(self, text: str) -> Json:
        return {"text": text}

    def _partial_text(self, text: str) -> Json:
        return {"text": text}

    def _logprobs(self, entries: Sequence[TokenLogprob]) -> Json:
        offsets = []
        for entry in entries:
            offsets.append(self._text_offset)
            # In UTF-8, every byte but a continuation byte starts a character.
            self._text_offset += sum(byte & 0xC0 != 0x80 for byte in entry.token_bytes)
        return {
            "tokens": [entry.token for entry in entries],
            "token_logprobs": [entry.logprob for entry in entries],
            "top_logprobs": [
                {each.token: each.logprob for each in (*entry.top, entry)} for entry in entries
            ],
            "text_offset": offsets,
        }


class ChatWriter(ReplyWriter):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def opening_events(self) -> list[Json]:
        role = {"delta": {"role": "assistant", "content": ""}}
        return [self._event([self._choice(Chunk(text="", token_ids=(), logprobs=()), role)])]

    def _whole_text(self, text: str) -> Json:
        return {"message": {"role": "assistant", "content": text, "refusal": None}}

    def _partial_text(self, text: str) -> Json:
        return {"delta": {"content": text}}

    def _logprobs(self, entries: Sequence[TokenLogprob]) -> Json:
        def described(entry: TokenLogprob) -> Json:
            return {"token": entry.token, "logprob": entry.logprob, "bytes": [*entry.token_bytes]}

        content = [described(e) | {"top_logprobs": [*map(described, e.top)]} for e in entries]
        return {"content": content, "refusal": None}


def _usage(stats: Stats) -> Json:
    predicted = stats.speculation.by_drafter.get(PREDICTION, DraftCount(0, 0))
    return {
        "prompt_tokens": stats.prompt_tokens,
        "completion_tokens": stats.completion_tokens,
        "total_tokens": stats.prompt_tokens + stats.completion_tokens,
        "completion_tokens_details": {
            "accepted_prediction_tokens": predicted.accepted,
            "rejected_prediction_tokens": predicted.drafted - predicted.accepted,
        },
    }


def _report(stats: Stats) -> Json:
    return {"timings": _timings(stats), "speculation": asdict(stats.speculation)}


def _timings(stats: Stats) -> Json:
    rate = stats.tokens_per_second
    return {
        "cache_n": 0,
        "prompt_n": stats.prompt_tokens,
        "prompt_ms": 1000 * stats.prefill_seconds,
        "prompt_per_token_ms": 1000 * stats.prefill_seconds / stats.prompt_tokens,
        "prompt_per_second": stats.prompt_tokens / stats.prefill_seconds,
        "predicted_n": stats.completion_tokens,
        "predicted_ms": 1000 * stats.decode_seconds,
        "predicted_per_token_ms": 1000 / rate if rate else 0.0,
        "predicted_per_second": rate,
        "draft_n": stats.drafted_tokens,
        "draft_n_accepted": stats.accepted_tokens,
    }
