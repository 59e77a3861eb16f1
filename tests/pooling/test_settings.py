import contextlib
import json
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import save_file

from outrider.api.config import Config
from outrider.api.errors import ConfigError, ContextLengthError, ModelError, RequestError
from outrider.frontend.pooling import RerankRequest
from outrider.loading.plan import plan_load
from outrider.loading.pooling import plan_pooling, task_of
from tests.pooling.samples import TEXTS, ids, unit, vectors
from tests.support.checkpoints import edit_json
from tests.support.encoders import add_modules, oracle_states, serving, write_encoder, write_json
from tests.support.fake_hub import REPOSITORY

PROMPTS = {"prompts": {"query": "when: ", "passage": "they: "}, "default_prompt_name": None}


def add_dense(folder):
    random = np.random.default_rng(0)
    weight, bias = random.normal(0, 0.1, (20, 78)).astype("f"), random.normal(size=20).astype("f")
    add_modules(folder, ["Pooling", "Dense"], pooling_mode="cls")
    write_json(folder / "2_Dense/config.json", {"in_features": 78, "out_features": 20})
    save_file({"linear.weight": weight, "linear.bias": bias}, folder / "2_Dense/model.safetensors")
    return lambda states: np.tanh(weight @ states[0] + bias)


def test_the_task_is_read_from_the_files(embedder, reranker, target):
    models = embedder, reranker, target, target / "missing"
    tasks = [task_of(Config(model=str(each))) for each in models]
    assert tasks == ["embed", "rerank", "generate", "generate"]
    with pytest.raises(ModelError, match="cannot generate"):
        plan_load(Config(model=str(embedder)))
    with pytest.raises(ModelError, match="can embed but cannot rerank"):
        plan_pooling(Config(model=str(embedder), task="rerank"))


def test_a_hub_model_is_planned_before_its_download_and_keeps_its_modules(own_embedder, hub):
    head = add_dense(own_embedder)
    hub.publish(own_embedder)
    plan = plan_pooling(Config(model=REPOSITORY))
    assert plan.plan.checkpoint.missing_bytes
    assert plan.dimensions == 20
    with serving(REPOSITORY, quantization="none") as service:
        expected = [head(states) for states in oracle_states(own_embedder, ids(service))]
        np.testing.assert_allclose(vectors(service), expected, atol=2e-5)
    with serving(own_embedder, quantization="none", normalize_embeddings=True) as service:
        np.testing.assert_allclose(vectors(service), unit(np.array(expected)), atol=2e-5)


def test_prompts_go_before_texts(own_embedder):
    write_json(path := own_embedder / "config_sentence_transformers.json", PROMPTS)
    with serving(own_embedder) as service:
        bare, query, passage = (ids(service, [f"{each}herd"]) for each in ("", "when: ", "they: "))
        assert ids(service, ["herd"], prompt_name="query") == query != bare
        assert ids(service, ["herd"], input_type="search_document") == passage
        assert ids(service, ["herd"], input_type="clustering") == bare
        with pytest.raises(RequestError, match="no prompt 'question'; it has query, passage"):
            ids(service, prompt_name="question")
    edit_json(path, default_prompt_name="query")
    edit_json(own_embedder / "1_Pooling/config.json", include_prompt=False)
    with serving(own_embedder, quantization="none") as service:
        [states] = oracle_states(own_embedder, query)
        np.testing.assert_allclose(
            vectors(service, ["herd"])[0], unit(states[3:].mean(0)), atol=1e-5
        )


@pytest.mark.parametrize(
    "setting",
    [
        {"modality_config": {"text": {}, "message": {}}},
        {"module_output_name": "sentence_embedding"},
        {"processing_kwargs": {"text": {"max_length": 8}}},
        {"query_length": 8},
    ],
)
def test_a_setting_that_is_not_applied_is_refused(own_embedder, setting):
    write_json(own_embedder / "sentence_bert_config.json", setting)
    with pytest.raises(ModelError, match="setting that is not supported"), serving(own_embedder):
        pass


def test_a_text_is_never_cut_on_the_wrong_side(own_embedder):
    edit_json(own_embedder / "tokenizer_config.json", truncation_side="left")
    with serving(own_embedder) as service:
        assert ids(service, ["the herd"], truncate=6) == ids(service, ["the herd"])
        with pytest.raises(RequestError, match="on the left"):
            ids(service, ["the " * 9], truncate=6)


def test_a_query_is_tokenized_once_even_if_it_has_no_tokens(tmp_path):
    with (
        serving(write_encoder(tmp_path, "rerank")) as service,
        mock.patch.object(service.tokenizer, "encode", wraps=service.tokenizer.encode) as encode,
    ):
        service.run(RerankRequest(pairs=[("  ", "herd")] * 5))
    assert [call.args[0] for call in encode.call_args_list].count("  ") == 1


def test_long_texts_are_refused_unless_truncation_is_asked_for(own_embedder):
    write_json(own_embedder / "sentence_bert_config.json", {"max_seq_length": 10})
    with serving(own_embedder, max_model_len=8192) as service:
        [fitting] = ids(service, ["the " * 8])
        for text in "the " * 9, "the " * 10**6, [5] * 11:
            with pytest.raises(ContextLengthError, match="maximum context length is 10 tokens"):
                vectors(service, ["the", text])
        assert ids(service, ["the " * 10**6, " " * 5000 + "the " * 9], truncate=-1) == [fitting] * 2
        with pytest.raises(RequestError, match=r"over the limit of [\d,]+ characters"):
            vectors(service, [" " * 10**6], truncate=-1)
        assert service.texts == 3
    with serving(own_embedder, max_model_len=20) as service:
        assert service.context == 20


@pytest.mark.parametrize(
    ("file", "changes", "words"),
    [
        ("1_Pooling/config.json", {"pooling_mode_max_tokens": True}, "max_tokens"),
        ("1_Pooling/config.json", {"pooling_mode": "weightedmean"}, "weightedmean"),
        ("config.json", {"model_type": "mpnet"}, "architecture 'mpnet'"),
        ("config.json", {"position_embedding_type": "alibi"}, "alibi"),
        ("config.json", {"hidden_act": "mish"}, "mish"),
        ("config.json", {"num_hidden_layers": 4}, "lacks the tensor encoder.layer.3"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(own_embedder, file, changes, words):
    edit_json(own_embedder / file, **changes)
    config = Config(model=str(own_embedder))
    assert task_of(config) == "embed"
    with pytest.raises(ModelError, match=words):
        plan_pooling(config)


def test_other_refusals(own_embedder, tmp_path):
    with pytest.raises(ConfigError, match="not enough memory"):
        plan_pooling(Config(model=str(own_embedder), memory_limit=10**5))
    with pytest.raises(ModelError, match="LayerNorm"):
        serving(add_modules(own_embedder, ["Pooling", "LayerNorm"]))
    write_json(own_embedder / "modules.json", [{"type": "Pooling", "path": "../other"}])
    with pytest.raises(ModelError, match=r"\.\./other"):
        serving(own_embedder)
    with pytest.raises(ModelError, match="classifier of 3 labels"):
        serving(write_encoder(tmp_path / "classifier", "rerank", num_labels=3))


def test_files_as_windows_saves_them_read_like_clean_ones(own_embedder):
    add_dense(own_embedder)
    write_json(own_embedder / "config_sentence_transformers.json", PROMPTS)
    with serving(own_embedder) as service:
        expected = vectors(service, TEXTS[:2], prompt_name="query")
    for path in own_embedder.rglob("*.json"):
        text = json.dumps(json.loads(path.read_text()), indent=1).replace("\n", "\r\n")
        path.write_bytes(text.encode("utf-8-sig"))
    with serving(own_embedder) as service:
        np.testing.assert_array_equal(vectors(service, TEXTS[:2], prompt_name="query"), expected)


def test_any_settings_plan_or_raise_a_model_error(own_embedder):
    add_dense(own_embedder)
    write_json(own_embedder / "config_sentence_transformers.json", PROMPTS)
    write_json(own_embedder / "sentence_bert_config.json", {"max_seq_length": 9})
    files = sorted(path for path in own_embedder.rglob("*.json") if "token" not in path.name)
    scalars = st.none() | st.booleans() | st.integers(-2, 5) | st.floats() | st.text(max_size=3)
    values = scalars | st.lists(scalars, max_size=2) | st.dictionaries(st.text(max_size=3), scalars)

    @given(st.sampled_from(files), st.data())
    def plans(path, data):
        clean = path.read_text()
        content = json.loads(clean)
        target = data.draw(st.sampled_from(content)) if isinstance(content, list) else content
        target[data.draw(st.sampled_from(sorted(target)))] = data.draw(values)
        write_json(path, content)
        try:
            with contextlib.suppress(ModelError):
                plan_pooling(Config(model=str(own_embedder)))
        finally:
            path.write_text(clean)

    plans()
