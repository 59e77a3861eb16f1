import io

import pytest

from outrider import LLM, ConfigError, SamplingParams
from outrider.api.config import Config
from outrider.cli.parsing import parse
from tests.support.checkpoints import edit_json

SHORT = ("--max-tokens", 6)


@pytest.fixture(scope="module")
def answer(target):
    with LLM(target) as llm:

        def ask(text, *opening, **params):
            params = SamplingParams(**{"max_tokens": 6, "temperature": 0} | params)
            return llm.chat([*opening, {"role": "user", "content": text}], params).text + "\n"

        yield ask


@pytest.fixture
def chat(cli, target, monkeypatch):
    def run(piped, *words):
        monkeypatch.setattr("sys.stdin", io.StringIO(piped))
        return cli("chat", *(words or [target]), *SHORT)

    return run


def test_a_question_is_answered_after_what_is_piped_in(chat, target, answer):
    for words in [(target, "why"), (target, "--seed", 1, "why"), ("--model", target, "why")]:
        assert chat("", *words) == answer("why")
    assert chat("the\nherd\n", target, "why") == answer("the\nherd\n\nwhy")


def test_a_model_or_a_stray_word_is_not_taken_for_the_question(capsys):
    with pytest.raises(ConfigError, match="already names the model"):
        parse(["chat", "a", "--model", "b"], {})
    assert parse(["chat", "a", "--seed", "1", "--", "-5 and 3?"], {}).question == "-5 and 3?"
    with pytest.raises(SystemExit):
        parse(["chat", "a", "what", "is", "this"], {})
    assert "put the question in quotes" in capsys.readouterr().err


def test_commands_change_the_conversation_and_are_no_turns(chat, answer):
    lines = ["/set temperature 0.9", "/set seed 3", "/set system Be brief.", "/help", "/set", "the"]
    lines += ["/clear", "/set temperature", "/set system", "/etc/hosts", "/exit", "unread"]
    system = {"role": "system", "content": "Be brief."}
    expected = answer("the", system, temperature=0.9, seed=3) + answer("/etc/hosts")
    assert chat("\n".join(lines)) == expected


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("/set temprature 1", "did you mean temperature?"),
        ("/set top_k many", "top_k must be a whole number"),
        ("/set top_p 7", "top_p must be a number from 0 to 1"),
        ("/sett temperature 0", "did you mean /set?"),
        ("/claer", "did you mean /clear?"),
    ],
)
def test_a_wrong_command_is_explained(chat, line, message):
    assert message in chat(line)


def test_a_model_without_a_template_is_refused_before_it_loads(chat, own_copy, monkeypatch):
    edit_json(own_copy / "tokenizer_config.json", chat_template=None)
    monkeypatch.setattr("outrider.cli.commands.chat.load_planned", pytest.fail)
    assert "no chat template" in chat("", own_copy)


@pytest.mark.parametrize(
    ("given", "name"),
    [
        ("hf.co/a/b", "a/b"),
        ("hf.co/a/b-GGUF:Q4_K_M", "a/b-GGUF:Q4_K_M"),
        ("https://huggingface.co/a/b.c/", "a/b.c"),
        ("https://huggingface.co/a/b/tree/main?library=x#usage", "a/b"),
        ("https://huggingface.co/a/b/blob/main/config.json", "a/b"),
        ("https://huggingface.co/a/b/resolve/main/q4/c%2Bd.gguf?download=true", "a/b:q4/c+d.gguf"),
        ("https://huggingface.co/a/b?show_file_info=c.Q4_0.gguf", "a/b:c.Q4_0.gguf"),
        ("https://huggingface.co/a/b/tree/main/Q4_K_M", "a/b:Q4_K_M"),
        ("huggingface.co/datasets/a/b", "huggingface.co/datasets/a/b"),
        ("hf://a/b/c.gguf", "a/b:c.gguf"),
        ("https://example.com/a/b", "https://example.com/a/b"),
    ],
)
def test_an_address_on_the_hub_is_a_models_name(given, name):
    config = Config(model=given, draft=given)
    assert (config.model, config.draft) == (name, name)


@pytest.mark.parametrize("page", ["tree/v2", "commit/abc123", "raw/dev/c.gguf"])
def test_another_revision_is_not_taken_for_main(page):
    with pytest.raises(ConfigError, match="names a revision"):
        Config(model=f"https://huggingface.co/a/b/{page}")


@pytest.mark.parametrize(
    ("flag", "meant"),
    [
        ("--prot", "--port"),
        ("--temprature", "--temperature"),
        ("--max-model-length", "--max-model-len"),
        ("--max-new-tokens", "--max-tokens"),
        ("--quant", "--quantization"),
        ("--apikey", "--api-key"),
        *(
            (flag, None)
            for flag in ("--color", "--cors", "--share", "--gpus", "--stream", "--debug")
        ),
    ],
)
def test_a_suggestion_is_close_or_absent(flag, meant):
    with pytest.raises(ConfigError) as failure:
        parse(["serve", "m", flag], {})
    assert str(failure.value).partition("did you mean ")[2].rstrip("?") == (meant or "")
