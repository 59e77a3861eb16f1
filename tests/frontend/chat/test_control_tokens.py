"""Parsers, grammars and histories of Gemma 4 and Harmony, whose delimiters are control tokens."""

import json
from types import SimpleNamespace

import jsonschema
import numpy as np
import pytest

from outrider import RequestError
from outrider.frontend.chat.conversation import Tool
from outrider.structured_output.compiler import GrammarCompiler
from outrider.text.detokenizer import Detokenizer, StopStrings
from outrider.text.tokenizer import Tokenizer
from tests.frontend.chat.chats import (
    TOOLS,
    USER,
    calling,
    however_split,
    parsed,
    rendered,
    with_sentinels,
)
from tests.support.checkpoints import END_TOKEN, train_tokenizer
from tests.support.marked_chats import CHATS

NEXT = "<|end|><|start|>assistant"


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
    text = with_sentinels(text)
    assert however_split(shape, text) == (expected, expected[-1][0] == "arguments")
    for length in range(len(text)):
        parts, _ = parsed(shape, text[:length])
        assert parts == parsed(shape, [text[:length]])[0]
        for (kind, begun), (whole_kind, whole) in zip(parts, expected, strict=False):
            assert kind == whole_kind
            assert whole.startswith(begun.rstrip())


def test_a_later_thought_is_no_part_of_the_answer():
    _, shape = rendered(CHATS["Gemma 4"].template, USER)
    parts, _ = however_split(shape, with_sentinels("a<|channel>thought\nb<channel|>c"))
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
def test_harmonys_answer_survives_a_forgotten_control_token(between):
    _, shape = rendered(CHATS["Harmony"].template, USER)
    text = f"<|channel|>analysis<|message|>a{between}<|channel|>final<|message|>b"
    assert however_split(shape, with_sentinels(text))[0] == [("reasoning", "a"), ("text", "b")]


@pytest.mark.parametrize(("text", "shown"), [(" to=functions.say", None), (" today. So", " today")])
def test_no_stop_string_counts_in_a_header_that_the_prompt_opened(text, shown):
    _, shape = rendered(CHATS["Harmony"].template, USER)
    letters = SimpleNamespace(pieces={ord(c) + 100: c.encode() for c in text}, special=())
    reader, said = (
        Detokenizer(
            letters, StopStrings(["."]), control_tokens=shape.reasoning_parser.control_tokens
        ),
        "",
    )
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
def test_a_format_is_not_used_with_a_vocabulary_that_lacks_its_control_tokens(name):
    _, shape = rendered(CHATS[name].template, USER, tokens={}, tools=TOOLS)
    assert (shape.tool_parser.name, shape.reasoning) == ("Hermes", "never")


def test_turns_are_joined_for_a_template_that_insists_on_alternation():
    source = (
        "{% for m in messages %}{% if (m.role == 'user') != (loop.index is odd) %}"
        "{{ raise_exception('no') }}{% endif %}{{ m.content }};{% endfor %}"
    )
    assert rendered(source, USER, USER)[0] == "hi\n\nhi;"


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
    sentinels, choices = shape.reasoning_parser.control_tokens.sentinels, np.random.default_rng(0)
    # Syntax is likelier than words, so that a random walk comes to an end.
    weights = np.array(
        [60.0 if i in sentinels or p in b":,[]}" else 1 for i, p in enumerate(gemma.pieces)]
    )
    weights[[not piece.isascii() for piece in gemma.pieces]] = 0
    seen = set()
    for constraint in compiler.compile(shape.grammar(""), None, 25):
        text = ""
        while constraint.wait() and not constraint.complete:
            bits = np.frombuffer(constraint.mask(), np.uint8)
            odds = weights * np.unpackbits(bits, count=len(weights), bitorder="little")
            constraint.commit(token := int(choices.choice(len(odds), p=odds / odds.sum())))
            text += sentinels.get(token) or gemma.pieces[token].decode()
        (*_, (_, arguments)), whole = parsed(shape, [text])
        assert whole
        jsonschema.validate(json.loads(arguments), schema)
        seen |= json.loads(arguments).keys()
    assert len(seen) >= min(len(schema["properties"]), 6)
