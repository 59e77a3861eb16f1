import shutil

import pytest

from outrider import LLM


@pytest.fixture
def own_cache(cache, target, tmp_path, monkeypatch):
    """Empty but for the kernels."""
    LLM(target).close()
    folder = tmp_path / "cache"
    shutil.copytree(cache / "kernels", folder / "kernels")
    monkeypatch.setenv("OUTRIDER_CACHE", str(folder))
    return folder
