"""The socket and the HTTP loop."""

import asyncio
import errno
import logging
import os
import socket
import time

import uvicorn

from outrider.core.errors import ConfigError
from outrider.server.app import create_app
from outrider.service.service import Service

logger = logging.getLogger(__name__)

_SHUTDOWN_GRACE_SECONDS = 5


def listen(host: str, port: int) -> socket.socket:
    """Take the port before the model loads, so that a busy one is reported at once."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        address = socket.getaddrinfo(host or None, port, family, flags=socket.AI_PASSIVE)[0][4]
        listener = socket.create_server(address, family=family, backlog=2048)
    except (socket.gaierror, UnicodeError):
        raise ConfigError(f"cannot listen on {host!r}: no such host") from None
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise ConfigError(
                f"port {port} is already in use; choose another with --port"
            ) from None
        raise ConfigError(
            f"cannot listen on {host}:{port}: {os.strerror(error.errno or 0)}"
        ) from None
    # Connections inherit this, so that each streamed event leaves at once.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


class HttpServer(uvicorn.Server):
    def __init__(self, service: Service) -> None:
        settings = uvicorn.Config(
            create_app(service),
            log_level="warning",
            lifespan="off",
            timeout_graceful_shutdown=_SHUTDOWN_GRACE_SECONDS,
        )
        super().__init__(settings)
        self._service = service

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Replies get a moment to finish. The rest end with an error that clients can read."""
        for server in self.servers:
            server.close()
        if self.server_state.tasks:
            logger.warning("Stopping within %d s; Ctrl-C stops now", _SHUTDOWN_GRACE_SECONDS)
        deadline = time.monotonic() + _SHUTDOWN_GRACE_SECONDS
        while self.server_state.tasks and not self.force_exit and time.monotonic() < deadline:
            await asyncio.sleep(0.05)
        await asyncio.to_thread(self._service.close)
        self.force_exit = False  # or uvicorn would not wait for those errors to be sent
        await super().shutdown(sockets)
