"""The config file, our own variables, and --dry-run."""

import json
import re

import pytest

from outrider import ConfigError
from outrider.cli.main import run
from tests.support.settings import settings_of, values_of

CLEAN = """\
model: o/r
port: 8080
speculation: off
lookup: false
api-key: [k, l]
draft-schedule: [[1, 1, 7], [2, 4, 5]]
step-costs: {2: 29.7, 3: 33.1}
speculative-config:
  num_speculative_tokens: 5
"""
AS_JSON = {
    "model": "o/r",
    "port": 8080,
    "speculation": "off",
    "no_lookup": True,
    "api_key": "k,l",
    "draft": None,
    "draft_schedule": [[1, 1, 7], [2, 4, 5]],
    "step_costs": {"2": 29.7, "3": 33.1},
    "speculative_config": '{"num_speculative_tokens": 5}',
}
EXPECTED = {
    "model": "o/r",
    "port": 8080,
    "speculation": "off",
    "lookup": False,
    "api-key": ["k", "l"],
    "draft-schedule": "[[1,1,7],[2,4,5]]",
    "step-costs": "2:29.7,3:33.1",
    "max-draft-tokens": 5,
}


@pytest.fixture
def file(tmp_path):
    return tmp_path / "settings.yaml"


@pytest.mark.parametrize(
    "data",
    [
        CLEAN.encode(),
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace("  ", "\t").replace("port: ", "port:\xa0").replace("7]", "7.0]").encode(),
        re.sub(r"(8080|5|false|off)$", r'"\1"', CLEAN, flags=re.MULTILINE).encode(),
        CLEAN.replace("-", "_").replace("port", "--PORT").encode(),
        f"# ours\n---\n{CLEAN}draft:\nthreads: ~  # later\n---\n".encode(),
        json.dumps(AS_JSON, indent="\t").encode("utf-8-sig"),
    ],
)
def test_files_as_people_save_them_read_like_a_clean_one(file, data):
    file.write_bytes(data)
    assert values_of(f"--config {file}") == EXPECTED | {"config": str(file)}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("max_draft_token: 3", "unknown key 'max_draft_token'; did you mean max-draft-tokens?"),
        ("port: eighty", "must be a whole number; what arrived is: eighty"),
        ("port: 70000", "not 70000 (from port in "),
        ("host: [a, b]", "must be a single value"),
        ("api-key:", "is empty"),
        ("api-key: []", "is empty"),
        ("api-key: [null]", "is empty"),
        ("- port", "must hold lines like"),
        ("api-key: 'hunter2\nport: 1", "neither YAML nor JSON on line 2"),
        ("{api-key:hunter2}", "unknown key 'api-key'"),
        ("api-key: {a: hunter2}", "must be a single value"),
        ("port: 1\n---\nport: 2", "2 YAML documents"),
        ("a: &a [1]\nb: *a", "alias"),
        ("[" * 5000, "nested"),
        ("#" * 300_000, "limit of 256 KiB"),
        ("config: other.yaml", "another config file"),
        ("port: 1\nhost: a\nport: 2", "sets port twice"),
        ('{"port": 1, "port": 2}', "sets port twice"),
        ("top-k: 1\nTOP_K: 2", "sets TOP_K twice"),
        ("lookup: true\nno-lookup: true", "sets no-lookup twice"),
        ("hf-token: hunter2\nhf-token: b", "sets hf-token twice"),
        ("speculative-config: {model: a}\nspeculative-config: {method: mtp}", "twice"),
        ("speculative-config:\n  model: a\n  model: b", "sets model twice"),
        ("""speculative-config: '{"model": "a", "model": "b"}'""", "sets model twice"),
        ("step-costs: {2: 5, 3: 6, 2: 7}", "step_costs must be"),
        ("temp: 0.5\ntemperature: 1", "disagree"),
        ("draft: a\nspeculative-config: {model: b}", "disagree"),
        ("? [a]\n: b", "unknown key"),
    ],
    ids=lambda text: text[:20],
)
def test_a_bad_file_gets_its_cause_and_never_shows_a_key(file, text, message):
    file.write_text(text)
    with pytest.raises(ConfigError, match=re.escape(message)) as failure:
        settings_of(f"m --config {file}")
    assert "hunter2" not in str(failure.value)


@pytest.mark.parametrize(
    "text",
    [
        "api-key: a\nport: 1\napi-key: [b, c]\nport: '1'\nport:\n",
        '{"api-key": "a", "port": 1, "api-key": "b", "api_key": "c", "port": 1}',
    ],
)
def test_a_repeated_key_adds_up_or_agrees(file, text):
    file.write_text(text)
    server = settings_of(f"m --config {file}").server()
    assert (server.api_keys, server.port) == (["a", "b", "c"], 1)


def test_a_second_config_file_does_not_silently_replace_the_first(file):
    file.write_text("port: 1")
    assert values_of(f"m --config {file} --config {file}", OUTRIDER_CONFIG="gone")["port"] == 1
    with pytest.raises(ConfigError, match="only one config file"):
        settings_of(f"m --config keys.yaml --config {file}")


def test_all_problems_are_reported_at_once(file, capsys):
    file.write_text("prot: 1\nthreads: many\ngrammar: a\n")
    line = f"serve m --tokenizer m -pp 2 --bogus hunter2 --top-k x --mirostat 3 --config {file} -md"
    environment = {"OUTRIDER_PORT": "x", "EXTRA_ARGS": "--rpc a --wrong"}
    with pytest.raises(SystemExit) as failure:
        run(line.split(), environment, image_port=8000)
    lines = capsys.readouterr().err.splitlines()
    named = "'prot' threads grammar $OUTRIDER_PORT --rpc --wrong -pp --top-k --mirostat -md --bogus"
    assert (failure.value.code, len(lines)) == (2, len(named.split()))
    for name, line in zip(named.split(), lines, strict=True):
        assert (line.startswith("error: "), name in line, "hunter2" in line) == (True, True, False)


@pytest.mark.parametrize(
    "line",
    [
        "sk-abc  # Alice, Bob",
        "sk-abc\t#Alice",
        "sk-abc\xa0# Zoë",
        '"sk-abc" # quoted',
        "  'sk-abc'",
    ],
)
def test_a_key_files_comments_and_quotes_are_no_part_of_a_key(file, line):
    file.write_text(f"{line}\n  # sk-old\nx#y=\n", encoding="utf-8-sig")
    (other := file.with_name("other")).write_text("z")
    keys = values_of(f"m --api-key-file {file} --api-key-file {other}")["api-key"]
    assert keys == ["sk-abc", "x#y=", "z"]


@pytest.mark.parametrize(
    "line", ["hunter2 Alice", "// hunter2", "alice: hunter2", '"hunter2', "hunter2,", '""']
)
def test_a_line_that_is_not_one_key_is_refused(file, line):
    file.write_text(f"a\n{line}\n")
    with pytest.raises(ConfigError, match=r"line 2 of .* is not one key") as failure:
        settings_of(f"m --api-key-file {file}")
    assert "hunter2" not in str(failure.value)


def test_a_comment_in_a_variable_never_becomes_keys():
    with pytest.raises(ConfigError, match="holds a # comment"):
        settings_of("m", OUTRIDER_API_KEY="sk-abc # Alice, Bob")


def test_flags_beat_variables_which_beat_the_file(file):
    file.write_text("model: f\nport: 1\nthreads: 1\nhost: f\nlookup: no\napi-key: f\n")
    environment = {"OUTRIDER_CONFIG": str(file), "OUTRIDER_PORT": "2", "OUTRIDER_THREADS": "2"}
    environment |= {"OUTRIDER_HOST": "", "OUTRIDER_NO_LOOKUP": "0", "OUTRIDER_API_KEY": "v"}
    settings = settings_of("m --api-key a --threads 3 --api-key b c", **environment)
    config, server = settings.config(), settings.server()
    assert (config.model, config.threads, config.lookup) == ("m", 3, True)
    assert (server.host, server.port, server.api_keys) == ("f", 2, ["a", "b", "c"])


def test_other_commands_take_the_models_settings_and_keep_their_own_words(file):
    file.write_text("threads: 1\nport: 1\n")
    line = f"m --no-lookup on --config {file} --max-tokens 3"
    config = settings_of(line, command="generate", OUTRIDER_DRAFT="d", LLAMA_ARG_MODEL="x").config()
    assert (config.model, config.draft, config.threads, config.lookup) == ("m", "d", 1, False)


def test_what_kubernetes_injects_does_no_harm_and_a_typo_is_named():
    injected = {
        "OUTRIDER_PORT": "tcp://10.0.0.1:8000",
        "OUTRIDER_PORT_8000_TCP_ADDR": "10.0.0.1",
        "OUTRIDER_SERVICE_PORT_HTTP": "8000",
        "OUTRIDER_LB_PORT": "tcp://10.0.0.2:8000",
        "OUTRIDER_CACHE": "/cache",
    }
    settings = settings_of("m", **injected, OUTRIDER_THREAD="2")
    assert settings.server().port == 8000
    assert settings.notices() == [
        "$OUTRIDER_THREAD is not known, and has no effect; did you mean OUTRIDER_THREADS?"
    ]


def test_a_key_is_never_taken_for_the_model_nor_the_model_for_a_key():
    assert values_of("--api-key a m") == {"api-key": ["a"], "model": "m"}
    assert values_of("--api-key a b --hf-repo o/r") == {"api-key": ["a", "b"], "model": "o/r"}
    assert values_of("--served-model-name a b", OUTRIDER_MODEL="m")["model"] == "m"
    for line in ("--api-key a hunter2", "'--api-key hunter2'", "'--model m -hft hunter2'"):
        with pytest.raises(ConfigError, match=r"could be a key|as one word") as failure:
            settings_of(line, OUTRIDER_MODEL="m")
        assert "hunter2" not in str(failure.value)


@pytest.mark.parametrize(
    "name",
    [
        "OUTRIDER_API_KEYS",
        "OUTRIDER_APIKEY",
        "OUTRIDER_API_KEY_FILE",
        "OUTRIDER_KEY",
        "VLLM_API_KEYS",
    ],
)
def test_a_misnamed_key_never_means_no_key(name):
    with pytest.raises(ConfigError, match=f"{name} is not known, so the server would ask for no"):
        settings_of("m", **{name: "k"})
    assert settings_of("m --api-key a", **{name: "k"}).server().api_keys == ["a"]


def test_an_empty_key_never_means_no_key():
    with pytest.raises(ConfigError, match="not empty"):
        settings_of("m", OUTRIDER_API_KEY="")


def test_a_dry_run_says_where_each_setting_came_from_and_asks_the_hub_nothing(
    cli, hub, file, monkeypatch
):
    file.write_text("port: 1\n")
    monkeypatch.setenv("OUTRIDER_API_KEY", "hunter2")
    printed = cli("serve", "o/r", "--config", file, "-t", 2, "-hft", "hunter3", "-fa", "--dry-run")
    report = json.loads(printed)
    assert {name: report["settings"][name] for name in ("port", "threads", "host", "api-key")} == {
        "port": {"value": 1, "from": f"port in {file}"},
        "threads": {"value": 2, "from": "-t"},
        "host": {"value": "127.0.0.1", "from": "default"},
        "api-key": {"value": "(hidden)", "from": "$OUTRIDER_API_KEY"},
    }
    assert (list(report["without_effect"]), "hunter" in printed, hub.requests) == (
        ["-fa"],
        False,
        0,
    )
    assert "top_p must be" in cli("serve", "o/r", "--top-p", 7, "--dry-run")


def test_a_dry_run_gives_each_setting_one_line(cli):
    printed = cli("serve", "o/r", "-t", 2, "--dry-run")
    assert '    "threads": {"value": 2, "from": "-t"},' in printed.splitlines()
    assert json.loads(printed)["without_effect"] == {}
