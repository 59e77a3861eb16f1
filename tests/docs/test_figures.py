"""The manual's tables of speed say what the data file says."""

import pytest
from race import report, results


@pytest.mark.parametrize("page", report.PAGES, ids=lambda page: page.name)
def test_the_tables_are_drawn_from_the_data(page):
    text = page.read_text()
    assert "<!-- end -->" in text
    assert report.rewritten(text, results.load()) == text


def test_a_lead_is_over_the_hardest_peer_and_whole_requests_are_of_equal_length():
    def entrant(rate, tokens):
        return {"decode": [rate], "tokens": [tokens], "seconds": [1 + (tokens - 1) / rate]}

    final = report.Final(
        {"Outrider: plain": entrant(100, 101), "a: x": entrant(25, 51), "b: x": entrant(10, 11)}
    )
    assert final.lead("Outrider: plain", final.peers).median == 4
    assert final.lead("Outrider: plain", final.peers, "whole").median == 5 / 2
