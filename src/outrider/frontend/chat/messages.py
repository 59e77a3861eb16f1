"""Normalizes the messages that clients send, and rewrites them for templates that take less."""

import contextlib
import json
from collections.abc import Mapping, Sequence
from itertools import groupby, takewhile, zip_longest
from typing import Any, NamedTuple

from outrider.api.errors import RequestError
from outrider.frontend.chat.content import ContentReader, refuse_media
from outrider.frontend.chat.conversation import MAX_MESSAGES, Message, Tool
from outrider.system.json_limits import parse_within_limits
from outrider.text.control_tokens import CALL_CLOSE, CALL_OPEN

Messages = list[dict[str, Any]]

_ROLES = ("system", "developer", "user", "assistant", "tool", "function")
_ROLE_ALIASES = {"developer": "system", "function": "tool"}
_TOOL_INSTRUCTIONS = f"""\
You can use these tools, which are described one to a line:
<tools>
%s
</tools>
To use one, write its name and arguments as JSON, in this form:
{CALL_OPEN}
{{"name": "the tool's name", "arguments": {{"an argument": "its value"}}}}
{CALL_CLOSE}
Its result will come back inside <tool_response> tags. If no tool is needed, just answer."""


class TemplateCapabilities(NamedTuple):
    """Says which conversations a template renders without an error or a dropped message.

    With `user_drops_reasoning`, a user's message erases earlier reasoning, and a result does not.
    """

    repeated_roles: bool
    several_calls: bool
    system: bool
    late_system: bool
    user_drops_reasoning: bool

    def adapt(self, messages: Messages) -> Messages:
        if not self.several_calls:
            messages = _with_one_call_each(messages)
        if not (self.system and self.late_system):
            opening = [*takewhile(lambda each: each["role"] == "system", messages)] * self.system
            rest = self._with_system_in_results(messages[len(opening) :])
            messages = [_joined(opening)] if opening else []
            messages += _merged_into_user(rest, "system", "\n\n")
        return messages if self.repeated_roles else _with_roles_alternating(messages)

    def _with_system_in_results(self, messages: Messages) -> Messages:
        """Move each system message that has no user's message beside it into a tool's result.

        As a user's message it would begin a new turn, and so erase the reasoning of the tool loop.
        """
        runs = [[*run] for _, run in groupby(messages, key=lambda each: each["role"] == "system")]
        kept: Messages = []
        for run, following in zip_longest(runs, runs[1:]):
            before, after = kept[-1] if kept else {}, following[0] if following else {}
            roles = before.get("role"), after.get("role")
            if run[0]["role"] != "system" or "user" in roles:
                kept += run
                continue
            text = f"<system_message>\n{_joined(run)['content']}\n</system_message>"
            if "tool" in roles:
                (before if roles[0] == "tool" else after)["content"] += f"\n\n{text}"
            elif self.user_drops_reasoning and roles[0] == "assistant":
                kept.append({"role": "tool", "content": text})
            else:
                kept += run
        return kept


def normalized(messages: Sequence[Message], tools: Sequence[Tool] = ()) -> Messages:
    """Return copies with one of four roles, text as content, and parsed tool arguments.

    Images, audio and files are refused only where the user has just sent them. Anywhere else they
    become a line of text, since an agent would send them again with every later request.
    """
    if isinstance(messages, str) or not (isinstance(messages, Sequence) and messages):
        raise RequestError("messages must be a list of at least one message", "messages")
    if len(messages) > MAX_MESSAGES:
        raise RequestError(f"messages is over the limit of {MAX_MESSAGES:,}", "messages")
    reader = ContentReader(tools)
    result = [_normalized(each, f"messages[{i}]", reader) for i, each in enumerate(messages)]
    roles = [message["role"] for message in result]
    newest = max((i for i, role in enumerate(roles) if role == "user"), default=0)
    # Where results can only be text, agents put a tool's image into a user's message after them.
    is_of_a_tool = roles[:newest][-1:] == ["tool"]
    # A last message of the assistant's is the beginning of the reply, and no answer.
    is_answered = "assistant" in roles[newest:-1] or "tool" in roles[newest:]
    if roles[newest] == "user" and not (is_of_a_tool or is_answered):
        refuse_media(messages[newest], f"messages[{newest}]")
    return result


def with_instructions(messages: Messages, instructions: str) -> Messages:
    """Add text to the system message, or make one of it."""
    if messages[0]["role"] == "system":
        instructions = f"{messages.pop(0)['content']}\n\n{instructions}"
    return [{"role": "system", "content": instructions}, *messages]


def with_tools_as_text(messages: Messages, tools: Sequence[Mapping[str, Any]]) -> Messages:
    """Write tools, calls and results as text in Hermes's format, for a template without tools."""
    plain = _merged_into_user([_as_text(message) for message in messages], "tool", "\n")
    if not tools:
        return plain
    listed = "\n".join(as_json(tool["function"]) for tool in tools)
    return with_instructions(plain, _TOOL_INSTRUCTIONS % listed)


def _joined(run: Messages) -> dict[str, Any]:
    return run[0] | {"content": "\n\n".join(each["content"] for each in run)}


def _with_roles_alternating(messages: Messages) -> Messages:
    """Join consecutive messages of the user, or of the assistant, that have no tool calls."""
    result: Messages = []
    for role, group in groupby(messages, key=lambda message: message["role"]):
        run = list(group)
        if role in ("user", "assistant") and not any("tool_calls" in each for each in run):
            run = [_joined(run)]
        result += run
    return result


def with_objects_as_arguments(messages: Messages) -> Messages:
    """Empty the arguments of calls that were cut off, for a template that iterates over them."""
    for message in messages:
        for call in message.get("tool_calls", ()):
            if not isinstance(call["function"]["arguments"], dict):
                call["function"]["arguments"] = {}
    return messages


def _with_one_call_each(messages: Messages) -> Messages:
    result: Messages = []
    for message in messages:
        calls = message.get("tool_calls", ())
        result += [
            message | {"tool_calls": [call], "content": "" if index else message["content"]}
            for index, call in enumerate(calls)
        ] or [message]
    return result


def _normalized(message: Message, where: str, reader: ContentReader) -> dict[str, Any]:
    if not isinstance(message, Mapping) or message.get("role") not in _ROLES:
        raise RequestError(f"{where} needs a role, one of {', '.join(_ROLES)}", where)
    if "content" not in message and message["role"] != "assistant":
        raise RequestError(f"{where} has no content", where)
    given = {key: value for key, value in message.items() if value is not None}
    given["role"] = _ROLE_ALIASES.get(given["role"], given["role"])
    given["content"] = reader.text_of(given, where)
    if isinstance(given.get("reasoning"), str):
        given.setdefault("reasoning_content", given["reasoning"])
    calls = given.pop("tool_calls", [])
    if "function_call" in given:
        calls = [{"function": given.pop("function_call")}]
    if not isinstance(calls, list):
        raise RequestError(f"{where}.tool_calls must be a list", where)
    return given | ({"tool_calls": [_call(call, where) for call in calls]} if calls else {})


def _call(call: object, where: str) -> dict[str, Any]:
    function = call.get("function") if isinstance(call, dict) else None
    if not (isinstance(call, dict) and isinstance(function, dict) and function.get("name")):
        raise RequestError(f"each of {where}.tool_calls needs a function with a name", where)
    arguments: Any = function.get("arguments") or {}
    # The arguments of a call that was cut off are not valid JSON, and stay text.
    if isinstance(arguments, str):
        with contextlib.suppress(ValueError):
            arguments = parse_within_limits(arguments, where)
    named = {"name": function["name"], "arguments": arguments}
    return call | {"type": "function", "function": named}


def _merged_into_user(messages: Messages, role: str, separator: str) -> Messages:
    """Merge messages of `role` with adjacent user messages, since roles may have to alternate."""
    result: Messages = []
    for mergeable, group in groupby(messages, key=lambda each: each["role"] in (role, "user")):
        run = list(group)
        if mergeable and any(message["role"] == role for message in run):
            run = [{"role": "user", "content": separator.join(each["content"] for each in run)}]
        result += run
    return result


def _as_text(message: dict[str, Any]) -> dict[str, Any]:
    if message["role"] == "tool":
        return message | {"content": f"<tool_response>\n{message['content']}\n</tool_response>"}
    calls = (call["function"] for call in message.get("tool_calls", ()))
    texts = [message["content"], *(f"{CALL_OPEN}\n{as_json(call)}\n{CALL_CLOSE}" for call in calls)]
    rest = {key: value for key, value in message.items() if key != "tool_calls"}
    return rest | {"content": "\n".join(filter(None, texts))}


def as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
