import shutil

import gguf
import numpy as np
import pytest

from outrider.api.config import Config
from outrider.api.errors import ContextLengthError, ModelError
from outrider.loading.on_disk import models_on_disk
from outrider.loading.pooling import plan_pooling, task_of
from tests.pooling.samples import TEXTS, vectors
from tests.pooling.test_encoders import expected_vectors
from tests.support.checkpoints import edit_json
from tests.support.encoders import SHAPE, serving, write_encoder, write_encoder_gguf, write_json
from tests.support.ollama_store import write_ollama_model
from tests.support.running import INSTRUCTION_SETS

THETA = 300.0
PUBLISHED = {
    "model_type": "nomic_bert",
    "architectures": ["NomicBertModel"],
    "vocab_size": SHAPE["vocab_size"],
    "n_embd": SHAPE["hidden_size"],
    "n_inner": SHAPE["intermediate_size"],
    "n_layer": SHAPE["num_hidden_layers"],
    "n_head": SHAPE["num_attention_heads"],
    "n_positions": 8192,
    "activation_function": "swiglu",
    "layer_norm_epsilon": 1e-12,
    "prenorm": False,
    "rotary_emb_base": THETA,
    "rotary_emb_fraction": 1.0,
    "rotary_emb_interleaved": False,
    "rotary_emb_scale_base": None,
    "rotary_scaling_factor": 2,
}


@pytest.fixture(scope="module")
def nomic(tmp_path_factory):
    rope = {"rope_type": "default", "rope_theta": THETA}
    return write_encoder(
        tmp_path_factory.mktemp("nomic"), family="nomic_bert", rope_parameters=rope
    )


@pytest.fixture(scope="module")
def expected(nomic):
    return expected_vectors(nomic)


@pytest.fixture
def published(nomic, tmp_path):
    folder = shutil.copytree(nomic, tmp_path / "published")
    write_json(folder / "config.json", PUBLISHED)
    write_json(folder / "sentence_bert_config.json", {"max_seq_length": 8192})
    return folder


def test_vectors_match_transformers_under_either_config(nomic, published, expected):
    for folder in nomic, published:
        for quantization, tolerance in ("none", 3e-6), (None, 5e-4):
            with serving(folder, quantization=quantization) as service:
                np.testing.assert_allclose(vectors(service), expected, atol=tolerance)


@pytest.mark.parametrize("isa", INSTRUCTION_SETS)
def test_a_vector_has_the_same_bits_in_any_batch(nomic, expected, isa):
    with serving(nomic, instruction_set=isa) as service:
        alone = np.vstack([vectors(service, [text]) for text in TEXTS])
        np.testing.assert_allclose(alone, expected, atol=5e-4)
        np.testing.assert_array_equal(vectors(service, TEXTS[::-1] * 2)[:6], alone[::-1])
    for rows in 7, 1024:
        with serving(nomic, instruction_set=isa, max_step_rows=rows, threads=3) as service:
            np.testing.assert_array_equal(vectors(service), alone)


def test_a_text_ends_at_the_trained_length(published):
    with serving(published, max_model_len=8192) as service:
        assert service.context == 2048
        with pytest.raises(ContextLengthError, match="length is 2048 tokens"):
            vectors(service, ["the " * 2047])
    edit_json(published / "config.json", max_trained_positions=100)
    assert plan_pooling(Config(model=str(published))).context == 100


def test_it_is_served_from_ollamas_store(nomic, expected, tmp_path, monkeypatch):
    kind, pooling = gguf.GGMLQuantizationType.F16, gguf.PoolingType.MEAN
    path = write_encoder_gguf(tmp_path / "model.gguf", nomic, kind, pooling)
    layers = {"params": {"num_ctx": 8192}, "template": "{{ .Prompt }}"}
    write_ollama_model(tmp_path / "store", "nomic-embed-text", path, **layers)
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "store"))
    [stored] = (each for each in models_on_disk() if each.name == "nomic-embed-text:latest")
    assert task_of(Config(model=stored.model)) == "embed"
    with serving(stored.model) as service:
        assert service.context == SHAPE["max_position_embeddings"]
        np.testing.assert_allclose(vectors(service), expected, atol=2e-3)


def test_a_folder_is_found_even_without_modules(published):
    (published / "modules.json").unlink()
    assert [each.name for each in models_on_disk(str(published.parent))] == ["published"]


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"moe_every_n_layers": 2, "activation_function": "gelu"}, "moe_every_n_layers"),
        ({"activation_function": "geglu"}, "geglu"),
        ({"prenorm": True}, "prenorm"),
        ({"causal": True}, "causal"),
        ({"rotary_emb_interleaved": True}, "rotary_emb_interleaved"),
        ({"rotary_emb_fraction": 0.5}, "rotary_emb_fraction"),
        ({"rotary_emb_scale_base": 512}, "rotary_emb_scale_base"),
        ({"rope_parameters": {"rope_type": "yarn", "factor": 4}}, "yarn"),
        ({"n_layer": 4}, "lacks the tensor encoder.layers.3.attn.Wqkv"),
    ],
)
def test_what_is_not_applied_is_refused_by_name(published, changes, words):
    edit_json(published / "config.json", **changes)
    with pytest.raises(ModelError, match=words):
        plan_pooling(Config(model=str(published)))


def test_other_refusals(nomic, tmp_path):
    with pytest.raises(ModelError, match="embedding only"):
        plan_pooling(Config(model=str(nomic), task="rerank"))
    for key, value, words in ("scaling.factor", 4.0, "scaling"), ("dimension_count", 12, "part of"):
        path = write_encoder_gguf(
            tmp_path / f"{value}.gguf", nomic, metadata={f"rope.{key}": value}
        )
        with pytest.raises(ModelError, match=words):
            plan_pooling(Config(model=str(path)))
