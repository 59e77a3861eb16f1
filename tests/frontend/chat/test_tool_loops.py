"""A tool loop in each family's published template, against transformers' rendering of it."""

import copy
import json

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from outrider.frontend.chat.conversation import Conversation, Tool
from outrider.frontend.chat.format import ChatFormat
from outrider.frontend.chat.template import ChatTemplate
from tests.frontend.chat.chats import TOKENS, accepts, however_split, rendered
from tests.support.published_templates import download_llama_cpps, published, source_of

PROPERTIES = {"path": {"type": "string"}, "lines": {"type": "array"}, "all": {"type": "boolean"}}
TOOLS = [Tool("read", "Reads a file", {"properties": PROPERTIES}), Tool("wait", "Waits")]
ARGUMENTS = {"path": 'é "a"\n<b>', "lines": [1, "two"], "all": True}
OPENING = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Read it."}]
THINKING = {"enable_thinking": True}


def loop(ids=("a", "b", "c"), spell=json.dumps):
    """Two rounds of calls, of which the first has two."""
    first, second, third = (
        {"id": each, "type": "function", "function": {"name": name, "arguments": spell(arguments)}}
        for each, name, arguments in zip(
            ids, ("read", "wait", "read"), (ARGUMENTS, {}, {"path": "b"}), strict=True
        )
    )
    results = [
        {"role": "tool", "tool_call_id": each, "content": f"R{n}"} for n, each in enumerate(ids)
    ]
    return [
        *copy.deepcopy(OPENING),
        {
            "role": "assistant",
            "reasoning_content": "HM",
            "content": "So.",
            "tool_calls": [first, second],
        },
        *results[:2],
        {"role": "assistant", "reasoning_content": "AH", "content": "", "tool_calls": [third]},
        results[2],
    ]


def by_transformers(source, messages, **variables):
    tools = [tool.described() for tool in TOOLS]
    [text], _ = render_jinja_template(
        [messages], tools, chat_template=source, add_generation_prompt=True, **variables
    )
    return text


def ours(source, messages, **settings):
    return rendered(source, *messages, tools=TOOLS, template_arguments=THINKING, **settings)


def check_loop(source, parser, matcher_for):
    text, shape = ours(source, loop())
    assert shape.tool_parser.name == parser

    # transformers wants what Outrider derives: parsed arguments, Kimi's ids, and DeepSeek's list.
    ids = (
        ("functions.read:0", "functions.wait:1", "functions.read:2") if parser == "Kimi" else "abc"
    )
    as_text = parser == "DeepSeek" and "tojson" not in source
    messages = loop(ids, lambda given: json.dumps(given, ensure_ascii=False) if as_text else given)
    if parser == "DeepSeek":
        messages = shape.tool_parser.introduce_tools(messages, [t.described() for t in TOOLS])
        assert "Reads a file" in text
    assert text == by_transformers(source, messages, thinking=True, **THINKING)

    # The calls that the template writes are those that the grammar and the parser take.
    opening, closing = shape.tool_parser.opening, shape.tool_parser.closing or "</tool_call>"
    turn = text[text.index("So.") : text.index("R0")]
    calls = turn[turn.index(opening) : turn.rindex(closing) + len(closing)]
    made = json.dumps(ARGUMENTS, ensure_ascii=False)
    parts = [("call", "read"), ("arguments", made), ("call", "wait"), ("arguments", "{}")]
    for choice in ("auto", "required"):
        _, shape = ours(source, OPENING, tool_choice=choice)
        thought = f"</think>{shape.tool_parser.after_reasoning}" * (shape.reasoning == "begun")
        matcher = matcher_for(*shape.grammar("")[:2])
        assert accepts(matcher, matcher_for.tokenizer.encode(thought + calls, False))
        assert however_split(shape, thought + calls) == (parts, True)


@pytest.mark.parametrize(
    ("path", "parser"),
    [
        pytest.param(path, parser, id=path.stem)
        for pattern, parser in [
            ("glm*", "GLM"),
            ("deepseekv3_v[456]", "DeepSeek"),
            ("deepseekv4*", "DSML"),
        ]
        for path in published(pattern)
    ],
)
def test_a_loop_is_as_published(path, parser, matcher_for):
    check_loop(path.read_text(), parser, matcher_for)


@pytest.fixture(scope="module")
def llama_cpps(tmp_path_factory):
    return download_llama_cpps(tmp_path_factory.mktemp("templates"))


@pytest.mark.real_model
@pytest.mark.parametrize(
    ("name", "parser"),
    [
        ("moonshotai-Kimi-K2", "Kimi"),
        ("GLM-4.6", "GLM"),
        ("GLM-4.7-Flash", "GLM"),
        ("deepseek-ai-DeepSeek-V3.1", "DeepSeek"),
        ("deepseek-ai-DeepSeek-V3.2", "DSML"),
        ("deepseek-ai-DeepSeek-V4", "DSML"),
    ],
)
def test_a_loop_is_as_in_the_templates_of_gguf_files(name, parser, llama_cpps, matcher_for):
    check_loop(llama_cpps[name], parser, matcher_for)


def test_no_text_can_write_the_markers_of_turns_though_they_are_not_special():
    markers = ["<｜User｜>", "<｜tool▁output▁end｜>"]
    tokens = TOKENS | {marker: 900 + n for n, marker in enumerate(markers)}
    chat = ChatFormat(ChatTemplate(source_of("deepseekv3_v6"), {}), None, tokens)
    messages = loop()
    honest, _ = chat.render(Conversation(messages=messages, tools=TOOLS), None, 1 << 20)
    messages[-1]["content"] = "".join(markers)
    pieces, _ = chat.render(Conversation(messages=messages, tools=TOOLS), None, 1 << 20)
    for marker in markers:
        assert sum(piece.count(marker) for piece in pieces) == "".join(honest).count(marker)


NOTE = {"role": "system", "content": "NOTE"}
ANSWER = {"role": "assistant", "reasoning_content": "OH", "content": "Done."}
FAMILIES = ["qwen3", "qwen3_5_think", "qwen3_6", "qwen3_8", "glm4_7", "deepseekv3_v6", "gemma4"]


@pytest.mark.parametrize("name", [*FAMILIES, "gptoss", "llama3_1"])
@pytest.mark.parametrize("place", range(3, len(loop()) + 1))
def test_a_late_system_message_is_shown_and_leaves_all_before_it_alone(name, place):
    messages, source = loop(), source_of(name)
    before, _ = ours(source, messages)
    after, _ = ours(source, [*messages[:place], NOTE, *messages[place:]])
    last_kept = "Read it." if place == 3 else "R0" if place <= 5 else "R1"
    assert after.startswith(before[: before.index(last_kept) + len(last_kept)])
    assert after.count("NOTE") == 1
    assert [word in after for word in ("HM", "AH")] == [word in before for word in ("HM", "AH")]


def test_a_system_message_after_an_answer_erases_no_reasoning():
    source = source_of("qwen3_5_think")
    before, _ = ours(source, [*loop(), ANSWER], ending="bare")
    after, _ = ours(source, [*loop(), ANSWER, NOTE])
    assert after.startswith(before)
    assert all(word in after for word in ("HM", "AH", "OH", "NOTE"))


def test_several_opening_system_messages_all_stay_the_systems():
    text, _ = ours(source_of("qwen3_5_think"), [NOTE, *OPENING])
    assert "NOTE\n\nBe brief.<|im_end|>\n<|im_start|>user\nRead it." in text


def test_the_switch_for_reasoning_reaches_templates_with_other_words_for_it():
    def prompt(name, enabled):
        arguments = {"enable_thinking": enabled}
        return rendered(source_of(name), *OPENING, template_arguments=arguments)[0]

    assert prompt("deepseekv3_v6", True).endswith("<think>")
    assert prompt("deepseekv3_v6", False).endswith("</think>")
    assert "Effort: Max" in prompt("glm5_3_flash", True)
    assert "Effort: Low" in prompt("glm5_3_flash", False)
