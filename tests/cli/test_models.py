"""`inspect`, `prepare` and `cache`."""

import os
import shutil
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from outrider import LLM
from outrider.core import disk_cache
from outrider.service import choice, preparation
from outrider.weights.tensor import StoredTensor
from tests.support.checkpoints import train_tokenizer, write_folder
from tests.support.families import EXPERTS
from tests.support.gguf_files import write_gguf
from tests.support.running import run_cli


@pytest.fixture
def own_cache(cache, target, tmp_path, monkeypatch):
    """Empty but for the kernels."""
    LLM(target).close()
    folder = tmp_path / "cache"
    shutil.copytree(cache / "kernels", folder / "kernels")
    monkeypatch.setenv("OUTRIDER_CACHE", str(folder))
    return folder


def test_inspect_describes_a_pair_without_reading_a_weight(cli, draft, tmp_path, monkeypatch):
    folder = write_folder(tmp_path / "mixture", family="mixtral", **EXPERTS)
    file = write_gguf(tmp_path / "mixture.gguf", folder)
    monkeypatch.setattr(StoredTensor, "rows", None)
    report = cli("inspect", file, "--draft", draft)
    for line in (
        "Architecture  mixtral: 2 layers of width 128, 4 heads of 32 (2 KV), 320 tokens",
        "Experts       2 of 6 for each token",
        "Stored as     Q8_0 662 kB, F32 9 kB",
        "Runs as       q5_0",
        "Context       512 tokens",
        "Pair          compatible",
        "too much to gain",
        "Fits here     with a context of 512 tokens",
    ):
        assert line in report
    assert "error" not in report


def test_inspect_says_why_a_model_or_a_pair_cannot_run(cli, target, own_copy, monkeypatch):
    train_tokenizer("quite other words " * 9).save(str(own_copy / "tokenizer.json"))
    report = cli("inspect", target, "--draft", own_copy)
    assert "not compatible\nerror: the draft" in report
    assert "tokens differ, the first being id" in report
    assert "error: " in cli("inspect", target, "--chat-template", "/no/template.jinja")
    monkeypatch.setattr(choice, "available_memory", lambda: 10**6)
    report = cli("inspect", target)
    assert report.index("Memory  ") < report.index("error: not enough memory")


def test_a_prepared_model_starts_with_nothing_left_to_do(cli, own_cache, own_copy, draft):
    assert cli("prepare", own_copy, "--draft", draft) == ""
    for path in own_copy.iterdir():  # as an image's layer does
        os.utime(path, (int(path.stat().st_mtime),) * 2)
    result = run_cli("generate", own_copy, "the", "--draft", draft, "--max-tokens", 2)
    assert result.returncode == 0
    assert result.stderr.startswith("Model ")
    (probe := own_cache / "probe").touch()
    assert {path.stat().st_mode for path in own_cache.glob("*/*")} == {probe.stat().st_mode}


def test_a_full_disk_fails_prepare_and_only_slows_a_start(
    cli, own_cache, target, monkeypatch, caplog
):
    monkeypatch.setattr(disk_cache.shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    assert "error: cannot write the cache: the disk is full" in cli("prepare", target)
    LLM(target).close()
    assert "the disk is full" in caplog.text
    assert not list(own_cache.glob("weights/*"))


def test_prune_takes_what_is_dead_or_old_and_nothing_foreign(
    cli, own_cache, target, draft, own_copy
):
    for model in (target, draft, own_copy):
        LLM(model).close()
    foreign = [own_cache / "weights" / name for name in ("mine.bin", "mine.partial")]
    abandoned, busy = (own_cache / "weights" / f"tmp{digit * 8}.partial" for digit in "01")
    for path in (*foreign, abandoned, busy):
        path.write_text("x")
    for path in own_cache.glob("*/*"):
        os.utime(path, (time.time() - (0 if path == busy else 40 * 86400),) * 2)
    for model in (target, own_copy):
        LLM(model).close()
    shutil.rmtree(own_copy)

    listing = cli("cache", "list")
    assert f"used today         weights of {target} (q8_0-" in listing
    assert f"used 40 days ago   weights of {draft} (" in listing
    assert f"weights of {own_copy}, which is gone" in listing
    assert "Freed" in cli("cache", "prune")
    left = cli("cache", "list")
    assert [str(model) in left for model in (target, draft, own_copy)] == [True, False, False]

    assert "error: nothing is cached for" in cli("cache", "prune", draft)
    assert "must be a number of days" in cli("cache", "prune", "--unused-for", "nan")
    assert str(target) in cli("cache", "prune", f"{target}/")
    assert "0 kB is left" in cli("cache", "prune", "--all")
    assert set(own_cache.glob("*/*")) == {*foreign, busy}


def test_a_cached_model_is_known_by_its_real_path(cli, own_cache, target, tmp_path, monkeypatch):
    for place in "ab":
        (tmp_path / place).mkdir()
        monkeypatch.chdir(tmp_path / place)
        (link := tmp_path / place / "link").symlink_to(write_gguf(Path("m.gguf"), target))
        LLM("link").close()
        LLM("m.gguf").close()
        link.unlink()
    notes = list(own_cache.glob("weights/*.source"))
    assert len(notes) == 2
    assert cli("cache", "prune").startswith("Freed 0 kB")
    assert str(tmp_path / "b/m.gguf") in cli("cache", "prune", "m.gguf")
    [note] = own_cache.glob("weights/*.source")
    note.write_text('["a", "\\ud800"]')
    assert "weights (q8_0" in cli("cache", "list")
    LLM(tmp_path / "a/m.gguf").close()
    assert str(tmp_path / "a/m.gguf") in cli("cache", "list")


def test_prepare_fails_if_anything_would_be_missing_later(cli, own_cache, target, monkeypatch):
    monkeypatch.setattr(choice, "sibling_of", lambda *_: "/no/draft")
    monkeypatch.setattr(preparation, "sibling_of", choice.sibling_of)
    assert "error: model '/no/draft' not found" in cli("prepare", target, "--draft", "auto")
    (own_cache / "costs").touch()
    assert "error: cannot write the cache" in cli("prepare", target)
