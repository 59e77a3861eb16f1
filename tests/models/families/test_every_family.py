"""Every family against transformers, from a folder and from a GGUF file, and speculating."""

import json
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from outrider import LLM, ModelError, SamplingParams
from outrider.backends.step import Segment
from outrider.models.families import FAMILIES
from outrider.models.registry import parse_config
from outrider.weights.types import WeightType
from tests.support.checkpoints import edit_json, oracle_logits, write_folder
from tests.support.families import CASES, CONVERTIBLE
from tests.support.gguf_files import write_gguf
from tests.support.modern.cases import MODERN_CASES
from tests.support.modern.running import TOKENS, extended_in_chunks
from tests.support.running import (
    INSTRUCTION_SETS,
    TORCH,
    HedgingDrafter,
    ScriptedDrafter,
    cpu_logits,
    essence,
    loaded,
    random_tokens,
    reference_runner,
    run_in_chunks,
    service_of,
    serving,
)

PROMPTS = [random_tokens(length, seed=length) for length in (3, 30, 61)]
WRONG = {"never": lambda at: False, "always": lambda at: True, "third": lambda at: at == 2}


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    @cache
    def folder_of(case):
        if case in MODERN_CASES:
            return MODERN_CASES[case].write(tmp_path_factory.mktemp("modern"))
        family, fields = CASES[case]
        return write_folder(tmp_path_factory.mktemp(family), family=family, **fields)

    return folder_of


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=2e-4)


def test_no_family_is_left_out():
    """Several names may stand for one class, and a modern case also runs as GGUF if it can."""
    modern = {FAMILIES[case.family] for case in MODERN_CASES.values()}
    in_gguf = {family for family in FAMILIES.values() if family.gguf_architecture}
    for cases, wanted in (CASES, set(FAMILIES.values())), (CONVERTIBLE, in_gguf):
        tested = modern | {FAMILIES[family] for family, _ in cases.values()}
        assert not wanted - tested, "add it to CONVERTIBLE in tests/support/families.py"


@pytest.mark.parametrize("case", CASES)
def test_logits_match_transformers(folder_of, case, tmp_path):
    folder = folder_of(case)
    expected = oracle_logits(folder, TOKENS)
    assert_close(run_in_chunks(reference_runner(folder), TOKENS), expected)
    for isa in INSTRUCTION_SETS:
        assert_close(cpu_logits(folder, TOKENS, quantization="none", instruction_set=isa), expected)
    if case in CONVERTIBLE:
        file = write_gguf(tmp_path / "model.gguf", folder, lambda name: WeightType.F32)
        assert_close(cpu_logits(file, TOKENS, quantization="none"), expected)


@pytest.mark.torch_backend
@pytest.mark.parametrize("case", CASES)
def test_the_torch_back_ends_logits_match_too(folder_of, case):
    assert_close(
        cpu_logits(folder_of(case), TOKENS, **TORCH), oracle_logits(folder_of(case), TOKENS)
    )


@pytest.mark.parametrize("name", MODERN_CASES)
@pytest.mark.parametrize(
    "backends",
    [
        [{"quantization": "none", "instruction_set": isa} for isa in INSTRUCTION_SETS],
        pytest.param([TORCH], marks=pytest.mark.torch_backend),
    ],
)
def test_modern_families_match_past_their_windows_and_indexers_budgets(
    folder_of, name, backends, tmp_path
):
    case, folder = MODERN_CASES[name], folder_of(name)
    runs, expected = [(folder, each) for each in backends], case.oracle(folder, TOKENS)
    if FAMILIES[case.family].gguf_architecture:
        file = case.write_gguf(tmp_path / "model.gguf", folder, lambda name: WeightType.F32)
        runs.append((file, backends[0]))
    whole = Segment(TOKENS, 0, range(5), len(TOKENS), window_pages=range(5))
    assert_close(reference_runner(folder).all_logits([whole]), expected)
    for path, settings in runs:
        with loaded(path, speculation="off", **settings) as model:
            logits = extended_in_chunks(model.worker, TOKENS)
        assert_close(logits, expected[:, : logits.shape[1]])


@pytest.mark.parametrize(
    "case", [*CASES, "mistral3 around ministral3", "qwen3_vl", "qwen3_vl_moe", "glm4", "gemma2"]
)
@pytest.mark.parametrize(
    "backend_settings", [{}, pytest.param(TORCH, marks=pytest.mark.torch_backend)]
)
def test_speculation_changes_nothing(folder_of, case, backend_settings):
    folder = folder_of(case)
    params = SamplingParams(max_tokens=14, temperature=0.8, seed=1, logprobs=2, ignore_eos=True)
    with serving(folder, speculation="off", threads=1, **backend_settings) as service:
        plain = [service.complete([prompt], params)[0] for prompt in PROMPTS]
    settings = {"speculation": "fixed", "threads": 2, **backend_settings}
    with loaded(folder, **settings) as model:
        for name, wrong in WRONG.items():
            with service_of(model, drafters=[ScriptedDrafter(PROMPTS, plain, wrong)]) as service:
                fast = service.complete(PROMPTS, params)
            assert list(map(essence, fast)) == list(map(essence, plain))
            assert all((reply.stats.accepted_tokens == 0) == (name == "always") for reply in fast)
            assert all(reply.stats.drafted_tokens > 0 for reply in fast)
        hedging = HedgingDrafter(PROMPTS, plain, WRONG["always"])
        with service_of(model, drafters=[hedging], **hedging.PLANNED) as service:
            fast = service.complete(PROMPTS, params)
        assert list(map(essence, fast)) == list(map(essence, plain))
        assert any(reply.stats.accepted_tokens for reply in fast)


@pytest.mark.parametrize("window", [1, 64, 100, 300])
def test_a_window_that_leaves_whole_chunks_behind(tmp_path, window):
    folder = write_folder(tmp_path, family="mistral", sliding_window=window)
    tokens = random_tokens(500)
    assert_close(cpu_logits(folder, tokens, quantization="none"), oracle_logits(folder, tokens))


def test_a_gguf_files_yarn_attn_factor_is_passed_over(folder_of, tmp_path):
    def edit(writer):
        writer.add_rope_scaling_yarn_attn_factor(0.878)

    folder = folder_of("qwen2 with yarn")
    file = write_gguf(tmp_path / "model.gguf", folder, lambda name: WeightType.F32, edit)
    assert_close(cpu_logits(file, TOKENS, quantization="none"), oracle_logits(folder, TOKENS))


def test_yarn_lengthens_the_context_that_a_config_states(own_copy):
    scaling = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
    edit_json(own_copy / "config.json", rope_scaling=scaling, partial_rotary_factor=None)
    with loaded(own_copy) as model:
        assert model.worker.capacity.positions == 2048


def test_the_manuals_example_of_a_new_family_works(tmp_path, monkeypatch):
    manual, names = (Path(__file__).parents[3] / "docs/contributing.md").read_text(), {}
    exec(manual.split("```python")[1].split("```")[0], names)
    monkeypatch.setitem(FAMILIES, "starcoder2", names["StarCoder2"])
    folder = write_folder(tmp_path, family="starcoder2", sliding_window=30)
    assert_close(cpu_logits(folder, TOKENS, quantization="none"), oracle_logits(folder, TOKENS))


def rewritten(folder, destination, change, name="model.safetensors", save=save_file):
    for path in folder.glob("*.json"):
        (destination / path.name).write_bytes(path.read_bytes())
    save(change(load_file(folder / "model.safetensors")), destination / name)
    return destination


@pytest.mark.parametrize("is_zip", [True, False])
def test_opt_as_it_is_published(folder_of, tmp_path, is_zip):
    """In half floats in a pickle, with no "model." in front, and with GPT-2's tokenizer files."""

    def change(tensors):
        return {name.removeprefix("model."): each.half() for name, each in tensors.items()}

    def save(tensors, path):
        torch.save(tensors, path, _use_new_zipfile_serialization=is_zip)

    folder = rewritten(folder_of("opt"), tmp_path, change, "pytorch_model.bin", save)
    learned = json.loads((folder / "tokenizer.json").read_text())["model"]
    (folder / "tokenizer.json").unlink()
    (folder / "vocab.json").write_text(json.dumps(learned["vocab"]))
    (folder / "merges.txt").write_text("\n".join(map(" ".join, learned["merges"])))
    assert_close(cpu_logits(folder, TOKENS, quantization="none"), oracle_logits(folder, TOKENS))


def test_glms_layer_for_further_tokens_is_passed_over(folder_of, tmp_path):
    extra = {"model.layers.3.eh_proj.weight": torch.zeros(4, 4)}
    folder = rewritten(folder_of("glm4_moe"), tmp_path, lambda tensors: tensors | extra)
    assert_close(cpu_logits(folder, TOKENS, quantization="none"), oracle_logits(folder, TOKENS))

    def edit(writer):
        writer.add_block_count(4)
        writer.add_nextn_predict_layers(1)
        writer.add_tensor("blk.3.nextn.eh_proj.weight", np.zeros((4, 4), np.float32))

    file = write_gguf(
        tmp_path / "model.gguf", folder_of("glm4_moe"), lambda name: WeightType.F32, edit
    )
    assert_close(cpu_logits(file, TOKENS, quantization="none"), oracle_logits(folder, TOKENS))


EXPERT = "model.layers.1.block_sparse_moe.experts.{}.w2.weight"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t.pop(EXPERT.format(4)), r"lacks the tensor layers\.1\..*experts\.4\.w2"),
        (lambda t: t.update({EXPERT.format(6): torch.ones(128, 96)}), "6.w2.weight, for which"),
        (lambda t: t.update({EXPERT.format(4): torch.ones(96, 128)}), r"has shape \[96, 128\]"),
        (lambda t: t.update({EXPERT.format(4): torch.ones(128, 96).half()}), "differs in type"),
        (lambda t: t.update({"norm.weight": torch.ones(128)}), "repeats"),
    ],
)
def test_tensors_that_do_not_fit_are_named(folder_of, tmp_path, change, message):
    def changed(tensors):
        change(tensors)
        return tensors

    with pytest.raises(ModelError, match=message):
        LLM(rewritten(folder_of("mixtral"), tmp_path, changed))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"n_group": 5}, "12 experts do not make 5 groups"),
        ({"num_experts_per_tok": 7}, "cannot go to 7 of 6 experts"),
        ({"n_routed_experts": 10**9}, "n_routed_experts is 1000000000"),
        ({"rope_parameters": {"partial_rotary_factor": 0.01}}, "cannot rotate 0"),
    ],
)
def test_a_routing_or_rope_that_cannot_be(folder_of, tmp_path, fields, message):
    folder = rewritten(folder_of("glm4_moe"), tmp_path, dict)
    edit_json(folder / "config.json", **fields)
    with pytest.raises(ModelError, match=message):
        LLM(folder)


@pytest.mark.parametrize("family", ["mistral", "qwen2"])
def test_layer_types_may_leave_no_layer_out(tmp_path, family):
    config = json.loads((write_folder(tmp_path, family=family) / "config.json").read_text())
    with pytest.raises(ModelError, match="layer_types must have an entry for each"):
        parse_config("model", config | {"layer_types": ["sliding_attention"]})
