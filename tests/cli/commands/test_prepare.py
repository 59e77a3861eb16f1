"""`outrider prepare`."""

import os
from types import SimpleNamespace

from outrider import LLM
from outrider.loading import draft_choice
from outrider.system import disk_cache
from tests.support.commands import outrider


def test_a_prepared_model_starts_with_nothing_left_to_do(cli, own_cache, own_copy, draft):
    assert cli("prepare", own_copy, "--draft", draft) == ""
    for path in own_copy.iterdir():  # as an image's layer does
        os.utime(path, (int(path.stat().st_mtime),) * 2)
    result = outrider("generate", own_copy, "the", "--draft", draft, "--max-tokens", 2)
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


def test_prepare_fails_if_anything_would_be_missing_later(cli, own_cache, target, monkeypatch):
    monkeypatch.setattr(draft_choice, "known_draft_for", lambda *_: "/no/draft")
    assert "error: model '/no/draft' not found" in cli("prepare", target, "--draft", "auto")
    (own_cache / "costs").touch()
    assert "error: cannot write the cache" in cli("prepare", target)
