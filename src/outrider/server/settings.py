"""The settings of the HTTP server: its address, access, queue and logs."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from outrider.api.errors import ConfigError, check_count

KEY_VARIABLE = "OUTRIDER_API_KEY"


@dataclass(frozen=True, kw_only=True)
class ServerSettings:
    host: str = "127.0.0.1"
    port: int = 8000
    api_keys: Sequence[str] = field(default=(), repr=False)
    allowed_origins: Sequence[str] = ()
    allow_credentials: bool = False
    ssl_certfile: str | None = None
    ssl_keyfile: str | None = None
    max_queued_requests: int = 1024
    shutdown_timeout: int = 25
    log_requests: bool = False
    log_prompts: bool = False
    page: bool = True
    keep_alive: float | None = None
    max_loaded_models: int | None = None

    def __post_init__(self) -> None:
        check_count("--port", self.port, 0, 65535)
        check_count("--max-queued-requests", self.max_queued_requests, 0, 1 << 20)
        check_count("--shutdown-timeout", self.shutdown_timeout, 0, 86_400)
        # An empty key is what an unset variable in a script leaves, and must not mean no key.
        if not all(key and key.isascii() and key.isprintable() for key in self.api_keys):
            raise ConfigError("an API key must be printable ASCII, and not empty")
        # Docker's and systemd's files of variables keep such a comment in the value.
        if any(key.startswith("# ") or " #" in key for key in self.api_keys):
            raise ConfigError("an API key holds a # comment; put the comment on its own line")
        if self.allow_credentials and "*" in self.allowed_origins:
            raise ConfigError("--allow-credentials needs --allowed-origins to name each origin")
        if self.ssl_keyfile and not self.ssl_certfile:
            raise ConfigError("--ssl-keyfile needs --ssl-certfile")
