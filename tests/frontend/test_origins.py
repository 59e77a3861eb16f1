"""Where each token came from, and that its spans join to exactly the reply."""

from collections import Counter
from dataclasses import replace

import pytest

from outrider import SamplingParams
from outrider.api.results import Chunk, join_chunks
from outrider.frontend.chat.conversation import Conversation, Tool
from outrider.frontend.chat.shape import ReplyShape
from outrider.frontend.origins import Rejected, Tracer
from outrider.sequence.request import DraftToken, EngineOutput, EngineRequest
from tests.support.marked_chats import CHATS
from tests.support.running import FakeDrafter, essence, run_requests, serving
from tests.support.speech import TEMPLATES, make_say

GREEDY = SamplingParams(temperature=0, max_tokens=100)
PROMPT = [5, 6, 7]


@pytest.fixture(scope="module")
def drafter():
    return FakeDrafter(lambda query: [])


@pytest.fixture(scope="module")
def service(target, drafter):
    settings = {"speculation": "fixed", "chat_template": TEMPLATES["Hermes"]}
    with serving(target, [drafter], **settings) as service:
        yield service


@pytest.fixture
def say(service, drafter, monkeypatch):
    """The model says this text. The drafter knows it, except that it takes each "x" for a "y"."""
    tokenizer = service.model.tokenizer

    def say(text):
        def guess(query):
            reply = query.sequence.tokens[query.sequence.prompt_length :]
            said = b"".join(tokenizer.pieces[token] for token in reply)
            rest = text.replace("x", "y").encode()[len(said) :]
            return [tokenizer.pieces.index(bytes([byte])) for byte in rest[: query.limit]]

        make_say(monkeypatch, tokenizer.pieces, text)
        monkeypatch.setattr(drafter, "guess", guess)

    return say


def traced(service, prompt, params=GREEDY):
    outputs = list(service.generate([prompt], params, report_drafts=True))
    return join_chunks([o.chunk for o in outputs]), [span for o in outputs for span in o.spans]


def chat(**conversation):
    return Conversation(messages=[{"role": "user", "content": "the"}], **conversation)


def test_each_token_names_its_drafter_and_the_drafts_that_it_replaced(service, say):
    say("012x45678")
    reply, spans = traced(service, PROMPT, GREEDY)
    assert [(span.text, span.origin.drafter) for span in spans] == [
        ("0", None),
        *((digit, "fake") for digit in "12"),
        ("x", None),
        *((digit, "fake") for digit in "4567"),
        ("8", None),
        ("", None),
    ]
    rejections = {span.text: span.origin.rejected for span in spans if span.origin.rejected}
    assert rejections == {"x": (Rejected("fake", "y4"),)}
    assert reply.stats.accepted_tokens == 6
    assert essence(reply) == essence(service.complete([PROMPT], GREEDY)[0])


def test_nothing_is_reported_unless_asked_for(service, say):
    say("012x45678")
    [outputs] = run_requests(service, EngineRequest(PROMPT, GREEDY))
    assert outputs[-1].ending.stats.drafted_tokens
    assert not any(output.drafts for output in outputs)


def test_text_held_back_for_a_stop_string_keeps_its_own_token(service, say):
    say("0123x1234567")
    reply, spans = traced(service, PROMPT, replace(GREEDY, stop=["12345"]))
    assert reply.text == "0123x"
    assert [span.text for span in spans] == [*"0123x", *[""] * 5]
    assert [span.origin.position for span in spans] == list(range(10))


@pytest.mark.parametrize(("limit", "texts"), [(5, ["1", "", "", "€", "2"]), (3, ["1", "", "�"])])
def test_a_split_character_belongs_to_its_last_token(service, say, limit, texts):
    say("1€2")
    _, spans = traced(service, PROMPT, replace(GREEDY, max_tokens=limit))
    assert [span.text for span in spans] == texts


def test_reasoning_loses_its_tags_and_keeps_its_tokens(service, say):
    say("<think>\nk <1 x\n</think>\n\nk<2")
    reply, spans = traced(service, chat())
    plain = service.complete([chat()], GREEDY)[0]
    assert (reply.reasoning, reply.text) == (plain.reasoning, plain.text) == ("k <1 x", "k<2")
    assert [span.origin.position for span in spans] == list(range(len(reply.token_ids)))
    for span in filter(lambda span: span.text, spans):
        assert span.text == service.model.tokenizer.decode([reply.token_ids[span.origin.position]])
    drafters = Counter(span.origin.drafter for span in spans)
    assert drafters["fake"] == reply.stats.accepted_tokens > 0


def test_tool_calls_have_spans_too(service, say):
    say('1<tool_call>\n{"name": "cross", "arguments": {}}\n</tool_call>')
    tools = [Tool("cross", None, None, None)]
    reply, spans = traced(service, chat(tools=tools))
    joined = {s.kind: "".join(each.text for each in spans if each.kind == s.kind) for s in spans}
    assert joined == {"text": "1", "call": "cross", "arguments": "{}"}
    assert {span.origin.position for span in spans} == set(range(len(reply.token_ids)))


def test_rejected_drafts_are_grouped_by_drafter(service):
    tokenizer = service.model.tokenizer
    a, b, c, d = map(tokenizer.pieces.index, (b"a", b"b", b"c", b"d"))
    drafts = [
        DraftToken(a, 1, "one"),
        DraftToken(b, 1, "one"),
        DraftToken(c, 1, "two"),
        DraftToken(d, 1, "two"),
    ]
    output = EngineOutput(0, Chunk(text="ad", token_ids=(a, d), logprobs=()), drafts=drafts)
    first, second = Tracer(EngineRequest(PROMPT, GREEDY), ReplyShape(), tokenizer).push(output)
    assert first.origin == (0, "one", ())
    assert second.origin == (1, None, (("one", "b"), ("two", "cd")))


def test_a_rejected_draft_may_finish_a_character_that_began_before_it(service):
    tokenizer = service.model.tokenizer
    tracer = Tracer(EngineRequest(PROMPT, GREEDY), ReplyShape(), tokenizer)
    said, guessed = ([tokenizer.pieces.index(bytes([b])) for b in t.encode()] for t in ("é", "èñ"))
    tracer.push(EngineOutput(0, Chunk(text="", token_ids=(said[0],), logprobs=())))
    drafts = list(map(DraftToken, guessed[1:], [1] * 3, ["one", "one", "two"]))
    output = EngineOutput(0, Chunk(text="é", token_ids=(said[1],), logprobs=()), drafts=drafts)
    assert tracer.push(output)[-1].origin.rejected == (("one", "è"), ("two", "ñ"))


@pytest.mark.parametrize("family", CHATS)
def test_tokens_that_frame_a_reply_show_nothing(family, tmp_path, monkeypatch):
    framing = CHATS[family]
    with serving(framing.write(tmp_path), threads=1) as service:
        tokenizer = service.model.tokenizer
        make_say(monkeypatch, tokenizer.pieces, framing.thought % "an 1" + framing.answer % "al 2")
        reply, spans = traced(service, chat())
    assert (reply.reasoning, reply.text) == ("an 1", "al 2")
    assert {span.origin.position for span in spans} == set(range(len(reply.token_ids)))
    for span in spans:
        assert span.text.encode() in tokenizer.pieces[reply.token_ids[span.origin.position]]
