"""Bounds the open connections, so that silent ones cannot use up the process's files."""

import asyncio
import resource

import h11
from uvicorn.protocols.http.h11_impl import H11Protocol

# Connections beyond the queue's: running replies, idle clients and uploads.
_SPARE_CONNECTIONS = 4096
# Weights, logs and the pipes of grammar workers.
_OTHER_FILES = 512
# What macOS allows where it says that there is no limit.
_MOST_FILES = 10_240


def most_connections(queued_requests: int) -> int:
    """Return the limit on connections, and raise the limit on open files to suit it."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    files = queued_requests + _SPARE_CONNECTIONS + _OTHER_FILES
    if soft != resource.RLIM_INFINITY and soft < files:
        files = min(files, _MOST_FILES if hard == resource.RLIM_INFINITY else hard)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(files, soft), hard))
    return max(files - _OTHER_FILES, files // 2)


def limited_protocol(most: int) -> type[H11Protocol]:
    """Past `most` connections, close the one that has longest failed to send a whole request."""
    by_age: dict[H11Protocol, None] = {}

    class LimitedProtocol(H11Protocol):
        def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
            super().connection_made(transport)
            by_age[self] = None
            if len(by_age) > most:
                waiting = (h11.IDLE, h11.SEND_BODY)
                oldest = next(each for each in by_age if each.conn.their_state in waiting)
                del by_age[oldest]
                oldest.transport.abort()

        def on_response_complete(self) -> None:
            if self in by_age:
                by_age[self] = by_age.pop(self)
            super().on_response_complete()

        def connection_lost(self, exc: Exception | None) -> None:
            by_age.pop(self, None)
            super().connection_lost(exc)

    return LimitedProtocol
