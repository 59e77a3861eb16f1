"""Normalizes the messages that clients send, and rewrites them for templates that take less."""

import contextlib
import json
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any, NamedTuple

from outrider.api.errors import RequestError
from outrider.frontend.chat.conversation import MAX_MESSAGES, Message
from outrider.system.json_limits import parse_within_limits
from outrider.text.control_tokens import CALL_CLOSE, CALL_OPEN

Messages = list[dict[str, Any]]

_ROLES = ("system", "developer", "user", "assistant", "tool", "function")
_ROLE_ALIASES = {"developer": "system", "function": "tool"}
_MEDIA = ("image", "audio", "video", "file", "document")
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
    """Says which conversations a template renders without an error or a dropped message."""

    repeated_roles: bool
    several_calls: bool
    system: bool
    late_system: bool

    def adapt(self, messages: Messages) -> Messages:
        if not self.several_calls:
            messages = _with_one_call_each(messages)
        if not (self.system and self.late_system):
            kept = int(self.system and messages[0]["role"] == "system")
            messages = messages[:kept] + _merged_into_user(messages[kept:], "system", "\n\n")
        return messages if self.repeated_roles else _with_roles_alternating(messages)


def normalized(messages: Sequence[Message]) -> Messages:
    """Return copies with one of four roles, text as content, and parsed tool arguments."""
    if isinstance(messages, str | Mapping) or not messages:
        raise RequestError("messages must be a list of at least one message", "messages")
    if len(messages) > MAX_MESSAGES:
        raise RequestError(f"messages is over the limit of {MAX_MESSAGES:,}", "messages")
    return [_normalized(message, f"messages[{index}]") for index, message in enumerate(messages)]


def require_text(content: object, where: str) -> None:
    """Refuse images, audio, video and files, under any API's name for them."""
    for part in content if isinstance(content, list) else [content]:
        kind = part.get("type") if isinstance(part, Mapping) else None
        if isinstance(kind, str) and any(medium in kind for medium in _MEDIA):
            raise _not_text(f"a part of the type {kind[:50]!r}", where)


def with_tools_as_text(messages: Messages, tools: Sequence[Mapping[str, Any]]) -> Messages:
    """Write tools, calls and results as text in Hermes's format, for a template without tools."""
    plain = _merged_into_user([_as_text(message) for message in messages], "tool", "\n")
    if not tools:
        return plain
    instructions = _TOOL_INSTRUCTIONS % "\n".join(_json(tool["function"]) for tool in tools)
    if plain[0]["role"] == "system":
        instructions = f"{plain.pop(0)['content']}\n\n{instructions}"
    return [{"role": "system", "content": instructions}, *plain]


def _with_roles_alternating(messages: Messages) -> Messages:
    """Join consecutive messages of the user, or of the assistant, that have no tool calls."""
    result: Messages = []
    for role, group in groupby(messages, key=lambda message: message["role"]):
        run = list(group)
        if role in ("user", "assistant") and not any("tool_calls" in each for each in run):
            run = [run[0] | {"content": "\n\n".join(each["content"] for each in run)}]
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


def _normalized(message: Message, where: str) -> dict[str, Any]:
    if not isinstance(message, Mapping) or message.get("role") not in _ROLES:
        raise RequestError(f"{where} needs a role, one of {', '.join(_ROLES)}", where)
    if "content" not in message and message["role"] != "assistant":
        raise RequestError(f"{where} has no content", where)
    given = {key: value for key, value in message.items() if value is not None}
    if attached := next((key for key in ("images", "audio") if given.get(key)), None):
        raise _not_text(attached, where)
    given["role"] = _ROLE_ALIASES.get(given["role"], given["role"])
    given["content"] = _text_of(given.get("content", ""), where)
    if isinstance(given.get("reasoning"), str):
        given.setdefault("reasoning_content", given["reasoning"])
    calls = given.pop("tool_calls", [])
    if "function_call" in given:
        calls = [{"function": given.pop("function_call")}]
    if not isinstance(calls, list):
        raise RequestError(f"{where}.tool_calls must be a list", where)
    return given | ({"tool_calls": [_call(call, where) for call in calls]} if calls else {})


def _text_of(content: object, where: str) -> str:
    if isinstance(content, str):
        return content
    require_text(content, where)
    if isinstance(content, list):
        texts = [p.get("text", p.get("refusal")) if isinstance(p, Mapping) else p for p in content]
        if all(isinstance(text, str) for text in texts):
            return "\n".join(map(str, texts))
    raise RequestError(f"{where}.content must be text, or a list of text parts", where)


def _not_text(what: str, where: str) -> RequestError:
    reason = "this server takes only text, and no images, audio, video or files"
    return RequestError(f"{where} has {what}, but {reason}", where)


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
    texts = [message["content"], *(f"{CALL_OPEN}\n{_json(call)}\n{CALL_CLOSE}" for call in calls)]
    rest = {key: value for key, value in message.items() if key != "tool_calls"}
    return rest | {"content": "\n".join(filter(None, texts))}


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
