"""Finding adapters, planning for them, and refusing by name those that cannot run."""

import contextlib
import json
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import load_file, save_file

from outrider import LLM, ConfigError, LoraAdapter, ModelError, SamplingParams
from outrider.api.config import Config
from outrider.loading.plan import footprint_of, plan_load
from outrider.loading.resolve import resolve_target
from outrider.weights.adapters.locate import open_adapter
from tests.support.adapters import write_adapter, write_gguf_adapter
from tests.support.checkpoints import TEMPLATE, add_tokenizer, edit_json, write_folder
from tests.support.fake_hub import REPOSITORY
from tests.support.families import CASES
from tests.support.running import essence, loaded

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
LAYER = "base_model.model.model.layers"
GREEDY = SamplingParams(max_tokens=6, temperature=0, logprobs=1)


@pytest.fixture(scope="module")
def adapter(target, tmp_path_factory):
    return write_adapter(tmp_path_factory.mktemp("adapter"), target)


@pytest.fixture
def copy(adapter, tmp_path):
    return shutil.copytree(adapter, tmp_path / "adapter")


def planned(model, *paths):
    return plan_load(Config(model=str(model), adapters=[*map(LoraAdapter, paths)]))


def reply(model, *paths):
    with LLM(model, adapters=[LoraAdapter(path, scale=1) for path in paths]) as llm:
        return essence(llm.chat([{"role": "user", "content": "the herd"}], GREEDY))


def pair(module, rank=6, inputs=128, outputs=128):
    return {f"{module}.lora_A.weight": (rank, inputs), f"{module}.lora_B.weight": (outputs, rank)}


def add_tensors(folder, shapes, value=0.0):
    tensors = load_file(folder / WEIGHTS) | {
        name: shape and np.full(shape, value, np.float32) for name, shape in shapes.items()
    }
    save_file({name: each for name, each in tensors.items() if each is not None}, folder / WEIGHTS)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"peft_type": "IA3"}, "peft_type 'IA3'"),
        ({"use_dora": True}, "DoRA"),
        ({"alora_invocation_tokens": [3]}, "aLoRA"),
        ({"bias": "lora_only"}, "sets bias"),
        ({"lora_bias": True}, "sets lora_bias"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"target_parameters": ["experts.down_proj"]}, "target_parameters"),
        ({"init_lora_weights": "pissa_niter_4"}, "pissa_niter_4.*changes the base"),
        ({"init_lora_weights": "olora"}, "olora"),
        ({"r": 8}, "has rank 6, but adapter_config.json says 8"),
        ({"lora_alpha": "many"}, "lora_alpha"),
        ({"alpha_pattern": {"(": 1}}, "invalid pattern"),
    ],
)
def test_other_kinds_are_refused(target, copy, changes, message):
    edit_json(copy / CONFIG, **changes)
    with pytest.raises(ModelError, match=message):
        planned(target, copy)


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        (pair(f"{LAYER}.2.self_attn.q_proj"), "no linear layer model.layers.2.self_attn.q_proj"),
        (pair(f"{LAYER}.0.input_layernorm"), "no linear layer model.layers.0.input_layernorm"),
        (pair("base_model.model.model.embed_tokens"), "no linear layer model.embed_tokens"),
        (pair(f"{LAYER}.0.self_attn.k_proj"), r"k_proj as \[128, 128\].* is \[64, 128\]"),
        (pair("base_model.model.layers.0.self_attn.q_proj"), "q_proj twice"),
        ({f"{LAYER}.0.mlp.up_proj.lora_B.weight": None}, r"lacks the tensor .*up_proj\.lora_B"),
        ({f"{LAYER}.0.mlp.up_proj.lora_B.weight": (256, 5)}, r"shapes \[6, 128\] and \[256, 5\]"),
        ({f"{LAYER}.0.mlp.up_proj.lora_magnitude_vector": (256,)}, "lora_magnitude_vector"),
        ({"base_model.model.model.embed_tokens.lora_embedding_A": (6, 320)}, "lora_embedding_A"),
        ({"base_model.model.lm_head.base_layer.weight": (321, 128)}, "replaces the .* lm_head"),
    ],
)
def test_tensors_that_do_not_fit_are_refused(target, copy, shapes, message):
    add_tensors(copy, shapes)
    with pytest.raises(ModelError, match=message):
        planned(target, copy)


def test_a_saved_head_must_be_the_bases(target, copy):
    head = load_file(target / "model.safetensors")["lm_head.weight"]
    others = load_file(copy / WEIGHTS)
    name = "base_model.model.lm_head.base_layer.weight"
    expected = reply(target, copy)
    save_file(others | {name: head.astype(np.float16)}, copy / WEIGHTS)
    assert reply(target, copy) == expected
    head[7] = head.mean(axis=0)
    save_file(others | {name: head}, copy / WEIGHTS)
    with pytest.raises(ModelError, match="own weights for token 7"):
        reply(target, copy)


def test_experts_are_refused(copy, tmp_path):
    base = write_folder(tmp_path / "moe", family="qwen3_moe", **CASES["qwen3_moe"][1])
    shapes = pair(f"{LAYER}.0.mlp.experts.1.up_proj", outputs=64)
    save_file({name: np.ones(shape, np.float32) for name, shape in shapes.items()}, copy / WEIGHTS)
    with pytest.raises(ModelError, match="experts cannot be adapted"):
        planned(base, copy)


def test_numbers_that_are_not_finite_are_refused(target, copy):
    add_tensors(copy, pair(f"{LAYER}.0.self_attn.q_proj"), np.nan)
    with pytest.raises(ModelError, match="holds NaN"):
        reply(target, copy)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda writer: writer.add_string("general.architecture", "qwen2"), "made for .*'qwen2'"),
        (lambda writer: writer.add_string("general.type", "model"), "not a LoRA adapter"),
        (lambda writer: writer.add_string("adapter.type", "ia3"), "adapter.type 'ia3'"),
        (lambda writer: writer.add_array("adapter.alora.invocation_tokens", [3]), "aLoRA"),
        (lambda writer: writer.add_float32("adapter.lora.alpha", np.nan), "alpha nan"),
        (lambda writer: writer.add_tensor("output_norm.weight", np.ones(128, "f4")), "output_norm"),
    ],
)
def test_other_kinds_of_gguf_file_are_refused(target, adapter, tmp_path, edit, message):
    with pytest.raises(ModelError, match=message):
        planned(target, write_gguf_adapter(tmp_path / "blob", adapter, target, edit))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: LoraAdapter(""), "path"),
        (lambda: LoraAdapter("a", "two\nlines"), "name"),
        (lambda: LoraAdapter("a", scale=float("nan")), "scale"),
        (lambda: Config(model="m", adapters=["a"]), "a list of LoraAdapter"),
        (lambda: Config(model="m", adapters=[LoraAdapter("a", "m")]), "'m' is taken"),
        (lambda: Config(model="m", adapters=[LoraAdapter("a", "x")] * 2), "'x' is taken"),
        (lambda: Config(model="m", enable_lora=True, tensor_parallel_size=2), "use one GPU"),
    ],
)
def test_settings_are_checked(make, message):
    with pytest.raises(ConfigError, match=message):
        make()


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=6),
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=4), inner, max_size=2)
    ),
    max_leaves=3,
)


@pytest.fixture(scope="module")
def scratch(adapter, target, tmp_path_factory):
    folder = shutil.copytree(adapter, tmp_path_factory.mktemp("fuzzed") / "adapter")
    base, _ = resolve_target(Config(model=str(target)))
    return base, folder, write_gguf_adapter(folder / "a.gguf", adapter, target).read_bytes()


@given(data=st.data())
def test_damaged_files_give_only_model_errors(adapter, scratch, data):
    (base, folder, twin), config = scratch, json.loads((adapter / CONFIG).read_text())
    read = ["r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern", "bias", "peft_type"]
    key = data.draw(st.sampled_from(read) | st.sampled_from(sorted(config)))
    (folder / CONFIG).write_text(json.dumps(config | {key: data.draw(JSON)}))
    at = data.draw(st.integers(0, 1500))
    (folder / "a.gguf").write_bytes(
        twin[:at] + data.draw(st.binary(min_size=1, max_size=1)) + twin[at + 1 :]
    )
    for path in folder, folder / "a.gguf":
        with contextlib.suppress(ModelError):
            base.fitted(open_adapter(str(path))).read()


def test_adapters_count_in_the_memory_plan(target, adapter):
    plans = planned(target), planned(target, adapter, adapter)
    plain, adapted = (footprint_of(p.config, p.target, p.draft).needed_bytes(16) for p in plans)
    assert adapted - plain == 2 * sum(each.nbytes for each in load_file(adapter / WEIGHTS).values())


def test_the_fingerprint_follows_weights_names_and_scales(target, adapter, copy):
    def fingerprint(*adapters):
        with loaded(target, adapters=adapters, speculation="off") as model:
            return model.fingerprint

    first = fingerprint(LoraAdapter(adapter))
    assert fingerprint(LoraAdapter(copy)) == first
    edit_json(copy / CONFIG, lora_alpha=10)
    others = LoraAdapter(copy), LoraAdapter(adapter, "sql"), LoraAdapter(adapter, scale=0.5)
    assert len({first, fingerprint(), *map(fingerprint, others)}) == 5


def test_an_adapters_folder_alone_serves_with_its_own_chat_template(target, copy):
    expected = reply(target, copy)
    assert reply(copy) == expected != reply(target)
    edit_json(add_tokenizer(copy) / "tokenizer_config.json", chat_template="Hi." + TEMPLATE)
    assert reply(copy) != expected == reply(target, copy)


@pytest.mark.parametrize(("base", "message"), [(None, "names no base"), ("/gone/", "not found")])
def test_an_adapters_folder_without_its_base(copy, base, message):
    edit_json(copy / CONFIG, base_model_name_or_path=base)
    with pytest.raises(ModelError, match=f"{message}.*--lora"):
        planned(copy)


def test_a_hub_adapter_is_checked_before_its_download_and_then_needs_no_hub(
    hub, target, adapter, tmp_path
):
    hub.publish(adapter)
    with pytest.raises(ModelError, match="does not fit"):
        planned(write_folder(tmp_path / "other", intermediate_size=64), REPOSITORY)
    assert not list((tmp_path / "cache").rglob(WEIGHTS))
    assert reply(REPOSITORY) == reply(target, adapter)
    before = hub.requests
    assert reply(REPOSITORY) == reply(target, REPOSITORY)
    assert hub.requests == before


def test_a_gguf_adapter_on_the_hub(hub, target, adapter, tmp_path):
    (folder := tmp_path / "repository").mkdir()
    file = write_gguf_adapter(folder / "sql-f32.gguf", adapter, target)
    shutil.copy(file, folder / "sql-q8_0.gguf")
    hub.publish(folder)
    with pytest.raises(ModelError, match="several GGUF files"):
        planned(target, REPOSITORY)
    assert reply(target, f"{REPOSITORY}:F32") == reply(target, file)
