"""A short cut for gateways, which ask for /metrics twenty times a second.

Decoding has emptied the processor's caches by each scrape, so the way through h11, uvicorn and
FastAPI takes milliseconds from it. Anything but the plainest request still goes that way.
"""

import re
import secrets

import h11
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from uvicorn.protocols.http.h11_impl import H11Protocol

from outrider.server.site import Site

# One whole request, with no header that could give it a body or change its answer.
_PLAIN_SCRAPE = re.compile(
    rb"GET /metrics HTTP/1\.1\r\nHost: ([!-~]+)\r\n"
    rb"(?:(?:User-Agent|Accept|Accept-Encoding): [ -~]*\r\n)*\r\n"
)
_HEAD = (
    b"HTTP/1.1 200 OK\r\n%bcontent-type: %b\r\ncontent-length: %d\r\n"
    b"x-request-id: %b\r\nrequest-id: %b\r\n\r\n"
)


def protocol_for(site: Site) -> type[H11Protocol]:
    if site.settings.log_requests or site.settings.log_prompts:
        return H11Protocol

    def is_plain_scrape(data: bytes) -> bool:
        scrape = _PLAIN_SCRAPE.fullmatch(data)
        return scrape is not None and site.guard.answers_to(scrape[1].decode())

    class Protocol(H11Protocol):
        def data_received(self, data: bytes) -> None:
            engine = site.local_engine
            if engine and is_plain_scrape(data) and self._is_between_requests():
                self.transport.write(self._response(engine.own_metrics.render()))
                self.on_response_complete()
            else:
                super().data_received(data)

        def _is_between_requests(self) -> bool:
            """Or these bytes might be part of another. A client that reads nothing must wait."""
            idle = self.conn.their_state is h11.IDLE and not self.conn.trailing_data[0]
            return idle and not self.flow.write_paused

        def _response(self, body: bytes) -> bytes:
            usual = b"".join(b"%b: %b\r\n" % pair for pair in self.server_state.default_headers)
            kind, name = CONTENT_TYPE_PLAIN_0_0_4.encode(), secrets.token_hex(16).encode()
            return _HEAD % (usual, kind, len(body), name, name) + body

    return Protocol
