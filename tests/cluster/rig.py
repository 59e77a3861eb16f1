"""Replicas for tests: in this process, where they die on cue, or on a real Ray cluster."""

import asyncio
import contextlib
import math
import pickle
from collections import Counter

import httpx
from prometheus_client.parser import text_string_to_metric_families

from outrider.cluster.fleet import Fleet
from outrider.cluster.protocol import ReplicaLostError
from outrider.cluster.replica import Replica
from tests.support.running import listening, wait_until

ENDLESS = {"prompt": "the", "n_predict": -1, "ignore_eos": True}


class FakeRemote:
    """`doom` is shared: each number in it lets one run pass that many outputs, and then fail."""

    def __init__(self, service, doom):
        self.service, self.replica, self.doom = service, Replica(service), doom
        self.runs, self.silent, self._left = [], False, {}

    async def call(self, method, *arguments):
        if method == "run":
            self.runs.append(arguments[2])
            self._left[arguments[1]] = self.doom.pop(0) if self.doom else math.inf
        await self._while_silent()
        return _carried(await getattr(self.replica, method)(*_carried(arguments)))

    async def stream(self, method, *arguments):
        async for message in self.replica.feed(*arguments):
            await self._while_silent()
            pending = [
                (request_id, event)
                for request_id, events in pickle.loads(message)
                for event in events
            ]
            yield pickle.dumps(
                [(request_id, self._fate(request_id, event)) for request_id, event in pending]
            )

    def _fate(self, request_id, event):
        self._left[request_id] -= 1
        left = self._left[request_id]
        return [event] if left >= 0 else [ReplicaLostError("killed")] if left == -1 else []

    async def _while_silent(self):
        while self.silent:
            await asyncio.sleep(0.01)


def _carried(message):
    return pickle.loads(pickle.dumps(message))


@contextlib.contextmanager
def fleet_of(services, **settings):
    """An HTTP client of an ingress, which also has its `fleet`, `remotes` and `doom`."""
    with (
        listening(None, **settings) as server,
        httpx.Client(base_url=server.url, timeout=60) as http,
    ):
        http.doom = []
        http.remotes = [FakeRemote(service, http.doom) for service in services]
        http.fleet = Fleet(services[0].model.config, http.remotes)
        http.watching = asyncio.run_coroutine_threadsafe(
            http.fleet.watch(server.state.open), server.loop
        )
        wait_until(lambda: len(http.fleet.replicas) == len(services))
        yield http


def metric(http, name, by="engine"):
    families = text_string_to_metric_families(http.get("/metrics").text)
    sums = Counter()
    for sample in (sample for family in families for sample in family.samples):
        if sample.name == name:
            sums[sample.labels[by]] += sample.value
    return dict(sums)
