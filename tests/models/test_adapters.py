"""Adapters give peft's logits, from either kind of file on either kind of base."""

import pytest
from gguf import GGMLQuantizationType as Type

from outrider.backends.reference import ReferenceRunner
from outrider.backends.step import Segment
from outrider.models.adapters import fit_adapter
from outrider.models.registry import build_model, parse_config
from outrider.weights.adapters.locate import open_adapter
from outrider.weights.locate import open_checkpoint
from tests.support.adapters import peft_logits, write_adapter, write_gguf_adapter
from tests.support.checkpoints import oracle_logits, write_folder
from tests.support.families import CASES
from tests.support.gguf_files import write_gguf
from tests.support.modern.cases import MODERN_CASES
from tests.support.running import random_tokens, relative_error

TOKENS = random_tokens(12)
ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
RECURRENT = ["in_proj_qkvz", "in_proj_ba", "out_proj"]


def logits_with(base, adapter):
    model = build_model(checkpoint := open_checkpoint(str(base), parse_config))
    runner = ReferenceRunner(model.decoder, model.tensors)
    runner.add_adapter(fit_adapter(open_adapter(str(adapter)), checkpoint, model.decoder).read())
    return runner.all_logits([Segment(TOKENS, 0, range(4), len(TOKENS), adapters=((0, 1.0),))])


def check(folder, adapter, *pairs):
    expected = peft_logits(folder, {adapter: 1}, TOKENS)
    assert relative_error(oracle_logits(folder, TOKENS), expected) > 0.02
    for pair in [(folder, adapter), *pairs]:
        assert relative_error(logits_with(*pair), expected) < 1e-4, pair


@pytest.mark.parametrize(
    "name",
    [
        *("llama", "mistral", "qwen3", "granite", "phi3 with a window", "gpt2", "mixtral"),
        *("qwen3.5", "qwen3_next", "glm4"),
    ],
)
def test_every_pair_of_files(tmp_path, name):
    if case := MODERN_CASES.get(name):
        folder, convert = case.write(tmp_path / "base"), case.write_gguf
    else:
        family, fields = CASES[name]
        folder, convert = write_folder(tmp_path / "base", family=family, **fields), write_gguf
    without_experts = {"mixtral": ATTENTION, "qwen3_next": ATTENTION + RECURRENT}
    targets = without_experts.get(name, "all-linear")
    adapter = write_adapter(tmp_path / "adapter", folder, target_modules=targets)
    file = convert(tmp_path / "base.gguf", folder, lambda _: Type.F32)
    twin = write_gguf_adapter(tmp_path / "adapter.gguf", adapter, folder)
    check(folder, adapter, (file, adapter), (folder, twin), (file, twin))


def test_a_family_without_gguf_files(tmp_path):
    family, fields = CASES["opt-350m"]
    folder = write_folder(tmp_path / "base", family=family, **fields)
    check(folder, write_adapter(tmp_path / "adapter", folder))


@pytest.mark.parametrize(
    "config",
    [
        {"use_rslora": True},
        {"rank_pattern": {"q_proj": 2, r"1\.mlp\..*": 11}, "alpha_pattern": {"^.*0.*v_proj": 40}},
        {"target_modules": ["v_proj", "down_proj"], "layers_to_transform": [1]},
        {"target_modules": ["lm_head"]},
        {"save": {"safe_serialization": False}},
    ],
    ids=lambda config: next(iter(config)),
)
def test_pefts_settings(target, tmp_path, config):
    check(target, write_adapter(tmp_path, target, **config))


def test_a_tied_output_matrix_is_adapted_but_not_the_embedding(tmp_path):
    folder = write_folder(tmp_path / "base", tie_word_embeddings=True)
    check(folder, write_adapter(tmp_path / "adapter", folder, target_modules=["lm_head"]))
