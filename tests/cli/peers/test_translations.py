"""What the flags and variables of vLLM and llama.cpp become."""

import json
import re
from collections import Counter

import pytest

from outrider import ConfigError
from outrider.cli.parsing import parse
from outrider.cli.settings import own
from outrider.cli.settings.kinds import SWITCH
from tests.cli.peer_tables import GUIDES, TABLES, guide_with_tables
from tests.support.settings import ADAPTIVE_ENVIRONMENT, settings_of, values_of

PEERS_FLAGS = [flag for tables in TABLES.values() for flags in tables.values() for flag in flags]
SCHEDULE = '"num_speculative_tokens_per_batch_size": [[1,1,7],[2,8,3]]'


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("-md d --draft-max 16 --draft-min 5 -fa", {"draft": "d", "max-draft-tokens": 16}),
        ("--draft 8 --draft d", {"draft": "d", "max-draft-tokens": 8}),
        ("--spec-draft-n-max 500", {"max-draft-tokens": 64}),
        ("-c 4096 -t 3 -np 2", {"kv-cache-tokens": 4096, "threads": 3, "max-running-requests": 2}),
        ("-c 64 -t 2 -np 2 -n 5 -c 0 --threads -1 -np -1 -n -1", {}),
        ("--port 1 --port=2 -t 1 --threads 2 -t 3", {"port": 2, "threads": 3}),
        ("-fa on -mg 0 -ngl 99 --no-mmap -cram 0 -nkvo", {}),
        ("--no-webui", {"page": False}),
        ("--no-ui", {"page": False}),
        ("--no-page --webui", {"page": True}),
        ("-a x,y --api-key k,l", {"served-model-name": ["x", "y"], "api-key": ["k", "l"]}),
        ("--temp 0.6 --repeat-last-n 8", {"temperature": 0.6, "repeat-last-n": 8}),
        ("-n 9", {"max-tokens": 9, "max-tokens-if-unlimited": 9}),
        ("-s 5 --jinja --no-context-shift --keep 4", {"seed": 5}),
        ("--reasoning-format deepseek --no-prefill-assistant --adaptive-target -1.0", {}),
        ("""--structured-outputs-config '{"backend": "a", "enable_in_reasoning": false}'""", {}),
        ("--spec-type ngram-mod,draft-mtp", {"draft-kind": "mtp"}),
        ("-sc.model d -cc.mode=3 --limit-mm-per-prompt.image 0 -n -2", {"draft": "d"}),
        ("--dtype half --backend torch", {"backend": "torch", "dtype": "float16"}),
        ("--device cuda:1 --dtype half", {"device": "cuda:1", "dtype": "float16"}),
        ("-dev CUDA2,CUDA3", {"device": "cuda:2"}),
        ("--device cpu --device auto -dev Vulkan0", {}),
        ("--device none", {"backend": "cpu"}),
        ("-ngl 0", {"backend": "cpu"}),
        ("-ngl 0 -ngl all", {}),
        ("--spec-type none", {"speculation": "off"}),
        ("--spec-type none -md d", {"draft": "d"}),
        (
            "--speculative_model d --num_speculative_tokens 5 -tp 1",
            {"draft": "d", "max-draft-tokens": 5, "tensor-parallel-size": 1},
        ),
        ("-b 4096 -ub 1024", {"max-num-batched-tokens": 1024}),
        ("--max-num-batched-tokens 128K", {"max-num-batched-tokens": 8192}),
        ("--kv-cache-dtype fp8_e4m3", {"kv-cache-dtype": "int8"}),
        ("--kv-cache-dtype int8_per_token_head", {"kv-cache-dtype": "int8"}),
        ("--kv-cache-dtype int8 --kv-cache-dtype auto", {}),
        ("--kv-cache-dtype bfloat16 --kv-cache-dtype half", {}),
        ("-ctk q8_0 -ctv q8_0", {"kv-cache-dtype": "int8"}),
        ("--cache-type-v iq4_nl --cache-type-k q5_1", {"kv-cache-dtype": "int8"}),
        ("-ctk q8_0", {}),
        ("-ctk f16 -ctv q4_0", {}),
        ("--speculative-model [ngram] --ngram-prompt-lookup-max 4", {"draft": "none"}),
        ("""-sc '{"method": "ngram", "prompt_lookup_max": 4}'""", {"draft": "none"}),
        ("""--draft d -sc '{"method": "suffix"}'""", {"draft": "d"}),
        ("""-sc '{"method": "glm4_moe_mtp", "model": null}'""", {"draft-kind": "mtp"}),
        ("""-sc '{"model": "a", "method": "eagle3"}' -sc '{"model": "b"}'""", {"draft": "b"}),
        (
            "--speculative-config.model d --spec-method dflash",
            {"draft": "d", "draft-kind": "dflash"},
        ),
        (f"-sc '{{{SCHEDULE}}}'", {"draft-schedule": "[[1,1,7],[2,8,3]]"}),
        (f"-sc '{{{SCHEDULE}}}' --scheduler-cls a.AdaptiveKScheduler", {"draft-schedule": "1:7"}),
        (
            "--served-model-name x y --max-model-len 2K",
            {"served-model-name": ["x", "y"], "max-model-len": 2048},
        ),
        (
            "--no-enable-prefix-caching --max-num-seqs 1024",
            {"prefix-cache": False, "max-running-requests": 256},
        ),
        ("--enable-chunked-prefill False --dtype auto --model m --tokenizer m", {}),
        ("--download-dir /d --offline", {"$HF_HUB_CACHE": "/d", "$HF_HUB_OFFLINE": "1"}),
    ],
)
def test_flags_become_our_settings(line, expected):
    assert values_of(f"-m m {line}") == {"model": "m"} | expected


def test_the_main_gpu_counts_only_where_there_are_gpus(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert values_of("-m m -mg 1") == {"model": "m"}
    monkeypatch.setattr("outrider.cli.peers.llama_cpp.visible_gpus", lambda: 2)
    assert values_of("-m m -mg 1")["device"] == "cuda:1"
    assert values_of("-m m -dev CUDA2 -mg 1")["device"] == "cuda:2"


def test_a_node_starts_with_vllms_arguments():
    line = "m -tp 8 --nnodes 4 --node-rank 3 --master-addr fd00::1 --headless --enforce-eager"
    config = settings_of(f"{line} --distributed-executor-backend mp").config()
    assert (config.tensor_parallel_size, config.nnodes, config.node_rank) == (8, 4, 3)
    assert (config.master_addr, config.rendezvous_port) == ("fd00::1", 29501)
    assert (config.enforce_eager, config.named_backend) == (True, "torch")
    assert settings_of(f"{line} --master-port 7").config().rendezvous_port == 7
    assert settings_of("m -tp 2").config().rendezvous_port == 0


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("-tp 0", "tensor_parallel_size must be a whole number from 1 to 256"),
        ("-tp 6 --nnodes 4 --master-addr a", "4 does not divide 6"),
        ("-tp 2 --nnodes 2 --master-addr a --node-rank 2", "less than nnodes, which is 2"),
        ("-tp 2 --nnodes 2", "master_addr must give the address of node 0"),
        ("-tp 2 --master-addr a:29501", "without a port"),
        ("-tp 2 --master-port 65536", "master_port must be a whole number from 1 to 65535"),
        ("-tp 2 --device cpu", "must be 1 on the CPU back end"),
        ("-tp 2 -dp 2", "a replica on Ray has one GPU"),
    ],
)
def test_ranks_that_cannot_work_are_refused(line, message):
    with pytest.raises(ConfigError, match=re.escape(message)):
        settings_of(f"m {line}").replicas()


def test_a_file_of_the_hub_is_named_in_either_order():
    for line in ("-hf o/r:Q8_0 -hff a.gguf", "--hf-file a.gguf --hf-repo o/r -m a.gguf"):
        assert values_of(line) == {"model": "o/r:a.gguf"}


def test_vllms_overrides_hold_without_the_models_settings_and_its_length_is_a_cap():
    overrides = """--override-generation-config '{"top_k": 7, "max_new_tokens": 50}'"""
    config = settings_of(f"m {overrides} --generation-config vllm").config()
    assert (config.generation_config, config.max_tokens_limit) == ("none", 50)
    assert config.sampling_defaults == {"top_k": 7, "max_tokens": 50}


def test_llama_cpps_variables_yield_to_ours_and_to_flags():
    environment = {"LLAMA_ARG_MODEL": "m", "LLAMA_ARG_PORT": "1", "LLAMA_ARG_THREADS": "1"}
    environment |= {"OUTRIDER_PORT": "2", "LLAMA_ARG_NO_CACHE_PROMPT": "1", "LLAMA_API_KEY": ""}
    expected = {"model": "m", "port": 2, "threads": 3, "prefix-cache": False}
    assert values_of("-t 3", **environment) == expected


def test_a_higher_sources_draft_or_method_sets_a_lower_ones_aside():
    head = {"SPEC_METHOD": "dflash", "DFLASH_MODEL": "h", "in_image": True}
    assert values_of("m --spec-method ngram", **head) == {"model": "m", "draft": "none"}
    for lower in (head, {"LLAMA_ARG_SPEC_TYPE": "none"}):
        assert values_of("m --draft d", **lower) == {"model": "m", "draft": "d"}


@pytest.mark.parametrize(
    ("line", "port"), [("-m m", 8080), ("-hf o/r", 8080), ("--model m", 8000), ("-m m --port 1", 1)]
)
def test_the_image_listens_where_the_server_that_it_replaces_would(line, port):
    server = parse(["serve", *line.split()], {}, image_port=8000).settings.server()
    assert (server.host, server.port) == ("0.0.0.0", port)


def test_the_images_defaults_yield_to_every_source():
    environment = {"LLAMA_ARG_PORT": "1", "OUTRIDER_HOST": "::"}
    server = parse(["serve", "-m", "m"], environment, image_port=8000).settings.server()
    assert (server.host, server.port) == ("::", 1)


@pytest.mark.parametrize("variable", ["LLAMA_ARG_NO_WEBUI", "LLAMA_ARG_NO_UI", "OUTRIDER_NO_PAGE"])
def test_a_variable_switches_the_page_off(variable):
    assert settings_of("m").server().page
    assert not settings_of("m", **{variable: "1"}).server().page


def test_a_template_may_be_a_file_with_the_name_of_a_built_in_one(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "chatml").touch()
    assert settings_of("m --chat-template chatml").config().chat_template == "chatml"


def test_keys_come_from_a_file(tmp_path):
    (file := tmp_path / "keys").write_bytes(b"\xef\xbb\xbf# ours\r\none\r\n\r\n two \r\n")
    assert values_of(f"m --api-key-file {file} --api-key k")["api-key"] == ["k", "one", "two"]
    file.write_text("# none yet\n")
    with pytest.raises(ConfigError, match="holds no key"):
        settings_of(f"m --api-key-file {file}")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("-pp 2", "-pp is refused: a model is split only by --tensor-parallel-size"),
        ("-tp 2 --nnodes 2 --headless", "--headless is refused: node 0 always serves HTTP"),
        ("--kv-cache-dtype int7", "it takes auto or int8"),
        ("""-sc '{"rejection_sample_method": "fly"}'""", "in -sc is refused: it would change"),
        (
            "--spec-decoding-acceptance-method typical_acceptance_sampler",
            "it would change the output",
        ),
        ("--spec-method medusa", "'medusa' is not among"),
        ("--spec-type draft-dspark", "'draft-dspark' is not among"),
        ("--scheduler-cls my.Scheduler", "classes cannot be loaded"),
        ("--chat-template chatlm", "no file 'chatlm', and no chat template of that name"),
        ("--control-vector a.gguf", "not supported"),
        ("--reasoning-format none", "always returned separately"),
        ("--context-shift", "ends when the context is full"),
        ("--no-jinja", "always use a Jinja template"),
        ("--rope-scaling none", "edit its files instead"),
        ("--tokenizer-mode mistral", "chat templates are always used"),
        ("--structured-outputs-config.enable_in_reasoning true", "where reasoning ends"),
        ("--mirostat 3", "--mirostat is refused: mirostat must be a whole number from 0 to 2"),
        ("--samplers top_k;tempreture", "did you mean temperature?"),
        ("--repeat-last-n -2", "--repeat-last-n is refused"),
        ("--scheduling-policy priority", "requests take turns"),
        ("--mmproj a.gguf", "only text"),
        ("--tokenizer other", "beside the weights"),
        ("""-sc '{"num_spec_tokens": 5}'""", "did you mean num-speculative-tokens?"),
        ("--tensor-paralel-size 1", "did you mean --tensor-parallel-size?"),
        ("-mlock", "unrecognized argument '-mlock'"),
        ("-md", "-md needs a value"),
        ("other", "-m already names the model; remove 'other'"),
    ],
)
def test_what_cannot_be_honoured_is_refused_with_the_reason(line, message):
    with pytest.raises(ConfigError, match=re.escape(message)):
        settings_of(f"-m m {line}")


@pytest.mark.parametrize(
    "arrived",
    [
        "{model:o/r,num_speculative_tokens:5}",
        r"{\"model\": \"o/r\", \"num_speculative_tokens\": 5}",
        '{""model"": ""o/r"", ""num_speculative_tokens"": 5}',
        '{"model": "o/r", "num_speculative_tokens": 5,}',
    ],
)
def test_mangled_json_is_shown_with_a_form_that_works(arrived):
    with pytest.raises(ConfigError) as failure:
        settings_of("m", in_image=True, SPEC_EXTRA=arrived)
    assert str(failure.value).endswith(f"what arrived is: {arrived}")
    form = re.search("'{.*?}'", str(failure.value))[0]
    assert values_of(f"m -sc {form}") == {
        "model": "m",
        "draft": "owner/name",
        "max-draft-tokens": 5,
    }


def test_a_flag_without_effect_is_named_once():
    [notice] = settings_of("m -ngl 1 -ngl 2 --swap-space 4").notices()
    assert notice.startswith("No effect: -ngl, --swap-space (the whole model runs")


def test_first_come_first_served_is_not_promised():
    [notice] = settings_of("m --scheduling-policy fcfs").notices()
    assert notice.startswith("No effect: --scheduling-policy (requests take turns")


def test_the_adaptive_overlays_variables_become_controls():
    environment = ADAPTIVE_ENVIRONMENT | {"DFLASH_MODEL": "h", "VLLM_ADAPTIVE_K_CONTROL": "k"}
    settings = settings_of("m", in_image=True, **environment)
    config, controls = settings.config(), settings.config().controls
    assert (config.draft, config.draft_kind, config.max_draft_tokens) == ("h", "dflash", 7)
    assert (controls.schedule, controls.lengths, controls.code_mode) == ("1:7", "batch", "gated")
    assert (controls.min_survival, controls.explore_every, controls.length_file) == (0.3, 4, "k")
    assert (controls.step_costs, controls.expert_costs, controls.log_file) == (None, None, None)
    assert len(settings.without_effect) == 3

    offline = values_of("m", in_image=True, **environment | {"VLLM_ADAPTIVE_K_ONLINE": "0"})
    assert offline["step-costs"] == environment["VLLM_ADAPTIVE_K_COST_MS"]
    stock = values_of("m", in_image=True, **environment | {"EXTRA_ARGS": "", "SPEC_METHOD": "mtp"})
    assert (json.loads(stock["draft-schedule"])[1], "draft" in stock) == ([2, 2, 5], False)
    assert not {"draft", "draft-schedule"} & set(values_of("m", **environment))


@pytest.mark.parametrize(
    "words", ['-sc {"model":"d"}', """-sc '{"model": "d"}'""", """-sc='{"model": "d"}'"""]
)
def test_json_survives_among_extra_arguments(words):
    assert values_of("m", in_image=True, EXTRA_ARGS=words)["draft"] == "d"


def test_no_spelling_has_two_meanings():
    flags = [*own.FLAGS.values(), *PEERS_FLAGS]
    counts = Counter(each.replace("_", "-") for flag in flags for each in flag.spellings)
    assert [spelling for spelling, count in counts.items() if count > 1] == []


@pytest.mark.parametrize("verdict", ["No effect", "**Refused**"])
def test_every_spelling_does_what_its_table_says(verdict):
    flags = [each for each in PEERS_FLAGS if each.meaning.startswith(verdict)]
    assert flags
    for flag in flags:
        for spelling in flag.spellings:
            value = "off" if "unless `on`" in flag.meaning else "on" if flag.kind is SWITCH else "7"
            environment = {spelling[1:]: value} if spelling[0] == "$" else {}
            line = "" if environment else f"{spelling} {value}"
            if verdict == "**Refused**":
                with pytest.raises(ConfigError, match=f"{re.escape(spelling)} is refused"):
                    settings_of(f"m {line}", **environment)
            else:
                settings = settings_of(f"m {line}", **environment)
                assert (*settings.chosen, *settings.without_effect) == ("model", spelling)


@pytest.mark.parametrize("guide", TABLES)
def test_the_guides_hold_todays_tables(guide):
    assert (GUIDES / guide).read_text() == guide_with_tables(guide), "see peer_tables.py"
