"""Holds a replica's updates for one ingress."""

import asyncio
import contextlib
import pickle
import time
from collections.abc import Sequence

from outrider.service.output_queue import Event

ABANDONED_SECONDS = 30.0


class Outbox:
    """A message through Ray costs far more than an update, so one carries those of all orders."""

    def __init__(self) -> None:
        self._news: list[tuple[int, Sequence[Event]]] = []
        self._filled = asyncio.Event()
        self._read_at = time.monotonic()

    @property
    def abandoned(self) -> bool:
        return time.monotonic() - self._read_at > ABANDONED_SECONDS

    def put(self, ticket: int, events: Sequence[Event]) -> None:
        self._news.append((ticket, events))
        self._filled.set()

    async def take(self, seconds: float) -> bytes:
        """Pickled pairs of a ticket and its events, or no pairs after that long."""
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._filled.wait(), seconds)
        self._filled.clear()
        news, self._news, self._read_at = self._news, [], time.monotonic()
        return pickle.dumps(news)
