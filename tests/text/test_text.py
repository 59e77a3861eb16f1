import random

import gguf
import pytest
import transformers

from outrider import ConfigError, RequestError
from outrider.text.chat.messages import normalized
from outrider.text.chat.template import ChatTemplate, read_template
from outrider.text.detokenizer import Detokenizer, StopStrings
from outrider.text.loading.folder_tokenizer import load_folder_tokenizer
from outrider.text.loading.gguf_tokenizer import load_gguf_tokenizer
from tests.support.checkpoints import TEMPLATE, edit_json, train_tokenizer

HELLO = [{"role": "user", "content": "hi"}]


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


def test_every_listed_end_token_counts(own_copy):
    edit_json(own_copy / "generation_config.json", eos_token_id=[0, 7])
    assert load_folder_tokenizer(own_copy).end_tokens == {0, 2, 7}


def test_a_tokenizers_own_truncation_never_cuts_a_prompt(own_copy):
    library = train_tokenizer()
    library.enable_truncation(4)
    library.save(str(own_copy / "tokenizer.json"))
    assert len(load_folder_tokenizer(own_copy).encode("0123456789", True)) == 10


def test_sentencepiece_merges_by_score_and_falls_back_to_bytes():
    kind = gguf.TokenType
    words = {"▁": -9, "a": -9, "b": -9, "c": -9, "ab": -2, "bc": -1, "▁a": -3}
    tokens = ["<unk>", "<s>", "</s>", "<0xC3>", "<0xA9>", *words]
    fields = {
        "model": "llama",
        "tokens": tokens,
        "scores": [0] * 5 + list(words.values()),
        "token_type": [kind.UNKNOWN, *[kind.CONTROL] * 2, *[kind.BYTE] * 2, *[kind.NORMAL] * 7],
        "bos_token_id": 1,
        "eos_token_id": 2,
    }
    tokenizer = load_gguf_tokenizer("m", {f"tokenizer.ggml.{k}": v for k, v in fields.items()})
    ids = tokenizer.encode("abc é</s>", add_special_tokens=True)
    assert [tokens[i] for i in ids] == ["<s>", "▁a", "bc", "▁", "<0xC3>", "<0xA9>", "</s>"]
    assert "".join(map(Detokenizer(tokenizer, StopStrings([])).push, ids)) == " abc é"


def test_templates_render_as_in_transformers():
    source = (
        "{{ bos_token }}\n  {% for m in messages %}\n    {% if m.role == 'system' %}"
        "{% continue %}{% endif %}\n{% generation %}{{ m | tojson }}{% endgeneration %}\n"
        "  {% endfor %}\n{% if add_generation_prompt and tools is none %}>{% endif %}\n"
    )
    messages = [{"role": "system", "content": "s"}, {"role": "user", "content": "<é> {{ 1 }}"}]
    library = transformers.PreTrainedTokenizerFast(
        tokenizer_object=train_tokenizer(), bos_token="B"
    )
    expected = library.apply_chat_template(
        messages, chat_template=source, tokenize=False, add_generation_prompt=True
    )
    assert ChatTemplate(source, {"bos_token": "B"}).render(messages, 1000) == expected


def test_messages_as_real_clients_send_them():
    template = ChatTemplate(
        "{% for m in messages %}{{ m.role + ':' + m.content }};{% endfor %}", {}
    )
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    messages = [
        {"role": "developer", "content": "d"},
        {"role": "user", "content": parts},
        {"role": "assistant", "content": None},
    ]
    assert template.render(normalized(messages), 1000) == "system:d;user:a\nb;assistant:;"


@pytest.mark.parametrize(
    "source",
    [
        "{{ messages.__class__.__mro__ }}",
        "{{ namespace().__class__.mro() }}",
        "{{ messages.append(1) }}",
        "{{ raise_exception('no') }}",
    ],
)
def test_a_template_cannot_leave_its_sandbox(source):
    with pytest.raises(RequestError, match="the chat template rejected"):
        ChatTemplate(source, {}).render(HELLO, 1000)


def test_a_templates_output_is_bounded():
    source = "{% for a in range(99999) %}{% for b in range(99999) %}x{% endfor %}{% endfor %}"
    assert len(ChatTemplate(source, {}).render(HELLO, 1000)) == 1001


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_template_file_however_it_was_saved(tmp_path, encoding):
    (tmp_path / "t.jinja").write_bytes(TEMPLATE.replace("\n", "\r\n").encode(encoding))
    assert read_template(str(tmp_path / "t.jinja")) == TEMPLATE


def test_a_missing_or_broken_template_is_explained():
    with pytest.raises(ConfigError, match=r"cannot read gone\.jinja"):
        read_template("gone.jinja")
    with pytest.raises(ConfigError, match="on line 2"):
        ChatTemplate("\n{% for %}", {})


@pytest.mark.parametrize("source", ["{% break %}", "{{ f(a=1, a=2) }}", "{{ prompt }}", "chatml"])
def test_a_template_that_cannot_work_is_refused_at_load(source):
    with pytest.raises(ConfigError, match="the chat template"):
        ChatTemplate(source, {}).require_working()


def test_a_tokenizer_config_gives_its_template(target):
    assert read_template(str(target / "tokenizer_config.json")) == TEMPLATE


@pytest.mark.parametrize(
    "source",
    [
        "{% set r = range(99999) %}{% for a in r %}{% for b in r %}{% endfor %}{% endfor %}",
        "{{ 9 ** (9 ** 9) }}",
        "{{ 'a' * 10 ** 10 }}",
        "{{ 'a'.ljust(10 ** 10) }}",
        "{{ 'a' | center(10 ** 10) }}",
        "{% set n = namespace(s='a') %}{% for _ in 'x'*50 %}{% set n.s = n.s~n.s %}{% endfor %}",
        "{% set n = namespace(s='a') %}{% for _ in 'x'*50 %}{% set n.s = n.s+n.s %}{% endfor %}",
    ],
)
def test_a_templates_work_is_bounded(source, monkeypatch):
    monkeypatch.setattr("outrider.text.chat.template.RENDER_SECONDS", 0.1)
    with pytest.raises(RequestError, match=r"more than 0\.1 seconds|too large|too many"):
        ChatTemplate(source, {}).render(HELLO, 1000)
