"""The base classes of a dialect: a body that becomes a request, and a writer of its replies."""

import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from outrider.api.results import TokenLogprob
from outrider.frontend.frontend import Frontend
from outrider.frontend.outputs import RequestOutput
from outrider.frontend.requests import GenerateRequest
from outrider.server.dialects.body import RequestModel
from outrider.server.dialects.foreign_fields import PROMPT_FIELDS, REPLY_FIELDS
from outrider.server.dialects.generation import Generation, Totals

Json = dict[str, Any]
# The sampling settings for requests that give none, as `api/sampling_settings.py` names them.
Defaults = Mapping[str, Any]


class Writer(ABC):
    """Writes one request's replies, whole or as the events of a stream."""

    names_events: ClassVar[bool] = False
    keep_alive: ClassVar[str] = ": keep-alive\n\n"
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

    def failure_events(self, error: Json) -> list[Json]:
        return [error]


class GenerationBody(RequestModel, ABC):
    """The body of a request that runs the model. A null field means the default."""

    foreign_fields = (*PROMPT_FIELDS, *REPLY_FIELDS)

    model: str | None = None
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

    @abstractmethod
    def writer(self, generation: Generation) -> Writer: ...


class QueryBody(RequestModel, ABC):
    """The body of a request that does not run the model, such as one to tokenize."""

    foreign_fields = PROMPT_FIELDS

    model: str | None = None

    @abstractmethod
    def answer(self, frontend: Frontend) -> Json:
        """Return the reply. This runs off the event loop."""


def new_id(prefix: str) -> str:
    return f"{prefix}{uuid.uuid4().hex}"


def first_given(*values: Any) -> Any:
    return next((value for value in values if value is not None), None)


def described_logprob(entry: TokenLogprob, with_ids: bool = False) -> Json:
    def one(each: TokenLogprob) -> Json:
        described = {"token": each.token, "logprob": each.logprob, "bytes": [*each.token_bytes]}
        return described | {"id": each.token_id} if with_ids else described

    return one(entry) | {"top_logprobs": [*map(one, entry.top)]}
