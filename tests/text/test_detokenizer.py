"""From tokens to text: split characters and stop strings."""

import random

import pytest

from outrider.api.options import Options
from outrider.text.detokenizer import Detokenizer, StopStrings
from outrider.text.tokenizer_files.folder_tokenizer import load_folder_tokenizer
from tests.support.checkpoints import train_tokenizer


@pytest.fixture(scope="module")
def tokenizer(target):
    return load_folder_tokenizer(target)


def test_any_tokens_decode_as_the_library_decodes_them(tokenizer):
    choices, library = random.Random(0), train_tokenizer()
    for _ in range(300):
        tokens, detokenizer = (
            choices.choices(range(300), k=20),
            Detokenizer(tokenizer, StopStrings([])),
        )
        assert "".join(map(detokenizer.push, tokens)) + detokenizer.flush() == library.decode(
            tokens
        )


def test_half_a_character_is_held_back(tokenizer):
    pieces = list(map(Detokenizer(tokenizer, StopStrings([])).push, tokenizer.encode("é🐎", False)))
    assert pieces == ["", "é", "", "", "", "🐎"]


def test_no_part_of_a_stop_string_is_ever_shown(tokenizer):
    choices = random.Random(0)
    for _ in range(1000):
        stops = ["".join(choices.choices("xyé", k=choices.randint(2, 5))) for _ in range(3)]
        text, seen = "".join(choices.choices("xyé", k=12)), ""
        for character in text:
            seen += character
            if found := [seen.index(stop) for stop in stops if stop in seen]:
                seen = seen[: min(found)]
                break
        detokenizer, shown = Detokenizer(tokenizer, StopStrings(stops)), ""
        for token in tokenizer.encode(text, False):
            shown += "" if detokenizer.stop_string else detokenizer.push(token)
        assert (shown + detokenizer.flush(), bool(detokenizer.stop_string)) == (seen, bool(found))


def read(tokenizer, text, stops, **options):
    """The text that is shown and the stop string that ended it, as the engine drives it."""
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


def test_stop_strings_with_special_tokens_agree_with_a_plain_search(tokenizer):
    """One letter stands for each special token, so that the search needs nothing but `in`."""
    choices, names = random.Random(0), {"S": "<|im_start|>", "E": "<|endoftext|>"}
    spell, hide = str.maketrans(names), str.maketrans(dict.fromkeys(names))
    for _ in range(2000):
        stops = ["".join(choices.choices("xéSE", k=choices.randint(2, 4))) for _ in range(3)]
        text = "".join(choices.choices("xéSE", k=12))
        for end in range(1, len(text) + 1):
            seen, visible = text[:end], text[:end].translate(hide)
            cuts = [seen[: seen.index(stop)].translate(hide) for stop in stops if stop in seen]
            cuts += [visible[: visible.index(stop)] for stop in stops if stop in visible]
            if cuts:
                break
        shown, stop = read(tokenizer, text.translate(spell), [s.translate(spell) for s in stops])
        assert (shown, bool(stop)) == (min(cuts, default=visible), bool(cuts))
