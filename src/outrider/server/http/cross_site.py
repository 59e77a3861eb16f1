"""Keeps web pages away from a server that has no API key.

A browser sends some cross-origin POSTs without asking first, so CORS alone only hides the reply.
With DNS rebinding, a page can also point its own name at 127.0.0.1 and read everything.
"""

import ipaddress
import re
from collections.abc import Sequence

from starlette.datastructures import Headers

# A browser adds a custom header to a cross-origin request only after a CORS preflight.
_PAGE_HEADER = "x-outrider-page"
_PROXY_HEADERS = ("forwarded", "via", "x-forwarded-for", "x-forwarded-host", "x-real-ip")
# Public DNS cannot answer for these. Containers reach their host under `.internal`.
_PRIVATE_SUFFIXES = (".localhost", ".local", ".internal", ".svc")
_AUTHORITY = re.compile(r"(?P<name>.*?)(?::(?P<port>\d{1,5}))?", re.ASCII | re.DOTALL)


class CrossSiteGuard:
    """Checks a request's `Host` and `Origin`.

    Args:
        loopback: The name and port that the server listens on, if only this machine can reach it.
            Without it, any host name passes, since the server cannot foresee its names.
    """

    def __init__(self, allowed_origins: Sequence[str], loopback: tuple[str, int] | None) -> None:
        self._origins = {origin.rstrip("/").lower() for origin in allowed_origins}
        self._names = {_split(origin.partition("://")[2])[0] for origin in self._origins}
        self._loopback = loopback

    def refusal(self, headers: Headers, is_page_file: bool = False) -> str | None:
        """Return the reason to refuse the request, or None.

        Any origin may fetch the page's files. They hold no secret, and behind a proxy that
        rewrites `Host`, nothing tells the page's requests for its scripts from a foreign page's.
        """
        if "*" in self._origins:
            return None
        host, origin = headers.get("host", ""), headers.get("origin")
        if not self._answers_to(host, proxied=any(name in headers for name in _PROXY_HEADERS)):
            return (
                f"this server has no API key, so it refuses the host name {host[:200]!r}: "
                "call it as localhost, or add that address to --allowed-origins"
            )
        if not (origin is None or is_page_file or self._is_welcome(origin.lower(), headers)):
            return f"web pages at {origin[:200]!r} may not call this server: see --allowed-origins"
        return None

    def _answers_to(self, host: str, proxied: bool) -> bool:
        if self._loopback is None:
            return True
        name, port = _split(host.lower())
        own_name, own_port = self._loopback
        # A rebound page can forge a proxy's headers, but it must call the server's own port.
        if proxied and port != own_port:
            return True
        is_private = "." not in name or name.endswith(_PRIVATE_SUFFIXES)
        return is_private or _is_address(name) or name in (own_name.lower(), *self._names)

    def _is_welcome(self, origin: str, headers: Headers) -> bool:
        scheme, separator, authority = origin.partition("://")
        # Editors and desktop apps have schemes of their own, which no web page can claim.
        is_an_app = bool(separator) and scheme not in ("http", "https")
        is_our_own = (
            authority == headers.get("host", "").lower()
            or headers.get("sec-fetch-site") == "same-origin"
            or _PAGE_HEADER in headers
        )
        return is_an_app or is_our_own or origin in self._origins


def _split(authority: str) -> tuple[str, int]:
    parts = _AUTHORITY.fullmatch(authority)
    assert parts
    return parts["name"].removesuffix("."), int(parts["port"] or 80)


def _is_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name.strip("[]"))
    except ValueError:
        return False
    return True
