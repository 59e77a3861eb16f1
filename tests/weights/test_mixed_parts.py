"""The files of a split model must come from one quantization, which may itself mix types."""

import shutil
from itertools import combinations

import gguf
import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Type

from outrider import ModelError
from tests.support.gguf_files import finish
from tests.support.weight_files import opened, write_weights

ROLES = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate_inp", "ffn_up", "ffn_down")
LAYERS = 6


def like_k_m(usual):
    """As llama-quantize does it: two roles get more bits in the first and the last layers."""

    def type_of(layer, role):
        favoured = role in ("attn_v", "ffn_down") and layer not in (2, 3)
        return Type.Q6_K if favoured else usual

    return type_of


def write_split(path, type_of, per_part, edit=None, **options):
    writer = gguf.GGUFWriter(path, "llama", split_max_tensors=per_part, **options)
    for layer in range(LAYERS):
        for role in ROLES:
            kind = Type.F32 if role == "ffn_gate_inp" else type_of(layer, role)
            rows = np.zeros(gguf.quant_shape_to_byte_shape((2, 256), kind), np.uint8)
            writer.add_tensor(f"blk.{layer}.{role}.weight", rows, raw_dtype=kind)
    if edit:
        edit(writer)
    finish(writer)
    return writer.format_shard_names(path)


@pytest.mark.parametrize("empty_first", [False, True])
@pytest.mark.parametrize("per_part", [11, 14, 30])
@pytest.mark.parametrize("other", [like_k_m(Type.Q5_K), lambda *_: Type.Q8_0, lambda *_: Type.F32])
def test_parts_from_another_quantization_are_refused(tmp_path, other, per_part, empty_first):
    options = {"per_part": per_part, "small_first_shard": empty_first}
    others = write_split(tmp_path / "other.gguf", other, **options)
    numbers = range(empty_first, len(others))
    for swapped in (some for n in range(1, len(numbers)) for some in combinations(numbers, n)):
        parts = write_split(tmp_path / "model.gguf", like_k_m(Type.Q4_K), **options)
        for number in swapped:
            shutil.copy(others[number], parts[number])
        with pytest.raises(ModelError, match=r"model-0.*Q4_K.*different versions.*--merge"):
            opened(parts[0])


@pytest.mark.parametrize("per_part", [1, 2, 3, 5, 7, 14, 41])
def test_the_usual_mixes_load_however_they_are_split(tmp_path, per_part):
    parts = write_split(tmp_path / "model.gguf", like_k_m(Type.Q4_K), per_part)
    assert len(opened(parts[0]).tensors) == LAYERS * len(ROLES)


@pytest.mark.parametrize("per_part", [1, 5, 7, 14, 35, 40])
@pytest.mark.parametrize("favoured", [0, LAYERS - 1])
def test_a_tuned_mix_may_give_one_layer_more_bits(tmp_path, per_part, favoured):
    parts = write_split(
        tmp_path / "model.gguf",
        lambda layer, _: Type.Q8_0 if layer == favoured else Type.Q4_K,
        per_part,
        lambda writer: writer.add_string("quantize.imatrix.file", "imatrix.gguf"),
    )
    assert len(opened(parts[0]).tensors) == LAYERS * len(ROLES)


def test_a_part_that_names_another_model_is_refused(tmp_path):
    def edit(writer):
        writer.add_name("base")
        add_split_keys = writer.add_shard_kv_data

        def add_a_name_too():
            add_split_keys()
            writer.kv_data[1]["general.name"] = gguf.GGUFValue("tuned", gguf.GGUFValueType.STRING)

        writer.add_shard_kv_data = add_a_name_too

    parts = write_split(tmp_path / "model.gguf", like_k_m(Type.Q4_K), 30, edit)
    with pytest.raises(ModelError, match=r"00002-of-00002.gguf belongs to another .* general.name"):
        opened(parts[0])


@pytest.mark.parametrize("kind", ["safetensors", "zip"])
def test_a_shard_of_another_type_is_refused(tmp_path, kind):
    names = [f"layers.{layer}.{role}.weight" for role in ("q_proj", "up_proj") for layer in (0, 1)]
    for dtype in torch.bfloat16, torch.float32:
        tensors = {name: torch.ones(2, 4, dtype=dtype) for name in names}
        write_weights(tmp_path / str(dtype), tensors, kind, shards=2)
    [shard] = (tmp_path / "torch.float32").glob("*-00002-of-*")
    shutil.copy(shard, tmp_path / "torch.bfloat16")
    with pytest.raises(ModelError, match=f"{shard.name} holds F32 weights where .* hold BF16"):
        opened(tmp_path / "torch.bfloat16")
