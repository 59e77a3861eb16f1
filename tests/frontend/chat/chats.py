"""Renders conversations and parses replies, for the tests of this folder."""

from itertools import groupby

from outrider.frontend.chat.conversation import Conversation, Tool
from outrider.frontend.chat.format import ChatFormat
from outrider.frontend.chat.shape import ReplyParser
from outrider.frontend.chat.template import ChatTemplate
from outrider.text.control_tokens import DEEPSEEK_TAGS, SENTINELS

PROPERTIES = {"text": {"type": "string"}, "times": {"type": "integer"}}
TOOLS = [Tool("say", "Says it", {"properties": PROPERTIES}), Tool("wait")]
USER = {"role": "user", "content": "hi"}
TOKENS = {name: index for index, name in enumerate([*SENTINELS, *DEEPSEEK_TAGS])}


def rendered(source, *messages, tokens=TOKENS, **settings):
    chat = ChatFormat(ChatTemplate(source, {}), None, tokens)
    pieces, shape = chat.render(Conversation(messages=messages, **settings), None, 1 << 20)
    return "".join(pieces), shape


def with_sentinels(text):
    for name, sentinel in SENTINELS.items():
        text = text.replace(name, sentinel)
    return text


def parsed(shape, pieces):
    """Return the reply's parts, with each run of one kind joined, and whether its calls ended."""
    parser = ReplyParser(shape)
    parts = [part for piece in pieces for part in parser.push(piece, ended=False)]
    parts += parser.push("", ended=True)
    runs = groupby(parts, key=lambda part: part.kind)
    return [(kind, "".join(p.text for p in run)) for kind, run in runs], parser.calls_complete


def however_split(shape, text):
    """Parse the text in one piece and a character at a time, which must come to the same."""
    whole = parsed(shape, [text])
    assert parsed(shape, text) == whole
    return whole


def calling(**fields):
    """Return a history with two calls, one of them cut off, and their results in reverse order."""
    functions = [{"name": "say", "arguments": '{"text": "é"}'}, {"name": "wait", "arguments": "{"}]
    calls = [{"id": function["name"], "function": function} for function in functions]
    results = [{"role": "tool", "tool_call_id": n, "content": n.upper()} for n in ("wait", "say")]
    return USER, {"role": "assistant", "tool_calls": calls, **fields}, *results


def accepts(matcher, tokens):
    matcher = matcher.deep_copy()
    for token in tokens:  # by the mask, as a sampler goes
        if not matcher.compute_logit_bias()[token]:
            return False
        matcher.consume_token(token)
    return matcher.is_accepting()
