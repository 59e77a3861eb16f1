"""A pytest plugin that keeps each of xdist's workers busy, and out of the others' way."""

import gc
import os
from unittest import mock

import pytest

# Handed out in this order and ahead of the rest, so that no worker is left alone with a long file.
# The first compiles the kernels. The next two need none, or their worker would compile them too.
FIRST = (
    "tests/backends/cpu/test_matmul.py",
    "tests/replay/test_recovery.py",
    "tests/replay/test_never_slower.py",
    "tests/real/test_smollm2.py",
    "tests/real/test_families.py",
    "tests/speculation/drafters/heads/test_exactness.py",
    "tests/speculation/drafters/heads/test_references.py",
    "tests/cli/test_commands.py",
    "tests/engine/test_exactness.py",
    "tests/weights/test_hub.py",
    "tests/weights/test_damaged_files.py",
)


def pytest_load_initial_conftests():
    """Pause garbage collection while imports make a million objects that are never freed."""
    gc.disable()


@pytest.hookimpl(tryfirst=True)
def pytest_runtestloop():
    gc.freeze()  # or every full collection would walk through them all
    gc.enable()


def pytest_collection_modifyitems(items):
    if "PYTEST_XDIST_WORKER" in os.environ:
        places = {file: place for place, file in enumerate(FIRST)}
        items.sort(key=lambda item: places.get(item.nodeid.partition("::")[0], len(FIRST)))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """Give a model only its worker's share of the cores. A test of threads must ask for more."""
    from outrider.backends.cpu import backend  # only now, since the controller needs none of it

    # A command must choose alike in this process and in a child, or their cached costs differ.
    sharers = 1 if "cli" in item.fixturenames else os.environ.get("PYTEST_XDIST_WORKER_COUNT", 1)
    share = max(1, backend.usable_cores() // int(sharers))
    with mock.patch.object(backend, "usable_cores", return_value=share):
        return (yield)
