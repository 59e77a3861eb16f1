"""Several models, adapters and pooling, on the command line and in the config file."""

import json
import re

import pytest

from outrider import ConfigError
from outrider.api.config import LoraAdapter
from tests.support.settings import settings_of, values_of

LISTED = """\
threads: 2
temperature: 0.5
max-model-len: 2K
memory-limit: 8GB
models:
  - o/plain
  - model: o/chat
    served-model-name: [chat, default]
    draft: o/small
    temp: 0.1
    max-model-len: auto
    memory-limit: 1GiB
    lora-modules: [sql=s, {name: law, path: l}]
  - {model: o/embedder, pooling: cls}
"""


@pytest.fixture
def file(tmp_path):
    (file := tmp_path / "models.yaml").write_text(LISTED)
    return file


def test_the_models_are_those_named_in_their_order():
    for line, models in [
        ("a b --threads 1 c", "abc"),
        ("a", "a"),
        ("", ""),
        ("--models b a", "ba"),
    ]:
        assert [each.model for each in settings_of(line).configs()] == list(models)
    assert [each.model for each in settings_of("", OUTRIDER_MODELS="a, b").configs()] == ["a", "b"]
    assert [each.model for each in settings_of("a b", OUTRIDER_MODEL="c").configs()] == ["a", "b"]


def test_an_entry_has_its_own_settings_over_the_common_ones(file):
    settings = settings_of(f"--config {file} --temperature 0.7 --draft none")
    plain, chat, embedder = settings.configs()
    assert [each.threads for each in (plain, chat, embedder)] == [2, 2, 2]
    assert (plain.name, plain.draft, plain.max_model_len) == ("o/plain", "none", 2048)
    assert (chat.name, chat.draft, chat.max_model_len) == ("chat", "o/small", None)
    assert [each.sampling_defaults["temperature"] for each in (plain, chat)] == [0.7, 0.1]
    assert chat.adapters == (LoraAdapter("s", "sql"), LoraAdapter("l", "law"))
    assert (plain.pooling, embedder.pooling, embedder.adapters) == (None, "cls", ())


def test_the_common_limit_on_memory_is_shared_unless_there_is_one_model(file):
    settings = settings_of(f"--config {file}")
    assert settings.get("memory-limit") == 8 * 10**9
    assert [each.memory_limit for each in settings.configs()] == [None, 1 << 30, None]
    assert settings.config_for("/found").memory_limit is None
    assert settings_of("a --memory-limit '1.5 GB'").config().memory_limit == 15 * 10**8


@pytest.mark.parametrize("command", ["serve", "chat"])
def test_a_name_on_the_command_line_picks_its_entry(file, command):
    for name in "o/chat", "default":
        config = settings_of(f"{name} --config {file}", command=command).config()
        assert (config.model, config.draft) == ("o/chat", "o/small")
    assert settings_of(f"other --config {file}", command=command).config().model == "other"
    with pytest.raises(ConfigError, match="this command takes one"):
        settings_of(f"--config {file}", command=command).config()


def test_a_model_found_on_disk_gets_the_common_settings_but_no_download():
    config = settings_of("--draft auto --top-k 3 --models-dir d").config_for("/d/m.gguf")
    assert (config.model, config.draft) == ("/d/m.gguf", None)
    assert config.sampling_defaults == {"top_k": 3}
    assert settings_of("--draft none").config_for("/d/m.gguf").draft == "none"


@pytest.mark.parametrize("models", ["a b", "", "a --models-dir d"])
@pytest.mark.parametrize(
    "flag",
    ["--served-model-name x", "-md d", "--lora l", "--chat-template chatml", "--embeddings"],
)
def test_a_flag_for_one_model_points_to_the_config_file(models, flag):
    with pytest.raises(ConfigError, match=f"{flag.split()[0]} is for one model.*--config"):
        settings_of(f"{models} {flag}")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("a b --replicas 2", "--replicas is for one model"),
        ("-tp 2", "-tp is for one model"),
        ("a b a", "two models or adapters are called a"),
        ("a b --model c", "both name models"),
        ("a --no-lookup false", "unrecognized argument 'false'"),
        ("a --lora-scaled l.gguf 0.5", "unrecognized argument '0.5'"),
        ("a --api-key k b.gguf", "could be a key or MODEL"),
        ("a --api-key k owner/the-model", "could be a key or MODEL"),
        ("a --api-key k qwen3:8b", "could be a key or MODEL"),
        ("--api-key k hunter2 m", "could be a key or MODEL"),
        ("a --keep-alive 5d", "a duration like"),
        ("a --memory-limit 8", "with its unit"),
        ("a --lora-modules sql", "NAME=PATH"),
        ("a --pooling none", "one vector"),
        ("a --embd-normalize 1", "Euclidean"),
        ("--no-models-autoload", "always loads"),
        ("--top-p 7", "top_p must be"),
    ],
)
def test_a_bad_line_gets_its_cause(line, message):
    with pytest.raises(ConfigError, match=re.escape(message)) as failure:
        settings_of(line)
    assert "hunter2" not in str(failure.value)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("models: [{model: a, threads: 2}]", "threads in entry 1 of models in .* whole server"),
        ("models: [a, {model: b, n-gpu-layers: 0}]", "entry 2 .* whole server"),
        ("models: [{model: a, hf-token: hunter2}]", "whole server"),
        ("models: [{model: a, models: [b]}]", "whole server"),
        ("models: [{draft: a}]", "names no model"),
        ("models: [{model: a, drft: b}]", "unknown key 'drft'; did you mean draft"),
        ("models: [{model: a, temp: 1, temperature: 2}]", "disagree"),
        ("models: [{model: a, max-model-len: 1}]", r"\(from max-model-len in entry 1"),
        ("models: {a: {api-key: hunter2}}", "a list of"),
        ("models: [a, {model: b, lora-modules: a=p}]", "two models or adapters are called a"),
        ("models: []", "a list of"),
        ("model: a\nmodels: [b]", "both name models"),
    ],
)
def test_a_bad_entry_gets_its_cause(file, text, message):
    file.write_text(text)
    with pytest.raises(ConfigError, match=message) as failure:
        settings_of(f"--config {file}")
    assert "hunter2" not in str(failure.value)


@pytest.mark.parametrize(
    ("line", "adapters"),
    [
        (
            "--lora a,o/b:F16 --lora-scaled c:0.5,d:-1 --lora e",
            [
                ("a", None, 1),
                ("o/b:F16", None, 1),
                ("c", None, 0.5),
                ("d", None, -1),
                ("e", None, 1),
            ],
        ),
        ("--lora-init-without-apply --lora a", [("a", None, 0)]),
        (
            """--enable-lora --max-loras 2 --lora-modules x=a '{"name": "y", "path": "b"}'""",
            [("a", "x", 0), ("b", "y", 0)],
        ),
    ],
)
def test_adapters_keep_their_order(line, adapters):
    assert settings_of(f"m {line}").config().adapters == tuple(LoraAdapter(*a) for a in adapters)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("--embeddings --pooling cls", {"task": "pooling", "pooling": "cls"}),
        ("--reranking --embeddings", {"task": "rerank"}),
        ("--embeddings --pooling rank", {"task": "rerank"}),
        ("--convert embed --runner pooling", {"task": "embed"}),
        ("--task score", {"task": "rerank"}),
        ("--task auto --runner auto --convert none --models-max 0", {}),
        ("--embd-normalize -1", {"normalize-embeddings": False}),
        (
            """--pooler-config '{"pooling_type": "LAST", "normalize": true}'""",
            {"pooling": "last", "normalize-embeddings": True},
        ),
        ("--sleep-idle-seconds 90 --models-max 2", {"keep-alive": 90, "max-loaded-models": 2}),
        ("--keep-alive -1", {"keep-alive": -1}),
    ],
)
def test_the_peers_flags_become_our_settings(line, expected):
    assert values_of(f"m {line}") == {"model": "m"} | expected


def test_a_dry_run_shows_what_each_model_has_of_its_own(cli, file):
    report = json.loads(cli("serve", "--config", file, "--dry-run"))
    assert report["settings"]["models"]["value"] == ["o/plain", "chat", "o/embedder"]
    assert report["models"]["o/embedder"] == {
        name: {"value": value, "from": f"{name} in entry 3 of models in {file}"}
        for name, value in [("model", "o/embedder"), ("pooling", "cls")]
    }
    assert json.loads(cli("serve", "--dry-run"))["settings"]["model"]["value"] is None
