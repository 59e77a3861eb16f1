"""Writes the lines that a server prints once it is ready."""

from collections.abc import Sequence
from itertools import starmap

from outrider.frontend.frontend import FrontendModel
from outrider.server.settings import KEY_VARIABLE, ServerSettings


def banner(summary: Sequence[str], model: FrontendModel, url: str, settings: ServerSettings) -> str:
    lines, chat = list(summary), model.chat_format
    if model.defaults:
        lines.append(f"Defaults  {', '.join(starmap(_setting, model.defaults.items()))}")
    route, body = "completions", '{"prompt": "The sky is blue because"}'
    if chat:
        tools = chat.tool_parser
        lines.append(f"Tools     {f'{tools.name} format' if tools else 'explained in the prompt'}")
        route = "chat/completions"
        body = '{"messages": [{"role": "user", "content": "Why is the sky blue?"}]}'
    key = f' -H "Authorization: Bearer ${KEY_VARIABLE}"' if settings.api_keys else ""
    example = f"Try:\n  curl {url}/v1/{route}{key} \\\n    -d '{body}'"
    lines.append(f"Serving   {url}")
    if settings.page:
        lines.append(f"Page      {url}/ has a chat, a race against plain decoding, and the planner")
    return "\n".join([*lines, "", example])


def _setting(name: str, value: object) -> str:
    return f"{name} {value:g}" if isinstance(value, float) else f"{name} {value}"
