"""Opens the socket, and runs the HTTP server on a thread."""

import asyncio
import errno
import ipaddress
import logging
import os
import socket
import ssl
import threading
import time
from typing import NoReturn

import uvicorn

from outrider.api.errors import ConfigError, EngineError, starting_threads
from outrider.server.http.app import create_app
from outrider.server.http.connections import limited_protocol, most_connections
from outrider.server.http.state import AppState
from outrider.server.settings import ServerSettings

logger = logging.getLogger(__name__)

# Longer than clients and load balancers keep theirs, so that none sends into a closing connection.
_IDLE_CONNECTION_SECONDS = 75
# At shutdown, replies that were cut off have this long to send their errors.
_FLUSH_SECONDS = 2


class HttpServer:
    """Serves from the moment it is made, so that probes get a 503 while the model loads."""

    def __init__(self, settings: ServerSettings) -> None:
        _check_tls(settings)
        self._listener = _listen(settings.host, settings.port)
        host, port = self._listener.getsockname()[:2]
        self.state = AppState(settings)
        scheme = "https" if settings.ssl_certfile else "http"
        self.url = f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"
        config = uvicorn.Config(
            create_app(self.state, port if ipaddress.ip_address(host).is_loopback else None),
            http=limited_protocol(most_connections(settings.max_queued_requests)),
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            timeout_keep_alive=_IDLE_CONNECTION_SECONDS,
            timeout_graceful_shutdown=_FLUSH_SECONDS,
            ssl_certfile=settings.ssl_certfile,
            ssl_keyfile=settings.ssl_keyfile,
        )
        self._uvicorn = uvicorn.Server(config)
        self.loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._run, name="outrider-http", daemon=True)
        with starting_threads():
            self._thread.start()

    def wait(self) -> NoReturn:
        """Block until a signal's handler raises."""
        while self._thread.is_alive():
            time.sleep(1)
        raise EngineError("the HTTP server has failed")

    def drain(self) -> None:
        """Turn new requests away, and give those under way their time to finish."""
        state, seconds = self.state, self.state.settings.shutdown_timeout
        state.draining, deadline = True, time.monotonic() + seconds
        if state.admission.requests:
            logger.warning("Waiting up to %d s for requests to finish; Ctrl-C stops now", seconds)
        while state.admission.requests and time.monotonic() < deadline:
            time.sleep(0.05)

    def close(self) -> None:
        self._uvicorn.should_exit = True
        self._thread.join()
        self._listener.close()

    def _run(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self.loop) as runner:
            runner.run(self._uvicorn.serve([self._listener]))


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    # Python would turn IPv4 away from `::`, which means every address.
    both = host == "::" and socket.has_dualstack_ipv6()
    try:
        address = socket.getaddrinfo(host or None, port, family, flags=socket.AI_PASSIVE)[0][4]
        listener = socket.create_server(address, family=family, backlog=2048, dualstack_ipv6=both)
    except (socket.gaierror, UnicodeError):
        raise ConfigError(f"cannot listen on {host!r}: no such host") from None
    except OSError as error:
        message = f"cannot listen on {host}:{port}: {os.strerror(error.errno or 0)}"
        if error.errno == errno.EADDRINUSE:
            message = f"port {port} is already in use; choose another with --port"
        raise ConfigError(message) from None
    # Connections inherit this, so that each streamed event leaves at once.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _check_tls(settings: ServerSettings) -> None:
    if settings.ssl_certfile is None:
        return
    files = " and ".join(filter(None, (settings.ssl_certfile, settings.ssl_keyfile)))
    try:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(settings.ssl_certfile, settings.ssl_keyfile, password="")
    except ssl.SSLError:
        message = f"TLS needs a PEM certificate and its unencrypted key, but got {files}"
        raise ConfigError(message) from None
    except OSError as error:
        raise ConfigError(f"cannot read {files}: {error.strerror}") from None
