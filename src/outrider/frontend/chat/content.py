"""Turns the parts of a message's content into text, which is all that a model here can read."""

import json
from collections.abc import Mapping, Sequence

from outrider.api.errors import RequestError
from outrider.frontend.chat.conversation import Message, Tool

_MEDIA = ("image", "audio", "video", "file", "document", "screenshot")
_ATTACHMENTS = ("images", "audio")


class ContentReader:
    """Reads a conversation's messages in order, since it describes each deferred tool only once."""

    def __init__(self, tools: Sequence[Tool]) -> None:
        self._names = {tool.name for tool in tools}
        self._undescribed = {tool.name: tool for tool in tools if tool.deferred}

    def text_of(self, message: Message, where: str) -> str:
        content = "" if message.get("content") is None else message["content"]
        parts = [content] if isinstance(content, str) or medium_of(content) else content
        if isinstance(parts, list):
            texts = [self._text(part, message["role"]) for part in parts]
            texts += (unseen(key) for key in _ATTACHMENTS if message.get(key))
            if all(isinstance(text, str) for text in texts):
                return "\n".join(map(str, texts))
        raise RequestError(f"{where}.content must be text, or a list of text parts", where)

    def _text(self, part: object, role: str) -> object:
        if kind := medium_of(part):
            return unseen(kind)
        match part:
            case {"type": "tool_reference", "name": str(name)}:
                return self._introduction(name)
            case {"text": text} | {"refusal": text}:
                return text
            case {"type": str(kind)} if role == "tool" and kind != "text":
                return unseen(kind)
        return part

    def _introduction(self, name: str) -> str:
        if name not in self._names:
            return f"The tool {name[:128]} is not available."
        if not (tool := self._undescribed.pop(name, None)):
            return f"You can call {name}."
        described = json.dumps(tool.described()["function"], ensure_ascii=False)
        return f"You can now call this tool too: {described}"


def reference_to(name: str) -> dict[str, str]:
    """Return the part with which a message introduces a deferred tool."""
    return {"type": "tool_reference", "name": name}


def unseen(kind: str) -> str:
    """Return the line that stands for a part of a conversation that is not text."""
    return f"[You cannot see this part, of the type {kind[:50]!r}, since you can only read text.]"


def refuse_media(message: Message, where: str) -> None:
    parts = content if isinstance(content := message["content"], list) else [content]
    found = [f"a part of the type {kind[:50]!r}" for kind in map(medium_of, parts) if kind]
    if found := found or [key for key in _ATTACHMENTS if message.get(key)]:
        reason = "this server takes only text, and no images, audio, video or files"
        raise RequestError(f"the user's last message has {found[0]}, but {reason}", where)


def medium_of(part: object) -> str | None:
    """Return the type of a part that is an image, audio, video or a file, in any API's terms."""
    kind = part.get("type") if isinstance(part, Mapping) else None
    return kind if isinstance(kind, str) and any(each in kind for each in _MEDIA) else None
