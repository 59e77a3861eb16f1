"""`outrider cache`."""

import os
import shutil
import time
from pathlib import Path

from outrider import LLM
from tests.support.gguf_files import write_gguf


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
    assert "--unused-for must be a number" in cli("cache", "prune", "--unused-for", "nan")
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
