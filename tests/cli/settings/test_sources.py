"""The config file, our own variables, and --dry-run."""

import json
import re

import pytest

from outrider import ConfigError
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
        CLEAN.encode("utf-16"),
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
    ],
    ids=lambda text: text[:20],
)
def test_a_bad_file_gets_its_cause_and_never_shows_a_key(file, text, message):
    file.write_text(text)
    with pytest.raises(ConfigError, match=re.escape(message)) as failure:
        settings_of(f"m --config {file}")
    assert "hunter2" not in str(failure.value)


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
