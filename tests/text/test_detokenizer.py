"""From tokens to text: split characters and stop strings."""

from itertools import pairwise
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from outrider.api.options import Options
from outrider.text.detokenizer import Detokenizer, StopStrings
from outrider.text.tokenizer_files.folder_tokenizer import load_folder_tokenizer
from tests.support.checkpoints import train_tokenizer

# Detokenizing takes microseconds, so these tests can afford more cases than others.
MANY = settings(max_examples=6 * settings.default.max_examples)


@pytest.fixture(scope="module")
def tokenizer(target):
    return load_folder_tokenizer(target)


@pytest.fixture(scope="module")
def library():
    return train_tokenizer()


@MANY
@given(st.lists(st.integers(0, 299)))
def test_any_tokens_decode_as_the_library_decodes_them(tokenizer, library, tokens):
    detokenizer = Detokenizer(tokenizer, StopStrings([]))
    assert "".join(map(detokenizer.push, tokens)) + detokenizer.flush() == library.decode(tokens)


@st.composite
def tokenized(draw, texts):
    """Draw a text, and a tokenizer whose tokens, in order, cut its bytes at any places."""
    data = (text := draw(texts)).encode()
    cuts = [cut for cut in range(1, len(data)) if draw(st.booleans())]
    pieces = [data[start:end] for start, end in pairwise([0, *cuts, len(data)])]
    return text, SimpleNamespace(pieces=pieces, special=())


@given(tokenized(st.text(max_size=12)))
def test_each_character_is_shown_whole_as_soon_as_its_last_byte_comes(case):
    text, tokenizer = case
    detokenizer, shown, received = Detokenizer(tokenizer, StopStrings([])), "", b""
    for token, piece in enumerate(tokenizer.pieces):
        shown, received = shown + detokenizer.push(token), received + piece
        assert shown == received.decode(errors="ignore")
    assert (shown, detokenizer.flush()) == (text, "")


def test_half_a_character_is_held_back(tokenizer):
    pieces = list(map(Detokenizer(tokenizer, StopStrings([])).push, tokenizer.encode("é🐎", False)))
    assert pieces == ["", "é", "", "", "", "🐎"]


def stop_lists(alphabet):
    return st.lists(st.text(alphabet, min_size=2, max_size=4), min_size=1, max_size=3)


@MANY
@given(tokenized(st.text("xyé", min_size=6, max_size=14)), stop_lists("xyé"))
def test_all_is_shown_but_a_stop_string_and_what_may_begin_one(case, stops):
    text, tokenizer = case
    detokenizer, shown, received = Detokenizer(tokenizer, StopStrings(stops)), "", b""
    for token, piece in enumerate(tokenizer.pieces):
        shown, received = shown + detokenizer.push(token), received + piece
        seen = received.decode(errors="ignore")
        if found := [(seen.index(stop), stop) for stop in stops if stop in seen]:
            start, stop = min(found)
            assert (shown + detokenizer.flush(), detokenizer.stop_string) == (seen[:start], stop)
            return
        safe = next(n for n in range(len(seen) + 1) if any(s.startswith(seen[n:]) for s in stops))
        assert (shown, detokenizer.stop_string) == (seen[:safe], None)
    assert shown + detokenizer.flush() == text


def read(tokenizer, text, stops, **options):
    """Drive a detokenizer as the engine does, and return its text and its stop string."""
    detokenizer, shown = Detokenizer(tokenizer, StopStrings(stops), Options(**options)), ""
    for token in tokenizer.encode(text, False):
        if token in tokenizer.end_tokens:
            return shown + detokenizer.end_at(token), detokenizer.stop_string
        shown += detokenizer.push(token)
        if detokenizer.stop_string:
            break
    return shown + detokenizer.flush(), detokenizer.stop_string


@pytest.mark.parametrize(
    ("stop", "shown"),
    [
        ("<|im_start|>user", "a\nb\n"),
        ("\n<|im_start|>user", "a\nb"),
        ("<|endoftext|>b\n<|im_start|>", "a\n"),
        ("start|>us", "a\nb\n"),
        ("b\n<|im", "a\n"),
        ("<|", "a\n"),
        ("\nuser", "a\nb"),
        (": c<|im_end|>", "a\nb\nuser"),
    ],
)
def test_a_stop_string_may_hold_special_tokens(tokenizer, stop, shown):
    text = "a\n<|endoftext|>b\n<|im_start|>user: c<|im_end|>"
    assert read(tokenizer, text, [stop, "<|im_start|>system"]) == (shown, stop)
    assert read(tokenizer, text, [stop], keep_stop_string=True) == (shown + stop, stop)


@pytest.mark.parametrize("stop", ["<", "|", "start", "\n<", ">user", "c<|im", "<|im_start|>used"])
def test_a_chance_likeness_to_a_special_token_stops_nothing(tokenizer, stop):
    assert read(tokenizer, "a\n<|im_start|>user: c<|im_end|>", [stop]) == ("a\nuser: c", None)


@MANY
@given(st.text("xéSE", min_size=6, max_size=14), stop_lists("xéSE"))
def test_stop_strings_with_special_tokens_agree_with_a_plain_search(tokenizer, text, stops):
    """One letter stands for each special token, so that the search needs nothing but `in`."""
    names = {"S": "<|im_start|>", "E": "<|endoftext|>"}
    spell, hide = str.maketrans(names), str.maketrans(dict.fromkeys(names))
    for end in range(1, len(text) + 1):
        seen, visible = text[:end], text[:end].translate(hide)
        cuts = [seen[: seen.index(stop)].translate(hide) for stop in stops if stop in seen]
        cuts += [visible[: visible.index(stop)] for stop in stops if stop in visible]
        if cuts:
            break
    shown, stop = read(tokenizer, text.translate(spell), [s.translate(spell) for s in stops])
    assert (shown, bool(stop)) == (min(cuts, default=visible), bool(cuts))
