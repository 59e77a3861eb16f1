"""Ollama's store."""

import json
import re

import numpy as np
import pytest

from outrider import LLM, ModelError, SamplingParams
from outrider.api.config import Config, LoraAdapter
from outrider.frontend.chat.conversation import Conversation
from outrider.frontend.chat.format import chat_format_of
from outrider.frontend.defaults import read_generation_config
from outrider.frontend.prompts import PromptEncoder
from outrider.loading.ollama_settings import with_ollama_settings
from outrider.loading.resolve import resolve_target
from outrider.weights.locate import download
from tests.support.fake_hub import REPOSITORY
from tests.support.gguf_files import write_gguf
from tests.support.ollama_store import write_ollama_model
from tests.support.running import serving
from tests.support.weight_files import opened, some_tensors, write_small_gguf

TEMPLATE_KEY = "tokenizer.chat_template"
CHATML = "{{ range .Messages }}<|im_start|>{{ .Content }}{{ end }}"


@pytest.fixture(scope="module")
def weights(target, tmp_path_factory):
    return write_gguf(tmp_path_factory.mktemp("gguf") / "m.gguf", target)


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "ollama"))
    return tmp_path / "ollama"


def state_of(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*")}


def test_a_model_runs_by_its_name_as_its_file_does_and_the_store_is_untouched(store, weights):
    write_ollama_model(store, "tiny", weights)
    before, replies = state_of(store), []
    for model in "tiny", weights:
        with LLM(model) as llm:
            reply = llm.generate("the cat", SamplingParams(temperature=0, max_tokens=8))
            replies.append(reply.token_ids)
    assert (replies[0], state_of(store)) == (replies[1], before)


@pytest.mark.parametrize(
    ("stored", "spellings"),
    [
        ("tiny:latest", ["tiny", "TINY:Latest", "library/tiny", "registry.ollama.ai/library/tiny"]),
        ("me/Tiny:0.5b", ["me/tiny:0.5b"]),
        ("hf.co/owner/model:Q8_0", ["https://hf.co/owner/model:q8_0", "owner/model:Q8_0"]),
        ("example.org/team/tiny:v1", []),
    ],
)
def test_a_model_has_the_names_that_ollama_gives_it(store, weights, hub, stored, spellings):
    manifest = write_ollama_model(store, stored, weights)
    for name in stored, *spellings, str(manifest):
        assert opened(Config(model=name).model).name == stored
    assert hub.requests == 0
    with pytest.raises(ModelError, match="Ollama has downloaded none of that name"):
        opened("tiny:other")


def test_the_usual_store_is_in_the_home_folder(tmp_path, weights, monkeypatch):
    monkeypatch.delenv("OLLAMA_MODELS")
    monkeypatch.setenv("HOME", str(tmp_path))
    write_ollama_model(tmp_path / ".ollama/models", "tiny", weights)
    assert opened("tiny").name == "tiny:latest"


def test_our_own_download_comes_before_ollamas(store, weights, hub, tmp_path):
    write_small_gguf(tmp_path / "repository/m-Q8_0.gguf", some_tensors())
    hub.publish(tmp_path / "repository")
    download(opened(name := f"{REPOSITORY}:Q8_0"))
    write_ollama_model(store, f"hf.co/{name}", weights)
    assert opened(name).is_from_the_hub


def test_its_layers_are_its_settings_unless_the_user_has_others(store, weights):
    params = {"temperature": 0.25, "num_ctx": 64, "num_predict": -1, "stop": ["x"], "num_gpu": 1}
    params |= {"repeat_penalty": 1.5, "seed": 7}
    write_ollama_model(store, "tiny", weights, params=params, system="Be brief.")
    target, config = resolve_target(Config(model="tiny", sampling_defaults={"seed": 1}))
    checkpoint = target.plan.checkpoint
    defaults, rules = read_generation_config(checkpoint, target.tokenizer, 9, config)
    expected = {"temperature": 0.25, "repetition_penalty": 1.5, "repeat_last_n": 64, "seed": 1}
    assert (defaults, rules.stop) == (expected, ["x"])
    assert (config.max_model_len, config.system_prompt) == (64, "Be brief.")
    own = Config(model="tiny", max_model_len=32, system_prompt="")
    assert with_ollama_settings(own, checkpoint) == own


def test_an_adapter_applies_once_and_a_context_is_never_longer_than_the_models(store, weights):
    write_ollama_model(store, "tiny", weights, adapter="any", params={"num_ctx": 10**9})
    checkpoint, config = opened("tiny"), Config(model="tiny")
    for _ in range(2):
        config = with_ollama_settings(config, checkpoint)
    assert config.adapters == (LoraAdapter(str(checkpoint.ollama.blobs("adapter")[0]), scale=1),)
    assert config.max_model_len == checkpoint.gguf_metadata["llama.context_length"]


@pytest.mark.parametrize(
    ("roles", "prompt"),
    [(["user"], "S|Q: user"), (["system", "user"], "system|Q: user")],
)
def test_a_chat_without_a_system_message_gets_the_models(store, weights, roles, prompt):
    write_ollama_model(store, "tiny", weights, template="{{ .System }}|Q: {{ .Prompt }}")
    tokenizer = resolve_target(Config(model="tiny"))[0].tokenizer
    encoder = PromptEncoder(tokenizer, chat_format_of(tokenizer), 300, 99, system_prompt="S")
    chat = Conversation(messages=[{"role": role, "content": role} for role in roles])
    assert "".join(encoder.render(chat)[0]) == prompt


@pytest.mark.parametrize(("roles", "first"), [(["user"], "S"), (["system", "user"], "system")])
def test_a_modelfiles_messages_open_every_chat(store, weights, roles, first):
    examples = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}]
    template = "{{ range .Messages }}{{ .Content }}|{{ end }}"
    write_ollama_model(store, "tiny", weights, template=template, system="S", messages=examples)
    chat = Conversation(messages=[{"role": role, "content": role} for role in roles])
    with serving("tiny") as service:
        assert "".join(service.prompts.render(chat)[0]) == f"{first}|Q|A|user|"
    write_ollama_model(store, "tiny", weights, messages=["Q"])
    with pytest.raises(ModelError, match="its messages are not"):
        resolve_target(Config(model="tiny"))


@pytest.mark.parametrize("words", ["", "Translate: "])
def test_words_that_a_modelfile_adds_to_the_template_are_kept(store, weights, words):
    template = f"<|im_start|>user\n{words}{{{{ .Prompt }}}}<|im_end|>\n<|im_start|>assistant\n"
    write_ollama_model(store, "tiny", weights, template=template)
    _, config = resolve_target(Config(model="tiny"))
    assert bool(config.chat_template) == bool(words)
    assert words in (config.chat_template or "")


@pytest.mark.parametrize(
    ("has_own", "layers", "outcome", "warning"),
    [
        (True, {"template": CHATML}, "own", ""),
        (True, {"template": "{{ .Prompt }}"}, "own", ""),
        (True, {"template": "Q: {{ .Prompt }}"}, "translated", ""),
        (True, {"template": "Q: {{ end }}"}, "own", "so the template in its file is used"),
        (False, {"template": CHATML}, "translated", ""),
        (False, {}, None, ""),
        (False, {"template": "{{ end }}"}, None, "stray `end`, so chat needs --chat-template"),
        (False, {"template": "{{ .Prompt }}", "config": {"renderer": "x"}}, None, "inside Ollama"),
    ],
)
def test_the_files_own_template_is_used_if_it_is_the_same_format(
    store, weights, target, tmp_path, caplog, has_own, layers, outcome, warning
):
    own = opened(str(weights)).gguf_metadata[TEMPLATE_KEY]
    if not has_own:
        weights = write_gguf(
            tmp_path / "m.gguf", target, edit=lambda w: w.kv_data[0].pop(TEMPLATE_KEY)
        )
    write_ollama_model(store, "tiny", weights, **layers)
    used = opened("tiny").gguf_metadata.get(TEMPLATE_KEY)
    assert (used and ("own" if used == own else "translated")) == outcome
    assert (warning in caplog.text, bool(caplog.text)) == (True, bool(warning))


def add_a_vision_tensor(writer):
    writer.add_tensor("v.patch_embedding.weight", np.zeros((2, 32), np.float32))


@pytest.mark.parametrize(
    ("edit", "layers", "message"),
    [
        (None, {"config": {"remote_host": "https://example.org"}}, "it is a cloud model"),
        (None, {"tensor": "x"}, "separate tensors"),
        (None, {}, "0 files of weights"),
        (add_a_vision_tensor, {}, "vision or audio tensors"),
        (lambda writer: writer.add_float32("gemma3.rope.local.freq_base", 1), {}, "own layout"),
    ],
)
def test_a_model_that_cannot_run_says_why(store, target, tmp_path, edit, layers, message):
    file = edit and write_gguf(tmp_path / "m.gguf", target, edit=edit)
    write_ollama_model(store, "tiny", file, **layers)
    with pytest.raises(ModelError, match=f"Ollama's tiny:latest cannot run here: .*{message}"):
        opened("tiny")


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        ([{"digest": "sha256:" + "0" * 64}], "is missing"),
        ([{"digest": "../../m.gguf"}], "no valid digest"),
        ([{"digest": "sha256:" + "0" * 64 + "/../../../m.gguf"}], "no valid digest"),
        ([{"digest": None}], "no valid digest"),
        ("none", "lists no layers"),
    ],
)
def test_a_damaged_manifest_opens_nothing_else(store, weights, layers, message):
    manifest = write_ollama_model(store, "tiny", weights)
    (store.parent / "m.gguf").symlink_to(weights)
    if isinstance(layers, list):
        layers = [each | {"mediaType": "application/vnd.ollama.image.model"} for each in layers]
    manifest.write_text(json.dumps({"layers": layers}))
    with pytest.raises(ModelError, match=f"is damaged: .*{re.escape(message)}"):
        opened("tiny")
    manifest.write_text("[")
    with pytest.raises(ModelError, match="its manifest is not a JSON object"):
        opened("tiny")
