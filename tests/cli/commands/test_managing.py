"""`outrider pull`, `list` and `rm`."""

import re
import shutil
from pathlib import Path

import gguf
import huggingface_hub
import pytest
from huggingface_hub import constants

from outrider import LLM
from outrider.loading import draft_choice, plan
from outrider.loading.on_disk import models_on_disk
from tests.support.checkpoints import edit_json
from tests.support.commands import assert_one_error_line, outrider
from tests.support.encoders import write_encoder
from tests.support.fake_hub import REPOSITORY
from tests.support.gguf_files import write_gguf
from tests.support.ollama_store import write_ollama_model

Q4, Q8, TWIN = (f"{REPOSITORY}:{tag}" for tag in ("Q4_0", "Q8_0", "Q8_1"))


@pytest.fixture
def published(own_cache, hub, own_copy, target, tmp_path, monkeypatch):
    """Publish a folder model and three GGUF files, two of which are equal. Gives its cache."""
    write_gguf(own_copy / "m-Q4_0.gguf", target, lambda _: gguf.GGMLQuantizationType.Q4_0)
    shutil.copy(write_gguf(own_copy / "m-Q8_0.gguf", target), own_copy / "m-Q8_1.gguf")
    hub.publish(own_copy)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    return tmp_path / "hub/models--owner--model"


def listed():
    """Return each model's cells: download, packed copy, last use and note."""
    rows = [re.split(r"  +", line) for line in outrider("list").stdout.splitlines()[1:]]
    return {name: cells for name, *cells in rows}


def bytes_in(*folders):
    files = [path for folder in folders for path in folder.rglob("*")]
    return sum(path.stat().st_size for path in files if path.is_file() and not path.is_symlink())


def test_pull_gets_the_model_and_its_draft_whatever_memory_is_free(published, hub, monkeypatch):
    monkeypatch.setattr(draft_choice, "known_draft_for", lambda *_: Q4)
    monkeypatch.setattr(plan, "available_memory", lambda: 1)
    assert outrider("pull", Q8, "--draft", "none").returncode == 0
    assert list(listed()) == [Q8]
    assert f"and so is its draft, {Q4}" in outrider("pull", REPOSITORY).stderr
    hub.requests = 0
    assert outrider("pull", REPOSITORY, Q8).returncode == 0
    assert ([each.name for each in models_on_disk()], hub.requests) == ([REPOSITORY, Q4, Q8], 0)


def test_an_embedding_model_is_inspected_pulled_and_prepared(published, hub, tmp_path, caplog):
    write_encoder(tmp_path / "encoder")
    hub.publish(tmp_path / "encoder")
    report = outrider("inspect", REPOSITORY).stdout
    assert ("mean pooling, normalized" in report, "To download" in report) == (True, True)
    assert outrider("pull", REPOSITORY).returncode == 0
    assert Path(models_on_disk()[0].model, "1_Pooling/config.json").is_file()
    assert listed()[REPOSITORY][1:] == ["-", "-"]
    assert outrider("prepare", REPOSITORY).returncode == 0
    assert listed()[REPOSITORY][2:] == ["today"]
    caplog.clear()
    assert (outrider("rm", REPOSITORY, "-y").returncode, listed(), caplog.text) == (0, {}, "")


def test_pull_downloads_no_weights_that_cannot_run(published, hub, own_copy):
    edit_json(own_copy / "config.json", model_type="mamba")
    hub.publish(own_copy)
    assert_one_error_line(outrider("pull", REPOSITORY), "has the architecture 'mamba'")
    assert ([*published.rglob("*.safetensors")], listed()[REPOSITORY][-1]) == ([], "incomplete")
    assert (outrider("rm", REPOSITORY, "-y").returncode, published.exists()) == (0, False)


def test_rm_asks_and_then_frees_one_quantization_with_its_packed_copy(published, own_cache):
    outrider("pull", REPOSITORY, Q4, Q8)
    for model in Q4, Q8, models_on_disk()[0].model:
        LLM(model).close()
    before, size = listed(), bytes_in(published, own_cache / "weights")
    assert [cells[2:] for cells in before.values()] == [["today"]] * 3
    for answer in "", "n\n":
        refused = outrider("rm", Q4, input=answer)
        assert (refused.returncode, listed()) == (1, before)
    download, packed, _ = before.pop(Q4)
    assert refused.stdout == f"{Q4}: its download ({download}) and its packed copy ({packed})\n"

    freed = re.search(r"Freed (\d+) kB", outrider("rm", Q4.lower(), input="y\n").stdout)
    assert size - bytes_in(published, own_cache / "weights") == pytest.approx(
        int(freed[1]) * 1000, abs=1000
    )
    assert (listed(), huggingface_hub.scan_cache_dir(published.parent).warnings) == (before, [])
    assert "whole folder" in outrider("rm", REPOSITORY, f"hf.co/{Q8}", "--yes").stdout
    assert (listed(), published.exists(), [*own_cache.glob("weights/*")]) == ({}, False, [])


def test_a_blob_stays_while_another_file_needs_it(published):
    outrider("pull", Q8, TWIN)
    assert_one_error_line(outrider("rm", REPOSITORY, "-y"), f"name any of {Q8}, {TWIN}")
    assert "its download (0 kB)" in outrider("rm", f"{REPOSITORY}:m-Q8_0.gguf", "-y").stdout
    assert [each.name for each in models_on_disk()] == [TWIN]


def test_files_that_a_user_put_into_a_download_stay(published, target):
    outrider("pull", REPOSITORY)
    folder = Path(models_on_disk()[0].model)
    (folder / "notes.txt").write_text("mine")
    (folder / "link.json").symlink_to(target / "config.json")
    assert outrider("rm", REPOSITORY, "-y").returncode == 0
    left = {path.name for path in (*folder.iterdir(), *published.glob("blobs/*")) if path.exists()}
    assert left == {"notes.txt", "link.json"}


@pytest.mark.parametrize("other", ["notes.txt", "blobs/0.incomplete", "onnx"])
def test_rm_of_the_last_model_leaves_what_it_did_not_name(published, other):
    outrider("pull", Q8)
    kept = published / ("blobs/0" if other == "onnx" else other)
    kept.write_text("mine")
    if other == "onnx":
        Path(models_on_disk()[0].model).with_name("model.onnx").symlink_to("../../blobs/0")
    assert_one_error_line(outrider("rm", "", "-y"), "name is empty")
    assert outrider("rm", Q8, "-y").returncode == 0
    assert (kept.read_text(), models_on_disk()) == ("mine", [])
    if other != "notes.txt":
        assert (outrider("rm", REPOSITORY, "-y").returncode, published.exists()) == (0, False)


def test_only_the_packed_copy_goes_of_a_path_and_of_ollamas(published, own_copy, monkeypatch):
    monkeypatch.setenv("OLLAMA_MODELS", str(store := own_copy.with_name("ollama")))
    write_ollama_model(store, "tiny", own_copy / "m-Q8_0.gguf")
    outrider("pull", REPOSITORY)
    models = ["tiny", own_copy, models_on_disk()[0].model]
    for model in models:
        LLM(model).close()
    notes = {name: cells[3:] for name, cells in listed().items()}
    assert notes == {REPOSITORY: [], "tiny:latest": ["Ollama's"], str(own_copy): ["your own files"]}

    size = bytes_in(store, own_copy, published)
    assert_one_error_line(outrider("rm", "tiny", "tny:latest", "-y"), "did you mean tiny:latest?")
    assert outrider("rm", *models, "-y").returncode == 0
    packed = {name: cells[1] for name, cells in listed().items()}
    assert packed == {REPOSITORY: "-", "tiny:latest": "-"}
    assert bytes_in(store, own_copy, published) == size
    assert_one_error_line(outrider("rm", "tiny", "-y"), "`ollama rm tiny:latest` deletes")


def test_ollamas_name_for_a_hub_model_never_deletes_our_download(published, own_copy, monkeypatch):
    monkeypatch.setenv("OLLAMA_MODELS", str(store := own_copy.with_name("ollama")))
    outrider("pull", Q8)
    write_ollama_model(store, f"hf.co/{Q8}", own_copy / "m-Q8_0.gguf")
    assert_one_error_line(outrider("rm", f"hf.co/{Q8}", "-y"), "its download is Ollama's")


def test_cache_prune_knows_a_download_that_was_opened_by_its_path(published):
    outrider("pull", Q8)
    LLM(models_on_disk()[0].model).close()
    assert outrider("cache", "prune", Q8).returncode == 0
    assert listed()[Q8][1] == "-"
