"""Make's targets and CI name tests by path, and would miss a move until late or for good."""

import re

import pytest

from tests.ci.slow_checks import ROOT


@pytest.mark.parametrize(
    "file", ["Makefile", ".ci/run", "tests/ci/slow_checks.py", "tests/support/workers.py"]
)
def test_the_tests_that_it_names_exist(file):
    paths = re.findall(r"\btests/[\w/.]*\w", (ROOT / file).read_text())
    assert paths
    assert [path for path in paths if not (ROOT / path).exists()] == []
