"""Runs any OpenAI-compatible server as a contender, and times it from its stream."""

import time
import uuid
from typing import Any

from outrider.api.params import SamplingParams, given_fields
from outrider.api.sampling_settings import Settings
from outrider.bench.cases import Case, CaseBatch
from outrider.bench.endpoint import Endpoint, RemoteServerError
from outrider.bench.runs import BenchRun, TimedReply, ask_together

_TRIAL_TEXT = "Count from one to ten."
_TRIAL_TOKENS = 4
# Strict servers refuse fields that they do not know, so these are sent only if something sets them.
_SENT_IF_SET = (
    *("max_tokens", "temperature", "seed", "stop", "top_p", "top_k", "min_p"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty"),
)
_TEXT_FIELDS = ("content", "reasoning_content", "reasoning")


class RemoteContender:
    def __init__(self, endpoint: Endpoint, model: str, params: SamplingParams) -> None:
        self.name = endpoint.url
        self._model = model
        self._endpoint = endpoint
        self._takes_cache_fields = True
        self._tried: set[bool] = set()
        self._sampling = _sendable(given_fields(params))

    def follow(self, defaults: Settings) -> None:
        """Ask for our model's sampling defaults too, so that both sides write the same replies."""
        self._sampling = _sendable(defaults) | self._sampling

    def try_out(self, chat: bool) -> None:
        """Send one short, untimed request to each route, to find faults and to wake the server."""
        if chat in self._tried:
            return
        self._tried.add(chat)
        trial = Case([{"role": "user", "content": _TRIAL_TEXT}] if chat else _TRIAL_TEXT, [])
        try:
            self._ask(trial, max_tokens=_TRIAL_TOKENS)
        except RemoteServerError as error:
            if error.status not in (400, 422):
                raise
            self._takes_cache_fields = False
            self._ask(trial, max_tokens=_TRIAL_TOKENS)

    def run(self, batch: CaseBatch) -> BenchRun:
        return BenchRun(ask_together(self._ask, batch))

    def _ask(self, case: Case, **overrides: int) -> TimedReply:
        route, body = self._request_for(case)
        pieces: list[str] = []
        first = last = 0.0
        tokens: int | None = None
        finished, prompt_tokens = False, len(case.tokens)
        started = time.perf_counter()
        for event in self._endpoint.events(route, body | overrides):
            now = time.perf_counter()
            match event:
                case {"choices": [dict(choice), *_]}:
                    if piece := _text_of(choice):
                        pieces.append(piece)
                        first, last = first or now, now
                    if choice.get("finish_reason"):
                        finished, last = True, now
            match event:
                case {"usage": {"completion_tokens": int(count)}}:
                    tokens = count
            match event:  # Its chat template may not be ours.
                case {"usage": {"prompt_tokens": int(count)}} if count > 0:
                    prompt_tokens = count
        if not finished:
            raise self._endpoint.failure("broke off its reply: the stream had no finish_reason")
        if tokens is None or (pieces and tokens < 1):
            raise self._endpoint.failure(
                "sent no usage, so its tokens cannot be counted; "
                "it must honour stream_options.include_usage"
            )
        rate = (tokens - 1) / (last - first) if len(pieces) > 1 and last > first else 0.0
        prefill_rate = prompt_tokens / (first - started) if rate else 0.0
        return TimedReply("".join(pieces), max(tokens, 1), last - started, rate, None, prefill_rate)

    def _request_for(self, case: Case) -> tuple[str, dict[str, Any]]:
        body = {"model": self._model, "stream": True, "stream_options": {"include_usage": True}}
        body |= self._sampling
        if self._takes_cache_fields:  # An earlier benchmark must not have warmed its caches.
            body |= {"cache_salt": uuid.uuid4().hex, "cache_prompt": False}
        if isinstance(case.content, str):
            return "completions", body | {"prompt": case.content}
        return "chat/completions", body | {"messages": case.content}


def served_model(endpoint: Endpoint, ours: str) -> str:
    """Return the only model that the server lists, or the one with the same name as ours."""
    names = []
    match endpoint.get("models"):
        case {"data": list(cards)}:
            names = [str(card["id"]) for card in cards if isinstance(card, dict) and "id" in card]
    if ours in names:
        return ours
    if len(names) != 1:
        listed = f"{len(names)} models ({', '.join(names[:3])})" if names else "no model"
        raise endpoint.failure(f"lists {listed}; name one with --against-model")
    return names[0]


def _sendable(settings: Settings) -> dict[str, Any]:
    return {name: settings[name] for name in _SENT_IF_SET if settings.get(name, ()) != ()}


def _text_of(choice: dict[str, Any]) -> str:
    """Return a streamed choice's text or its reasoning, since usage counts both."""
    delta = choice.get("delta")
    texts = map(delta.get, _TEXT_FIELDS) if isinstance(delta, dict) else [choice.get("text")]
    return next((text for text in texts if text and isinstance(text, str)), "")
