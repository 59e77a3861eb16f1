"""Chat templates: how they are read, rendered and kept in their sandbox."""

import json

import pytest
import transformers

from outrider import ConfigError, RequestError
from outrider.frontend.chat.messages import normalized
from outrider.frontend.chat.template import ChatTemplate, read_template
from tests.support.checkpoints import TEMPLATE, edit_json, train_tokenizer

HELLO = [{"role": "user", "content": "hi"}]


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
        "{{ lipsum(1) }}",
    ],
)
def test_a_template_cannot_leave_its_sandbox(source):
    with pytest.raises(RequestError, match="the chat template rejected"):
        ChatTemplate(source, {}).render(HELLO, 1000)


def test_a_templates_output_is_bounded():
    source = "{% for a in range(99999) %}{% for b in range(99999) %}x{% endfor %}{% endfor %}"
    assert len(ChatTemplate(source, {}).render(HELLO, 1000)) == 1001


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_template_file_however_it_was_saved(tmp_path, encoding):
    (tmp_path / "t.jinja").write_bytes(TEMPLATE.replace("\n", "\r\n").encode(encoding))
    assert read_template(str(tmp_path / "t.jinja")) == TEMPLATE


def test_a_missing_or_broken_template_is_explained():
    with pytest.raises(ConfigError, match=r"cannot read gone\.jinja"):
        read_template("gone.jinja")
    with pytest.raises(ConfigError, match=r"no file 'chatlm', and no chat template .* chatml"):
        read_template("chatlm")
    with pytest.raises(ConfigError, match="on line 2"):
        ChatTemplate("\n{% for %}", {})


@pytest.mark.parametrize("source", ["{% break %}", "{{ f(a=1, a=2) }}", "{{ prompt }}", "chatml"])
def test_a_template_that_cannot_work_is_refused_at_load(source):
    with pytest.raises(ConfigError, match="the chat template"):
        ChatTemplate(source, {}).require_working()


def test_a_tokenizer_config_gives_its_template_or_the_default_of_several(own_copy):
    path = own_copy / "tokenizer_config.json"
    assert read_template(str(path)) == TEMPLATE
    edit_json(path, chat_template=[{"name": n, "template": n * 2} for n in ("rag", "default")])
    assert read_template(str(path)) == "defaultdefault"


def test_a_template_that_was_copied_out_of_json_with_its_quotes(tmp_path):
    (path := tmp_path / "t.jinja").write_text(json.dumps(TEMPLATE))
    assert read_template(str(path)) == TEMPLATE


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"chat_template": "{{ messages }}",}', "not valid JSON"),
        ('// mine\n{"chat_template": "{{ messages }}"}', "not valid JSON"),
        ('{"template": "{{ messages }}"}', 'no "chat_template"'),
        ('{"chat_template": [{"name": "rag", "template": "{{ messages }}"}]}', 'named "default"'),
    ],
)
def test_json_is_never_run_as_the_template(tmp_path, content, message):
    (path := tmp_path / "t.json").write_text(content)
    with pytest.raises(ConfigError, match=message):
        read_template(str(path))


def test_a_file_with_a_bare_name_is_still_read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "chatml").write_text(TEMPLATE)
    assert read_template("chatml") == TEMPLATE


@pytest.mark.parametrize(
    "source",
    [
        "{% set r = range(99999) %}{% for a in r %}{% for b in r %}{% endfor %}{% endfor %}",
        "{{ 9 ** (9 ** 9) }}",
        "{{ 'a' * 10 ** 10 }}",
        "{{ 'a'.ljust(10 ** 10) }}",
        "{{ 'a' | center(10 ** 10) }}",
        "{{ [1] | tojson(indent=10 ** 7) }}",
        "{{ 1 | round(-(10 ** 7)) }}",
        "{% set n = namespace(s='a') %}{% for _ in 'x'*50 %}{% set n.s = n.s~n.s %}{% endfor %}",
        "{% set n = namespace(s='a') %}{% for _ in 'x'*50 %}{% set n.s = n.s+n.s %}{% endfor %}",
    ],
)
def test_a_templates_work_is_bounded(source, monkeypatch):
    monkeypatch.setattr("outrider.frontend.chat.template.RENDER_SECONDS", 0.1)
    with pytest.raises(RequestError, match=r"more than 0\.1 seconds|too large|too many"):
        ChatTemplate(source, {}).render(HELLO, 1000)
