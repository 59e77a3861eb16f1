"""The bodies of Ollama's `/api/chat` and `/api/generate`."""

from abc import abstractmethod
from collections import deque
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, StrictBool, StrictInt

from outrider.api.errors import RequestError
from outrider.frontend.chat.conversation import MAX_TOOLS, Conversation, Tool, effort_arguments
from outrider.frontend.frontend import Frontend
from outrider.frontend.requests import AnyPrompt, GenerateRequest
from outrider.frontend.structures import ANY_OBJECT, of_schema
from outrider.server.dialects.base import Defaults, Json
from outrider.server.dialects.body import ListOf, RequestModel
from outrider.server.dialects.foreign_fields import Foreign
from outrider.server.dialects.generation import Generation
from outrider.server.dialects.ollama.writer import OllamaChatWriter, OllamaGenerateWriter, heading
from outrider.server.dialects.sampling import Alternatives, SamplingBody
from outrider.server.dialects.tools import FunctionDefinition
from outrider.structured_output.source import Structure
from outrider.text.infill import Infill


class OllamaOptions(RequestModel):
    """The sampling settings. Those that say how to load a model, such as `num_ctx`, are ignored."""

    foreign_fields = (Foreign("tfs_z", neutral=(1,)), Foreign("max_tokens", "num_predict"))

    num_predict: int | None = None
    seed: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    typical_p: float | None = None
    repeat_last_n: Annotated[int, Field(ge=-1)] | None = None
    repeat_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    mirostat: int | None = None
    mirostat_tau: float | None = None
    mirostat_eta: float | None = None
    stop: ListOf[str] | None = None

    def as_fields(self) -> Json:
        fields = self.model_dump(include=set(OllamaOptions.model_fields), exclude_none=True)
        if (limit := fields.pop("num_predict", None)) is not None:
            fields["max_tokens"] = limit if limit > 0 else -1
        return fields


class OllamaBody(SamplingBody):
    fallbacks: ClassVar[Defaults] = {
        "temperature": 0.8,
        "top_k": 40,
        "top_p": 0.9,
        "repeat_last_n": 64,
    }
    # Whatever these say, a prompt that does not fit is refused rather than cut.
    tolerated: ClassVar[tuple[str, ...]] = ("truncate", "shift")

    stream: Annotated[bool, BeforeValidator(lambda given: True if given is None else given)] = True
    options: OllamaOptions | None = None
    format: Literal["", "json"] | Json | None = None
    think: StrictBool | Literal["low", "medium", "high", "max"] | None = None
    keep_alive: Any = None
    logprobs: bool | None = None
    top_logprobs: Alternatives | None = None

    @property
    @abstractmethod
    def is_empty(self) -> bool:
        """Tell whether the request has no prompt, and so only loads or unloads its model."""

    @abstractmethod
    def _no_text(self) -> Json: ...

    def empty_reply(self, model: str, reason: Literal["load", "unload"]) -> Json:
        return (
            heading(self.model or model) | self._no_text() | {"done": True, "done_reason": reason}
        )

    def structures(self) -> list[tuple[str, Structure | None]]:
        schema = ANY_OBJECT if self.format == "json" else self.format or None
        return [*super().structures(), ("format", of_schema(schema, "format"))]

    def _ollama_request(self, prompt: AnyPrompt, defaults: Defaults) -> GenerateRequest:
        body = self.model_copy(update=self.options.as_fields()) if self.options else self
        logprobs = (self.top_logprobs or 0) if self.logprobs else None
        return body._request([prompt], defaults, logprobs=logprobs)

    def _conversation(self, messages: list[Json], **more: Any) -> Conversation:
        thinking: Json = {"enable_thinking": self.think} if isinstance(self.think, bool) else {}
        effort = effort_arguments(self.think if isinstance(self.think, str) else None)
        return Conversation(messages=messages, optional_arguments=thinking | effort, **more)


class OllamaFunction(RequestModel):
    name: str
    arguments: Json | str | None = None


class OllamaCall(RequestModel):
    id: str | None = None
    function: OllamaFunction


class OllamaMessage(RequestModel):
    role: str
    content: str | None = None
    thinking: str | None = None
    images: ListOf[str] | None = None
    tool_calls: ListOf[OllamaCall] | None = None
    tool_name: str | None = None
    tool_call_id: str | None = None


class OllamaTool(RequestModel):
    function: FunctionDefinition

    def tool(self) -> Tool:
        """Read the tool. Go clients write the parts of a schema that they lack as null or ""."""
        given = (self.function.parameters or {}).items()
        schema = {key: value for key, value in given if value not in (None, "")}
        return replace(self.function.tool(), parameters=schema)


class OllamaChatBody(OllamaBody):
    """Answer a conversation, in Ollama's terms."""

    messages: ListOf[OllamaMessage] | None = None
    tools: Annotated[ListOf[OllamaTool], Field(max_length=MAX_TOOLS)] | None = None

    @property
    def is_empty(self) -> bool:
        return not self.messages

    def to_request(self, defaults: Defaults) -> GenerateRequest:
        messages = _in_openai_terms(self.messages or [])
        last = messages[-1] if messages else {}
        is_prefill = last.get("role") == "assistant" and not last["tool_calls"]
        if is_prefill and not last["content"]:
            messages, is_prefill = messages[:-1], False
        conversation = self._conversation(
            messages,
            tools=[each.tool() for each in self.tools or ()],
            ending="continue" if is_prefill else "reply",
        )
        return self._ollama_request(conversation, defaults)

    def writer(self, generation: Generation) -> OllamaChatWriter:
        return OllamaChatWriter(generation, self.model)

    def _no_text(self) -> Json:
        return {"message": {"role": "assistant", "content": ""}}


class OllamaGenerateBody(OllamaBody):
    """Answer a prompt, in Ollama's terms."""

    prompt: str | None = None
    suffix: str | None = None
    system: str | None = None
    raw: bool | None = None
    context: ListOf[StrictInt] | None = None
    images: ListOf[str] | None = None

    @property
    def is_empty(self) -> bool:
        return not (self.prompt or self.suffix or self.images)

    def to_request(self, defaults: Defaults) -> GenerateRequest:
        if self.images:
            raise RequestError("this server takes only text, and no images", "images")
        if self.raw and (self.system or self.context):
            raise RequestError("raw cannot be given with system or context", "raw")
        prompt: AnyPrompt = self.prompt or ""
        if self.suffix:
            prompt = Infill(prefix=self.prompt or "", suffix=self.suffix, param="suffix")
        elif not self.raw:
            system = [{"role": "system", "content": self.system}] if self.system else []
            prompt = self._conversation([*system, {"role": "user", "content": prompt}])
        return self._ollama_request(prompt, defaults)

    def request_for(self, frontend: Frontend) -> GenerateRequest:
        request = super().request_for(frontend)
        [prompt], earlier = request.prompts, self.context or []
        if not isinstance(prompt, Conversation):
            return request
        if not frontend.model.chat_format:
            text = "\n\n".join(message["content"] for message in prompt.messages)
            return replace(request, prompts=[[*earlier, text]])
        if not earlier:
            return request
        tokens, _ = frontend.prompts.encode_conversation(prompt)
        return replace(request, prompts=[[*earlier, *tokens]])

    def writer(self, generation: Generation) -> OllamaGenerateWriter:
        return OllamaGenerateWriter(generation, self.model, with_context=not self.raw)

    def _no_text(self) -> Json:
        return {"response": ""}


def _in_openai_terms(messages: list[OllamaMessage]) -> list[Json]:
    """Translate messages. Most clients give calls no ids, so results are paired in order."""
    translated, unanswered, count = [], deque[Json](), 0
    for message in messages:
        calls = []
        for call in message.tool_calls or ():
            function = {"name": call.function.name, "arguments": call.function.arguments}
            calls.append({"id": call.id or f"call{(count := count + 1):05}", "function": function})
        each: Json = {
            "role": message.role.lower(),
            "content": message.content or "",
            "reasoning": message.thinking or None,
            "images": message.images or None,
            "tool_calls": calls,
        }
        if each["role"] == "tool":
            answered = unanswered.popleft() if unanswered else {"function": {}}
            each["tool_call_id"] = message.tool_call_id or answered.get("id")
            each["name"] = message.tool_name or answered["function"].get("name")
        elif calls:
            unanswered = deque(calls)
        translated.append(each)
    return translated
