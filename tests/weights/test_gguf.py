import struct

import numpy as np
import pytest

from outrider import LLM, ModelError, SamplingParams
from outrider.weights.quantization import running_type
from outrider.weights.types import WeightType
from tests.support.checkpoints import oracle_logits, write_folder
from tests.support.families import EXPERTS
from tests.support.gguf_files import write_gguf
from tests.support.running import (
    INSTRUCTION_SETS,
    cpu_logits,
    essence,
    loaded,
    random_tokens,
    reference_runner,
    relative_error,
    run_in_chunks,
)

TOKENS = random_tokens(40)


def mix(usual, **others):
    return lambda name: others.get(name.split(".")[-2], usual)


MIXES = {
    "q8_0": mix(WeightType.Q8_0),
    "q4_0+q6_k": mix(WeightType.Q4_0, output=WeightType.Q6_K),
    "q4_0+q8_0+q5_0": mix(WeightType.Q4_0, attn_v=WeightType.Q5_0, ffn_gate=WeightType.Q8_0),
    "q4_k+q6_k": mix(WeightType.Q4_K, attn_k=WeightType.Q6_K, ffn_down=WeightType.Q6_K),
    "iq4_xs+q5_k+iq4_nl": mix(WeightType.IQ4_XS, attn_q=WeightType.Q5_K, attn_v=WeightType.IQ4_NL),
}


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    return write_folder(tmp_path_factory.mktemp("wide"), hidden_size=256, attention_bias=True)


@pytest.fixture(scope="module")
def good(target, tmp_path_factory):
    return write_gguf(tmp_path_factory.mktemp("gguf") / "good.gguf", target)


def test_a_float_file_matches_transformers(wide, tmp_path):
    path = write_gguf(tmp_path / "model.gguf", wide, lambda name: WeightType.F32)
    actual = cpu_logits(path, TOKENS, quantization="none")
    np.testing.assert_allclose(actual, oracle_logits(wide, TOKENS), atol=2e-4)


@pytest.mark.parametrize("isa", INSTRUCTION_SETS)
@pytest.mark.parametrize("mix", MIXES)
def test_quantized_files_run_as_the_gguf_package_decodes_them(wide, tmp_path, mix, isa):
    path = write_gguf(tmp_path / "model.gguf", wide, MIXES[mix])
    expected = run_in_chunks(reference_runner(path), TOKENS)
    exact = cpu_logits(path, TOKENS, quantization="none", instruction_set=isa)
    assert relative_error(exact, expected) < 1e-4
    with loaded(path, instruction_set=isa, threads=2) as model:
        assert model.runner.plan.type_names == mix
        assert relative_error(run_in_chunks(model.runner, TOKENS), expected) < 0.08


def test_a_q8_0_file_replies_exactly_as_its_folder_does(target, good):
    messages = [{"role": "user", "content": "the river is 12 feet high, é 🐎"}]
    params = SamplingParams(max_tokens=30, seed=1, logprobs=2)
    with LLM(target) as folder, LLM(good, draft=target) as file:
        assert essence(file.chat(messages, params)) == essence(folder.chat(messages, params))


@pytest.mark.parametrize(
    ("stored", "asked", "role", "running", "in_a_draft"),
    [
        (WeightType.BF16, "q4_0", "body", WeightType.Q4_0, WeightType.Q5_0),
        (WeightType.BF16, "q4_0", "output", WeightType.Q8_0, WeightType.Q5_0),
        (WeightType.BF16, "q4_0", "sensitive", WeightType.BF16, WeightType.BF16),
        (WeightType.BF16, "none", "body", WeightType.BF16, WeightType.BF16),
        (WeightType.F16, None, "body", WeightType.F16, WeightType.Q5_0),
        (WeightType.Q8_0, "q4_0", "body", WeightType.Q8_0, WeightType.Q5_0),
        (WeightType.Q4_0, "q8_0", "output", WeightType.Q4_0, WeightType.Q4_0),
        (WeightType.Q6_K, None, "output", WeightType.Q6_K, WeightType.Q5_0),
        (WeightType.Q4_K, "q4_0", "body", WeightType.Q4_K, WeightType.Q4_K),
        (WeightType.Q5_1, None, "body", WeightType.Q5_1, WeightType.Q5_1),
        (WeightType.Q3_K, None, "body", WeightType.Q3_K, WeightType.Q3_K),
        (WeightType.IQ2_XS, "q8_0", "body", WeightType.IQ2_XS, WeightType.IQ2_XS),
        (WeightType.Q2_K, "q4_0", "body", WeightType.Q2_K, WeightType.Q2_K),
        (WeightType.Q3_K, "none", "body", WeightType.Q3_K, WeightType.Q3_K),
    ],
)
def test_the_type_that_a_tensor_runs_in(stored, asked, role, running, in_a_draft):
    assert running_type(stored, asked, role) == running
    assert running_type(stored, asked, role, drafting=True) == in_a_draft


def test_a_file_that_mixes_low_bit_types_runs_as_stored(wide, tmp_path, caplog):
    kinds = mix(
        WeightType.Q3_K,
        token_embd=WeightType.Q2_K,
        attn_q=WeightType.IQ2_XS,
        attn_v=WeightType.IQ3_S,
        ffn_gate=WeightType.IQ1_M,
        ffn_up=WeightType.IQ3_XXS,
    )
    path = write_gguf(tmp_path / "model.gguf", wide, kinds)
    expected = run_in_chunks(reference_runner(path), TOKENS)
    assert relative_error(cpu_logits(path, TOKENS), expected) < 0.05
    assert relative_error(cpu_logits(path, TOKENS, quantization="none"), expected) < 1e-4
    assert "converted" not in caplog.text


def test_experts_run_in_low_bit_types(tmp_path):
    shape = EXPERTS | {"hidden_size": 256, "intermediate_size": 256}
    folder = write_folder(tmp_path / "folder", family="mixtral", **shape)
    kinds = mix(
        WeightType.F32,
        ffn_gate_exps=WeightType.IQ2_XS,
        ffn_up_exps=WeightType.IQ2_XS,
        ffn_down_exps=WeightType.Q2_K,
    )
    path = write_gguf(tmp_path / "model.gguf", folder, kinds)
    expected = run_in_chunks(reference_runner(path), TOKENS)
    assert relative_error(cpu_logits(path, TOKENS, quantization="none"), expected) < 1e-4
    # Rounding can change a row's experts, so most rows are compared, and not all.
    errors = list(map(relative_error, cpu_logits(path, TOKENS), expected))
    assert 1e-4 < np.median(errors) < 0.05


@pytest.mark.parametrize("share", [0.00002, 0.001, 0.01, 0.5, 0.9999])
def test_a_truncated_file_is_called_that(good, tmp_path, share):
    data = good.read_bytes()
    (path := tmp_path / "cut.gguf").write_bytes(data[: int(len(data) * share)])
    with pytest.raises(ModelError, match=r"cut\.gguf is truncated"):
        LLM(path)


@pytest.mark.parametrize(
    ("offset", "patch", "message"),
    [
        (0, b"vers", "not a GGUF file"),
        (4, struct.pack("<I", 9), "version 9"),
        (8, struct.pack("<Q", 2**60), "claims"),
        (24, struct.pack("<Q", 2**60), "runs past its end"),
    ],
)
def test_a_damaged_header_is_named(good, tmp_path, offset, patch, message):
    data = bytearray(good.read_bytes())
    data[offset : offset + len(patch)] = patch
    (path := tmp_path / "bad.gguf").write_bytes(data)
    with pytest.raises(ModelError, match=message):
        LLM(path)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda writer: writer.add_string("general.architecture", "mamba"), "'mamba'"),
        (lambda writer: writer.add_block_count(3), "lacks the tensor"),
        (lambda writer: writer.add_block_count(1), "holds the tensor blk.1"),
        (lambda writer: writer.add_feed_forward_length(64), "has shape"),
        (lambda writer: writer.add_expert_count(8), "has no place"),
        (lambda writer: writer.add_causal_attention(False), "bidirectional attention"),
        (lambda writer: writer.add_rope_scaling_attn_factors(2), "llama.rope.scaling.attn_factor"),
        (lambda writer: writer.add_kv_lora_rank(512), "MLA"),
        (lambda writer: writer.add_rope_dimension_count(16), "a part of each head"),
        (lambda writer: writer.add_tokenizer_pre("novel"), "pre-tokenizer is 'novel'"),
        (lambda writer: writer.add_token_merges(["zz zz"]), "damaged tokenizer"),
    ],
)
def test_an_inconsistent_file_is_refused(target, tmp_path, edit, message):
    with pytest.raises(ModelError, match=message):
        LLM(write_gguf(tmp_path / "odd.gguf", target, edit=edit))


def test_a_gguf_file_loads_under_any_name_and_beside_a_hidden_twin(good, tmp_path):
    for name in ("model.bin", "m.gguf", "._m.gguf"):
        (tmp_path / name).write_bytes(good.read_bytes())
    for path in (tmp_path / "model.bin", tmp_path):
        np.testing.assert_array_equal(cpu_logits(path, TOKENS), cpu_logits(good, TOKENS))
