"""Our own model as a contender."""

import pytest

from outrider import SamplingParams
from outrider.api.controls import PlannerControls
from outrider.bench.cases import Case
from outrider.bench.local import FixedLengthContender, LocalContender
from tests.support.running import random_tokens, serving

PARAMS = SamplingParams(max_tokens=40, temperature=1.5, seed=1, ignore_eos=True)
BATCH = [Case("", random_tokens(8))]


def stats_of(run):
    return run.replies[0].completion.stats


def test_a_run_cannot_copy_from_an_earlier_one(target):
    with serving(target, speculation="fixed") as service:
        contender = LocalContender("speculative", service, PARAMS)
        first, second = contender.run(BATCH), contender.run(BATCH)
        *_, unsalted = (service.complete([BATCH[0].tokens], PARAMS)[0] for _ in range(2))
    assert stats_of(first).accepted_tokens == stats_of(second).accepted_tokens
    assert stats_of(second).accepted_tokens < unsalted.stats.accepted_tokens
    assert 0 < second.lookup_seconds < second.wall_seconds


def test_a_fixed_length_holds_for_its_own_run_only(target, tmp_path):
    file = tmp_path / "length"
    with serving(target, draft=str(target), controls=PlannerControls(length_file=file)) as service:
        auto = LocalContender("speculative", service, PARAMS)
        for length in (3, 2, 5):
            speculation = stats_of(FixedLengthContender(auto, length, file).run(BATCH)).speculation
            assert len(speculation.by_position) == length
            assert speculation.tokens_per_step == pytest.approx(length + 1, rel=0.3)
    assert file.read_text().strip() == "auto"
