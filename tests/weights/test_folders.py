import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from outrider import LLM, ModelError, SamplingParams
from tests.support.checkpoints import edit_json, train_tokenizer, write_folder
from tests.support.running import essence
from tests.support.weight_files import opened

MESSAGES = [{"role": "user", "content": "the river"}]


def reply_of(model):
    with LLM(model) as llm:
        return essence(llm.chat(MESSAGES, SamplingParams(max_tokens=8, seed=0, logprobs=0)))


@pytest.mark.parametrize("name", ["", "nowhere", "./no/where", "/no/where", "models/gone.gguf"])
def test_a_missing_model(name):
    with pytest.raises(ModelError, match="not found"):
        LLM(name)


@pytest.mark.parametrize("file", ["config.json", "tokenizer.json", "model.safetensors"])
def test_a_missing_or_truncated_file_is_named(own_copy, file):
    data = (own_copy / file).read_bytes()
    for length in (0, 20, len(data) - 9):
        (own_copy / file).write_bytes(data[:length])
        with pytest.raises(ModelError, match=rf"{file} is (truncated|not)"):
            LLM(own_copy)
    (own_copy / file).unlink()
    with pytest.raises(ModelError, match=file):
        LLM(own_copy)


def test_a_missing_shard_is_named(tmp_path):
    shard = sorted(write_folder(tmp_path, shard_size="200KB").glob("*.safetensors"))[1]
    shard.unlink()
    with pytest.raises(ModelError, match=f"lacks the shard {shard.name}"):
        LLM(tmp_path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "mamba"}, "architecture 'mamba'; supported are llama, mistral"),
        ({"model_type": ["llama"]}, "supported are"),
        ({"model_type": "new", "auto_map": {"AutoModel": "a.B"}}, "is never run"),
        ({"kv_lora_rank": 512}, r"latent attention \(MLA\)"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "'bitsandbytes'.* GGUF file"),
        ({"quantization": {"group_size": 64, "bits": 4}}, "with MLX"),
        ({"hidden_size": 64}, r"has shape \[320, 128\], but the config calls for \[320, 64\]"),
        ({"hidden_size": "wide"}, "hidden_size is 'wide'"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers"),
        ({"num_key_value_heads": 3}, "multiple of num_key_value_heads"),
        ({"hidden_act": "gelu"}, "hidden_act is 'gelu'"),
        ({"rope_scaling": {"type": "novel", "factor": 4}}, "'novel'"),
        ({"rms_norm_eps": 1e300}, "rms_norm_eps"),
        ({"rope_theta": 1e-300}, "rope_theta"),
        ({"eos_token_id": "end"}, "eos_token_id"),
        ({"is_causal": False}, "bidirectional attention"),
        ({"per_layer_config": {"1": {"sliding_window": 4}}}, "per_layer_config"),
        ({"transformers_weights": "tuned.safetensors"}, "transformers_weights"),
    ],
)
def test_a_config_that_cannot_run(own_copy, changes, message):
    edit_json(own_copy / "config.json", **changes)
    with pytest.raises(ModelError, match=message):
        LLM(own_copy)


@pytest.mark.parametrize("quantization", ["q8_0", "q4_0", "none"])
@pytest.mark.parametrize("name", ["model.norm.weight", "model.layers.1.mlp.up_proj.weight"])
def test_nan_in_the_weights_is_found_at_load(own_copy, name, quantization):
    tensors = load_file(own_copy / "model.safetensors")
    tensors[name].flat[77] = np.nan
    save_file(tensors, own_copy / "model.safetensors")
    with pytest.raises(ModelError, match=f"{name} holds NaN"):
        LLM(own_copy, quantization=quantization)


def test_files_saved_on_windows_read_the_same(target, tmp_path):
    folder = shutil.copytree(target, tmp_path / "mön modèle")
    for path in folder.glob("*.json"):
        path.write_bytes(path.read_text().replace("\n", "\r\n").encode("utf-8-sig"))
    assert reply_of(folder) == reply_of(target)


def test_a_draft_with_an_extra_special_token_is_accepted(target, own_copy):
    tokenizer = train_tokenizer()
    tokenizer.add_special_tokens(["<|tool|>"])
    tokenizer.save(str(own_copy / "tokenizer.json"))
    params = SamplingParams(max_tokens=20, temperature=0, ignore_eos=True)
    with (
        LLM(own_copy, draft=target, speculation="fixed") as one,
        LLM(target, draft=own_copy, speculation="fixed") as other,
    ):
        assert one.generate("<|tool|> the", params).stats.drafted_tokens > 0
        assert other.generate("the", params).stats.accepted_tokens > 0


def test_a_tokenizer_that_would_panic_is_refused_at_load(own_copy):
    piece = [{"SpecialToken": {"id": "undefined", "type_id": 0}}]
    processor = {"type": "TemplateProcessing", "single": piece, "pair": piece, "special_tokens": {}}
    edit_json(own_copy / "tokenizer.json", post_processor=processor)
    with pytest.raises(ModelError, match="tokenizer"):
        LLM(own_copy)


def test_packed_weights_go_stale_when_the_config_changes(own_copy):
    before = opened(own_copy).stamp()
    edit_json(own_copy / "config.json", rope_interleave=False)
    assert opened(own_copy).stamp() != before


def test_the_config_speaks_before_files_are_missed(own_copy):
    (own_copy / "model.safetensors").rename(own_copy / "qmodel.pt")
    edit_json(own_copy / "config.json", quantization_config={"quant_method": "hqq"})
    with pytest.raises(ModelError, match="with 'hqq'"):
        LLM(own_copy)
