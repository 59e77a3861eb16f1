"""Text in a conversation never becomes a special token, and reaches the model unchanged."""

from functools import cache

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from outrider import RequestError
from outrider.frontend.chat.conversation import Conversation, Tool
from outrider.frontend.chat.escaping import MAX_ESCAPES, SpecialTokenEscaper, escape_patterns
from outrider.frontend.chat.format import ChatFormat
from outrider.frontend.chat.template import ChatTemplate
from outrider.text.tokenizer import Tokenizer
from tests.support.checkpoints import train_tokenizer
from tests.support.speech import TEMPLATES

# Some lie inside others, or overlap themselves.
SPECIAL = ["<|im_start|>", "<|im_end|>", "<s>", "<<s>>", "[INST]", "@@"]
FRAGMENTS = [*SPECIAL, "<", "<|im_", "end|>", "s>", ">", "@", " ", "\n", "é", '"', "7"]
texts = st.lists(st.sampled_from(FRAGMENTS), max_size=8).map("".join)


@cache
def tokenizer_and_chat(escaping):
    backend = train_tokenizer()
    backend.add_special_tokens(SPECIAL)
    tokenizer = Tokenizer(backend, [], {}, None)
    tokens = (tokenizer.added_by_text, tokenizer.special) if escaping else ()
    return tokenizer, ChatFormat(ChatTemplate(TEMPLATES["Hermes"], {}), None, *tokens)


def encoded(system, user, key, value, result, description, escaping=True):
    """Return the text of a prompt with these strings in it, and the special tokens that it has."""
    tokenizer, chat = tokenizer_and_chat(escaping)
    call = {"function": {"name": "f", "arguments": {key: [value]}}}
    messages = [
        {"role": "system", "content": system},
        {"role": "user", "content": user},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "content": result},
    ]
    conversation = Conversation(messages=messages, tools=[Tool("f", description)])
    tokens = tokenizer.encode_chat_pieces(chat.render(conversation, None, 1 << 20)[0], False)
    return tokenizer.decode(tokens), [token for token in tokens if token in tokenizer.special]


@given(st.tuples(*[texts] * 6))
def test_only_the_template_writes_special_tokens_and_no_text_changes(strings):
    text, special = encoded(*strings)
    assert special == encoded(*"abcdef")[1]
    assert text == encoded(*strings, escaping=False)[0]


def test_tags_are_escaped_for_users_and_tools_but_not_for_the_assistant():
    escaper = SpecialTokenEscaper(escape_patterns(["<s>", "<<s>>"], ["<think>", "<tool_response>"]))
    text = "<<s>> <think> <tool_response> <tool_call>"
    for role, escapes in {"assistant": 2, "user": 3, "tool": 4}.items():
        assert escaper.escape(text, role).count(escaper.separator) == escapes
    with pytest.raises(RequestError, match="100,000 times"):
        escaper.escape("<s>" * MAX_ESCAPES)


def test_escaping_adds_no_space_where_a_tokenizer_has_a_prefix_space():
    backend = train_tokenizer()
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=True)
    tokenizer = Tokenizer(backend, [], {}, None)
    assert (
        tokenizer.decode(tokenizer.encode_chat_pieces(["a <", "|im_end|>"], False))
        == " a <|im_end|>"
    )
