"""The messages and calls between the ingress and a replica."""

from collections.abc import AsyncGenerator, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from outrider.api.config import Config
from outrider.api.errors import EngineClosedError
from outrider.api.sampling_settings import Settings
from outrider.frontend.defaults import ModelRules
from outrider.speculation.drafters.interface import DrafterKind


class ReplicaLostError(EngineClosedError):
    """A replica failed through no fault of the request, so another may succeed."""


@dataclass(frozen=True, kw_only=True)
class ReplicaInfo:
    """Describes a replica to the ingress. Its replacement will not know the `session`.

    Its `config` has what the model's files add, such as an adapter or a system prompt.
    """

    session: str
    config: Config
    fingerprint: str
    context: int
    vocab_size: int
    cache_tokens: int
    defaults: Settings
    rules: ModelRules
    drafters: Mapping[str, DrafterKind]
    summary: list[str]
    tokenizer: bytes  # pickled


class Remote(Protocol):
    """Calls a `Replica`'s methods. It waits while there is none, and raises `ReplicaLostError`."""

    async def call(self, method: str, *arguments: object) -> Any: ...

    def stream(self, method: str, *arguments: object) -> AsyncGenerator[Any, None]: ...
