"""Converts the items of a response's input to chat messages."""

from collections.abc import Sequence
from typing import Any

from pydantic import TypeAdapter, ValidationError

from outrider.api.errors import RequestError
from outrider.frontend.chat.content import reference_to, unseen
from outrider.frontend.chat.messages import Messages
from outrider.server.dialects.base import Json
from outrider.server.dialects.responses.tools import TOOL_SEARCH, AnyTool, Toolbox, Tools, qualified
from outrider.server.dialects.tools import is_a_slip

_KNOWN = (
    *("message", "reasoning", "function_call", "custom_tool_call", "tool_search_call"),
    *("function_call_output", "custom_tool_call_output", "tool_search_output", "additional_tools"),
)
_TOOLS = TypeAdapter[list[AnyTool]](Tools)


def messages_of(items: Sequence[Json], toolbox: Toolbox) -> Messages:
    """Return the messages, and add the tools that the items bring to the toolbox.

    The assistant's reasoning, text and calls make one message.
    """
    messages: Messages = []

    def assistant(*unless_it_has: str) -> Json:
        last = messages[-1] if messages else {}
        if last.get("role") != "assistant" or any(key in last for key in unless_it_has):
            messages.append({"role": "assistant"})
        return messages[-1]

    def call(item: Json, name: object, arguments: object) -> None:
        function = {"name": qualified(name, item.get("namespace")), "arguments": arguments}
        calls = assistant().setdefault("tool_calls", [])
        calls.append({"id": item.get("call_id"), "function": function})

    def result(item: Json, content: object) -> None:
        messages.append({"role": "tool", "tool_call_id": item.get("call_id"), "content": content})

    for index, item in enumerate(items):
        match {"type": "message"} | item:
            case {"type": "message", "role": "assistant", "content": content}:
                assistant("content", "tool_calls")["content"] = content
            case {"type": "message", "role": role, "content": content}:
                messages.append({"role": role, "content": content})
            case {"type": "reasoning"}:
                assistant("content", "tool_calls")["reasoning_content"] = _reasoning(item)
            case {"type": "function_call", "call_id": _, "name": str(name), "arguments": given}:
                call(item, name, given)
            case {"type": "custom_tool_call", "call_id": _, "name": str(name), "input": text}:
                call(item, name, {"input": text})
            case {"type": "tool_search_call", "arguments": given}:
                call(item, TOOL_SEARCH, given)
            case {"type": "function_call_output" | "custom_tool_call_output", "output": output}:
                result(item, output)
            case {"type": "tool_search_output", "tools": tools}:
                found = toolbox.add(_tools(tools, index), deferred=True)
                result(item, [*map(reference_to, found)] or "No tool was found.")
            case {"type": "additional_tools", "tools": tools}:
                # Before any turn, there is no cached prefix to keep.
                is_late = any(message["role"] == "assistant" for message in messages)
                if (added := toolbox.add(_tools(tools, index), deferred=is_late)) and is_late:
                    messages.append({"role": "system", "content": [*map(reference_to, added)]})
            case {"type": str(kind), "encrypted_content": str()} if "compaction" in kind:
                messages.append({"role": "user", "content": unseen(kind)})
            case {"type": str(kind)} if not is_a_slip(kind[:100], _KNOWN):
                pass  # Such as a hosted tool's call. A refusal would recur with every later turn.
            case _:
                kinds = "message, reasoning, call of a tool, or output of one"
                raise RequestError(f"input[{index}] must be a whole {kinds}", "input")
    return messages


def _tools(given: Any, index: int) -> list[AnyTool]:
    try:
        return _TOOLS.validate_python(given)
    except ValidationError as error:
        reason = error.errors()[0]["msg"][:300]
        raise RequestError(f"input[{index}].tools must list tools: {reason}", "input") from None


def _reasoning(item: Json) -> str:
    parts = item.get("content") or item.get("summary")
    if not isinstance(parts, list):
        return ""
    texts = (part.get("text") for part in parts if isinstance(part, dict))
    return "\n".join(text for text in texts if isinstance(text, str))
