import argparse
import pickle
import shutil
import zipfile

import pytest
import torch
from safetensors.torch import load_file

from outrider import ModelError
from tests.support.weight_files import as_lists, contents, opened, some_tensors, write_weights

both_formats = pytest.mark.parametrize("kind", ["zip", "stream"])


@both_formats
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("protocol", [2, 4])
def test_views_of_one_storage_read_as_torch_sees_them(tmp_path, kind, dtype, protocol):
    base = torch.randn(6, 8, 10).to(dtype)
    tensors = {
        "whole": base,
        "tied": base,
        "offset": base[2],
        "transposed": base[1].T,
        "permuted": base.permute(2, 0, 1),
        "sliced": base[3, 1::2, 2:7],
        "column": base[4, :, 3],
        "parameter": torch.nn.Parameter(base[5].clone()),
    }
    checkpoint = opened(write_weights(tmp_path, tensors, kind, pickle_protocol=protocol))
    assert contents(checkpoint) == as_lists(tensors)


@both_formats
def test_a_state_dict_with_its_metadata(tmp_path, kind):
    state = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.LayerNorm(4)).state_dict()
    assert state._metadata
    assert contents(opened(write_weights(tmp_path, state, kind))) == as_lists(state)


@both_formats
def test_shards_hold_the_same_model_as_safetensors(target, tmp_path, kind):
    write_weights(tmp_path, load_file(target / "model.safetensors"), kind, shards=3)
    assert opened(tmp_path).content_digest == opened(target).content_digest


@both_formats
def test_a_forbidden_global_is_named_and_never_called(tmp_path, kind):
    class Copies:
        def __reduce__(self):
            return shutil.copy, (str(tmp_path / "config.json"), str(tmp_path / "ran"))

    for value, name in [(Copies(), "shutil.copy"), (argparse.Namespace(), "argparse.Namespace")]:
        with pytest.raises(ModelError, match=f"asks for {name}, but only plain tensors"):
            opened(write_weights(tmp_path, {"weight": value}, kind))
    assert not (tmp_path / "ran").exists()


@both_formats
@pytest.mark.parametrize(
    ("state", "message"),
    [
        ({"model": some_tensors()}, "entry 'model' is not a tensor"),
        (torch.ones(2), "other than a dictionary"),
        ({"ids": torch.arange(3)}, "ids has type I64"),
        ({"vast": torch.ones(1).expand(1 << 20, 1 << 20)}, "does not fit in its storage"),
    ],
)
def test_what_is_not_a_dictionary_of_weights(tmp_path, kind, state, message):
    with pytest.raises(ModelError, match=message):
        opened(write_weights(tmp_path, state, kind))


@both_formats
@pytest.mark.parametrize("share", [0.1, 0.5, 0.999])
def test_a_truncated_file_is_called_that(tmp_path, kind, share):
    path = write_weights(tmp_path, some_tensors(), kind) / "pytorch_model.bin"
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * share)])
    with pytest.raises(ModelError, match=r"pytorch_model\.bin is truncated"):
        opened(tmp_path)


@pytest.mark.parametrize(
    ("order", "compression", "message"),
    [("big", zipfile.ZIP_STORED, "big-endian"), ("little", zipfile.ZIP_DEFLATED, "compressed")],
)
def test_an_archive_that_cannot_be_read_in_place(tmp_path, order, compression, message):
    path = write_weights(tmp_path, {}, "zip") / "pytorch_model.bin"
    with zipfile.ZipFile(path, "w", compression) as archive:
        archive.writestr("archive/data.pkl", pickle.dumps({}, 2))
        archive.writestr("archive/byteorder", order)
    with pytest.raises(ModelError, match=message):
        opened(tmp_path)
