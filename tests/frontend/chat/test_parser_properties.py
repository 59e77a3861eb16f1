"""Every reasoning parser and tool-call parser, on generated replies that arrive in any pieces."""

import json
import re
from functools import cache
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from outrider.frontend.chat.conversation import Tool
from outrider.text.control_tokens import DEEPSEEK_TAGS, KIMI_TAGS
from tests.frontend.chat.chats import USER, accepts, parsed, rendered, with_sentinels
from tests.support.marked_chats import CHATS
from tests.support.published_templates import source_of
from tests.support.speech import KIMI_TEMPLATE, TEMPLATES

# Parsing takes microseconds, so these tests can afford more cases than others.
MANY = settings(max_examples=2 * settings.default.max_examples)
SOURCES = TEMPLATES | {name: chat.template for name, chat in CHATS.items()}
SOURCES |= {"Kimi": KIMI_TEMPLATE} | {
    name: source_of(file)
    for name, file in [
        ("GLM-4.6", "glm4moe"),
        ("GLM-4.7", "glm4_7"),
        ("DeepSeek-V3", "deepseekv3_v4"),
        ("DeepSeek-V3.1", "deepseekv3_v6"),
        ("DSML", "deepseekv4_1_flash"),
    ]
}
EVERY_FORMAT = pytest.mark.parametrize("name", SOURCES)
NEXT = "<|end|><|start|>assistant"


def joined(fragments, most):
    return st.lists(st.sampled_from(fragments), max_size=most).map("".join)


# These resemble every format's syntax, and cannot add up to a whole tag.
strings = joined([*'a{}[]",:;\\ \né🐎', "null", "None", "</param", "<tool_c", "</thin", "; "], 6)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.sampled_from([-1.5, 2e30]) | strings,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(strings, inner, max_size=3),
    max_leaves=5,
)
PARAMETERS = {
    "text": ("string", strings),
    "count": (["integer", "null"], st.integers() | st.none()),
    "flag": ("boolean", st.booleans()),
    "a list": ("array", st.lists(values, max_size=3)),
    "map": ("object", st.dictionaries(strings, values, max_size=3)),
}
SCHEMA = {"properties": {key: {"type": kind} for key, (kind, _) in PARAMETERS.items()}}
TOOLS = [Tool("say", None, SCHEMA), Tool("say.more", None, SCHEMA)]
arguments = st.fixed_dictionaries({}, optional={key: each for key, (_, each) in PARAMETERS.items()})
calls = st.tuples(st.sampled_from([tool.name for tool in TOOLS]), arguments)
prose = strings.map(lambda text: f"So{text}.")


@cache
def shape_of(name, tool_choice="auto"):
    return rendered(SOURCES[name], USER, tools=TOOLS, tool_choice=tool_choice)[1]


def as_json(value):
    return json.dumps(value, ensure_ascii=False)


def as_gemma(value):
    if isinstance(value, dict):
        keys = (key if key in PARAMETERS else as_gemma(key) for key in value)
        return "{" + ",".join(map("{}:{}".format, keys, map(as_gemma, value.values()))) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(as_gemma, value)) + "]"
    return f'<|"|>{value}<|"|>' if isinstance(value, str) else as_json(value)


def as_qwen_xml(tool, args):
    texts = {key: as_json(v) if isinstance(v, list | dict) else v for key, v in args.items()}
    parameters = "".join(f"<parameter={k}>\n{text}\n</parameter>\n" for k, text in texts.items())
    return f"<tool_call>\n<function={tool}>\n{parameters}</function>\n</tool_call>"


def as_glm(gap, tool, args):
    texts = {key: v if isinstance(v, str) else as_json(v) for key, v in args.items()}
    tagged = (f"<arg_key>{k}</arg_key>{gap}<arg_value>{v}</arg_value>" for k, v in texts.items())
    return gap.join([f"<tool_call>{tool}", *tagged, "</tool_call>"])


def as_dsml(tool, args):
    lines = (
        f'<｜DSML｜ parameter name="{key}" string="{as_json(isinstance(value, str))}">'
        f"{value if isinstance(value, str) else as_json(value)}</｜DSML｜ parameter>\n"
        for key, value in args.items()
    )
    return f'<｜DSML｜ invoke name="{tool}">\n{"".join(lines)}</｜DSML｜ invoke>\n'


def as_deepseek(form, gap, made):
    each = (f"<｜tool▁call▁begin｜>{form % (t, as_json(a))}<｜tool▁call▁end｜>" for t, a in made)
    return f"<｜tool▁calls▁begin｜>{gap.join(each)}<｜tool▁calls▁end｜>" * bool(made)


def written(name, reasoning, text, made):
    """Write a reply as a model of this family would."""
    objects = [{"name": tool, "arguments": args} for tool, args in made]
    match name:
        case "Hermes":
            thought = f"<think>\n{reasoning}\n</think>\n\n" * bool(reasoning)
            tagged = (f"<tool_call>\n{as_json(each)}\n</tool_call>" for each in objects)
            return thought + "\n".join(filter(None, [text, *tagged]))
        case "Qwen XML":  # Its prompt ends in <think>.
            tagged = (as_qwen_xml(*call) for call in made)
            return f"{reasoning}\n</think>\n\n" + "\n".join(filter(None, [text, *tagged]))
        case "GLM-4.6":
            tagged = (as_glm("\n", *call) for call in made)
            return "\n".join([f"\n<think>{reasoning}</think>", *filter(None, [text, *tagged])])
        case "GLM-4.7":
            return f"{reasoning}</think>{text}" + "".join(as_glm("", *call) for call in made)
        case "DeepSeek-V3":
            return text + as_deepseek("function<｜tool▁sep｜>%s\n```json\n%s\n```", "\n", made)
        case "DeepSeek-V3.1":
            return text + as_deepseek("%s<｜tool▁sep｜>%s", "", made)
        case "DSML":
            tagged = "".join(as_dsml(*call) for call in made)
            section = f"\n\n<｜DSML｜ calls>\n{tagged}</｜DSML｜ calls>" * bool(made)
            return f"{reasoning}</think>{text}{section}"
        case "Kimi":
            tagged = "".join(
                f"<|tool_call_begin|>functions.{t}:{n}<|tool_call_argument_begin|>{as_json(args)}"
                "<|tool_call_end|>"
                for n, (t, args) in enumerate(made)
            )
            section = f"<|tool_calls_section_begin|>{tagged}<|tool_calls_section_end|>"
            return text + section * bool(made)
        case "Llama 3":
            return text + "; ".join(as_json({"name": t, "parameters": args}) for t, args in made)
        case "Granite":
            return text + f"<|tool_call|>{as_json(objects)}" * bool(made)
        case "Gemma 4":
            thought = f"<|channel>thought\n{reasoning}\n<channel|>" * bool(reasoning)
            tagged = (f"<|tool_call>call:{t}{as_gemma(args)}<tool_call|>" for t, args in made)
            return with_sentinels(thought + text + "".join(tagged))
        case "Harmony":
            messages = [("analysis", reasoning), ("commentary" if made else "final", text)]
            messages += [(f"commentary to=functions.{t}", as_json(args)) for t, args in made]
            headed = (f"<|channel|>{head}<|message|>{body}" for head, body in messages if body)
            return with_sentinels(NEXT.join(headed))


@st.composite
def replies(draw, name):
    """Draw a reply's text, and the parts that it was written from."""
    calls_stand_alone = name in ("Llama 3", "Granite")
    made = draw(st.lists(calls, max_size=1 if name == "Harmony" else 3))
    reasons = not (calls_stand_alone or name.startswith(("DeepSeek", "Kimi")))
    reasoning = "" if not reasons else draw(prose | st.just(""))
    text = "" if calls_stand_alone and made else draw(prose | st.just(""))
    parts = [part for part in [("reasoning", reasoning), ("text", text)] if part[1]]
    for tool, args in made:
        parts += [("call", tool), ("arguments", as_json(args))]
    return written(name, reasoning, text, made), parts


def split(data, text):
    cuts = sorted(data.draw(st.lists(st.integers(0, len(text)), max_size=8), label="cuts"))
    return [text[start:end] for start, end in pairwise([0, *cuts, len(text)])]


@EVERY_FORMAT
@given(data=st.data())
def test_a_reply_is_parsed_into_what_it_was_written_from(name, data):
    text, parts = data.draw(replies(name))
    has_calls = any(kind == "call" for kind, _ in parts)
    for pieces in ([text], text, split(data, text)):
        assert parsed(shape_of(name), pieces) == (parts, has_calls)


@pytest.mark.parametrize("name", [name for name in SOURCES if name not in (*TEMPLATES, *CHATS)])
def test_the_grammar_takes_what_is_parsed(name, matcher_for):
    matcher = matcher_for(*shape_of(name).grammar("")[:2])

    @given(replies(name))
    def takes(reply):
        assert accepts(matcher, matcher_for.tokenizer.encode(reply[0], False))

    takes()
    wrong = written(name, "", "", [("say", {"flag": 7})])
    assert not accepts(matcher, matcher_for.tokenizer.encode(wrong, False))


@EVERY_FORMAT
@given(data=st.data())
def test_a_reply_that_is_cut_off_gives_the_beginnings_of_its_calls(name, data):
    text, whole = data.draw(replies(name))
    text = text[: data.draw(st.integers(0, len(text)), label="length")]
    parts, complete = result = parsed(shape_of(name), [text])
    assert parsed(shape_of(name), text) == parsed(shape_of(name), split(data, text)) == result
    begun, made = ([part for part in each if part[0] == "arguments"] for each in (parts, whole))
    assert len(begun) <= len(made)
    for (_, beginning), (_, full) in zip(begun, made, strict=False):
        # Qwen XML's True, False and None become JSON only once they are complete.
        assert full.startswith(re.sub(r'(?<=": )[TFN]\w*$', "", beginning))
    assert not complete or begun == made[: len(begun)]


THINK = ["<think>", "</think>", "</thi"]
TAGGED = ["<tool_call>", "</tool_call>", "<tool_"]
CALL = '{"name": "say", "arguments": '
SYNTAX = {
    "Hermes": [*THINK, *TAGGED, f"<tool_call>\n{CALL}"],
    "Qwen XML": [
        *(*THINK, *TAGGED, "</think><tool_call>\n<function=say>\n", "</function>", "None"),
        *("<parameter=text>\n", "<parameter=count>\n", "<parameter=other>\n", "\n</parameter>"),
    ],
    **{
        name: [
            *(*THINK, *TAGGED, f"</think><tool_call>say{gap}", "null", "</arg_value>"),
            *(f"<arg_key>{key}</arg_key>{gap}<arg_value>" for key in ("text", "count", "other")),
        ]
        for name, gap in [("GLM-4.6", "\n"), ("GLM-4.7", "")]
    },
    "DeepSeek-V3": [*DEEPSEEK_TAGS, "function<｜tool▁sep｜>say\n```json\n", "<｜tool"],
    "DeepSeek-V3.1": [*THINK, *DEEPSEEK_TAGS, "say<｜tool▁sep｜>", "<｜tool"],
    "DSML": [
        *(*THINK, '</think><｜DSML｜ calls>\n<｜DSML｜ invoke name="say">\n', "</｜DSML｜ invoke>"),
        *(f'<｜DSML｜ parameter name="text" string="{kind}">' for kind in ("true", "false")),
        "</｜DSML｜ parameter>",
    ],
    "Kimi": [*KIMI_TAGS, "functions.say:0<|tool_call_argument_begin|>", "<|tool_call"],
    "Llama 3": ['{"name": "say", "parameters": ', '{"name":"say",', '"arguments":', "; "],
    "Granite": [*TAGGED, "<|tool_call|>", f"<|tool_call|>[{CALL}", CALL, ", "],
    "Gemma 4": ["<|channel>", "thought", "<channel|>", "<|tool_call>", "call:say{", '<|"|>', ":"],
    "Harmony": [
        *(NEXT, "<|end|>", "<|start|>", "<|channel|>", "<|message|>", "<|constrain|>"),
        *("assistant", "analysis", "final", " to=", " to=functions.say<|message|>"),
    ],
}


@EVERY_FORMAT
@MANY
@given(data=st.data(), tool_choice=st.sampled_from(["auto", "required", "none"]))
def test_any_text_gives_one_result_however_it_is_split(name, data, tool_choice):
    fragments = st.sampled_from(SYNTAX[name]) | st.sampled_from([*'a{}[,"\\ \n', "{}"])
    text = with_sentinels("".join(data.draw(st.lists(fragments, min_size=4, max_size=16))))
    shape = shape_of(name, tool_choice)
    assert parsed(shape, text) == parsed(shape, split(data, text)) == parsed(shape, [text])
