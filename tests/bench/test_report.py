"""From runs to figures, text and plots. The times are made up, so the figures are exact."""

from dataclasses import replace
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest

from outrider import Completion, Stats
from outrider.bench.decoding import summarize
from outrider.bench.figures import Figure
from outrider.bench.plot import svg_plot
from outrider.bench.report import Report
from outrider.bench.rounds import Lineup, play_round
from outrider.bench.runs import Reply, Run
from outrider.bench.text import report_text
from outrider.bench.verdict import answer
from outrider.core.results import SpeculationStats

GAUGES = SimpleNamespace(
    read_seconds=lambda: 0.04, peak_products_per_second=lambda: 2e11, weight_bytes=10**9
)
STATS = Stats(
    prompt_tokens=5,
    completion_tokens=10,
    drafted_tokens=8,
    accepted_tokens=6,
    prefill_seconds=1,
    decode_seconds=1,
    speculation=SpeculationStats(steps=3, tokens_per_step=3),
)


class Scripted:
    """Answers each batch with its next (decode rate, whole-request seconds)."""

    def __init__(self, name, order, *timings, token=1):
        self.name, self._order, self._timings = name, order, iter(timings)
        self._completion = Completion(
            text="a", token_ids=(token,), logprobs=(), finish_reason="stop", stats=STATS
        )

    def run(self, batch):
        self._order.append(self.name[0])
        rate, seconds = next(self._timings)
        return Run([Reply("a", 10, seconds, rate, self._completion, prefill_rate=100 / seconds)])


@pytest.fixture
def order():
    return []


@pytest.fixture
def result(order):
    """The machine changes speed from round to round, and only paired ratios are steady."""
    lineup = Lineup(
        GAUGES,
        Scripted("plain", order, (10, 6), (20, 3), (5, 12)),
        Scripted("speculative", order, (20, 4), (60, 1), (10, 8)),
        [
            Scripted("2", order, (15, 5), (30, 2), (8, 9), token=2),
            Scripted("3", order, (25, 4), (50, 2), (12.5, 8)),
        ],
    )
    return summarize("chat", lineup, [play_round(lineup, [], turn) for turn in range(3)])


def report_of(*results):
    return Report("a <model>", "R&D chip", [], 1, [], list(results), lookup_share=0.0012)


def test_contenders_rotate_and_ratios_are_paired(result, order):
    assert "".join(order) == "ps23" + "s23p" + "23ps"
    assert result.decode_gain == Figure(2, 2, 3)
    assert result.whole_request_gain.median == pytest.approx(1.5)
    assert (result.drafted_tokens, result.accepted_tokens, result.tokens_per_step) == (24, 18, 3)


def test_auto_is_compared_with_the_best_fixed_length(result):
    assert (result.best_fixed.name, result.best_fixed.decode_lead) == ("3", Figure(0.8, 0.8, 1.2))
    assert [rival.identical_replies for rival in result.fixed] == [0, 3]
    assert "auto decodes at 0.80x" in answer([result])[-1]


def test_a_batch_takes_the_mean_of_its_requests():
    run = Run([Reply("", 4, 1, 30), Reply("", 4, 6, 10), Reply("", 1, 2, 0)])
    assert (run.request_seconds, run.wall_seconds, run.rate) == (3, 6, 20)
    assert run.total_rate == 9 / 6


def test_the_limits_stand_beside_the_rates(result):
    assert result.read_gigabytes_per_second.median == 25
    assert result.share_of_read_rate == Figure(0.4, 0.2, 0.8)
    assert result.peak_gigaproducts_per_second.median == 200


def test_without_gauges_one_line_stands_for_the_profile_and_the_limits(result, order):
    lineup = Lineup(None, Scripted("plain", order, (10, 6)), Scripted("fast", order, (20, 4)))
    ungauged = summarize("chat", lineup, [play_round(lineup, [], 0)])
    text = report_text(report_of(ungauged), "ascii")
    assert ("2.00x on chat" in text, "Int8 peak" in text) == (True, False)
    assert "only --backend cpu" in text
    assert "only --backend cpu" not in report_text(report_of(result), "ascii")


def test_prefill_is_compared_for_one_request_at_a_time(result):
    assert result.prefill_tokens_per_second == Figure(25, 12.5, 100)
    assert result.fixed[0].prefill_lead == result.fixed[0].total_lead == Figure(1.25, 1.125, 2)
    assert Run([Reply("", 4, 1, 30, prefill_rate=9)] * 2).prefill_rate == 0


@pytest.mark.parametrize(
    ("gains", "verdict"),
    [
        ((1.5, 1.2), "pays here"),
        ((1.5, 1.0), "pays on chat, and makes no clear difference"),
        ((1.5, 0.8), "pays on chat, but loses on edit"),
        ((0.9, 0.8), "Speculation loses on chat and edit"),
        ((1.02, 0.98), "no clear difference here"),
    ],
)
def test_the_answer_follows_whole_request_time(result, gains, verdict):
    results = [
        replace(result, workload=name, whole_request_gain=Figure.of([gain]))
        for name, gain in zip(("chat", "edit"), gains, strict=True)
    ]
    assert verdict in answer(results)[0]


def test_the_answer_owns_up_to_no_drafts_and_to_changed_replies(result):
    idle = replace(result, drafted_tokens=0, stood_down={"rare": 1, "usual": 9})
    assert "no draft was verified (usual)" in answer([idle])[0]
    assert "1 of 3 replies CHANGED" in "".join(answer([replace(result, identical_replies=2)]))


@pytest.mark.parametrize(("encoding", "block"), [("utf-8", "▇"), ("ascii", "#"), ("cp1252", "#")])
def test_bars_are_to_scale_in_any_encoding(result, encoding, block):
    text = report_text(report_of(replace(result, workload="日本\x1b[2J\udcff")), encoding)
    assert [line.count(block) for line in text.splitlines() if block in line] == [14, 29, 22, 36]
    assert b"\x1b" not in text.encode(encoding)
    assert "Lookup took 0.12%" in text


def test_the_svg_shows_names_as_text(result):
    svg = svg_plot(report_of(replace(result, workload='</text><b a="&">\x00\udcff')))
    texts = [node.text for node in ElementTree.fromstring(svg.encode()).findall("{*}text")]
    assert {"a <model> on R&D chip", r'</text><b a="&">\x00\udcff', "20.0 (2.00x)"} <= set(texts)
