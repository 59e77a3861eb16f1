"""Readers, grammars and histories of the formats whose marks are tokens."""

import json
import os
from pathlib import Path
from types import SimpleNamespace

import jsonschema
import numpy as np
import pytest
import tokenizers

from outrider import RequestError
from outrider.frontend.chat.conversation import Conversation, Tool
from outrider.frontend.chat.escaping import MAX_SEAMS, Reserved, Shield
from outrider.frontend.chat.format import ChatFormat
from outrider.frontend.chat.template import ChatTemplate
from outrider.structured_output.compiler import GrammarCompiler
from outrider.text.detokenizer import Detokenizer, StopStrings
from outrider.text.marks import SIGNS
from outrider.text.tokenizer import Tokenizer
from tests.frontend.chat.test_tool_calls import TOOLS, USER, however_split, parsed
from tests.support.checkpoints import END_TOKEN, train_tokenizer
from tests.support.marked_chats import CHATS

TOKENS = {mark: index for index, mark in enumerate(SIGNS)}
NEXT = "<|end|><|start|>assistant"


def rendered(source, *messages, tokens=TOKENS, **settings):
    chat = ChatFormat(ChatTemplate(source, {}), None, tokens)
    pieces, shape = chat.render(Conversation(messages=messages, **settings), None, 1 << 20)
    return "".join(pieces), shape


def signed(text):
    for mark, sign in SIGNS.items():
        text = text.replace(mark, sign)
    return text


def calling(**fields):
    functions = [{"name": "say", "arguments": '{"text": "é"}'}, {"name": "wait", "arguments": "{"}]
    calls = [{"id": function["name"], "function": function} for function in functions]
    results = [{"role": "tool", "tool_call_id": n, "content": n.upper()} for n in ("wait", "say")]
    return USER, {"role": "assistant", "tool_calls": calls, **fields}, *results


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        (
            "Gemma 4",
            '<|channel>thought\nHm.\n<channel|>So.\n<|tool_call>call:say{text:<|"|>a "},\\\n<|"|>,'
            'a b:[-1.5,{},[],{<|"|>x:<|"|>:null,y:<|"|><|"|>}]}<tool_call|>'
            "<|tool_call>call:wait{}<tool_call|>",
            [
                *(("reasoning", "Hm."), ("text", "So."), ("call", "say")),
                (
                    "arguments",
                    json.dumps({"text": 'a "},\\\n', "a b": [-1.5, {}, [], {"x:": None, "y": ""}]}),
                ),
                *(("call", "wait"), ("arguments", "{}")),
            ],
        ),
        (
            "Harmony",
            f"<|channel|>analysis<|message|>Hm.{NEXT}<|channel|>commentary<|message|>So.{NEXT}"
            ' to=functions.say<|channel|>commentary json<|message|>{"text": "}"}',
            [
                ("reasoning", "Hm."),
                ("text", "So."),
                ("call", "say"),
                ("arguments", '{"text": "}"}'),
            ],
        ),
        (
            "Harmony",
            "<|channel|>analysis to=functions.wait<|constrain|>json<|message|>{}",
            [("call", "wait"), ("arguments", "{}")],
        ),
        (
            "Harmony",
            f"<|channel|>analysis<|message|>a{NEXT}<|channel|>commentary to=python<|message|>b"
            f"{NEXT}<|channel|>commentary<|message|>c{NEXT}<|channel|>final<|message|>d",
            [("reasoning", "a\n\nb"), ("text", "c\n\nd")],
        ),
        ("Harmony", "No header.", [("text", "No header.")]),
    ],
)
def test_a_reply_is_read_however_it_is_split_or_cut_off(name, text, expected):
    _, shape = rendered(CHATS[name].template, USER, tools=TOOLS)
    text = signed(text)
    assert however_split(shape, text) == (expected, expected[-1][0] == "arguments")
    for length in range(len(text)):
        parts, _ = parsed(shape, text[:length])
        assert parts == parsed(shape, [text[:length]])[0]
        for (kind, begun), (whole_kind, whole) in zip(parts, expected, strict=False):
            assert kind == whole_kind
            assert whole.startswith(begun.rstrip())


def test_a_later_thought_is_no_part_of_the_answer():
    _, shape = rendered(CHATS["Gemma 4"].template, USER)
    parts, _ = however_split(shape, signed("a<|channel>thought\nb<channel|>c"))
    assert parts == [("text", "a"), ("reasoning", "b"), ("text", "c")]


def test_gemma_gets_a_preamble_in_its_place_and_thinks_on_after_a_result():
    history = calling(content="So.", reasoning="Hm.")
    thinking = {"enable_thinking": True}
    text, shape = rendered(CHATS["Gemma 4"].template, *history, template_arguments=thinking)
    assert 'Hm.<channel|>So.<|tool_call>call:say{text:<|"|>é<|"|>}<tool_call|><|tool_call>' in text
    assert shape.reasoning == "begun"


def test_harmony_gets_each_result_after_its_own_call():
    text, _ = rendered(CHATS["Harmony"].template, *calling(content="So.", reasoning="Hm."))
    assert text.endswith(
        f"analysis<|message|>Hm.{NEXT}<|channel|>commentary<|message|>So.{NEXT}"
        " to=functions.wait<|channel|>commentary<|message|>{}<|call|>"
        f"<|start|>tool<|message|>WAIT{NEXT}"
        ' to=functions.say<|channel|>commentary<|message|>{"text": "é"}<|call|>'
        f"<|start|>tool<|message|>SAY{NEXT}"
    )


@pytest.mark.parametrize("between", ["<|start|>assistant", "<|end|>assistant", "<|end|>", ""])
def test_harmonys_answer_survives_a_forgotten_mark(between):
    _, shape = rendered(CHATS["Harmony"].template, USER)
    text = f"<|channel|>analysis<|message|>a{between}<|channel|>final<|message|>b"
    assert however_split(shape, signed(text))[0] == [("reasoning", "a"), ("text", "b")]


@pytest.mark.parametrize(("text", "shown"), [(" to=functions.say", None), (" today. So", " today")])
def test_no_stop_string_counts_in_a_header_that_the_prompt_opened(text, shown):
    _, shape = rendered(CHATS["Harmony"].template, USER)
    letters = SimpleNamespace(pieces={ord(c) + 100: c.encode() for c in text}, special=())
    reader, said = Detokenizer(letters, StopStrings(["."]), marks=shape.framing.marks), ""
    for letter in text:
        said += "" if reader.stop_string else reader.push(ord(letter) + 100)
    assert said == (shown or text)


def test_thinking_that_is_off_wins_over_an_effort():
    off = {"enable_thinking": False}
    prompts = (
        rendered(CHATS["Harmony"].template, USER, template_arguments=off | more)[0]
        for more in ({}, {"reasoning_effort": "high"})
    )
    assert len(set(prompts)) == 1


def test_an_optional_argument_that_the_template_rejects_is_left_out():
    source = "{{ raise_exception('no') if level == 'max' }}{{ level }}{{ messages[0].content }}"
    prompts = [
        rendered(source, USER, optional_arguments={"level": each})[0] for each in ("low", "max")
    ]
    assert prompts == ["low" + USER["content"], USER["content"]]


def test_harmony_takes_only_efforts_that_it_can_map():
    def prompt(effort):
        arguments = {"reasoning_effort": effort}
        return rendered(CHATS["Harmony"].template, USER, template_arguments=arguments)[0]

    assert (prompt("minimal"), prompt("xhigh")) == (prompt("low"), prompt("high"))
    with pytest.raises(RequestError, match="one of none, minimal"):
        prompt(["high"])


@pytest.mark.parametrize("name", CHATS)
def test_a_format_is_not_used_with_a_vocabulary_that_lacks_its_marks(name):
    _, shape = rendered(CHATS[name].template, USER, tokens={}, tools=TOOLS)
    assert (shape.tool_format.name, shape.reasoning) == ("Hermes", "never")


def test_turns_are_joined_for_a_template_that_insists_on_alternation():
    source = (
        "{% for m in messages %}{% if (m.role == 'user') != (loop.index is odd) %}"
        "{{ raise_exception('no') }}{% endif %}{{ m.content }};{% endfor %}"
    )
    assert rendered(source, USER, USER)[0] == "hi\n\nhi;"


def test_tags_are_shielded_from_users_and_tools_but_not_from_the_assistant():
    shield = Shield(Reserved(["<s>", "<<s>>"], ["<think>", "<tool_response>"]))
    text = "<<s>> <think> <tool_response> <tool_call>"
    seams = {
        r: len(shield.pieces(shield.cover(text, r))) - 1 for r in ("assistant", "user", "tool")
    }
    assert seams == {"assistant": 2, "user": 3, "tool": 4}
    with pytest.raises(RequestError, match="100,000 times"):
        shield.cover("<s>" * MAX_SEAMS)


def test_a_seam_adds_no_space_where_a_tokenizer_puts_one_in_front():
    backend = train_tokenizer()
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=True)
    tokenizer = Tokenizer(backend, [], {}, None)
    assert tokenizer.decode(tokenizer.encode_apart(["a <", "|im_end|>"], False)) == " a <|im_end|>"


@pytest.fixture(scope="module")
def gemma():
    backend = train_tokenizer()
    backend.add_special_tokens(list(CHATS["Gemma 4"].marks))
    return Tokenizer(backend, [END_TOKEN], {}, None)


@pytest.mark.parametrize(
    "schema",
    [
        {
            "properties": {
                "text": {"type": "string", "minLength": 1, "maxLength": 3},
                "a: b": {"type": ["boolean", "null"]},
                "count": {"type": "integer", "minimum": 3, "maximum": 12},
                "fixed": {"enum": ["", "red", 1.5, {"k": ["v"]}]},
                "pair": {"type": "array", "items": {"type": "null"}, "minItems": 2, "maxItems": 3},
                "tree": {"$ref": "#/$defs/tree"},
            },
            "required": ["count", "tree"],
            "$defs": {
                "tree": {
                    "anyOf": [{"const": 0}, {"type": "array", "items": {"$ref": "#/$defs/tree"}}]
                }
            },
        },
        {"properties": {"a": {"const": 1}}, "additionalProperties": {"type": "boolean"}},
        {"properties": {f"p{i}": {"const": i} for i in range(70)}, "required": ["p9", "p3"]},
        {"properties": {"anything": {}, "map": {"type": "object"}}, "required": ["anything"]},
    ],
    ids=["typed", "open", "wide", "untyped"],
)
def test_all_that_gemmas_grammar_allows_is_read_as_json_that_fits_the_schema(gemma, schema):
    settings = {"tool_choice": "required", "parallel_calls": False}
    tools, tokens = [Tool("t", None, schema, strict=True)], gemma.added_by_text
    _, shape = rendered(CHATS["Gemma 4"].template, USER, tokens=tokens, tools=tools, **settings)
    compiler = GrammarCompiler(gemma.pieces, gemma.special, gemma.end_tokens, gemma.encode_verbatim)
    signs, choices = shape.framing.marks.signs, np.random.default_rng(0)
    # Syntax is likelier than words, so that a random walk comes to an end.
    weights = np.array(
        [60.0 if i in signs or p in b":,[]}" else 1 for i, p in enumerate(gemma.pieces)]
    )
    weights[[not piece.isascii() for piece in gemma.pieces]] = 0
    seen = set()
    for constraint in compiler.compile(shape.grammar(""), None, 25):
        text = ""
        while constraint.wait() and not constraint.complete:
            odds = weights * constraint.allowed()
            constraint.commit(token := int(choices.choice(len(odds), p=odds / odds.sum())))
            text += signs.get(token) or gemma.pieces[token].decode()
        (*_, (_, arguments)), whole = parsed(shape, [text])
        assert whole
        jsonschema.validate(json.loads(arguments), schema)
        seen |= json.loads(arguments).keys()
    assert len(seen) >= min(len(schema["properties"]), 6)


@pytest.mark.parametrize(
    ("pattern", "tool_format", "reasoning"),
    [
        ("qwen3?5*", "Qwen XML", "begun"),
        ("gemma3*", "Hermes", "never"),
        ("gemma4*", "Gemma 4", "possible"),
        ("gptoss*", "Harmony", "possible"),
    ],
)
def test_published_templates(pattern, tool_format, reasoning):
    """CHAT_TEMPLATES names a folder of them, such as TRL's `chat_templates`."""
    folder = os.environ.get("CHAT_TEMPLATES")
    if not (paths := sorted(Path(folder).glob(f"{pattern}.jinja")) if folder else []):
        pytest.skip("CHAT_TEMPLATES has no such template")
    level = {"type": "integer", "enum": [1, 2], "default": 1}
    tools = [*TOOLS, Tool("set", None, {"properties": {"level": level}})]
    system = {"role": "system", "content": "BE"}
    for path in paths:
        source, history = path.read_text(), calling(content="SO", reasoning="HM")
        settings = {"tools": tools, "template_arguments": {"enable_thinking": True}}
        _, shape = rendered(source, system, USER, USER, **settings)
        assert (shape.tool_format.name, shape.reasoning) == (tool_format, reasoning), path
        _, shape = rendered(source, USER, template_arguments={"enable_thinking": False})
        assert shape.reasoning != "begun", path
        text, _ = rendered(source, system, *history, **settings)
        assert all(word in text for word in ("BE", "Says it", "é", "WAIT", "SAY")), path
        assert text.index("SO") < text.index("é"), path
