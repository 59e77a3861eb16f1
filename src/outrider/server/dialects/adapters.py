"""llama.cpp's ways to list LoRA adapters and to scale them. None of them can name a path."""

import json
from collections.abc import Iterable

from pydantic import StrictInt

from outrider.api.adapters import AdapterScales
from outrider.api.errors import RequestError
from outrider.frontend.frontend import Frontend
from outrider.server.dialects.base import Json
from outrider.server.dialects.body import ListOf, RequestModel, parse_body
from outrider.system.json_limits import check_structure


class AdapterScale(RequestModel):
    """It lets other keys pass, since clients send back the whole entries that they were given."""

    id: StrictInt
    scale: float


class _ScalesBody(RequestModel):
    lora: ListOf[AdapterScale]


def scales_of(entries: Iterable[AdapterScale]) -> AdapterScales:
    return tuple((entry.id, entry.scale) for entry in entries)


def described_adapters(frontend: Frontend) -> list[Json]:
    return [
        {"id": id_, "path": each.path, "scale": each.scale, "name": each.name}
        for id_, each in enumerate(frontend.adapters.all)
    ]


def set_default_scales(frontend: Frontend, data: bytes) -> Json:
    """The body is what a request has as its `lora`, and so is checked as that field."""
    check_structure(data, "the request body")
    try:
        given = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise RequestError(f"the request body is not valid JSON: {error}") from None
    body = parse_body(json.dumps({"lora": given}).encode(), _ScalesBody)
    frontend.adapters.set_default_scales(scales_of(body.lora))
    return {"success": True}
