"""A conversation in the terms of OpenAI's chat API, into which every other API is translated."""

import json
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from outrider.api.errors import RequestError, check_count
from outrider.structured_output.source import Structure

Message = Mapping[str, Any]
PromptEnding = Literal["reply", "continue", "bare"]

MAX_MESSAGES, MAX_TOOLS = 50_000, 512
_TOOL_NAME = re.compile(r"[\w.:/@-]{1,128}")


@dataclass(frozen=True)
class Tool:
    """A function that the model may call, with a JSON schema as its `parameters`.

    Attributes:
        text_grammar: For a tool that has one parameter, a string: a regex or Lark for its text.
        deferred: The prompt's list leaves it out, since a later message introduces it. So the
            cached prefix stays as it is when an agent finds a tool.
    """

    name: str
    description: str | None = None
    parameters: Mapping[str, Any] | None = None
    strict: bool | None = None
    text_grammar: Structure | None = None
    deferred: bool = False

    def __post_init__(self) -> None:
        if not _TOOL_NAME.fullmatch(self.name):
            allowed = "1 to 128 letters, digits or any of _.:/@-"
            raise RequestError(f"a tool's name must be {allowed}, not {self.name[:200]!r}", "tools")
        schema = self.schema
        if schema["type"] != "object" or not isinstance(schema.get("properties", {}), Mapping):
            raise RequestError(f"the parameters of {self.name} must describe an object", "tools")
        schema_text(schema, "tools")

    @property
    def schema(self) -> dict[str, Any]:
        return {"type": "object", **(self.parameters or {"properties": {}})}

    def refuse_if_strict(self, what: str) -> None:
        """Report a part of the schema that cannot be enforced. Only a strict tool is refused."""
        if self.strict:
            reason = f"this model's tool-call format cannot enforce {what}"
            raise RequestError(f"the tool {self.name} is strict, but {reason}", "tools")

    def described(self) -> dict[str, Any]:
        """Return the tool in the form that chat templates expect."""
        function = {"name": self.name, "description": self.description or ""}
        return {"type": "function", "function": function | {"parameters": self.schema}}


@dataclass(frozen=True, kw_only=True)
class Conversation:
    """The messages and tools of a chat request, with the settings that shape its prompt.

    Attributes:
        callable_names: The tools that may be called, if not all. The prompt still shows all.
        ending: "reply" adds the generation prompt, "continue" leaves the last message open, and
            "bare" does neither.
        template_arguments: More variables for the template, such as `enable_thinking`.
        optional_arguments: Template variables that are dropped if the template rejects them.
        thinking_budget: The number of reasoning tokens after which reasoning is cut short.
    """

    messages: Sequence[Message]
    tools: Sequence[Tool] = ()
    tool_choice: Literal["none", "auto", "required"] = "auto"
    callable_names: Collection[str] | None = None
    parallel_calls: bool = True
    ending: PromptEnding = "reply"
    template_arguments: Mapping[str, Any] = field(default_factory=dict)
    optional_arguments: Mapping[str, Any] = field(default_factory=dict)
    thinking_budget: int | None = None

    def __post_init__(self) -> None:
        if len(self.tools) > MAX_TOOLS:
            raise RequestError(f"tools has {len(self.tools)}; the limit is {MAX_TOOLS}", "tools")
        if self.thinking_budget is not None:
            check_count("thinking_token_budget", self.thinking_budget, 0, error=RequestError)
        names = {tool.name for tool in self.tools}
        if len(names) < len(self.tools):
            raise RequestError("two tools have the same name", "tools")
        if unknown := next((n for n in self.callable_names or () if n not in names), None):
            message = f"tool_choice names {unknown[:200]!r}, which is not among the tools"
            raise RequestError(message, "tool_choice")
        if self.tool_choice == "required" and not self.callable_tools:
            raise RequestError("tool_choice requires a call, but there is no tool", "tool_choice")

    @property
    def listed_tools(self) -> Sequence[Tool]:
        """Return the tools for the template, which explains how to call only if it has some."""
        return [tool for tool in self.tools if not tool.deferred] or self.tools

    @property
    def callable_tools(self) -> list[Tool]:
        names = () if self.tool_choice == "none" else self.callable_names
        return [tool for tool in self.tools if names is None or tool.name in names]


def ending_of(
    add_generation_prompt: bool | None, continue_final_message: bool | None
) -> PromptEnding:
    if continue_final_message and add_generation_prompt:
        param = "continue_final_message"
        raise RequestError(f"{param} and add_generation_prompt cannot both be true", param)
    if continue_final_message:
        return "continue"
    return "bare" if add_generation_prompt is False else "reply"


def effort_arguments(effort: str | None) -> dict[str, Any]:
    """Return the template variables for a reasoning effort. Most read only `enable_thinking`."""
    return {"reasoning_effort": effort, "enable_thinking": effort != "none"} if effort else {}


def schema_text(schema: Mapping[str, Any], param: str) -> str:
    try:
        return json.dumps(schema, allow_nan=False, ensure_ascii=False, separators=(",", ":"))
    except ValueError:
        raise RequestError(f"{param} holds NaN or infinity, which JSON lacks", param) from None
    except TypeError as error:
        raise RequestError(f"{param} is not JSON: {error}", param) from None
