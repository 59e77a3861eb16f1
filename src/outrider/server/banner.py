"""Writes the lines that a server prints once it is ready."""

import json
import math
from collections.abc import Sequence
from itertools import starmap

from outrider.frontend.frontend import FrontendModel
from outrider.server.models.offer import Description
from outrider.server.models.slot import ModelSlot
from outrider.server.settings import KEY_VARIABLE, ServerSettings
from outrider.service.pooling import PoolingService
from outrider.system.progress import format_bytes

_QUESTION = "Why is the sky blue?"
_EXAMPLES: dict[str, tuple[str, dict[str, object]]] = {
    "generate": ("chat/completions", {"messages": [{"role": "user", "content": _QUESTION}]}),
    "continue": ("completions", {"prompt": "The sky is blue because"}),
    "embed": ("embeddings", {"input": _QUESTION}),
    "rerank": ("rerank", {"query": _QUESTION, "documents": ["Air scatters light.", "Cats purr."]}),
}


def banner(summary: Sequence[str], model: FrontendModel, url: str, settings: ServerSettings) -> str:
    lines, chat = list(summary), model.chat_format
    if model.defaults:
        lines.append(f"Defaults  {', '.join(starmap(_setting, model.defaults.items()))}")
    route, fields = _EXAMPLES["continue"]
    if chat:
        tools = chat.tool_parser
        lines.append(f"Tools     {f'{tools.name} format' if tools else 'explained in the prompt'}")
        route, fields = _EXAMPLES["generate"]
    return "\n".join([*lines, _address(url, settings, route, json.dumps(fields))])


def pooling_banner(service: PoolingService, url: str, settings: ServerSettings) -> str:
    route, fields = _EXAMPLES[service.task]
    return "\n".join([*service.summary(), _address(url, settings, route, json.dumps(fields))])


def pool_banner(
    slots: Sequence[ModelSlot], budget: int, keep_alive: float, url: str, settings: ServerSettings
) -> str:
    rows = [f"{slot.offer.name}{_remark(slot)}" for slot in slots]
    rows = rows or ["none yet: get one with `outrider pull MODEL`, which needs no restart"]
    idle = f"after {keep_alive:g} s idle, or " if math.isfinite(keep_alive) else ""
    lines = [f"{'' if number else 'Models':<10}{row}" for number, row in enumerate(rows)]
    lines.append(f"Memory    {format_bytes(budget)} for all")
    lines.append(f"Loading   on first use; unloading {idle}when another needs the room")
    kinds = {_kind(s.description): s.offer.name for s in reversed(slots) if s.description}
    kind = next((each for each in _EXAMPLES if each in kinds), "generate")
    name, (route, fields) = kinds.get(kind, "MODEL"), _EXAMPLES[kind]
    body = json.dumps({"model": name, **fields}).replace("'", "\\u0027")  # for the shell's quotes
    return "\n".join([*lines, _address(url, settings, route, body)])


def _kind(description: Description) -> str:
    is_base_model = description.task == "generate" and not description.chat_template
    return "continue" if is_base_model else description.task


def _remark(slot: ModelSlot) -> str:
    if not (described := slot.description):
        return " (cannot be loaded)" if slot.failure else ""
    size = format_bytes(described.memory)
    return f" ({described.task}, {described.context:,} tokens of context, up to {size})"


def _address(url: str, settings: ServerSettings, route: str, body: str) -> str:
    """Say where the server is, and give a first request to try."""
    key = f' -H "Authorization: Bearer ${KEY_VARIABLE}"' if settings.api_keys else ""
    example = f"Try:\n  curl {url}/v1/{route}{key} \\\n    -d '{body}'"
    lines = [f"Serving   {url}"]
    if settings.page and "completions" in route:
        lines.append(f"Page      {url}/ has a chat, a race against plain decoding, and the planner")
    return "\n".join([*lines, "", example])


def _setting(name: str, value: object) -> str:
    return f"{name} {value:g}" if isinstance(value, float) else f"{name} {value}"
