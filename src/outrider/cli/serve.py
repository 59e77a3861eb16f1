"""`outrider serve`: its flags, and the server's life from the first probe to the last reply."""

import argparse
import contextlib
import os
import re
import sys
from dataclasses import fields
from typing import TYPE_CHECKING

from outrider.cli.logs import log_as_json
from outrider.cli.options import config_from, given_flags
from outrider.core.config import Config
from outrider.server.settings import ServerSettings

if TYPE_CHECKING:
    from outrider.service.service import Service

_KEY_VARIABLE = "OUTRIDER_API_KEY"


def add_server_options(parser: argparse.ArgumentParser) -> None:
    add, usual = parser.add_argument_group("server options").add_argument, ServerSettings()
    add(
        "--served-model-name",
        dest="served_model_names",
        nargs="+",
        metavar="NAME",
        help="what replies, /v1/models and metrics call the model (default: MODEL)",
    )
    add("--host", default=usual.host, help="default: %(default)s")
    add("--port", type=int, default=usual.port, help="default: %(default)s")
    add(
        "--api-key",
        dest="api_keys",
        action="append",
        metavar="KEY",
        help=f"require this key; each of several has its own caches (default: ${_KEY_VARIABLE})",
    )
    add(
        "--allowed-origins",
        action="extend",
        type=_origins,
        metavar="ORIGINS",
        help="let pages from these call the server, like https://a.example,https://b.example or *",
    )
    add("--allow-credentials", action="store_true", help="let those pages send cookies")
    add("--ssl-certfile", metavar="FILE", help="serve HTTPS with this PEM certificate")
    add("--ssl-keyfile", metavar="FILE", help="its key, unless that is in the same file")
    add(
        "--max-running-requests",
        type=int,
        metavar="N",
        help=f"the most replies in one batch (default: {Config.max_running_requests})",
    )
    add(
        "--max-queued-requests",
        type=int,
        default=usual.max_queued_requests,
        metavar="N",
        help="the replies that may wait beyond those, before a 429 (default: %(default)s)",
    )
    add(
        "--kv-cache-tokens",
        type=int,
        metavar="N",
        help="the size of the pool of keys and values (default: from the memory limit)",
    )
    add(
        "--shutdown-timeout",
        type=int,
        default=usual.shutdown_timeout,
        metavar="SECONDS",
        help="how long replies get to finish after SIGTERM (default: %(default)s)",
    )
    add("--log-format", choices=("text", "json"), default="text", help="default: %(default)s")
    add("--log-requests", action="store_true", help="log a line for each request, without its text")
    add("--log-prompts", action="store_true", help="the same, with its prompt")


def serve(arguments: argparse.Namespace) -> None:
    if arguments.log_format == "json":
        log_as_json()
    config, settings = config_from(arguments), _settings_from(arguments)
    from outrider.server.listener import HttpServer  # slow to import, so not for --help
    from outrider.service.loader import load
    from outrider.service.service import Service

    # The service closes first, so that replies which are cut off can still say so.
    with (
        contextlib.closing(HttpServer(settings)) as server,
        contextlib.closing(Service(load(config))) as service,
    ):
        server.site.open(service)
        try:
            print(_banner(service, server.url, settings), file=sys.stderr, flush=True)
            server.wait()
        finally:
            server.drain()


def _settings_from(arguments: argparse.Namespace) -> ServerSettings:
    given = given_flags(arguments, {field.name for field in fields(ServerSettings)})
    keys = given.get("api_keys", [os.environ[_KEY_VARIABLE]] if _KEY_VARIABLE in os.environ else [])
    given["api_keys"] = [key.strip() for key in keys]
    return ServerSettings(**given)


def _origins(text: str) -> list[str]:
    """vLLM takes a JSON list, whose quotes a shell may have stripped."""
    return re.findall(r"""[^\s,"']+""", text.strip().removeprefix("[").removesuffix("]"))


def _banner(service: "Service", url: str, settings: ServerSettings) -> str:
    lines, chat = service.summary(), service.model.chat_format
    if defaults := service.model.defaults:
        lines.append(
            f"Defaults  {', '.join(f'{name} {value:g}' for name, value in defaults.items())}"
        )
    route, body = "completions", '{"prompt": "The sky is blue because"}'
    if chat:
        tools = chat.native_tools
        lines.append(f"Tools     {f'{tools.name} format' if tools else 'explained in the prompt'}")
        route = "chat/completions"
        body = '{"messages": [{"role": "user", "content": "Why is the sky blue?"}]}'
    key = f' -H "Authorization: Bearer ${_KEY_VARIABLE}"' if settings.api_keys else ""
    example = f"Try:\n  curl {url}/v1/{route}{key} \\\n    -d '{body}'"
    return "\n".join([*lines, f"Serving   {url}", "", example])
