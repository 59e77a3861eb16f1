"""What a terminal and a pipe each get of a scripted reply."""

import io
import re
import sys
from itertools import combinations

import pytest

from outrider import EngineError, SamplingParams
from outrider.api.results import SpeculationStats
from outrider.cli.terminal import Legend, ReplyPrinter, _why_idle
from outrider.frontend.chat.conversation import Conversation
from outrider.speculation.advice import REASONS_IN_WORDS
from outrider.speculation.step import Reason
from tests.support.running import FakeDrafter, serving
from tests.support.speech import TEMPLATES, make_say

GREEDY = SamplingParams(temperature=0, max_tokens=100)
STYLE = re.compile(r"\x1b\[[\d;]*m")
STYLED = re.compile(r"\x1b\[([\d;]+)m([^\x1b]+)\x1b\[0m")


class Stream(io.TextIOWrapper):
    def __init__(self, is_terminal, encoding="utf-8"):
        super().__init__(io.BytesIO(), encoding, newline="")
        self.isatty = lambda: is_terminal

    @property
    def text(self):
        self.flush()
        return self.buffer.getvalue().decode()


@pytest.fixture(scope="module")
def drafter():
    return FakeDrafter(lambda query: [])


@pytest.fixture(scope="module")
def service(target, drafter):
    settings = {"speculation": "fixed", "chat_template": TEMPLATES["Hermes"]}
    with serving(target, [drafter], **settings) as service:
        yield service


@pytest.fixture
def shown(service, drafter, monkeypatch):
    """Standard output and error when the model says a text, of which only digits are drafted."""
    pieces = service.model.tokenizer.pieces
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)

    def show(text, out, err=None, params=GREEDY, through=lambda reply: reply):
        def guess(query):
            said = b"".join(pieces[token] for token in query.sequence.tokens[len(prompt) :])
            digits = re.match(rb"\d*", text.encode()[len(said) :])[0][: query.limit]
            return [pieces.index(bytes([digit])) for digit in digits]

        messages = [{"role": "user", "content": "the"}]
        prompt, err = service.prompts.encode_chat(messages), err or Stream(is_terminal=True)
        make_say(monkeypatch, pieces, text)
        monkeypatch.setattr(drafter, "guess", guess)
        with monkeypatch.context() as patch:
            patch.setattr(sys, "stdout", out)
            patch.setattr(sys, "stderr", err)
            printer = ReplyPrinter(service)
        printer.introduce()
        reply = service.generate([Conversation(messages=messages)], params, report_drafts=True)
        printer.show(through(reply))
        return out.text, err.text

    return show


def test_drafted_tokens_have_the_style_that_the_legend_gives_their_drafter(shown):
    out, err = shown("x12y3z", Stream(is_terminal=True))
    [legend] = (line for line in err.splitlines() if line.startswith("Tokens"))
    [(style, name)] = STYLED.findall(legend)
    assert (name, STYLED.findall(out)) == ("fake", [(style, digit) for digit in "123"])
    assert STYLE.sub("", out) == "x12y3z\n"
    closing = (
        r"\[7 tokens, [\d.]+ tokens/s, estimated gain [\d.]+x; draft tokens accepted: fake 3/3\]"
    )
    assert re.fullmatch(closing, STYLE.sub("", err).splitlines()[-1])


def test_no_two_origins_differ_in_colour_alone():
    kinds = {"lookup": "lookup", "o/r": "head", "a": "custom", "b": "custom", "c": "custom"}
    legend = Legend(kinds | {"prediction": "prediction"})
    looks = [legend.sample(name).style.without_color for name in (None, *kinds)]
    assert all(str(one) != str(other) for one, other in combinations(looks, 2))
    line = "".join(phrase.text for phrase in legend.line())
    assert line.endswith("from lookup, draft head, a, b, c, or the model itself")
    assert Legend({}).line() == []


@pytest.mark.parametrize(("name", "value"), [("NO_COLOR", "1"), ("TERM", "dumb")])
def test_a_terminal_that_wants_no_styles_gets_none_and_no_legend(shown, monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    out, err = shown("x12\x1b", Stream(is_terminal=True))
    assert (out, "\x1b" in err, "Tokens" in err) == ("x12\\x1b\n", False, False)


CODES = "a\x1b]0;title\x07\x1b[2J\r\x08\x7f\x9b\u202e\t\u200d\u00e9\nb"
ESCAPED = "a\\x1b]0;title\\x07\\x1b[2J\\r\\x08\\x7f\\x9b\\u202e\t\u200d\u00e9\nb"


def test_a_terminal_is_shown_the_models_control_codes(shown):
    out, err = shown(f"<think>{CODES}</think>{CODES}", Stream(is_terminal=True))
    assert STYLE.sub("", out) == f"{ESCAPED}\n"
    assert f"[reasoning]\n{ESCAPED}\n[end of reasoning]\n" in STYLE.sub("", err)


def test_a_pipe_gets_exactly_the_answer(shown):
    out, err = shown(f"<think>so 12</think>{CODES}", Stream(is_terminal=False))
    assert (out, "Tokens" in err) == (f"{CODES}\n", False)
    assert "\x1b" not in shown("x12", Stream(is_terminal=True), Stream(is_terminal=False))[1]


def test_a_terminal_is_shown_what_its_encoding_lacks(shown):
    out, _ = shown("caf\u00e9", Stream(is_terminal=True, encoding="ascii"))
    assert STYLE.sub("", out) == "caf\\xe9\n"


@pytest.mark.parametrize(
    ("settings", "closing"),
    [
        ({"max_tokens": 1}, r"\[1 token; stopped at the token limit\]"),
        ({"speculation": "off"}, r"\[4 tokens, \S+ tokens/s; not drafting in 3 of 3 .* off\]"),
        ({}, r"\[4 tokens, .*, estimated gain \S+; not drafting in 3 of 3 steps: .+\]"),
    ],
)
def test_the_closing_line_says_why_nothing_was_drafted(shown, settings, closing):
    params = SamplingParams(temperature=0, **settings)
    _, err = shown("xyz", Stream(is_terminal=False), Stream(is_terminal=False), params)
    assert re.fullmatch(closing, err.splitlines()[-1])


def test_every_reason_not_to_draft_has_words_for_people():
    assert REASONS_IN_WORDS.keys() == set(Reason)
    stats = SpeculationStats(steps=3, stood_down={"catch_up_not_repaid": 3})
    assert _why_idle(stats).endswith("would spend longer reading this prompt than it would save")


@pytest.mark.parametrize("ending", [KeyboardInterrupt, EngineError])
def test_a_reply_that_is_cut_short_ends_its_line_and_its_style(shown, ending):
    def cut_short(reply):
        yield next(reply)
        raise ending

    out, err = Stream(is_terminal=True), Stream(is_terminal=False)
    with pytest.raises(ending):
        shown("xyz", out, err, through=cut_short)
    assert out.text == "x\x1b[0m\n"
    assert err.text.endswith("[stopped after 1 token]\n") == (ending is KeyboardInterrupt)
