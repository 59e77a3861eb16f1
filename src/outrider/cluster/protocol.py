"""What the ingress and a replica say to each other."""

import secrets
from collections.abc import AsyncGenerator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Protocol, Self

from outrider.api.errors import EngineClosedError
from outrider.api.sampling_settings import Settings
from outrider.engine.request import EngineRequest
from outrider.frontend.defaults import ModelRules
from outrider.frontend.origins import DrafterKind
from outrider.frontend.requests import Prepared
from outrider.structured_output.source import GrammarSource


class ReplicaLostError(EngineClosedError):
    """The fault is the replica's and not the request's, so another may do better."""


@dataclass(frozen=True, kw_only=True)
class Greeting:
    """Only this replica knows the `session`, and not its replacement. `tokenizer` is pickled."""

    session: str
    fingerprint: str
    context: int
    vocab_size: int
    cache_tokens: int
    defaults: Settings
    rules: ModelRules
    drafters: Mapping[str, DrafterKind]
    summary: list[str]
    tokenizer: bytes


@dataclass(frozen=True)
class Order:
    """All that decides a call's replies, down to the seeds."""

    jobs: list[EngineRequest]
    grammar: GrammarSource | None

    @classmethod
    def of(cls, prepared: Prepared) -> Self:
        jobs = [replace(_seeded(job), constraints=()) for job in prepared.jobs]
        return cls(jobs, prepared.grammar)


class Remote(Protocol):
    """Calls a `Replica`'s methods. It waits while there is none, and raises `ReplicaLostError`."""

    async def call(self, method: str, *arguments: object) -> Any: ...

    def stream(self, method: str, *arguments: object) -> AsyncGenerator[Any, None]: ...


def _seeded(job: EngineRequest) -> EngineRequest:
    if job.params.seed is not None:
        return job
    return replace(job, params=replace(job.params, seed=secrets.randbits(63)))
