"""The product's public surface is what surface.txt says."""

import pytest

import outrider
from tests.package.surface import INDENT, LISTING, listing


@pytest.fixture(scope="module")
def today(target):
    return listing(target)


def entries(text):
    """Return the set of lines, each prefixed with the lines that it is indented under."""
    found, above = set(), []
    for line in filter(None, text.splitlines()):
        depth = (len(line) - len(line.lstrip())) // len(INDENT)
        above[depth:] = [line.strip()]
        found.add(" > ".join(above))
    return found


def test_nothing_public_has_gone_or_changed(today):
    lost = sorted(entries(LISTING.read_text()) - entries(today))
    assert not lost, "\n".join(["Users rely on these, so keep them working:", *lost])


def test_all_that_the_docs_show_is_pinned(today):
    new = sorted(entries(today) - entries(LISTING.read_text()))
    advice = "If these are meant to stay for good, run python -m tests.package.surface:"
    assert not new, "\n".join([advice, *new])


def test_the_names_that_are_imported_late_can_be_completed():
    assert set(outrider.__all__) <= set(dir(outrider))
