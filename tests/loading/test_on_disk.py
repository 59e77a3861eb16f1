"""The models that are found on disk."""

import shutil

import pytest

from outrider import ConfigError, ModelError
from outrider.loading.on_disk import models_on_disk
from outrider.weights.locate import download
from tests.support.checkpoints import edit_json
from tests.support.fake_hub import REPOSITORY
from tests.support.gguf_files import write_gguf
from tests.support.ollama_store import write_ollama_model
from tests.support.weight_files import opened, some_tensors, write_small_gguf


@pytest.fixture(scope="module")
def weights(target, tmp_path_factory):
    return write_gguf(tmp_path_factory.mktemp("gguf") / "m.gguf", target)


def names(folder=None):
    return [each.name for each in models_on_disk(folder)]


def test_whole_downloads_and_ollamas_open_without_the_hub(hub, own_copy, weights, monkeypatch):
    for name in "m-Q8_0.gguf", "big/m-F16.gguf", "m-Q4_0.gguf", "mtp-m-Q2_K.gguf":
        (own_copy / name).parent.mkdir(exist_ok=True)
        shutil.copy(weights, own_copy / name)
    hub.publish(own_copy)
    opened(REPOSITORY)  # This fetches all but the weights.
    assert names() == []
    for tag in "", ":Q8_0", ":F16", ":mtp-m-Q2_K.gguf":
        download(opened(REPOSITORY + tag))
    monkeypatch.setenv("OLLAMA_MODELS", str(store := own_copy.with_name("ollama")))
    write_ollama_model(store, "owner/tiny", weights)
    (write_ollama_model(store, "damaged", weights)).write_text("{")

    hub.requests, found = 0, models_on_disk()
    assert names() == [REPOSITORY, f"{REPOSITORY}:F16", f"{REPOSITORY}:Q8_0", "owner/tiny:latest"]
    assert [opened(each.model).is_gguf for each in found] == [False, True, True, True]
    assert found[1].size == weights.stat().st_size
    assert len({each.digest for each in found}) == len(found)
    shutil.rmtree(store)
    shutil.rmtree(own_copy.with_name("cache"))
    for each in found:
        with pytest.raises(ModelError, match="not found"):
            opened(each.model)
    assert hub.requests == 0


def test_a_folders_models_are_named_as_in_llama_cpp(tmp_path, target, weights):
    files = ("a.gguf", "mmproj-a.gguf", "dflash-a.gguf", "b/x-Q8_0.gguf", "b/mmproj.gguf")
    for name in (
        *files,
        "c/x-Q8_0.gguf",
        "c/x-F16.gguf",
        ".hidden/x.gguf",
        "d/x-00001-of-00002.gguf",
    ):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).symlink_to(weights)
    write_small_gguf(tmp_path / "no layers.gguf", some_tensors())
    (tmp_path / "text.gguf").write_text("not a model")
    configs = {"e": {}, "head": {"draft_vocab_size": 9}, "adapter": {}}
    configs["images"] = {"model_type": "vit", "architectures": ["ViTModel"]}
    configs["masks"] = {"model_type": "bert", "architectures": ["BertForMaskedLM"]}
    configs["encoder"] = {"model_type": "bert", "architectures": ["BertModel"]}
    for name, changes in configs.items():
        edit_json(shutil.copytree(target, tmp_path / name) / "config.json", **changes)
    (tmp_path / "adapter/adapter_config.json").write_text("{}")
    assert names(str(tmp_path)) == ["a", "b", "c:F16", "c:Q8_0", "e", "encoder"]
    with pytest.raises(ConfigError, match="cannot list --models-dir"):
        names(str(tmp_path / "missing"))
