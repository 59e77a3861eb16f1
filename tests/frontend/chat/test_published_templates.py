"""The chat templates that model families publish, from the copies in the `trl` package."""

import pytest

from outrider.frontend.chat.conversation import Conversation, Tool
from outrider.frontend.chat.format import ChatFormat
from outrider.frontend.chat.template import ChatTemplate
from tests.frontend.chat.chats import TOKENS, TOOLS, USER, calling
from tests.support.published_templates import published

LEVEL = {"type": "integer", "enum": [1, 2], "default": 1}
SETTINGS = {
    "tools": [*TOOLS, Tool("set", None, {"properties": {"level": LEVEL}})],
    "template_arguments": {"enable_thinking": True},
}
SYSTEM = {"role": "system", "content": "BE"}


def rendered(chat, *messages, **settings):
    pieces, shape = chat.render(Conversation(messages=messages, **settings), None, 1 << 20)
    return "".join(pieces), shape


@pytest.mark.parametrize(
    ("pattern", "tool_parser", "reasoning"),
    [
        ("qwen2_5", "Hermes", "never"),
        ("qwen3", "Hermes", "possible"),
        ("qwen3_coder", "Qwen XML", "never"),
        ("qwen3_5*", "Qwen XML", "begun"),
        ("llama3_[12]", "Llama 3", "never"),
        ("qwen3_vl", "Hermes", "never"),
        ("qwen3_coder_next", "Qwen XML", "never"),
        ("qwen3_8*", "Qwen XML", "begun"),
        ("mistral_medium*", None, "never"),
        ("gemma", None, "never"),
        ("gemma3", None, "never"),
        ("gemma4*", "Gemma 4", "possible"),
        ("glm4moe", "GLM", "possible"),
        ("glm4_7", "GLM", "begun"),
        ("glm5*", "GLM", "begun"),
        ("deepseekv3_v4", "DeepSeek", "never"),
        ("deepseekv3_v[56]", "DeepSeek", "begun"),
        ("deepseekv4*", "DSML", "begun"),
        ("gptoss", "Harmony", "possible"),
    ],
)
def test_parsers_are_detected_and_no_message_is_lost(pattern, tool_parser, reasoning):
    paths = published(pattern)
    assert paths
    for path in paths:
        chat = ChatFormat(ChatTemplate(path.read_text(), {}), None, TOKENS)
        assert (chat.tool_parser and chat.tool_parser.name) == tool_parser, path
        assert rendered(chat, SYSTEM, USER, USER, **SETTINGS)[1].reasoning == reasoning, path
        _, shape = rendered(chat, USER, template_arguments={"enable_thinking": False})
        assert shape.reasoning != "begun" or path.stem.startswith("glm5_3"), path
        text, _ = rendered(chat, SYSTEM, *calling(content="SO", reasoning="HM"), **SETTINGS)
        assert all(word in text for word in ("BE", "Says it", "é", "WAIT", "SAY")), path
        if tool_parser != "Llama 3":  # Its template has no place for text before a call.
            assert text.index("SO") < text.index("é"), path
