"""Reads the keyword arguments of a chat in the Python API, which have the names of vLLM's."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, TypedDict, Unpack

from outrider.api.errors import RequestError, refuse
from outrider.api.suggestions import did_you_mean
from outrider.frontend.chat.conversation import (
    Conversation,
    Message,
    Tool,
    effort_arguments,
    ending_of,
)


class ChatOptions(TypedDict, total=False):
    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: Literal["auto", "none", "required"] | Mapping[str, Any] | None
    parallel_tool_calls: bool
    add_generation_prompt: bool
    continue_final_message: bool
    reasoning_effort: str | None
    thinking_token_budget: int | None
    chat_template_kwargs: Mapping[str, Any] | None


def conversation_of(messages: Sequence[Message], **options: Unpack[ChatOptions]) -> Conversation:
    known = ChatOptions.__annotations__
    if unknown := next((name for name in options if name not in known), None):
        hint = "; give it to LLM" if unknown == "chat_template" else did_you_mean(unknown, known)
        raise TypeError(f"a chat has no argument {unknown!r}{hint}")
    if not isinstance(tools := options.get("tools") or (), Iterable):
        refuse("tools", "a list", tools, RequestError)
    if not isinstance(variables := options.get("chat_template_kwargs") or {}, Mapping):
        refuse("chat_template_kwargs", "a dictionary", variables, RequestError)
    choice, parallel = (
        options.get("tool_choice") or "auto",
        options.get("parallel_tool_calls", True),
    )
    names = None
    if isinstance(choice, Mapping):
        choice, parallel, names = "required", False, {_tool(choice, "tool_choice").name}
    if choice not in ("auto", "none", "required"):
        refuse("tool_choice", "auto, none, required or a function", choice, RequestError)
    effort = effort_arguments(options.get("reasoning_effort"))
    return Conversation(
        messages=messages,
        tools=[_tool(each, "tools") for each in tools],
        tool_choice=choice,
        callable_names=names,
        parallel_calls=parallel,
        ending=ending_of(
            options.get("add_generation_prompt"), options.get("continue_final_message")
        ),
        template_arguments=effort | dict(variables),
        thinking_budget=options.get("thinking_token_budget"),
    )


def _tool(given: object, param: str) -> Tool:
    function = given.get("function", given) if isinstance(given, Mapping) else None
    if not (
        isinstance(function, Mapping)
        and isinstance(function.get("name"), str)
        and isinstance(function.get("description") or "", str)
        and isinstance(function.get("parameters") or {}, Mapping)
        and "input_schema" not in function
    ):
        form = '{"type": "function", "function": {"name": ..., "parameters": ...}}'
        refuse(param, f"in the form {form}", given, RequestError)
    keys = ("name", "description", "parameters", "strict")
    return Tool(**{key: function[key] for key in keys if key in function})
