"""The routes that list models and their adapters, and llama.cpp's that look into one."""

import contextlib
from collections.abc import AsyncIterator

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException

from outrider.server.dialects import adapters, inspection
from outrider.server.dialects.base import Json
from outrider.server.engines import EngineClient
from outrider.server.http.responder import json_response
from outrider.server.http.state import AppState
from outrider.server.models.slot import ModelSlot
from outrider.service.pooling import PoolingService


def add_model_routes(app: FastAPI, state: AppState) -> None:
    @contextlib.asynccontextmanager
    async def engine_of(name: str) -> AsyncIterator[EngineClient]:
        choice = await state.models.choose(name, "generate")
        async with state.models.lease(choice.slot) as engine:
            assert not isinstance(engine, PoolingService)
            yield engine

    @app.get("/models", include_in_schema=False)
    @app.get("/v1/models")
    async def models() -> Response:
        """Every model and adapter on offer, under each of its names."""
        slots = await state.models.listed()
        cards = [_card(slot, name) for slot in slots for name in slot.offer.names]
        return json_response({"object": "list", "data": cards})

    @app.get("/models/{name:path}", include_in_schema=False)
    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        """The model that a request with this name would get."""
        choice = await state.models.choose(name)
        await state.models.describe(slot := choice.slot)
        return json_response(_card(slot, name if name in slot.offer.names else choice.name))

    @app.get("/props")
    async def props(model: str = "") -> Response:
        """A model and its defaults, as llama.cpp describes them."""
        async with engine_of(model) as engine:
            return json_response(inspection.properties(engine.frontend, engine.max_running))

    @app.get("/slots")
    async def slots(model: str = "", fail_on_no_slot: str = "") -> Response:
        """What each slot of a model's running batch is doing, as llama.cpp describes it."""
        # A monitor polls this, which must neither load the model nor keep it loaded.
        engine = (await state.models.choose(model, "generate")).slot.served
        if engine is None or isinstance(engine, PoolingService):
            return json_response([])
        described = await engine.slots()
        if fail_on_no_slot not in ("", "0") and all(s["is_processing"] for s in described):
            raise HTTPException(503, "no slot available")
        return json_response(described)

    @app.get("/lora-adapters")
    async def lora_adapters(model: str = "") -> Response:
        """A model's adapters and their default scales, as llama.cpp lists them."""
        async with engine_of(model) as engine:
            return json_response(adapters.described_adapters(engine.frontend))

    @app.post("/lora-adapters")
    async def set_lora_adapters(request: Request, model: str = "") -> Response:
        """Set the scales of a model's adapters, for requests that give none."""
        data, run = await state.uploads.receive(request), state.models.executor.run
        async with engine_of(model) as engine:
            reply = await run(len(data), adapters.set_default_scales, engine.frontend, data)
            return json_response(reply)


def _card(slot: ModelSlot, name: str) -> Json:
    offer, description = slot.offer, slot.description
    card = {"id": name, "object": "model", "created": int(offer.modified), "owned_by": "outrider"}
    parent = {"parent": offer.name} if offer.adapter_called(name) else {}
    return card | parent | ({"max_model_len": description.context} if description else {})
