"""Parsers are detected from templates, histories are adapted to them, and replies are parsed."""

import json

import jsonschema
import pytest

from outrider import RequestError
from outrider.frontend.chat.conversation import Tool
from outrider.frontend.chat.shape import ReplyShape
from outrider.frontend.chat.tool_parsers.granite import GraniteToolParser
from outrider.frontend.chat.tool_parsers.hermes import HermesToolParser
from outrider.frontend.chat.tool_parsers.llama3 import Llama3ToolParser
from outrider.frontend.chat.tool_parsers.parameters import ToolParameters
from outrider.frontend.chat.tool_parsers.qwen_xml import QwenXmlToolParser
from tests.frontend.chat.chats import TOOLS, USER, however_split, rendered
from tests.support.checkpoints import TEMPLATE
from tests.support.speech import TEMPLATES

TRICKY = 'a "}" \\ </tool_call> {\n é'
ARGUMENTS = json.dumps({"text": TRICKY, "times": 2}, ensure_ascii=False)
CALLS = [("call", "say"), ("arguments", ARGUMENTS), ("call", "wait"), ("arguments", "{}")]
WRITTEN = {
    HermesToolParser(): f'<tool_call>\n{{"name": "say", "arguments": {ARGUMENTS}}}\n</tool_call>\n'
    '<tool_call>\n{"name": "wait", "arguments": {}}\n</tool_call>',
    QwenXmlToolParser(): f"<tool_call>\n<function=say>\n<parameter=text>\n{TRICKY}\n</parameter>\n"
    "<parameter=times>\n2\n</parameter>\n</function>\n</tool_call>\n"
    "<tool_call>\n<function=wait>\n</function>\n</tool_call>",
    Llama3ToolParser(None): f' {{"type":"function", "name":"say",\n"parameters": {ARGUMENTS}}}; '
    '{"name": "wait", "parameters": {}}',
    GraniteToolParser(): f'<|tool_call|>[{{"name": "say", "arguments": {ARGUMENTS}}}, '
    '{"name": "wait", "arguments": {}}]',
}


@pytest.mark.parametrize("tool_parser", WRITTEN, ids=lambda each: each.name)
def test_calls_are_read_however_the_text_is_split_or_cut_off(tool_parser):
    shape = ReplyShape(reasoning="possible", tools=TOOLS, tool_parser=tool_parser)
    text = "\n<think>\nHm, <tool_call>.\n</think>\n\n" + WRITTEN[tool_parser]
    assert however_split(shape, text) == ([("reasoning", "Hm, <tool_call>."), *CALLS], True)
    for length in range(len(text)):
        parts, whole_calls = however_split(shape, text[:length])
        if whole_calls:
            assert parts[1:] in (CALLS[:2], CALLS)


@pytest.mark.parametrize(
    ("shape", "text", "expected"),
    [
        (
            ReplyShape(tools=TOOLS, tool_parser=Llama3ToolParser(None)),
            '{"name": "say", "parameters": 3}',
            [("text", '{"name": "say", "parameters": 3}')],
        ),
        (
            ReplyShape(tools=TOOLS, tool_parser=Llama3ToolParser(None)),
            '{"name": "wait", "parameters": {}}; "arguments":',
            CALLS[2:],
        ),
        (ReplyShape(), "<think>a</think> b ", [("text", "<think>a</think> b ")]),
        (ReplyShape(reasoning="possible"), " <thin air", [("text", " <thin air")]),
        (ReplyShape(reasoning="possible"), "a<think>", [("text", "a<think>")]),
        (ReplyShape(reasoning="begun"), "a</think>\n\n  b", [("reasoning", "a"), ("text", "  b")]),
        (ReplyShape(reasoning="begun"), "a </thi", [("reasoning", "a </thi")]),
        (ReplyShape(tools=TOOLS), "a <tool \n", [("text", "a <tool \n")]),
        (
            ReplyShape(tools=TOOLS),
            "Sure.\n" + next(iter(WRITTEN.values())),
            [("text", "Sure."), *CALLS],
        ),
        (
            ReplyShape(tools=TOOLS, tool_parser=Llama3ToolParser(None)),
            '{"name": "Ann", "parameters": {}}',
            [("text", '{"name": "Ann", "parameters": {}}')],
        ),
    ],
)
def test_what_only_looks_like_a_tag_or_a_call_is_not_taken_for_one(shape, text, expected):
    assert however_split(shape, text)[0] == expected


def test_a_parameter_takes_along_only_the_definitions_that_it_needs():
    tree = {
        "type": "array",
        "items": {"anyOf": [{"$ref": "#/$defs/tree"}, {"$ref": "#/$defs/leaf"}]},
    }
    definitions = {"tree": tree, "leaf": {"const": 1}, "unused": {"const": "UNUSED"}}
    tool = Tool("t", None, {"properties": {"a": {"$ref": "#/$defs/tree"}}, "$defs": definitions})
    schema = ToolParameters(tool).standalone("a")
    assert "UNUSED" not in json.dumps(schema)
    validator = jsonschema.Draft202012Validator(schema)
    assert (validator.is_valid([1, [[1]]]), validator.is_valid([[2]])) == (True, False)


def test_parameters_cannot_multiply_a_shared_schema_without_bound():
    properties = {f"p{index}": {"$ref": "#"} for index in range(20_000)}
    shape = ReplyShape(
        tools=[Tool("t", None, {"properties": properties})], tool_parser=QwenXmlToolParser()
    )
    with pytest.raises(RequestError, match="1 MiB"):
        shape.grammar("")


def history():
    functions = [{"name": "say", "arguments": '{"text": "é"}'}, {"name": "wait", "arguments": ""}]
    calls = [{"id": "c", "type": "function", "function": function} for function in functions]
    results = [{"role": "tool", "tool_call_id": "c", "content": text} for text in ("ONE", "TWO")]
    return USER, {"role": "assistant", "content": None, "tool_calls": calls}, *results


@pytest.mark.parametrize("name", TEMPLATES)
def test_the_parser_is_detected_from_the_template_which_gets_the_history(name):
    text, shape = rendered(TEMPLATES[name], *history(), tools=TOOLS)
    assert shape.tool_parser.name == name
    assert shape.reasoning == {"Hermes": "possible", "Qwen XML": "begun"}.get(name, "never")
    assert all(word in text for word in ("Says it", "é", "wait", "ONE", "TWO"))
    assert '\\"' not in text
    assert "You can use" not in text


def test_a_late_system_message_does_not_displace_the_first():
    source = (
        "{{ (messages | selectattr('role', 'eq', 'system') | list or [{}])[-1].content }}"
        "{% for m in messages if m.role != 'system' %}{{ m.content }}{% endfor %}"
    )
    first, late = ({"role": "system", "content": text} for text in ("ONE", "TWO"))
    assert rendered(source, first, USER, late, USER)[0] == "ONEhi\n\nTWO\n\nhi"


def test_results_written_as_text_keep_the_roles_alternating():
    text, _ = rendered(TEMPLATE, *history(), USER)
    assert "TWO\n</tool_response>\nhi<|im_end|>" in text


def test_a_template_without_tools_has_them_explained():
    text, shape = rendered(TEMPLATE, {"role": "system", "content": "Be."}, *history(), tools=TOOLS)
    assert shape.tool_parser.name == "Hermes"
    assert text.startswith("<|im_start|>system\nBe.\n\nYou can use these tools")
    assert '<tool_call>\n{"name": "say", "arguments": {"text": "é"}}\n</tool_call>' in text
    assert "user\n<tool_response>\nONE\n</tool_response>\n<tool_response>\nTWO" in text


@pytest.mark.parametrize(
    ("refused", "expected"),
    [
        ("m.role == 'system'", "user:a\n\nhi;assistant:b;user:c\n\nhi;"),
        ("m.role == 'system' and not loop.first", "system:a;user:hi;assistant:b;user:c\n\nhi;"),
        ("false", "system:a;user:hi;assistant:b;system:c;user:hi;"),
    ],
)
def test_system_messages_that_a_template_refuses_join_the_users(refused, expected):
    source = (
        f"{{% for m in messages %}}{{% if {refused} %}}{{{{ raise_exception('no') }}}}{{% endif %}}"
        "{{ m.role }}:{{ m.content }};{% endfor %}"
    )
    a, b, c = (
        {"role": r, "content": t}
        for r, t in zip(("system", "assistant", "developer"), "abc", strict=True)
    )
    assert rendered(source, a, USER, b, c, USER)[0] == expected


@pytest.mark.parametrize(
    ("words", "reasoning"), [("It is ", "never"), ("<think>Hm", "begun"), ("", "possible")]
)
def test_a_last_message_can_be_continued(words, reasoning):
    last = {"role": "assistant", "content": words}
    text, shape = rendered(TEMPLATES["Hermes"], USER, last, ending="continue")
    assert text.endswith(f"assistant\n{words}")
    assert shape.reasoning == reasoning


def test_template_arguments_reach_the_template_but_cannot_replace_the_conversation():
    source = TEMPLATES["Hermes"]
    assert (
        rendered(source, USER, template_arguments={"enable_thinking": False})[1].reasoning
        == "never"
    )
    with pytest.raises(RequestError, match="cannot set messages"):
        rendered(source, USER, template_arguments={"messages": []})
