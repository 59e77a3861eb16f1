"""One life of a replica, as the ingress sees it."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator
from typing import Any

from outrider.cluster.protocol import Greeting, Order, Remote, ReplicaLostError
from outrider.cluster.routing import Destination
from outrider.engine.job import Failure, Update
from outrider.service.frontend import Frontend
from outrider.service.mail import Inbox

_ANSWER_SECONDS = 2.0


class Member(Destination):
    """Members with the same fingerprint share one `frontend`."""

    def __init__(self, remote: Remote, greeting: Greeting, frontend: Frontend) -> None:
        super().__init__(greeting.cache_tokens)
        self.life, self.context, self.frontend = greeting.life, greeting.context, frontend
        self._remote, self._inboxes = remote, set[Inbox]()

    async def run(self, order: Order) -> AsyncGenerator[list[Update], None]:
        """It never ends by itself. Closing it cancels the order."""
        inbox, replies = Inbox(), sum(job.options.choices for job in order.jobs)
        carrying = asyncio.create_task(self._carry(order, inbox))
        self._inboxes.add(inbox)
        self.load += replies
        try:
            while True:
                events = await inbox.take_all()
                yield [event for event in events if isinstance(event, Update)]
                for event in events:
                    if not isinstance(event, Update):
                        raise event
        finally:
            self.load -= replies
            self._inboxes.remove(inbox)
            carrying.cancel()

    async def ask(self, method: str) -> Any:
        """None if no answer comes soon."""
        with contextlib.suppress(ReplicaLostError, TimeoutError):
            return await asyncio.wait_for(self._remote.call(method), _ANSWER_SECONDS)

    def abandon(self, kind: type[Failure], reason: str) -> None:
        """Ends its runs, which would wait for a silent replica or for a dead one's successor."""
        for inbox in self._inboxes:
            inbox.put(kind(reason))

    async def _carry(self, order: Order, inbox: Inbox) -> None:
        try:
            async with contextlib.aclosing(self._remote.stream("run", self.life, order)) as batches:
                async for events in batches:
                    for event in events:
                        inbox.put(event)
        except ReplicaLostError as error:
            inbox.put(error)
