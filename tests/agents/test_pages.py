import pytest

from tests.agents.setups import PAGES, SETUPS, page_with_lines


@pytest.mark.parametrize("name", SETUPS)
def test_a_page_gives_the_lines_that_are_tested(name):
    page = (PAGES / f"{name}.md").read_text()
    assert SETUPS[name]["lines"] in page
    assert page == page_with_lines(name), "run python -m tests.agents.setups"
