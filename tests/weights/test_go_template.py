"""Ollama's Go templates as Jinja."""

import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from outrider.api.errors import ConfigError, RequestError
from outrider.frontend.chat.template import ChatTemplate
from outrider.weights.ollama.go_template import GoTemplateError, as_jinja

TURNS = [("system", "S"), ("user", "a"), ("user", "b"), ("assistant", "c"), ("user", "d")]
# What Ollama 0.24 itself makes of the turns above.
PROMPTS = {
    "{{ if .System }}[{{ .System }}]{{ end }}Q: {{ .Prompt }}\nA: {{ .Response }}!\n": (
        "[S]Q: a\n\nb\nA: c!\nQ: d\nA: "
    ),
    "<{{ .Prompt }}>": "<a\n\nb>c<d>",
    "{{ .Prompt }}{{ if .Prompt }}={{ .Response }};{{ end }}.": "a\n\nb=c;.d=",
    "{{ .System }}|{{ range .Messages }}{{ .Role }}:{{ .Content }} {{ end }}": (
        "S|system:S user:a\n\nb assistant:c user:d "
    ),
    """{{- range $i, $m := .Messages }}
    {{- $last := eq (len (slice $.Messages $i)) 1 -}}
    {{- if eq $m.Role "system" "tool" }}{{ continue }}
    {{- else if and $last (ne .Role "assistant") }}({{ .Content }})
    {{- else if .ToolCalls }}{{ json .ToolCalls }}
    {{- else }}{{ $i }}{{ end }}
    {{- end }}""": "12(d)",
    """{{ $all := "" }}{{ range $m := .Messages }}{{ $all = printf "%s%v\\t" $all $m.Role }}
    {{- if gt (len $all) 8 }}{{ break }}{{ end }}{{ end }}{{ $all }}""": "system\tuser\t",
    """{{/* }} */}}{{ with index .Messages 3 }}{{ .Content | print `}}"` }}{{ end }}{% é
    {{- with .Tools }}{{ . }}{{ else }}{{ .System }}{{ end }}{{ not .Think }}""": '}}"d{% éStrue',
}


def rendered(source):
    messages = [{"role": role, "content": content} for role, content in TURNS]
    return ChatTemplate(as_jinja(source), {}).render(messages, 10_000)


@pytest.mark.parametrize(("source", "prompt"), PROMPTS.items(), ids=range(len(PROMPTS)))
def test_a_template_gives_the_prompt_that_ollama_gives(source, prompt):
    assert rendered(source) == prompt


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ('{{ define "x" }}{{ end }}', "uses `define`"),
        ("{{ if .System }}", "lacks an end"),
        ("{{ end }}", "stray `end`"),
        ("{{ $x }}", "never declares"),
        ("{{ (len .Prompt }}", "parentheses"),
        ("{{ .Prompt" * 5000, "never ends"),
        ("{{" + "/**/" * 5000, "never ends"),
        ("{{ .Prompt'] }}", "where a value belongs"),
        ("{{ " + "(" * 5000 + " }}", "nested too deeply"),
    ],
    ids=lambda text: text[:20],
)
def test_what_cannot_be_translated_is_named(source, message):
    with pytest.raises(GoTemplateError, match=message):
        as_jinja(source)


def test_an_unknown_function_fails_only_where_it_is_reached():
    assert rendered("{{ if .Tools }}{{ json .Tools }}{{ end }}{{ len .Messages }}") == "4"
    with pytest.raises(RequestError, match="it calls json, which only Ollama has"):
        rendered("{{ json .Messages }}")


WORDS = 'if else end range with $x , := = . .Messages .Response ( ) | eq len 1 "\\q" " ` é break'
ACTIONS = st.lists(st.sampled_from(WORDS.split()), max_size=5).map(
    lambda words: f"{{{{ {' '.join(words)} }}}}"
)


@given(st.lists(ACTIONS | st.text("{}-% x\n", max_size=4), max_size=6).map("".join))
def test_any_source_gives_a_prompt_or_an_error_of_ours(source):
    with contextlib.suppress(GoTemplateError, ConfigError, RequestError):
        assert isinstance(rendered(source), str)
