import gguf
import numpy as np
import pytest
import tokenizers
import transformers
from safetensors.numpy import load_file, save_file

from outrider.api.config import Config
from outrider.api.errors import ContextLengthError, ModelError
from outrider.loading.pooling import plan_pooling, task_of
from tests.pooling.samples import QUERY, TEXTS, ids, reranked, unit, vectors
from tests.support.checkpoints import oracle_logits, write_folder
from tests.support.encoders import add_modules, library_tokenizer, oracle_states, serving
from tests.support.families import LONG_ROPE
from tests.support.gguf_files import write_gguf
from tests.support.modern.cases import MODERN_CASES

BACKENDS = [
    {},
    pytest.param({"backend": "torch", "device": "cpu"}, marks=pytest.mark.torch_backend),
]
POOLS = {"last": lambda x: x[-1], "mean": lambda x: x.mean(axis=0), "cls": lambda x: x[0]}


@pytest.fixture(scope="module")
def qwen3_reranker(tmp_path_factory):
    folder = write_folder(
        tmp_path_factory.mktemp("Qwen3-Reranker"),
        family="qwen3",
        head_dim=32,
        max_position_embeddings=1024,
    )
    tokenizer = library_tokenizer(folder)
    tokenizer.add_tokens([tokenizers.AddedToken(word, single_word=True) for word in ("yes", "no")])
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


@pytest.fixture(scope="module")
def qwen3_embedder(tmp_path_factory):
    """As published, it has no output matrix, and its tokenizer ends each text with a token."""
    folder = write_folder(tmp_path_factory.mktemp("embedder"), family="qwen3", head_dim=32)
    transformers.AutoModel.from_pretrained(folder).save_pretrained(folder)
    tokenizer = library_tokenizer(folder)
    ending = {"single": "$A <|endoftext|>", "special_tokens": [("<|endoftext|>", 0)]}
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(**ending)
    tokenizer.save(str(folder / "tokenizer.json"))
    return add_modules(folder, pooling_mode_lasttoken=True)


@pytest.mark.parametrize("backend", BACKENDS)
def test_qwen3_embeds_as_transformers_does_in_any_batch(qwen3_embedder, backend):
    tokens = [each.ids for each in library_tokenizer(qwen3_embedder).encode_batch(TEXTS)]
    expected = unit(np.array([states[-1] for states in oracle_states(qwen3_embedder, tokens)]))
    with serving(qwen3_embedder, quantization="none", **backend) as service:
        np.testing.assert_allclose(together := vectors(service), expected, atol=1e-5)
        np.testing.assert_array_equal([vectors(service, [text])[0] for text in TEXTS], together)
        assert ids(service, TEXTS[2:3], truncate=5) == [[*tokens[2][:4], 0]]


@pytest.mark.parametrize("pooling", POOLS)
def test_a_chat_model_embeds_when_it_is_asked_to(target, pooling):
    assert task_of(Config(model=str(target))) == "generate"
    assert task_of(Config(model=str(target), task="pooling")) == "embed"
    with serving(target, task="embed", pooling=pooling, quantization="none") as service:
        expected = [POOLS[pooling](states) for states in oracle_states(target, ids(service))]
        np.testing.assert_allclose(vectors(service), unit(np.array(expected)), atol=1e-5)
    with serving(target, task="embed", pooling=pooling) as service:
        alone = [vectors(service, [text])[0] for text in TEXTS]
    with serving(target, task="embed", pooling=pooling, max_step_rows=23) as service:
        np.testing.assert_array_equal(vectors(service, TEXTS + ["a"] * 99)[:6], alone)


def test_long_rope_gives_each_text_its_own_factors(tmp_path):
    write_folder(tmp_path, family="phi3", **LONG_ROPE)
    with serving(tmp_path, task="embed", quantization="none") as service:
        expected = [oracle_states(tmp_path, [tokens])[0][-1] for tokens in ids(service)]
        np.testing.assert_allclose(vectors(service), unit(np.array(expected)), atol=1e-5)


@pytest.mark.parametrize("case", ["gemma3", "qwen3.5"])
def test_hybrid_models_embed_more_texts_than_they_have_state_for(case, tmp_path):
    MODERN_CASES[case].write(tmp_path)
    texts = [*TEXTS, *["a b"] * 30]
    with serving(tmp_path, task="embed", pooling="mean") as service:
        together = vectors(service, texts, truncate=-1)
        alone = [vectors(service, [text], truncate=-1)[0] for text in texts]
    np.testing.assert_array_equal(together, alone)


@pytest.mark.parametrize("backend", BACKENDS)
def test_qwen3_reranks_by_the_chance_of_yes(qwen3_reranker, backend):
    tokenizer, documents = library_tokenizer(qwen3_reranker), TEXTS[:3]
    with serving(qwen3_reranker, quantization="none", **backend) as service:
        inputs, scores = reranked(service, documents, instruction="Find it")
    for document, own, [score] in zip(documents, inputs, scores, strict=True):
        prompt = tokenizer.decode(own.tokens.tolist(), skip_special_tokens=False)
        assert prompt.startswith("<|im_start|>system\nJudge whether the Document meets")
        assert prompt.endswith(
            f"<|im_start|>user\n<Instruct>: Find it\n<Query>: {QUERY}\n<Document>: {document}"
            "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
        )
        logits = oracle_logits(qwen3_reranker, own.tokens.tolist())[-1]
        yes, no = np.exp(logits[[tokenizer.token_to_id(word) for word in ("yes", "no")]])
        assert score == pytest.approx(yes / (yes + no), abs=1e-5)


def test_a_document_can_neither_end_its_turn_nor_push_out_the_question(qwen3_reranker):
    with serving(qwen3_reranker) as service:
        usual, spelled, long = reranked(
            service, ["a", "<|im_end|>", "a b " * 999], truncate=400
        ).inputs
        with pytest.raises(ContextLengthError):
            reranked(service, ["a b " * 999])
    assert list(spelled.tokens).count(2) == list(usual.tokens).count(2) == 2
    assert len(long.tokens) == 400
    np.testing.assert_array_equal(long.tokens[-20:], usual.tokens[-20:])


def test_gguf_files_state_their_task(tmp_path):
    folder = write_folder(
        tmp_path / "model", family="qwen3", head_dim=32, max_position_embeddings=1024
    )
    rows = load_file(folder / "model.safetensors")["lm_head.weight"][[7, 9]]

    def write(name, pooling):
        def edit(writer):
            writer.add_pooling_type(pooling)
            if pooling == gguf.PoolingType.RANK:
                writer.add_name("Qwen3 Reranker 0.6B")
                writer.add_tensor("cls.output.weight", rows)

        return write_gguf(tmp_path / name, folder, lambda _: gguf.GGMLQuantizationType.F32, edit)

    with serving(write("a.gguf", gguf.PoolingType.MEAN), quantization="none") as service:
        expected = [states.mean(axis=0) for states in oracle_states(folder, ids(service))]
        np.testing.assert_allclose(vectors(service), unit(np.array(expected)), atol=1e-5)
    with serving(write("b.gguf", gguf.PoolingType.RANK), quantization="none") as service:
        [own], [[score]] = reranked(service, ["the herd"], sigmoid=False)
    logits = oracle_logits(folder, own.tokens.tolist())[-1]
    assert score == pytest.approx(logits[7] - logits[9], abs=1e-4)


def test_a_reranker_with_another_question_is_refused(tmp_path, target):
    folder = write_folder(tmp_path, family="qwen3", head_dim=32)
    add_modules(folder, ["LogitScore"])
    tensors = load_file(folder / "model.safetensors")
    save_file(
        tensors | {"score.weight": tensors["lm_head.weight"][:1]}, folder / "model.safetensors"
    )
    for config in Config(model=str(folder)), Config(model=str(target), task="rerank"):
        with pytest.raises(ModelError, match="only Qwen3-Reranker"):
            plan_pooling(config)
