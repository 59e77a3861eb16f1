"""From runs to figures, text and plots. The times are made up, so the figures are exact."""

import random
from dataclasses import replace
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest

from outrider import Completion, Stats
from outrider.api.results import SpeculationStats
from outrider.bench.decoding import summarize
from outrider.bench.figures import Figure
from outrider.bench.plot import svg_plot
from outrider.bench.report import Report
from outrider.bench.runs import BenchRun, Lineup, TimedReply, play_round
from outrider.bench.text import report_text
from outrider.bench.verdict import answer, verdict_on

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

    def __init__(self, name, order, *timings, token=1, stats=STATS):
        self.name, self._order, self._timings = name, order, iter(timings)
        self._completion = Completion(
            text="a", token_ids=(token,), logprobs=(), finish_reason="stop", stats=stats
        )

    def run(self, batch):
        self._order.append(self.name[0])
        rate, seconds = next(self._timings)
        return BenchRun(
            [TimedReply("a", 10, seconds, rate, self._completion, prefill_rate=100 / seconds)]
        )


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


def test_a_batch_takes_the_mean_of_its_requests():
    run = BenchRun([TimedReply("", 4, 1, 30), TimedReply("", 4, 6, 10), TimedReply("", 1, 2, 0)])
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
    assert BenchRun([TimedReply("", 4, 1, 30, prefill_rate=9)] * 2).prefill_rate == 0


def measured(gains, plain_rates=None, per_step=3.0, name="chat", server_gains=()):
    """A workload with one round for each gain, in which a tenth of the time reads the prompt."""
    plain_rates = plain_rates or [10] * len(gains)
    stats = replace(
        STATS,
        accepted_tokens=round(3 * per_step - 3),
        speculation=SpeculationStats(steps=3, tokens_per_step=per_step),
    )

    def contender(name, gains):
        rates = [(rate, rate * gain) for rate, gain in zip(plain_rates, gains, strict=True)]
        return Scripted(name, [], *[(own, 1 / rate + 9 / own) for rate, own in rates], stats=stats)

    servers = [contender("server", server_gains)] if server_gains else []
    lineup = Lineup(
        None, contender("plain", [1] * len(gains)), contender("fast", gains), [], servers
    )
    return summarize(name, lineup, [play_round(lineup, [], turn) for turn in range(len(gains))])


BUSY = [10, 6, 9, 4, 10, 7]


@pytest.mark.parametrize(
    ("gains", "verdict"),
    [
        ((1.5, 1.2), "is faster here"),
        ((1.5, 1.0), "is faster on chat, and makes no clear difference"),
        ((1.5, 0.8), "is faster on chat, but is slower on edit"),
        ((0.9, 0.8), "Speculation is slower on chat and edit"),
        ((1.02, 0.98), "no clear difference here"),
    ],
)
def test_the_answer_on_a_quiet_machine(gains, verdict):
    results = [measured([g] * 4, name=n) for n, g in zip(("chat", "edit"), gains, strict=True)]
    assert verdict in answer(results)[0]


def test_a_gain_in_decoding_that_the_whole_request_lacks_does_not_pay():
    result = replace(measured([1.5] * 4), whole_request_gain=Figure.of([1.02] * 4))
    assert verdict_on(result) == "no clear difference"


@pytest.mark.parametrize("plain_rates", [None, BUSY])
def test_no_gain_is_claimed_when_no_draft_was_kept(plain_rates):
    lines = answer([measured([1.35] * 6, plain_rates, per_step=1)])
    assert lines[0].startswith("Speculation gains nothing here: no draft token was accepted")
    assert "too noisy" in lines[1]
    assert "1.35" not in "".join(lines)


@pytest.mark.parametrize(
    ("gains", "plain_rates", "per_step", "verdict"),
    [
        ([1.35] * 6, None, 1.1, "too noisy"),
        ([1.06] * 6, None, 1.02, "no clear difference"),
        ([1.35, 0.7, 1.9, 1.4, 0.8, 1.3], BUSY, 3, "too noisy"),
        ([0.7, 1.3, 0.6, 0.8, 1.2, 0.75], BUSY, 3, "too noisy"),
        ([1.35, 0.9, 1.9, 1.4, 0.95, 1.3], None, 3, "no clear difference"),
        ([1.35, 1.2, 1.9, 1.4, 1.1, 1.3], BUSY, 3, "faster"),
        ([1.01, 0.98, 1.0, 1.02, 0.99, 1.0], BUSY, 3, "no clear difference"),
        ([0.8] * 6, BUSY, 1, "slower"),
        ([0.98, 0.99, *[1.3] * 8], None, 3, "faster"),
    ],
)
def test_a_verdict_rests_on_the_drafts_and_the_spread(gains, plain_rates, per_step, verdict):
    assert verdict_on(measured(gains, plain_rates, per_step)) == verdict


def test_noise_alone_seldom_gives_a_verdict():
    """The two contenders are equally fast, and each run meets its own share of a busy machine."""
    choices, verdicts = random.Random(0), []
    for _ in range(300):
        plain, fast = ([choices.uniform(4, 10) for _ in range(10)] for _ in range(2))
        gains = [a / b for a, b in zip(fast, plain, strict=True)]
        verdicts.append(verdict_on(measured(gains, plain)))
    assert verdicts.count("too noisy") >= 297


def test_a_noisy_workload_is_named_and_its_gain_left_out():
    noisy = measured([1.35, 0.7, 1.9, 1.4, 0.8, 1.3], BUSY, name="edit")
    assert answer([noisy])[0].startswith("Speculation cannot be judged: the machine is too noisy")
    first, decoding, _, why, _ = answer([measured([1.5] * 4), noisy])
    assert first.endswith("is faster on chat, and the machine is too noisy to tell on edit.")
    assert decoding.endswith("is 1.50x on chat.")
    assert why.endswith("plain decoding alone ran at 4.0 to 10.0 tokens/s.")


def test_few_rounds_give_only_a_hint():
    lines = answer([measured([1.5] * 3)])
    assert (lines[0], "only a hint" in lines[-1]) == ("Speculation seems faster here.", True)


def test_the_time_that_plain_runs_spend_on_a_head_is_no_gain():
    result = measured([1.1] * 4)
    profile = SimpleNamespace(milliseconds={"matmuls": 90, "drafting": 10})
    assert verdict_on(result) == "faster"
    assert verdict_on(replace(result, profiles={"plain": profile})) == "no clear difference"


@pytest.mark.parametrize(
    ("server_gains", "plain_rates", "ending"),
    [
        ([1] * 6, BUSY, "Outrider decodes at 2.00x the speed of server."),
        ([2.5] * 6, None, "Outrider decodes at 0.80x the speed of server."),
        ([1.6, 1.6, 2.2, 1.6, 2.2, 1.6], None, "of server, which is no clear difference."),
        ([1.2, 1.6, 2.9, 1.6, 2.2, 1.6], BUSY, "too noisy to compare Outrider with server."),
    ],
)
def test_a_rival_is_judged_by_the_same_rule(server_gains, plain_rates, ending):
    result = measured([2] * 6, plain_rates, server_gains=server_gains)
    assert answer([result])[-1].endswith(ending)
    fixed = replace(result, against=[], best_fixed=result.against[0])
    ending = ending.replace("Outrider", "auto").replace("server", "the best fixed length (server)")
    assert answer([fixed])[-1].endswith(ending)


@pytest.mark.parametrize(("count", "dropped"), [(1, 0), (4, 0), (6, 0), (7, 1), (10, 2), (20, 6)])
def test_the_interval_of_a_median_narrows_with_more_rounds(count, dropped):
    assert Figure.of(range(count)).interval() == (dropped, count - 1 - dropped)


def test_the_answer_owns_up_to_no_drafts_and_to_changed_replies(result):
    idle = replace(result, drafted_tokens=0, stood_down={"rare": 1, "catch_up_not_repaid": 9})
    assert "nothing was drafted (the draft model would spend longer" in answer([idle])[0]
    assert "1 of 3 replies CHANGED" in "".join(answer([replace(result, identical_replies=2)]))


@pytest.mark.parametrize(("encoding", "block"), [("utf-8", "▇"), ("ascii", "#"), ("cp1252", "#")])
def test_bars_are_to_scale_in_any_encoding(result, encoding, block):
    text = report_text(report_of(replace(result, workload="日本\x1b[2J\udcff")), encoding)
    assert [line.count(block) for line in text.splitlines() if block in line] == [14, 29, 22, 36]
    assert b"\x1b" not in text.encode(encoding)
    assert "N-gram lookup took 0.12%" in text


def test_the_svg_shows_names_as_text(result):
    svg = svg_plot(report_of(replace(result, workload='</text><b a="&">\x00\udcff')))
    texts = [node.text for node in ElementTree.fromstring(svg.encode()).findall("{*}text")]
    assert {"a <model> on R&D chip", r'</text><b a="&">\x00\udcff', "20.0 (2.00x)"} <= set(texts)
