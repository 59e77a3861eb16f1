"""The middleware that gives every request an id, checks its API key, and logs it."""

import hashlib
import hmac
import logging
import re
import time
import uuid
from collections.abc import Collection, MutableMapping
from dataclasses import dataclass, field
from typing import Any

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from outrider.api.errors import printable
from outrider.server.http.cross_site import CrossSiteGuard
from outrider.server.http.errors import CLIENT_WENT_AWAY, error_response
from outrider.server.settings import ServerSettings

logger = logging.getLogger("outrider.requests")

# These need no key, since probes and scrapers have none. They show no user's text.
OPEN_PATHS = ("/health", "/v1/health", "/metrics", "/openapi.json")
_REQUEST_ID = re.compile(r"[\w.:/=+-]{1,128}", re.ASCII)
CONTEXT_KEY = "outrider.context"


@dataclass
class RequestContext:
    """Holds a request's id, the number of its API key, and more fields for its log line."""

    id: str
    key: int | None = None
    log_fields: dict[str, Any] = field(default_factory=dict)


class AuthMiddleware:
    """Checks the API key, or on a server without keys the origin, and logs each request."""

    def __init__(
        self,
        app: ASGIApp,
        settings: ServerSettings,
        page_files: Collection[str],
        loopback_port: int | None,
    ) -> None:
        self._app, self._page_files = app, page_files
        loopback = (settings.host, loopback_port) if loopback_port else None
        self._guard = CrossSiteGuard(settings.allowed_origins, loopback)
        self._key_digests = [_digest(key) for key in settings.api_keys]
        self._logs = settings.log_requests or settings.log_prompts
        logger.setLevel(logging.INFO)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers, started, status = Headers(scope=scope), time.perf_counter(), CLIENT_WENT_AWAY
        given = headers.get("x-request-id", "")
        context = RequestContext(given if _REQUEST_ID.fullmatch(given) else uuid.uuid4().hex)
        context.key, scope[CONTEXT_KEY] = self._key_in(headers), context

        async def send_with_id(message: MutableMapping[str, Any]) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status, value = message["status"], context.id.encode()
                # OpenAI's clients read the first, and Anthropic's the second.
                ids = [(b"x-request-id", value), (b"request-id", value)]
                message["headers"] = [*message.get("headers", ()), *ids]
            await send(message)

        app, path = self._app, scope["path"]
        is_page_file = path in self._page_files
        if self._key_digests and context.key is None and not (is_page_file or path in OPEN_PATHS):
            refusal = "the API key is missing or wrong"
            app = error_response(HTTPException(401, refusal, {"WWW-Authenticate": "Bearer"}), path)
        elif not self._key_digests and (reason := self._guard.refusal(headers, is_page_file)):
            app = error_response(HTTPException(403, reason), path)
        try:
            await app(scope, receive, send_with_id)
        finally:
            if self._logs:
                _log(scope, context, status, time.perf_counter() - started)

    def _key_in(self, headers: Headers) -> int | None:
        scheme, _, token = headers.get("authorization", "").partition(" ")
        shown = token if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")
        matches = [
            number
            for digest in map(_digest, shown)
            for number, known in enumerate(self._key_digests)
            if hmac.compare_digest(digest, known)
        ]
        return matches[0] if matches else None


def _digest(key: str) -> bytes:
    """Hash a key, so that the time of a comparison tells nothing of its length."""
    return hashlib.sha256(key.strip().encode()).digest()


def _log(scope: Scope, context: RequestContext, status: int, seconds: float) -> None:
    fields = {"request_id": context.id, "seconds": round(seconds, 3)} | context.log_fields
    request = {"method": scope["method"], "path": scope["path"][:200], "status": status}
    line = " ".join([*map(str, request.values()), *(f"{k}={v!r}" for k, v in fields.items())])
    logger.info("%s", printable(line), extra={"fields": request | fields})
