"""One generation request, from its body to the end of its reply, in any dialect."""

from fastapi import Request, Response
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from outrider.server.body import read_body
from outrider.server.dialects.base import GenerationBody
from outrider.server.gate import Visit, visit_of
from outrider.server.model_names import require_served
from outrider.server.privacy import isolated
from outrider.server.site import Site
from outrider.server.transport import Responder, unless_disconnected
from outrider.service.calls import Call


class Exchange(Response):
    """It is the response, so that its place in the queue lasts as long as its stream."""

    def __init__(self, site: Site, shape: type[GenerationBody]) -> None:
        super().__init__()
        self._site, self._shape = site, shape

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        responder, visit = Responder(scope, receive, send), visit_of(scope)
        with self._site.place() as place:
            body = await read_body(Request(scope, receive), self._shape, place)
            require_served(body.model, self._site.frontend.model.config)
            call = body.call(self._site.frontend.model.defaults)
            call = isolated(call, visit.key, body.end_user)
            place.hold_replies(call.replies)
            try:
                await unless_disconnected(receive, self._answer(body, call, responder, visit))
            except ClientDisconnect:
                if not responder.begun:
                    raise

    async def _answer(
        self, body: GenerationBody, call: Call, responder: Responder, visit: Visit
    ) -> None:
        generation = await self._site.engines.generation(call)
        if self._site.settings.log_prompts:
            decode = generation.frontend.model.tokenizer.decode
            visit.notes["prompts"] = [decode(job.prompt) for job in generation.prepared.jobs]
        respond = responder.stream if body.stream else responder.whole
        try:
            await respond(generation, body.writer(generation))
        finally:
            if totals := generation.totals:
                visit.notes["prompt_tokens"] = totals.prompt_tokens
                visit.notes["cached_tokens"] = totals.cached_tokens
                visit.notes["completion_tokens"] = totals.completion_tokens
                visit.notes["tokens_per_step"] = round(totals.speculation.tokens_per_step, 2)
