"""From tokens to text: split characters and stop strings."""

import random

import pytest

from outrider.text.detokenizer import Detokenizer, StopStrings
from outrider.text.loading.folder_tokenizer import load_folder_tokenizer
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
