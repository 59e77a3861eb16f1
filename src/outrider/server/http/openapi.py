"""The OpenAPI description. Bodies are read by hand, so FastAPI knows only the GET routes."""

from collections.abc import Mapping
from importlib.metadata import version
from typing import Any

from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from outrider.server.dialects.base import GenerationBody, Json
from outrider.server.http.auth import OPEN_PATHS

_REFUSALS = {
    "400": "The request is invalid, or past a limit",
    "401": "The API key is missing or wrong",
    "404": "The request names another model",
    "408": "The body stopped coming",
    "413": "The body is too large",
    "429": "The queue is full",
    "503": "The server is loading or stopping",
}
_JSON: Json = {"application/json": {"schema": {}}}


def specification(base: Json, posts: Mapping[str, type[BaseModel]], secured: bool) -> Json:
    references, definitions = models_json_schema(
        [(body_type, "validation") for body_type in posts.values()],
        ref_template="#/components/schemas/{model}",
    )
    paths: dict[str, Any] = dict(base["paths"])
    for path, body_type in posts.items():
        streams: Json = {"text/event-stream": {}} if issubclass(body_type, GenerationBody) else {}
        body = {"application/json": {"schema": references[body_type, "validation"]}}
        operation = {
            "summary": (body_type.__doc__ or "").partition("\n")[0],
            "requestBody": {"required": True, "content": body},
            "responses": {"200": {"description": "The reply", "content": _JSON | streams}},
        }
        paths[path] = {"post": operation}
    for path, operations in paths.items():
        for operation in operations.values():
            refusals = {code: {"description": d, "content": _JSON} for code, d in _REFUSALS.items()}
            operation["responses"] = {"200": operation["responses"]["200"]} | refusals
            operation["security"] = [{"key": []}] if secured and path not in OPEN_PATHS else []
    schemes = {"key": {"type": "http", "scheme": "bearer"}}
    return base | {
        "info": {"title": "Outrider", "version": version("outrider")},
        "paths": paths,
        "components": {"schemas": definitions["$defs"], "securitySchemes": schemes},
    }
