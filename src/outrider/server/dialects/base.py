"""The base classes of a dialect: a body that becomes a request, and a writer of its replies."""

import math
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Literal

from outrider.api.durations import seconds_of
from outrider.api.errors import ContextLengthError, RequestError, refuse
from outrider.api.results import TokenLogprob
from outrider.frontend.frontend import Frontend
from outrider.frontend.outputs import RequestOutput
from outrider.frontend.requests import GenerateRequest
from outrider.server.dialects.body import RequestModel
from outrider.server.dialects.foreign_fields import PROMPT_FIELDS, REPLY_FIELDS
from outrider.server.dialects.generation import Generation, Totals
from outrider.server.dialects.store import ResponseStore

Json = dict[str, Any]
# The sampling settings for requests that give none, as `api/sampling_settings.py` names them.
Defaults = Mapping[str, Any]
# Server-sent events, those with their type as a name, or one JSON object to a line.
Framing = Literal["events", "named", "lines"]


class Writer(ABC):
    """Writes one request's replies, whole or as the events of a stream."""

    framing: ClassVar[Framing] = "events"
    terminator: ClassVar[str] = ""

    def __init__(self, generation: Generation) -> None:
        self.generation = generation
        self.model = generation.frontend.model
        self.created = int(time.time())

    @abstractmethod
    def whole(self, replies: Sequence[RequestOutput], totals: Totals) -> Json | list[Json]: ...

    @abstractmethod
    def events(self, output: RequestOutput) -> list[Json]: ...

    def opening_events(self) -> list[Json]:
        return []

    def keep_alive_events(self) -> list[Json]:
        """Return what to send during a long wait. Without any event, a comment is sent."""
        return []

    def progress_events(self, output: RequestOutput) -> list[Json]:
        return []

    def failure_events(self, error: Json) -> list[Json]:
        return [error]


class RequestBody(RequestModel):
    model: str | None = None

    @property
    def keep_alive_seconds(self) -> float | None:
        """Read Ollama's `keep_alive`: how long the model stays loaded after this request."""
        if (given := getattr(self, "keep_alive", None)) is None:
            return None
        try:
            return seconds_of(given)
        except (TypeError, ValueError):
            refuse(
                "keep_alive", 'a number of seconds, or a duration like "5m"', given, RequestError
            )

    def recall(self, store: ResponseStore, key: int | None) -> int:
        """Take what the body refers to from the store, and return its size in bytes."""
        return 0


class GenerationBody(RequestBody, ABC):
    """The body of a request that runs the model. A null field means the default."""

    foreign_fields = (*PROMPT_FIELDS, *REPLY_FIELDS)

    stream: bool | None = None
    user: Any = None
    safety_identifier: Any = None
    metadata: Any = None

    @property
    def end_user(self) -> list[str]:
        """List every name by which the request identifies its end user."""
        in_metadata = self.metadata.get("user_id") if isinstance(self.metadata, dict) else None
        names = (self.user, self.safety_identifier, in_metadata)
        return sorted({str(name) for name in names if name not in (None, "")})

    @abstractmethod
    def to_request(self, defaults: Defaults) -> GenerateRequest: ...

    def request_for(self, frontend: Frontend) -> GenerateRequest:
        return self.to_request(frontend.model.defaults)

    @abstractmethod
    def writer(self, generation: Generation) -> Writer: ...

    def overflow_events(self, error: ContextLengthError, frontend: Frontend) -> list[Json]:
        """Return a stream that refuses a prompt for its length, if a status is not to do so."""
        return []


class QueryBody(RequestBody, ABC):
    """The body of a request that does not run the model, such as one to tokenize."""

    foreign_fields = PROMPT_FIELDS

    @abstractmethod
    def answer(self, frontend: Frontend) -> Json:
        """Return the reply. This runs off the event loop."""


def new_id(prefix: str) -> str:
    return f"{prefix}{secrets.token_hex(16)}"


def first_given(*values: Any) -> Any:
    return next((value for value in values if value is not None), None)


def described_logprob(entry: TokenLogprob, with_ids: bool = False, as_prob: bool = False) -> Json:
    """Describe a token and its alternatives. llama.cpp's `post_sampling_probs` are `as_prob`."""
    name = "prob" if as_prob else "logprob"

    def one(each: TokenLogprob) -> Json:
        value = math.exp(each.logprob) if as_prob else each.logprob
        described = {"token": each.token, name: value, "bytes": [*each.token_bytes]}
        return described | {"id": each.token_id} if with_ids else described

    return one(entry) | {f"top_{name}s": [*map(one, entry.top)]}


def described_progress(output: RequestOutput) -> Json:
    assert output.progress
    total, cached, processed, seconds = output.progress
    counts = {"total": total, "cache": cached, "processed": processed}
    return {"prompt_progress": counts | {"time_ms": round(1000 * seconds)}}
