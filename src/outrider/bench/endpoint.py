"""Talks HTTP to another server, and reports each failure in one line.

It follows no redirect and uses no proxy, so the key and the prompts go only where the user said.
"""

import json
import os
from collections.abc import Iterator
from contextlib import closing, contextmanager
from http.client import HTTPConnection, HTTPException, HTTPResponse, HTTPSConnection
from typing import Any
from urllib.parse import urlsplit

from outrider.api.errors import ConfigError, OutriderError, first_line

_CONNECT_SECONDS = 10
_SILENCE_SECONDS = 600  # A long prefill on a CPU sends nothing for minutes.
_MOST_BYTES = 1 << 22


class RemoteServerError(OutriderError):
    """Another server cannot be measured. `status` is its HTTP status, if it refused."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class Endpoint:
    """Calls one server. `url` may name the host alone, the API's root, or a completion route."""

    def __init__(self, url: str, key_variable: str | None = None) -> None:
        try:
            parts = urlsplit(url if "://" in url else f"http://{url}")
            host, port = parts.hostname, parts.port
        except ValueError as error:
            raise ConfigError(f"--against needs a URL: {error}") from None
        if "@" in parts.netloc or parts.query:
            raise ConfigError("--against takes no password or query; use --against-key-env")
        if parts.scheme not in ("http", "https") or not host:
            raise ConfigError(f"--against needs a URL such as http://localhost:8080, not {url!r}")
        path = parts.path.rstrip("/").removesuffix("/completions").removesuffix("/chat")
        self._root = path or "/v1"
        self.url = f"{parts.scheme}://{parts.netloc.lower()}{self._root}"
        self._connection_type = HTTPSConnection if parts.scheme == "https" else HTTPConnection
        self._address = host, port or self._connection_type.default_port
        self._key = _read_key(key_variable) if key_variable else None

    def get(self, route: str) -> Any:
        with self._request("GET", route, None) as response:
            return self._parse(response.read(_MOST_BYTES), route)

    def events(self, route: str, body: dict[str, Any]) -> Iterator[Any]:
        """Yield the server-sent events of a reply, each as soon as it arrives."""
        with self._request("POST", route, json.dumps(body).encode()) as response:
            if "json" in response.getheader("Content-Type", ""):
                raise self.failure(f"did not stream: {_complaint(response.read(_MOST_BYTES))}")
            while line := response.readline(_MOST_BYTES):
                if not line.startswith(b"data:") or not (data := line[5:].strip()):
                    continue
                if data == b"[DONE]":
                    return
                event = self._parse(data, route)
                if isinstance(event, dict) and event.get("error"):
                    raise self.failure(f"failed in mid-reply: {_complaint(data)}")
                yield event

    def failure(self, what: str, status: int | None = None) -> RemoteServerError:
        if self._key:  # Some servers quote the key that they refuse.
            what = what.replace(self._key, "[key]")
        return RemoteServerError(f"{self.url} {what[:400]}", status)

    @contextmanager
    def _request(self, method: str, route: str, body: bytes | None) -> Iterator[HTTPResponse]:
        headers = {"Content-Type": "application/json"}
        if self._key:
            headers["Authorization"] = f"Bearer {self._key}"
        try:
            connection = self._connection_type(*self._address, timeout=_CONNECT_SECONDS)
            connection.connect()
        except (OSError, HTTPException, UnicodeError) as error:
            raise self.failure(f"cannot be reached: {first_line(error)}") from None
        with closing(connection):
            try:
                connection.sock.settimeout(_SILENCE_SECONDS)
                connection.request(method, f"{self._root}/{route}", body, headers)
                with connection.getresponse() as response:
                    if response.status != 200:
                        raise self._refusal(route, response)
                    yield response
            except (OSError, HTTPException, UnicodeError) as error:
                raise self.failure(f"broke off its reply: {first_line(error)}") from None

    def _refusal(self, route: str, response: HTTPResponse) -> RemoteServerError:
        reason = _complaint(response.read(_MOST_BYTES)) or response.reason
        if response.status in (401, 403):
            reason += "; name the variable that holds its key with --against-key-env"
        elif location := response.getheader("Location"):
            reason = f"it redirects to {location}"
        return self.failure(f"answered /{route} with {response.status}: {reason}", response.status)

    def _parse(self, data: bytes, route: str) -> Any:
        try:
            return json.loads(data)
        except (ValueError, RecursionError):
            raise self.failure(f"answered /{route} with broken JSON: {data[:60]!r}") from None


def _read_key(variable: str) -> str:
    # The name is not quoted, since it may be the key itself, given by mistake.
    key = os.environ.get(variable, "").strip()
    if not (key and key.isascii() and key.isprintable()):
        raise ConfigError("--against-key-env must name an environment variable that holds a key")
    return key


def _complaint(body: bytes) -> str:
    text = body.decode(errors="replace")
    try:
        match json.loads(text):
            case {"error": {"message": str(message)} | str(message)} | {"message": str(message)}:
                text = message
    except (ValueError, RecursionError):
        pass
    return " ".join(text.split())
