"""OpenAI's `/v1/chat/completions`."""

from collections import Counter
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import Field

from outrider.api.errors import RequestError
from outrider.frontend.chat.conversation import (
    MAX_TOOLS,
    Conversation,
    Tool,
    effort_arguments,
    ending_of,
)
from outrider.frontend.outputs import RequestOutput
from outrider.frontend.requests import GenerateRequest
from outrider.server.dialects.base import Defaults, Json, described_logprob, new_id
from outrider.server.dialects.body import ListOf, RequestModel
from outrider.server.dialects.generation import Generation
from outrider.server.dialects.openai import OpenAiBody, OpenAiWriter
from outrider.server.dialects.sampling import Alternatives
from outrider.server.dialects.tools import (
    Budget,
    FunctionDefinition,
    ToolMode,
    exactly,
    tool_settings,
)


class ChatFunction(FunctionDefinition):
    defer_loading: bool | None = None

    def tool(self) -> Tool:
        return replace(super().tool(), deferred=bool(self.defer_loading))


class FunctionTool(RequestModel):
    type: Literal["function"] = "function"
    function: ChatFunction


class AllowedTools(RequestModel):
    mode: Literal["auto", "required"]
    tools: ListOf[FunctionTool]


class AllowedToolsChoice(RequestModel):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


class ChatBody(OpenAiBody):
    """Answer a conversation, perhaps by calling tools."""

    messages: ListOf[Json]
    logprobs: bool | None = None
    top_logprobs: Alternatives | None = None
    post_sampling_probs: bool | None = None
    tools: Annotated[ListOf[FunctionTool], Field(max_length=MAX_TOOLS)] | None = None
    tool_choice: ToolMode | FunctionTool | AllowedToolsChoice | None = None
    parallel_tool_calls: bool | None = None
    functions: ListOf[FunctionDefinition] | None = None
    function_call: Literal["none", "auto"] | FunctionDefinition | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    chat_template_kwargs: Json | None = None
    reasoning_effort: str | None = None
    thinking_token_budget: Budget | None = None

    def to_request(self, defaults: Defaults) -> GenerateRequest:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true", "top_logprobs")
        logprobs = (self.top_logprobs or 0) if self.logprobs else None
        prompts, post = [self.conversation()], bool(self.post_sampling_probs)
        return self._request_with_choices(prompts, defaults, logprobs, self.prompt_logprobs, post)

    def writer(self, generation: Generation) -> "ChatWriter":
        return ChatWriter(generation, self)

    def conversation(self) -> Conversation:
        functions = [tool.function for tool in self.tools or ()] or self.functions or ()
        return Conversation(
            messages=self.messages,
            tools=[function.tool() for function in functions],
            ending=ending_of(self.add_generation_prompt, self.continue_final_message),
            template_arguments=effort_arguments(self.reasoning_effort)
            | (self.chat_template_kwargs or {}),
            thinking_budget=self.thinking_token_budget,
            **self._choice_of_tools(),
        )

    @property
    def legacy_functions(self) -> bool:
        return bool(self.functions and not self.tools)

    def _choice_of_tools(self) -> dict[str, Any]:
        choice = self.tool_choice or self.function_call or "auto"
        if isinstance(choice, FunctionTool):
            return exactly(choice.function.name)
        if isinstance(choice, FunctionDefinition):
            return exactly(choice.name)
        parallel = self.parallel_tool_calls is not False and not self.legacy_functions
        if isinstance(choice, str):
            return tool_settings(choice, parallel)
        allowed = choice.allowed_tools
        return tool_settings(allowed.mode, parallel, {tool.function.name for tool in allowed.tools})


class ChatWriter(OpenAiWriter):
    id_prefix = "chatcmpl-"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, generation: Generation, body: ChatBody) -> None:
        super().__init__(generation, body)
        self._legacy = body.legacy_functions
        self._calls_made = Counter[int]()

    def opening_events(self) -> list[Json]:
        role = {"delta": {"role": "assistant", "content": ""}, "logprobs": None}
        return [
            self._event([{"index": index, "finish_reason": None, **role}])
            for index in range(self.generation.request.replies)
        ]

    def _content(self, output: RequestOutput, whole: bool) -> Json:
        message, post = self._message(output), self.generation.request.options.post_sampling_probs
        entries = [described_logprob(entry, as_prob=post) for entry in output.logprobs]
        legacy_call = self._legacy and output.finish == "tool_calls"
        rest = {
            "logprobs": {"content": entries, "refusal": None} if entries else None,
            "finish_reason": "function_call" if legacy_call else output.finish,
        }
        if not whole:
            return {"delta": message or {"content": ""}, **rest}
        for call in message.get("tool_calls", ()):
            del call["index"]
        content = None if {"tool_calls", "function_call"} & message.keys() else ""
        message = {"role": "assistant", "content": content, "refusal": None} | message
        return {"message": message, **rest}

    def _message(self, output: RequestOutput) -> Json:
        message: Json = {}
        if text := output.text_of("text"):
            message["content"] = text
        if reasoning := output.text_of("reasoning"):
            message["reasoning_content"] = message["reasoning"] = reasoning
        if (calls := self._calls(output)) and self._legacy:
            message["function_call"] = calls[0]["function"]
        elif calls:
            message["tool_calls"] = calls
        return message

    def _calls(self, output: RequestOutput) -> list[Json]:
        calls: list[Json] = []
        for kind, text in output.parts:
            if kind == "call":
                function = {"name": text, "arguments": ""}
                head = {"index": self._calls_made[output.index], "id": new_id("call_")}
                calls.append(head | {"type": "function", "function": function})
                self._calls_made[output.index] += 1
            elif kind == "arguments":
                index = self._calls_made[output.index] - 1
                calls = calls or [{"index": index, "function": {"arguments": ""}}]
                calls[-1]["function"]["arguments"] += text
        return calls
