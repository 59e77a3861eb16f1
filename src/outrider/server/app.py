"""The routes."""

import asyncio
import time

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse

from outrider.core.errors import EngineError
from outrider.core.params import SamplingParams
from outrider.server.bodies import ChatBody, CompletionBody, GenerationBody
from outrider.server.errors import add_error_handlers, error_response
from outrider.server.replies import ChatWriter, CompletionWriter, ReplyWriter
from outrider.server.transport import EventStream, read_body, unless_disconnected
from outrider.service.service import Service


def create_app(service: Service) -> FastAPI:
    app = FastAPI(title="Outrider", openapi_url=None)
    add_error_handlers(app)
    name = service.model.config.model
    card = {
        "id": name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "outrider",
        "max_model_len": service.context,
    }

    async def generate(
        request: Request,
        body: GenerationBody,
        params: SamplingParams,
        prompt: list[int],
        dialect: type[ReplyWriter],
    ) -> Response:
        writer = dialect(name, service.model.fingerprint, body.include_usage)
        if body.stream:
            return EventStream(service.astream(prompt, params), writer)
        completion = await unless_disconnected(request.receive, service.acomplete(prompt, params))
        return JSONResponse(writer.whole(completion))

    @app.post("/v1/completions")
    async def completions(request: Request) -> Response:
        body = await read_body(request, CompletionBody)
        params = body.params()
        prompt = await asyncio.to_thread(service.prompts.encode, body.prompt)
        return await generate(request, body, params, prompt, CompletionWriter)

    @app.post("/v1/chat/completions")
    async def chat_completions(request: Request) -> Response:
        body = await read_body(request, ChatBody)
        params = body.params()
        prompt = await asyncio.to_thread(service.prompts.encode_chat, body.messages)
        return await generate(request, body, params, prompt, ChatWriter)

    @app.get("/v1/models")
    async def models() -> Response:
        return JSONResponse({"object": "list", "data": [card]})

    @app.get("/v1/models/{_name:path}")
    async def model() -> Response:
        return JSONResponse(card)

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        if service.loop.alive:
            return JSONResponse({"status": "ok"})
        return error_response(503, EngineError("the engine has stopped"))

    return app
