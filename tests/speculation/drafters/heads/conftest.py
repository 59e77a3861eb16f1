from functools import cache

import pytest

from tests.support.checkpoints import write_folder
from tests.support.heads.cases import CASES, TARGET_LAYERS


@pytest.fixture(scope="session")
def deep_target(tmp_path_factory):
    return write_folder(tmp_path_factory.mktemp("deep"), num_hidden_layers=TARGET_LAYERS)


@pytest.fixture(scope="session")
def head_named(tmp_path_factory, deep_target):
    """Shared between tests, which must leave it as it is."""
    return cache(lambda name: CASES[name].write(tmp_path_factory.mktemp("head"), deep_target))
