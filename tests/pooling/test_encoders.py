from types import SimpleNamespace

import gguf
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import load_file, save_file

from outrider.api.config import Config
from outrider.api.errors import ContextLengthError, ModelError
from outrider.backends.selection import choose_platform
from tests.pooling.samples import QUERY, TEXTS, ids, reranked, unit, vectors
from tests.support.checkpoints import edit_json
from tests.support.encoders import (
    VOCABULARY,
    library_tokenizer,
    oracle_scores,
    oracle_states,
    serving,
    write_encoder,
    write_encoder_gguf,
)
from tests.support.running import INSTRUCTION_SETS

Type = gguf.GGMLQuantizationType


def expected_vectors(folder, pool=lambda states: states.mean(axis=0)):
    tokens = [each.ids for each in library_tokenizer(folder).encode_batch(TEXTS)]
    return unit(np.array([pool(states) for states in oracle_states(folder, tokens)]))


@pytest.mark.parametrize("family", ["bert", "roberta", "xlm-roberta"])
def test_vectors_match_transformers(family, tmp_path):
    expected = expected_vectors(write_encoder(tmp_path, family=family))
    for quantization, tolerance in ("none", 3e-6), (None, 5e-4), ("q8_0", 0.03):
        with serving(tmp_path, quantization=quantization) as service:
            assert service.context == (402 if family == "bert" else 400)
            np.testing.assert_allclose(vectors(service), expected, atol=tolerance)


@pytest.mark.parametrize("family", ["bert", "xlm-roberta"])
def test_scores_match_transformers(family, tmp_path):
    write_encoder(tmp_path, "rerank", family)
    pairs = library_tokenizer(tmp_path).encode_batch([(QUERY, text) for text in TEXTS])
    logits = np.array(oracle_scores(tmp_path, pairs))
    with serving(tmp_path, quantization="none") as service:
        np.testing.assert_allclose(reranked(service, sigmoid=False).values[:, 0], logits, atol=2e-5)
        np.testing.assert_allclose(reranked(service).values[:, 0], 1 / (1 + np.exp(-logits)), 2e-5)
    identity = "torch.nn.modules.linear.Identity"
    edit_json(tmp_path / "config.json", sbert_ce_default_activation_function=identity)
    with serving(tmp_path) as service:
        np.testing.assert_allclose(reranked(service).values[:, 0], logits, atol=0.01)


@pytest.mark.parametrize("isa", INSTRUCTION_SETS)
@pytest.mark.parametrize("quantization", [None, "none", "q4_0"])
def test_a_vector_has_the_same_bits_in_any_batch(embedder, isa, quantization):
    settings = {"instruction_set": isa, "quantization": quantization}
    with serving(embedder, **settings) as service:
        alone = np.vstack([vectors(service, [text]) for text in TEXTS])
        np.testing.assert_array_equal(vectors(service, TEXTS[::-1] * 2)[:6], alone[::-1])
    for rows in 7, 100, 1024:
        with serving(embedder, max_step_rows=rows, threads=3, **settings) as service:
            np.testing.assert_array_equal(vectors(service), alone)


def test_16_bit_sums_do_not_overflow_when_rows_are_parallel(own_embedder):
    """Every input of the MLP is a multiple of every row of its weights, which is the worst case."""
    tensors = load_file(path := own_embedder / "model.safetensors")
    signs = np.resize(np.float32([1, -1, -1]), 78)
    tensors["encoder.layer.0.attention.output.LayerNorm.weight"][:] = 0
    tensors["encoder.layer.0.attention.output.LayerNorm.bias"][:] = signs
    tensors["encoder.layer.0.intermediate.dense.weight"][:] = 0.01 * signs
    tensors["encoder.layer.0.intermediate.dense.weight"][0] = np.eye(78)[0]  # One takes it all.
    save_file(tensors, path, {"format": "pt"})
    with serving(own_embedder) as service:
        np.testing.assert_allclose(vectors(service), expected_vectors(own_embedder), atol=5e-4)


@pytest.mark.parametrize("family", ["bert", "xlm-roberta"])
def test_gguf_files_match_their_folder(family, tmp_path):
    folder = write_encoder(tmp_path / "model", family=family, hidden_size=96, intermediate_size=64)
    expected = expected_vectors(folder, lambda states: states[0])
    for kind, tolerance in (Type.F32, 5e-4), (Type.F16, 2e-3), (Type.Q8_0, 0.04):
        path = write_encoder_gguf(tmp_path / f"{kind}.gguf", folder, kind, gguf.PoolingType.CLS)
        with serving(path) as service:
            np.testing.assert_allclose(vectors(service), expected, atol=tolerance)


def test_a_gguf_reranker_runs_only_with_its_whole_classifier(reranker, tmp_path):
    with pytest.raises(ModelError, match="lacks the pooler"):
        serving(write_encoder_gguf(tmp_path / "bert.gguf", reranker))
    folder = write_encoder(tmp_path / "model", "rerank", "xlm-roberta")
    with serving(write_encoder_gguf(tmp_path / "roberta.gguf", folder)) as service:
        inputs, scores = reranked(service)
    framed = [SimpleNamespace(ids=x.tokens.tolist(), type_ids=[0] * len(x.tokens)) for x in inputs]
    np.testing.assert_allclose(scores[:, 0], oracle_scores(folder, framed), atol=0.01)


def test_every_form_of_the_tokenizer_agrees(own_embedder, tmp_path):
    library, path = library_tokenizer(own_embedder), tmp_path / "model.gguf"
    write_encoder_gguf(path, own_embedder)
    (own_embedder / "tokenizer.json").unlink()
    (own_embedder / "vocab.txt").write_bytes("\r\n".join([*VOCABULARY, ""]).encode("utf-8-sig"))
    with serving(own_embedder) as listed, serving(path) as converted:

        @given(
            st.lists(st.text(max_size=9) | st.sampled_from([*VOCABULARY, "É", " "]), max_size=12)
        )
        def agree(parts):
            text = "".join(parts)
            assert ids(listed, [text]) == ids(converted, [text]) == [library.encode(text).ids]

        agree()


def test_pairs_are_truncated_as_in_transformers(reranker):
    library = library_tokenizer(reranker)
    with serving(reranker) as service:

        @given(st.integers(0, 30), st.integers(0, 30), st.integers(5, 40))
        def agree(query_words, document_words, limit):
            query, document = "the " * query_words, "herd " * document_words
            library.enable_truncation(limit)
            expected = library.encode(query, document)
            [own] = reranked(service, [document], query, truncate=limit).inputs
            assert own.tokens.tolist() == expected.ids
            assert own.second == expected.type_ids.index(1)

        agree()
        with pytest.raises(ContextLengthError, match=r"input\[1\] is too long: it has 404 tokens"):
            reranked(service, ["the", "the " * 400], "herd")


def test_the_oldest_names_and_a_language_model_head_are_read(embedder, own_embedder):
    tensors = load_file(path := own_embedder / "model.safetensors")
    old = {
        f"bert.{name}".replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): x
        for name, x in tensors.items()
    }
    extra = {"cls.predictions.bias": np.ones(3, "f"), "bert.embeddings.position_ids": np.arange(9)}
    save_file(old | extra, path)
    with serving(embedder) as usual, serving(own_embedder) as service:
        np.testing.assert_array_equal(vectors(service), vectors(usual))


@pytest.mark.torch_backend
def test_an_encoder_runs_on_the_cpu_beside_the_torch_back_end(embedder):
    shared = choose_platform(Config(model="", backend="torch", device="cpu")).start()
    with (
        serving(embedder) as usual,
        serving(embedder, shared, backend="torch", device="cpu") as service,
    ):
        np.testing.assert_array_equal(vectors(service), vectors(usual))
