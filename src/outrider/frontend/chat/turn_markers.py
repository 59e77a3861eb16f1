"""Finds the text that a chat template puts around messages, by rendering some."""

import uuid

from outrider.api.errors import RequestError
from outrider.frontend.chat.conversation import Conversation
from outrider.frontend.chat.format import ChatFormat
from outrider.text.vocabulary_bridge import TurnMarkers

_LONGEST_TEXT = 1 << 20


def turn_markers(chat: ChatFormat | None) -> TurnMarkers:
    """Return a template's markers. Without a template that shows every message, they are plain."""
    if chat is None:
        return TurnMarkers()

    def around(*roles: str) -> list[str]:
        content = uuid.uuid4().hex
        messages = [{"role": role, "content": content} for role in roles]
        pieces, _ = chat.render(Conversation(messages=messages), None, _LONGEST_TEXT)
        return "".join(pieces).split(content)

    try:
        alone, conversation = around("user"), around("system", "user", "assistant", "user")
    except RequestError:
        return TurnMarkers()
    if len(conversation) != len(TurnMarkers._fields) - 1:
        return TurnMarkers(user_first=alone[0], reply=alone[-1])
    return TurnMarkers(alone[0], *conversation)
