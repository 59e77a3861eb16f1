"""`outrider serve`: the server's life, from the first probe to the last reply."""

import argparse
import contextlib
import sys

from outrider.server.listener import HttpServer
from outrider.server.settings import ServerSettings
from outrider.service.loader import load
from outrider.service.service import Service


def serve(arguments: argparse.Namespace) -> None:
    config, settings = arguments.settings.config(), arguments.settings.server()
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


def _banner(service: Service, url: str, settings: ServerSettings) -> str:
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
    key = ' -H "Authorization: Bearer $OUTRIDER_API_KEY"' if settings.api_keys else ""
    example = f"Try:\n  curl {url}/v1/{route}{key} \\\n    -d '{body}'"
    return "\n".join([*lines, f"Serving   {url}", "", example])
