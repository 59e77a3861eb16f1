"""Makes the replicas one engine for the routes: it tracks their health, routes and replays."""

import asyncio
import contextlib
import logging
import pickle
import secrets
import sys
from collections import Counter
from collections.abc import AsyncGenerator, Callable, Collection, Sequence
from dataclasses import replace
from typing import Any

from prometheus_client import Metric

from outrider.api.config import Config
from outrider.api.errors import EngineClosedError
from outrider.api.params import with_changes
from outrider.cluster.client import ReplicaClient
from outrider.cluster.protocol import Remote, ReplicaInfo, ReplicaLostError
from outrider.cluster.replay import ReplayFilter
from outrider.cluster.routing import blocks_of, choose
from outrider.frontend.chat.format import chat_format_of
from outrider.frontend.frontend import Frontend, FrontendModel
from outrider.frontend.requests import GenerateRequest
from outrider.kv_cache.boundaries import Boundaries
from outrider.sequence.request import EngineOutput, EngineRequest
from outrider.server.dialects.base import Json
from outrider.server.dialects.generation import Generation
from outrider.server.engines import EngineClient
from outrider.server.metrics import family, render
from outrider.structured_output.source import GrammarSource

logger = logging.getLogger(__name__)

RETRY_SECONDS = 0.5
# If it is the request that kills replicas, it must not get to try them all.
MOST_REPLAYS = 2
# The limit for all replicas together, so that a larger fleet sends more tokens in each message.
_MESSAGES_PER_SECOND = 200
_DIFFERS = "A replica differs from the others (fingerprint %s, context %d), which limits failover"


class Fleet(EngineClient):
    """Sends requests to replicas. It has a `frontend` and a `summary` once one has answered."""

    def __init__(self, config: Config, remotes: Sequence[Remote]) -> None:
        self.max_running = len(remotes) * config.max_running_requests
        self.replicas: dict[int, ReplicaClient] = {}
        self.summary: list[str] = []
        self._config, self._remotes = config, remotes
        self._frontends: dict[tuple[str, int], Frontend] = {}
        self._building = asyncio.Lock()
        self._replays = Counter(resumed=0, failed=0)

    async def watch(self, on_ready: Callable[["Fleet"], None]) -> None:
        """Keep `replicas` up to date. Cancelling this ends all replies."""
        async with asyncio.TaskGroup() as watchers:
            for number in range(len(self._remotes)):
                watchers.create_task(self._watch(number, on_ready))

    def check_health(self) -> None:
        if not self.replicas:
            raise EngineClosedError("no replica is ready")

    async def generate(self, request: GenerateRequest) -> Generation:
        """Prepare the request for one fingerprint, which a reply names before its first token."""
        frontend = self.frontend
        requests, shape = await frontend.aprepare(request)
        if len(self._frontends) > 1:
            self.check_health()
            chosen = choose([*self.replicas.values()], _blocks(frontend, requests[0])).frontend
            if chosen is not frontend:
                frontend, (requests, shape) = chosen, await chosen.aprepare(request)
        grammar = None
        if requests[0].constraints:  # they cannot leave this process, so the replica makes its own
            param = request.structure_param
            grammar = await frontend.executor.run(request.body_bytes, shape.grammar, param)
        self.check_health()
        outputs = self._run([*map(_replayable, requests)], grammar, frontend, request.replica)
        return Generation(frontend, request, requests, shape, outputs)

    async def metrics(self) -> bytes:
        return await asyncio.to_thread(self._merged_metrics, await self._ask_all("metrics"))

    async def slots(self) -> list[Json]:
        each = self._config.max_running_requests
        answers = (await self._ask_all("slots")).items()
        return [slot | {"id": n * each + slot["id"]} for n, slots in answers for slot in slots]

    async def snapshots(self) -> dict[int, Json]:
        return await self._ask_all("snapshot")

    async def _run(
        self,
        requests: list[EngineRequest],
        grammar: GrammarSource | None,
        frontend: Frontend,
        replica: int | None,
    ) -> AsyncGenerator[list[EngineOutput], None]:
        replay, tried = ReplayFilter(requests), set[ReplicaClient]()
        blocks = _blocks(frontend, requests[0])
        try:
            while replay.unfinished:
                able = self._candidates(requests, frontend, tried)
                named = None if replica is None else self.replicas.get(replica)
                tried.add(client := choose([named] if named and named in able else able, blocks))
                client.take(blocks)
                replay.rewind()
                with contextlib.suppress(ReplicaLostError):
                    async with contextlib.aclosing(client.run(requests, grammar)) as batches:
                        async for outputs in batches:
                            yield replay.unsent(outputs)
                            if not replay.unfinished:  # its other choices had ended before
                                break
                    client.remember(_blocks(frontend, requests[0], replay.replies[0].tokens))
        except ReplicaLostError:
            self._replays["failed"] += 1
            raise
        self._replays["resumed"] += len(tried) > 1

    def _candidates(
        self, requests: list[EngineRequest], frontend: Frontend, tried: Collection[ReplicaClient]
    ) -> list[ReplicaClient]:
        if len(tried) > MOST_REPLAYS:
            raise ReplicaLostError(f"{len(tried)} replicas were lost during this reply")
        context, fingerprint = frontend.context, frontend.model.fingerprint
        # A shorter context would cut the reply off early.
        ends = (len(each.prompt) + (each.params.max_tokens or context) for each in requests)
        needed = min(max(ends), context)
        able = [
            client
            for client in self.replicas.values()
            if client.frontend.model.fingerprint == fingerprint
            and client.frontend.context >= needed
            and client not in tried
        ]
        if not able:
            raise ReplicaLostError("no replica that could make this same reply is left")
        # When a whole node is lost, its replicas are given up one by one.
        return [client for client in able if not client.is_overdue] or able

    def _merged_metrics(self, by_replica: dict[int, list[Metric]]) -> bytes:
        """Merge the replicas' metrics, which the label `engine` tells apart, as in vLLM."""
        merged: dict[str, Metric] = {}
        for number, families in by_replica.items():
            for each in families:
                empty = Metric(each.name, each.documentation, each.type)
                metric = merged.setdefault(each.name, empty)
                for name, labels, value, *_ in each.samples:
                    metric.add_sample(name, labels | {"engine": str(number)}, value)
        up = {number: number in by_replica for number in range(len(self._remotes))}
        own = (
            ("outrider_replica_up", "Whether the replica answered this scrape", up, "engine"),
            ("outrider_replays_total", "Requests whose replica was lost", self._replays, "outcome"),
        )
        model = self._config.name
        return render([*merged.values(), *(family(*row, model_name=model) for row in own)])

    async def _ask_all(self, method: str) -> dict[int, Any]:
        replicas = dict(sorted(self.replicas.items()))
        answers = await asyncio.gather(*(client.ask(method) for client in replicas.values()))
        return {n: answer for n, answer in zip(replicas, answers, strict=True) if answer}

    async def _watch(self, number: int, on_ready: Callable[["Fleet"], None]) -> None:
        while True:
            try:
                client = self.replicas[number] = await self._connect(self._remotes[number])
                self.frontend, self.summary = client.frontend, client.summary
                on_ready(self)
                await client.listen(len(self._remotes) / _MESSAGES_PER_SECOND)
            except ReplicaLostError as error:
                if lost := self.replicas.pop(number, None):
                    logger.warning("Lost replica %d, with %d replies: %s", number, lost.load, error)
                    lost.abandon(ReplicaLostError, str(error))
            finally:
                if stopped := self.replicas.pop(number, None):
                    stopped.abandon(EngineClosedError, "the server is shutting down")
            await asyncio.sleep(RETRY_SECONDS)

    async def _connect(self, remote: Remote) -> ReplicaClient:
        info: ReplicaInfo = await remote.call("connect")
        async with self._building:
            if (kind := (info.fingerprint, info.context)) not in self._frontends:
                if self._frontends:
                    logger.warning(_DIFFERS, *kind)
                frontend = await asyncio.to_thread(_frontend, info)
                if self._frontends:  # The adapters' default scales are the whole server's.
                    frontend.adapters = next(iter(self._frontends.values())).adapters
                self._frontends[kind] = frontend
        return ReplicaClient(remote, info, self._frontends[kind])


def _replayable(request: EngineRequest) -> EngineRequest:
    """Fix the seed, so that any replica makes the same reply, and leave the constraints behind."""
    params = request.params
    if params.seed is None:
        params = with_changes(params, seed=secrets.randbits(63))
    return replace(request, params=params, constraints=())


def _blocks(frontend: Frontend, request: EngineRequest, reply: Sequence[int] = ()) -> list[int]:
    tokens, tokenizer = [*request.prompt, *reply], frontend.model.tokenizer
    if not request.options.private_prompt:
        return blocks_of(tokens, request.params.cache_salt)
    # Only the boundaries that a longer text would have too, so that the next turn matches.
    boundaries = Boundaries(tokens, 0, sys.maxsize, tokenizer.message_ends, tokenizer.line_ends)
    return blocks_of(tokens, request.params.cache_salt, boundaries)


def _frontend(info: ReplicaInfo) -> Frontend:
    """Build a front end from what a replica sent, so that the ingress needs no model files."""
    tokenizer, config = pickle.loads(info.tokenizer), info.config
    card = FrontendModel(
        config=config,
        fingerprint=info.fingerprint,
        tokenizer=tokenizer,
        chat_format=chat_format_of(tokenizer, config.chat_template),
        defaults=info.defaults,
        rules=info.rules,
    )
    return Frontend(card, info.vocab_size, info.context, info.drafters)
