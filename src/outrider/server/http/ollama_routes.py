"""Ollama's routes that describe models: `/api/tags`, `show`, `ps`, `pull` and `version`."""

import json
import time
from collections.abc import Iterator
from importlib.metadata import version

from fastapi import FastAPI, Request, Response

from outrider.api.errors import RequestError
from outrider.frontend.frontend import mentions_reasoning
from outrider.server.dialects.base import Json, RequestBody
from outrider.server.dialects.body import parse_body
from outrider.server.dialects.model_names import MODEL_NOT_FOUND
from outrider.server.dialects.ollama.request import OllamaOptions
from outrider.server.dialects.ollama.writer import timestamp
from outrider.server.http.responder import json_response
from outrider.server.http.state import AppState
from outrider.server.models.offer import Description, Files
from outrider.server.models.slot import ModelSlot
from outrider.system.json_limits import check_structure

# Clients compare this with the release of Ollama that brought a feature, such as logprobs.
_OLLAMA_VERSION = "0.13.0"
_OPTION_NAMES = {"max_tokens": "num_predict", "repetition_penalty": "repeat_penalty"}
_FOREVER_SECONDS = 100 * 365 * 86_400


class NamingBody(RequestBody):
    name: str | None = None  # Older clients call the model this.


def add_ollama_routes(app: FastAPI, state: AppState) -> None:
    async def named_in(request: Request) -> ModelSlot:
        models, data = state.require_open(), await state.uploads.receive(request)
        body = await models.executor.run(len(data), _parsed, data)
        return (await models.choose(body.model or body.name)).slot

    @app.get("/api/version")
    async def ollama_version() -> Response:
        """The release of Ollama whose API this server has, and Outrider's own."""
        return json_response({"version": _OLLAMA_VERSION, "outrider": version("outrider")})

    @app.get("/api/tags")
    async def tags() -> Response:
        """Every model on offer, as Ollama lists them."""
        slots = await state.models.listed()
        return json_response({"models": [_tag(s, name) for s in slots for name in s.offer.names]})

    @app.get("/api/ps")
    async def running() -> Response:
        """The models that are loaded, as Ollama lists them."""
        return json_response({"models": [*map(_process, state.models.loaded())]})

    @app.post("/api/show")
    async def show(request: Request) -> Response:
        """One model's details and capabilities, as Ollama gives them."""
        slot = await named_in(request)
        return json_response(_shown(slot, await state.models.describe(slot)))

    @app.post("/api/pull")
    async def pull(request: Request) -> Response:
        """Succeeds for a model that is on offer. It never downloads."""
        try:
            await named_in(request)
        except RequestError as error:
            if error.code != MODEL_NOT_FOUND:
                raise
            advice = "A request cannot download one: run `outrider pull` or `ollama pull` there"
            raise RequestError(f"{error}. {advice}", error.param, error.code) from None
        return json_response({"status": "success"})


def _parsed(data: bytes) -> NamingBody:
    check_structure(data, "the request body")
    return parse_body(data, NamingBody)


def _tag(slot: ModelSlot, name: str) -> Json:
    offer, files = slot.offer, slot.description.files if slot.description else Files()
    return {
        "name": name,
        "model": name,
        "modified_at": timestamp(offer.modified),
        "size": offer.size or files.size,
        "digest": offer.hex_digest,
        "details": _details(files),
        "capabilities": _capabilities(slot.description) if slot.description else [],
    }


def _process(slot: ModelSlot) -> Json:
    assert slot.description
    return _tag(slot, slot.offer.name) | {
        "size": slot.memory,
        "size_vram": slot.memory * slot.description.on_gpu,
        "expires_at": timestamp(time.time() + min(slot.seconds_left, _FOREVER_SECONDS)),
        "context_length": slot.description.context,
    }


def _shown(slot: ModelSlot, description: Description) -> Json:
    files = description.files
    facts = {
        "general.architecture": files.family,
        "general.basename": slot.offer.name,
        "general.parameter_count": files.parameters,
        f"{files.family}.context_length": description.context,
    }
    return {
        "template": description.chat_template or "",
        "system": description.system_prompt or "",
        "parameters": "\n".join(_parameters(description)),
        "details": _details(files),
        "model_info": facts,
        "capabilities": _capabilities(description),
        "modified_at": timestamp(slot.offer.modified),
    }


def _parameters(description: Description) -> Iterator[str]:
    """Write the model's sampling defaults as the lines of a Modelfile."""
    yield f"num_ctx {description.context}"
    for name, value in description.defaults.items():
        if (
            name := _OPTION_NAMES.get(name, name)
        ) in OllamaOptions.model_fields and value is not None:
            values = value if isinstance(value, list | tuple) else [value]
            yield from (f"{name} {json.dumps(each, ensure_ascii=False)}" for each in values)


def _details(files: Files) -> Json:
    count = files.parameters
    return {
        "parent_model": "",
        "format": files.format,
        "family": files.family,
        "families": [files.family],
        "parameter_size": f"{count / 1e9:.1f}B" if count >= 1e9 else f"{count / 1e6:.2f}M",
        "quantization_level": files.quantization,
    }


def _capabilities(description: Description) -> list[str]:
    if description.task != "generate":
        return ["embedding" if description.task == "embed" else "rerank"]
    template = description.chat_template or ""
    return ["completion", *["tools"] * bool(template), *["thinking"] * mentions_reasoning(template)]
