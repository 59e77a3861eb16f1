"""The replicas as one source of replies: it knows who is alive, routes, and replays."""

import asyncio
import contextlib
import logging
import pickle
import sys
from collections import Counter
from collections.abc import AsyncGenerator, Callable, Collection, Sequence
from typing import Any

from outrider.api.config import Config
from outrider.api.errors import EngineClosedError
from outrider.cluster.member import Member
from outrider.cluster.metrics import merged_metrics
from outrider.cluster.protocol import Greeting, Order, Remote, ReplicaLostError
from outrider.cluster.replay import Transcript
from outrider.cluster.routing import blocks_of, choose
from outrider.engine.request import EngineOutput, EngineRequest
from outrider.frontend.frontend import Frontend, ModelCard
from outrider.frontend.requests import GenerateRequest
from outrider.kv_cache.boundaries import Boundaries
from outrider.loading.loader import chat_format_of
from outrider.server.dialects.base import Json
from outrider.server.engines import Engines
from outrider.server.generation import Generation

logger = logging.getLogger(__name__)

RETRY_SECONDS = 0.5
# If it is the request that kills replicas, it must not get to try them all.
MOST_REPLAYS = 2
# From all replicas together. A larger fleet sends more tokens in each, and spares the ingress.
_MESSAGES_PER_SECOND = 200


class Fleet(Engines):
    """It has a `frontend` and a `summary` once the first replica has answered."""

    def __init__(self, config: Config, remotes: Sequence[Remote]) -> None:
        self.places = len(remotes) * config.max_running_requests
        self.members: dict[int, Member] = {}
        self.summary: list[str] = []
        self._config, self._remotes = config, remotes
        self._frontends: dict[tuple[str, int], Frontend] = {}
        self._building = asyncio.Lock()
        self._replays = Counter(resumed=0, failed=0)

    async def watch(self, on_ready: Callable[["Fleet"], None]) -> None:
        """Keeps `members` true. Cancelling it ends all replies."""
        async with asyncio.TaskGroup() as watchers:
            for number in range(len(self._remotes)):
                watchers.create_task(self._watch(number, on_ready))

    def require_alive(self) -> None:
        if not self.members:
            raise EngineClosedError("no replica is ready")

    async def generation(self, call: GenerateRequest) -> Generation:
        """A reply names its fingerprint before its first token, so that much is settled here."""
        frontend = self.frontend
        prepared = await frontend.prepare(call)
        if len(self._frontends) > 1:
            self.require_alive()
            chosen = choose([*self.members.values()], _blocks(frontend, prepared.jobs[0])).frontend
            if chosen is not frontend:
                frontend, prepared = chosen, await chosen.prepare(call)
        order = Order.of(prepared)
        self.require_alive()
        return Generation(frontend, call, prepared, self._run(order, frontend, call.replica))

    async def metrics(self) -> bytes:
        pages, replicas = await self._ask_all("metrics"), len(self._remotes)
        return merged_metrics(pages, self._config.name, replicas, self._replays)

    async def slots(self) -> list[Json]:
        each = self._config.max_running_requests
        answers = (await self._ask_all("slots")).items()
        return [slot | {"id": n * each + slot["id"]} for n, slots in answers for slot in slots]

    async def snapshots(self) -> dict[int, Json]:
        return await self._ask_all("snapshot")

    async def _run(
        self, order: Order, frontend: Frontend, replica: int | None
    ) -> AsyncGenerator[list[EngineOutput], None]:
        transcript, tried = Transcript(order.jobs), set[Member]()
        blocks = _blocks(frontend, order.jobs[0])
        try:
            while transcript.unfinished:
                able = self._able(order, frontend, tried)
                wanted = [each for n, each in self.members.items() if n == replica and each in able]
                tried.add(member := choose(wanted or able, blocks))
                member.take(blocks)
                transcript.rewind()
                with contextlib.suppress(ReplicaLostError):
                    async with contextlib.aclosing(member.run(order)) as batches:
                        async for updates in batches:
                            yield transcript.news(updates)
                            if not transcript.unfinished:  # its other choices had ended before
                                break
                    member.remember(_blocks(frontend, order.jobs[0], transcript.replies[0].tokens))
        except ReplicaLostError:
            self._replays["failed"] += 1
            raise
        self._replays["resumed"] += len(tried) > 1

    def _able(self, order: Order, frontend: Frontend, tried: Collection[Member]) -> list[Member]:
        if len(tried) > MOST_REPLAYS:
            raise ReplicaLostError(f"{len(tried)} replicas were lost during this reply")
        # A shorter context would cut the reply off early.
        ends = (len(job.prompt) + (job.params.max_tokens or frontend.context) for job in order.jobs)
        needed, fingerprint = min(max(ends), frontend.context), frontend.model.fingerprint
        able = [
            member
            for member in self.members.values()
            if member.frontend.model.fingerprint == fingerprint
            and member.frontend.context >= needed
            and member not in tried
        ]
        if not able:
            raise ReplicaLostError("no replica that could make this same reply is left")
        # When a whole node is lost, its replicas are given up one by one.
        return [member for member in able if not member.is_overdue] or able

    async def _ask_all(self, method: str) -> dict[int, Any]:
        members = dict(sorted(self.members.items()))
        answers = await asyncio.gather(*(member.ask(method) for member in members.values()))
        return {n: answer for n, answer in zip(members, answers, strict=True) if answer}

    async def _watch(self, number: int, on_ready: Callable[["Fleet"], None]) -> None:
        while True:
            try:
                member = self.members[number] = await self._meet(self._remotes[number])
                self.frontend, self.summary = member.frontend, member.summary
                on_ready(self)
                await member.listen(len(self._remotes) / _MESSAGES_PER_SECOND)
            except ReplicaLostError as error:
                if lost := self.members.pop(number, None):
                    logger.warning("Replica %d is lost (%d replies): %s", number, lost.load, error)
                    lost.abandon(ReplicaLostError, str(error))
            finally:
                if stopped := self.members.pop(number, None):
                    stopped.abandon(EngineClosedError, "the server is shutting down")
            await asyncio.sleep(RETRY_SECONDS)

    async def _meet(self, remote: Remote) -> Member:
        greeting: Greeting = await remote.call("greet")
        async with self._building:
            if (kind := (greeting.fingerprint, greeting.context)) not in self._frontends:
                if self._frontends:
                    logger.warning("Not every reply can move to the new %s, of %d tokens", *kind)
                self._frontends[kind] = await asyncio.to_thread(_frontend, self._config, greeting)
        return Member(remote, greeting, self._frontends[kind])


def _blocks(frontend: Frontend, job: EngineRequest, reply: Sequence[int] = ()) -> list[int]:
    tokens, tokenizer = [*job.prompt, *reply], frontend.model.tokenizer
    if not job.options.private_prompt:
        return blocks_of(tokens, job.params.cache_salt)
    # Only the boundaries that a longer text would have too, so that the next turn matches.
    boundaries = Boundaries(tokens, 0, sys.maxsize, tokenizer.message_ends, tokenizer.line_ends)
    return blocks_of(tokens, job.params.cache_salt, boundaries)


def _frontend(config: Config, greeting: Greeting) -> Frontend:
    """From a replica's word, so that the ingress needs none of the model's files."""
    tokenizer = pickle.loads(greeting.tokenizer)
    card = ModelCard(
        config=config,
        fingerprint=greeting.fingerprint,
        tokenizer=tokenizer,
        chat_format=chat_format_of(config, tokenizer),
        defaults=greeting.defaults,
        rules=greeting.rules,
    )
    return Frontend(card, greeting.vocab_size, greeting.context, greeting.drafters)
