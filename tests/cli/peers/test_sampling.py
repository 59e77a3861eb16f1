"""A peer's sampling flags give the replies that the same values give in a request."""

import pytest

from tests.support.checkpoints import edit_json
from tests.support.running import client_of
from tests.support.settings import settings_of

REQUEST = {"prompt": "the rider and the river " * 12, "max_tokens": 60, "ignore_eos": True}


def started_with(line, folder):
    config = settings_of(line.format(folder)).config()
    names = [name for name in vars(config) if name.startswith(("sampling", "seed", "max_tokens"))]
    return client_of(folder, **{name: getattr(config, name) for name in names})


def texts(http, **fields):
    reply = http.post("/v1/completions", json=REQUEST | fields).json()
    return [choice["text"] for choice in reply["choices"]]


@pytest.fixture(scope="module")
def bare(target):
    with client_of(target) as http:
        yield http


@pytest.mark.parametrize(
    ("line", "fields"),
    [
        ("{} --repeat-penalty 1.3 --repeat-last-n 8", {"repeat_penalty": 1.3, "repeat_last_n": 8}),
        ("{} --repeat-penalty 9", {"repeat_penalty": 9}),
        ("-m {} --presence-penalty 2", {"presence_penalty": 2}),
        ("{} --temp 9 --top-p 0.5", {"temperature": 9, "top_p": 0.5}),
        ("{} --samplers top_k;temperature --top-p 0.1", {"top_p": 0.1, "samplers": "kt"}),
        ("{} --sampler-seq tp --top-k 1", {"top_k": 1, "samplers": ["temperature", "top_p"]}),
    ],
)
def test_llama_cpps_flags_mean_what_they_do_in_its_own_route(target, bare, line, fields):
    expected = bare.post("/completion", json=REQUEST | fields | {"seed": 1}).json()["content"]
    with started_with(line, target) as http:
        assert texts(http, seed=1) == [expected] != texts(bare, seed=1)


def test_other_flags_bring_no_defaults():
    line = "m --temperature 0.5 --presence-penalty 1 -c 64 -t 1"
    assert not settings_of(line).config().sampling_fallbacks


def test_the_models_own_window_beats_llama_cpps_default(own_copy):
    edit_json(own_copy / "config.json", repeat_last_n=5)
    (own_copy / "generation_config.json").unlink(missing_ok=True)
    with started_with("{} --repeat-penalty 1.3", own_copy) as http:
        assert (
            http.get("/props").json()["default_generation_settings"]["params"]["repeat_last_n"] == 5
        )


@pytest.mark.parametrize("line", ["m -s 7", "-m m --seed 7", "m.gguf --seed 7", "m --seed 7 -n 9"])
def test_which_seed_is_llama_cpps(line):
    assert settings_of(line).config().sampling_defaults["seed"] == 7
    assert "seed" not in settings_of(line.replace("7", "-1")).config().sampling_defaults


def test_llama_cpps_seed_is_that_of_every_request(target, bare):
    with started_with("{} -s 7", target) as http:
        assert texts(http) == texts(http) == texts(bare, seed=7) != texts(http, seed=-1)


def test_vllms_seed_repeats_a_run_whose_replies_all_differ(target, bare):
    def run():
        with started_with("{} --seed 0", target) as http:
            assert texts(http, seed=7) == texts(bare, seed=7)
            return [*texts(http), *texts(http, prompt=[REQUEST["prompt"]] * 2)]

    replies = run()
    assert (len(set(replies)), replies) == (3, run())


@pytest.mark.parametrize(
    ("flag", "of_sixty"), [("--override-generation-config.max_new_tokens", 5), ("-n", 60)]
)
def test_vllms_length_is_a_cap_and_llama_cpps_a_default(target, flag, of_sixty):
    with started_with(f"{{}} {flag} 5", target) as http:
        for asked, made in ((60, of_sixty), (-1, 5), (None, 5), (3, 3)):
            reply = http.post("/v1/completions", json=REQUEST | {"max_tokens": asked}).json()
            assert reply["usage"]["completion_tokens"] == made


def test_llama_cpps_variables_without_its_usual_prefix_are_read():
    assert settings_of("m", LLAMA_OFFLINE="1").exports() == {"HF_HUB_OFFLINE": "1"}
    config = settings_of("m", LLAMA_CHAT_TEMPLATE_KWARGS='{"a": false, "b": "1"}').config()
    assert config.chat_template_kwargs == {"a": False, "b": "1"}


def test_the_flags_of_llama_cpps_other_samplers_are_defaults():
    line = (
        "m --dry-multiplier 0.8 --dry-sequence-breaker a --dry-sequence-breaker b --mirostat-lr 2"
    )
    assert settings_of(line).config().sampling_defaults == {
        "dry_multiplier": 0.8,
        "dry_sequence_breakers": ["a", "b"],
        "mirostat_eta": 2,
    }


def test_reasoning_is_set_by_flags_or_in_a_config_file(tmp_path):
    config = settings_of("m --reasoning off --reasoning-effort low --reasoning-budget 0").config()
    assert config.chat_template_kwargs == {"reasoning_effort": "low", "enable_thinking": False}
    assert config.reasoning_budget == 0
    assert settings_of("m --reasoning-budget -1").config().reasoning_budget is None
    (file := tmp_path / "c.yaml").write_text(
        "chat-template-kwargs: {a: FALSE, b: on, n: [1], s: low}"
    )
    config = settings_of(f"m --config {file}").config()
    assert config.chat_template_kwargs == {"a": False, "b": True, "n": [1], "s": "low"}
