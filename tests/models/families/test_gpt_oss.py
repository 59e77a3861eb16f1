import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from outrider import ModelError
from outrider.models.inventory import Inventory
from outrider.models.registry import build_model, parse_config
from outrider.weights.locate import download
from outrider.weights.types import WeightType
from tests.support.checkpoints import edit_json
from tests.support.fake_hub import REPOSITORY
from tests.support.modern.gpt_oss import CASES, YARN
from tests.support.running import random_tokens, reference_runner, run_in_chunks
from tests.support.weight_files import opened

TOKENS = random_tokens(70)
EXPERTS = "model.layers.1.mlp.experts"
each_case = pytest.mark.parametrize("name", CASES)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {name: case.write(tmp_path_factory.mktemp(name)) for name, case in CASES.items()}


@pytest.fixture
def published(folders, tmp_path):
    return shutil.copytree(folders["gpt_oss_mxfp4"], tmp_path / "model")


def logits_of(path):
    return run_in_chunks(reference_runner(path), TOKENS, chunk=16)


@each_case
def test_a_folder_and_its_gguf_file_match_transformers(folders, tmp_path, name):
    case, folder = CASES[name], folders[name]
    expected = case.oracle(folder, TOKENS)
    for path in folder, case.write_gguf(tmp_path / "model.gguf", folder, lambda _: WeightType.F32):
        np.testing.assert_allclose(logits_of(path), expected, atol=2e-4)


@pytest.mark.parametrize(
    "changes",
    [
        {"rope_parameters": None, "layer_types": None},
        {"rope_parameters": None, "rope_scaling": YARN, "rope_theta": 5000.0},
        {"layer_types": ["full_attention", "sliding_attention", "sliding_attention"]},
    ],
    ids=["defaults", "truncated", "layer_types"],
)
def test_other_configs_mean_what_they_mean_to_transformers(published, changes):
    edit_json(published / "config.json", **changes)
    expected = CASES["gpt_oss_mxfp4"].oracle(published, TOKENS)
    np.testing.assert_allclose(logits_of(published), expected, atol=2e-4)


def test_mxfp4_experts_are_not_expanded(published):
    model = build_model(opened(published))
    (experts, *_) = Inventory(model.decoder).moe_layers
    matrices = [part for m in (experts.gate, experts.up, experts.down) for part in m.parts()]
    assert {model.tensors[matrix.name].type for matrix in matrices} == {WeightType.MXFP4}


def test_the_repositorys_other_copies_are_left_on_the_hub(published, hub):
    for name in "original/model.safetensors", "original/config.json", "metal/model.bin":
        (published / name).parent.mkdir(exist_ok=True)
        (published / name).write_text("another runtime's")
    hub.publish(published)
    build_model(download(opened(REPOSITORY)))
    assert not [name for name, _ in hub.gets if "/" in name]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"swiglu_limit": 10}, "swiglu_limit is 10.0, and only 7.0"),
        ({"swiglu_alpha": 1}, "swiglu_alpha is 1.0, and only 1.702"),
        ({"layer_types": ["full_attention"]}, "an entry for each of 3 layers"),
        ({"sliding_window": 0}, "sliding_window is 0"),
        ({"num_experts_per_tok": 7}, "cannot go to 7 of 6 experts"),
        ({"quantization_config": {"quant_method": "hqq"}}, "with 'hqq'"),
    ],
)
def test_a_config_that_cannot_run(published, changes, message):
    with pytest.raises(ModelError, match=message):
        parse_config("model", json.loads((published / "config.json").read_text()) | changes)


@pytest.mark.parametrize(
    ("name", "shape", "message"),
    [
        ("gate_up_proj_bias", (320, 6), r"has shape \[320, 6\], but .* \[6, 320\]"),
        ("gate_up_proj", (6, 320, 96), r"has shape \[6, 320, 96\], but .* \[6, 96, 320\]"),
        ("down_proj", (6,), r"has shape \[6\], but .* \[6, 160, 96\]"),
        ("down_proj_bias", None, "lacks the tensor layers.1.mlp.experts.down_proj_bias,"),
    ],
)
def test_a_misshapen_or_missing_stack_is_named(folders, tmp_path, name, shape, message):
    file = shutil.copytree(folders["gpt_oss"], tmp_path / "model") / "model.safetensors"
    tensors = load_file(file)
    del tensors[f"{EXPERTS}.{name}"]
    save_file(tensors | ({f"{EXPERTS}.{name}": torch.zeros(shape)} if shape else {}), file)
    with pytest.raises(ModelError, match=message):
        build_model(opened(file.parent))
