import os
import shutil

import pytest
import transformers

from tests.support.checkpoints import write_folder

transformers.logging.disable_progress_bar()


@pytest.fixture(scope="session", autouse=True)
def cache(tmp_path_factory):
    """Every run compiles the kernels afresh, and leaves the user's own cache alone."""
    folder = tmp_path_factory.mktemp("cache")
    os.environ["OUTRIDER_CACHE"] = str(folder)
    return folder


@pytest.fixture(scope="session")
def target(tmp_path_factory):
    return write_folder(tmp_path_factory.mktemp("target"))


@pytest.fixture(scope="session")
def draft(tmp_path_factory):
    return write_folder(tmp_path_factory.mktemp("draft"), noise=0.01)


@pytest.fixture
def own_copy(target, tmp_path):
    """The target, for a test to damage."""
    return shutil.copytree(target, tmp_path / "model")
