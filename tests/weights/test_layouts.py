import shutil

import gguf
import pytest
import torch

from outrider import ModelError
from outrider.weights.locate import download
from tests.support.weight_files import (
    as_lists,
    contents,
    opened,
    some_tensors,
    write_small_gguf,
    write_weights,
)

TENSORS = some_tensors()
LFS_POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 12345\n"
every_kind = pytest.mark.parametrize("kind", ["safetensors", "zip", "stream"])


@every_kind
def test_a_read_only_folder_with_an_odd_name_and_json_from_windows(tmp_path, kind):
    folder = write_weights(tmp_path / "mön modèle [1]", TENSORS, kind, shards=2)
    for path in folder.glob("*.json"):
        path.write_bytes(path.read_text().replace(" ", "\r\n").encode("utf-8-sig"))
    before = {path: path.stat().st_mtime_ns for path in (folder, *folder.iterdir())}
    folder.chmod(0o555)
    checkpoint = opened(folder)
    assert contents(checkpoint) == as_lists(TENSORS)
    assert checkpoint.missing_bytes == 0
    assert download(checkpoint) is checkpoint
    assert {path: path.stat().st_mtime_ns for path in (folder, *folder.iterdir())} == before


@every_kind
def test_derived_buffers_are_skipped_whatever_their_type(tmp_path, kind):
    derived = {
        "h.0.attn.bias": torch.ones(1, 1, 4, 4, dtype=torch.bool),
        "h.1.attn.bias": torch.ones(1, 1, 4, 4, dtype=torch.uint8),
        "h.0.attn.masked_bias": torch.tensor(-1e4),
        "layers.0.rotary_emb.inv_freq": torch.ones(4, dtype=torch.float64),
    }
    kept = {"h.0.attn.c_attn.bias": torch.ones(4)}
    assert contents(opened(write_weights(tmp_path, derived | kept, kind))) == as_lists(kept)


def test_safetensors_win_over_a_bin_and_both_over_gguf(tmp_path):
    write_small_gguf(tmp_path / "model.gguf", {"gguf": torch.ones(2)})
    assert list(opened(write_weights(tmp_path, {"bin": torch.ones(2)}, "zip")).tensors) == ["bin"]
    assert contents(opened(write_weights(tmp_path, TENSORS, shards=2))) == as_lists(TENSORS)


def test_a_missing_shard_of_a_bin_is_named(tmp_path):
    shard = "pytorch_model-00002-of-00002.bin"
    (write_weights(tmp_path, TENSORS, "zip", shards=2) / shard).unlink()
    with pytest.raises(ModelError, match=f"lacks the shard {shard}"):
        opened(tmp_path)


@pytest.mark.parametrize("file", ["model.safetensors", "pytorch_model.bin", "model.gguf"])
def test_a_git_lfs_pointer(tmp_path, file):
    (tmp_path / "config.json").write_text("{}")
    (tmp_path / file).write_text(LFS_POINTER)
    with pytest.raises(ModelError, match=f"{file} is only a Git LFS pointer; run `git lfs pull`"):
        opened(tmp_path)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ([], "has no weights; it needs model.safetensors or pytorch_model.bin"),
        (["config.json", "tf_model.h5", "model.onnx"], "has only model.onnx, tf_model.h5; it"),
        (["adapter_config.json", "adapter_model.safetensors"], "is a LoRA adapter"),
        (["a.gguf", "b.gguf", "mmproj.gguf"], r"several GGUF models; .*: a\.gguf, b\.gguf$"),
    ],
)
def test_a_folder_without_one_model(tmp_path, files, message):
    for file in files:
        (tmp_path / file).write_text("{}")
    with pytest.raises(ModelError, match=message):
        opened(tmp_path)


@pytest.mark.parametrize("file", ["model.safetensors", "pytorch_model.bin"])
def test_one_file_of_a_folder_is_not_a_model(tmp_path, file):
    (tmp_path / file).touch()
    with pytest.raises(ModelError, match=f"give its folder, {tmp_path},"):
        opened(tmp_path / file)


def test_a_hub_id_without_its_owner_gets_a_hint():
    with pytest.raises(ModelError, match="includes its owner"):
        opened("gpt2")


@pytest.mark.parametrize("empty_first", [False, True])
def test_a_split_model_opens_by_any_part_or_by_its_folder(tmp_path, empty_first):
    parts = write_small_gguf(
        tmp_path / "mön modèle.gguf", TENSORS, split_max_tensors=2, small_first_shard=empty_first
    )
    write_small_gguf(tmp_path / "mmproj-F16.gguf", TENSORS)
    assert len(parts) == 2 + empty_first
    for checkpoint in map(opened, [*parts, tmp_path]):
        assert checkpoint.path == parts[0]
        assert checkpoint.gguf_metadata["general.architecture"] == "llama"
        assert contents(checkpoint) == as_lists(TENSORS)


def test_a_foreign_missing_or_renamed_part_is_named(tmp_path):
    first, second = write_small_gguf(tmp_path / "a.gguf", TENSORS, split_max_tensors=2)
    fewer = dict(list(TENSORS.items())[:3])
    for foreign in first, write_small_gguf(tmp_path / "b.gguf", fewer, split_max_tensors=2)[1]:
        shutil.copy(foreign, second)
        with pytest.raises(ModelError, match=f"{second.name} is not part 2 of 2"):
            opened(first)
    second.unlink()
    with pytest.raises(ModelError, match=f"lacks {second.name}"):
        opened(first)
    with pytest.raises(ModelError, match="must keep their names"):
        opened(first.rename(tmp_path / "renamed.gguf"))


def test_a_big_endian_gguf_file(tmp_path):
    write_small_gguf(tmp_path / "model.gguf", TENSORS, endianess=gguf.GGUFEndian.BIG)
    with pytest.raises(ModelError, match="big-endian"):
        opened(tmp_path)


def test_a_lora_adapter_in_gguf(tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "lora.gguf", "llama")
    writer.add_type(gguf.GGUFType.ADAPTER)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    with pytest.raises(ModelError, match="is a LoRA adapter"):
        opened(tmp_path)


@pytest.mark.parametrize(
    "file",
    [
        "adapter_config.json",
        "adapter_model.safetensors",
        "adapter_model.bin",
        "adapters.safetensors",
    ],
)
@pytest.mark.parametrize("shards", [1, 2])
def test_an_adapter_beside_the_weights_is_refused(tmp_path, file, shards):
    (write_weights(tmp_path, TENSORS, shards=shards) / file).write_text("{}")
    with pytest.raises(ModelError, match=rf"holds a LoRA adapter \({file}\) beside its weights"):
        opened(tmp_path)


def test_a_gguf_model_beside_an_adapter_must_be_named(tmp_path):
    [path] = write_small_gguf(tmp_path / "model.gguf", TENSORS)
    (tmp_path / "adapter_config.json").write_text("{}")
    with pytest.raises(ModelError, match=r"holds a LoRA adapter.* name its file"):
        opened(tmp_path)
    assert contents(opened(path)) == as_lists(TENSORS)


def test_an_adapter_in_a_subfolder_is_not_the_models(tmp_path):
    (tmp_path / "checkpoint-500").mkdir()
    (tmp_path / "checkpoint-500/adapter_config.json").write_text("{}")
    assert contents(opened(write_weights(tmp_path, TENSORS))) == as_lists(TENSORS)


@pytest.mark.parametrize("file", ["config.json", "generation_config.json", "tokenizer_config.json"])
def test_a_key_that_an_edit_repeats_is_refused_unless_its_values_agree(tmp_path, file):
    path = write_weights(tmp_path, TENSORS) / file
    path.write_text('{"rope_scaling": {"factor": 4}, "rope_scaling": {"factor": 4.0}}')
    assert contents(opened(tmp_path)) == as_lists(TENSORS)
    path.write_text('{"text_config": {"rope_scaling": {"factor": 4}, "rope_scaling": null}}')
    with pytest.raises(ModelError, match=f"{file} gives 'rope_scaling' twice"):
        opened(tmp_path)
