"""A set on trial becomes the default where it is right and faster, and the verdict lasts."""

from dataclasses import replace
from itertools import cycle

import pytest

from outrider.api.errors import ConfigError
from outrider.backends.cpu import set_trial
from outrider.backends.cpu.set_trial import best_instruction_set, without_a_trial
from outrider.jit.instruction_sets import AVX2, AVX_VNNI, PORTABLE, choose


@pytest.fixture
def desktop(monkeypatch, tmp_path):
    """Pretend to have AVX-VNNI, whose rounds take these times where AVX2's take 1."""
    monkeypatch.setenv("OUTRIDER_CACHE", str(tmp_path))
    monkeypatch.setattr(set_trial, "runnable", lambda: [AVX_VNNI, AVX2])
    monkeypatch.setattr(set_trial, "choose", lambda _: AVX2)
    monkeypatch.setattr(set_trial, "main_code", lambda isa, int8_kv: b"")
    monkeypatch.setattr(set_trial, "load_trial_library", lambda isa: isa)

    def verdict(*seconds):
        rounds = {AVX_VNNI: cycle(seconds), AVX2: cycle([1])}
        monkeypatch.setattr(set_trial, "_seconds", lambda isa: next(rounds[isa]))
        return best_instruction_set()

    return verdict


@pytest.mark.parametrize(
    ("seconds", "winner"),
    [([0.8], AVX_VNNI), ([3, 3, 0.8], AVX_VNNI), ([0.99], AVX2), ([1.2], AVX2)],
    ids=["faster", "faster but often disturbed", "level", "slower"],
)
def test_the_newer_set_must_be_clearly_faster(desktop, seconds, winner):
    assert desktop(*seconds) is winner


def test_the_verdict_lasts(desktop):
    assert (desktop(0.8), desktop(1.2)) == (AVX_VNNI, AVX_VNNI)


def test_those_who_hold_no_trial_heed_an_earlier_one(desktop):
    with without_a_trial():
        assert desktop(0.8) is AVX2
    desktop(0.8)
    with without_a_trial():
        assert desktop(1.2) is AVX_VNNI


def test_a_verdict_that_cannot_be_kept_is_not_reached(desktop, tmp_path, caplog):
    (tmp_path / "kernels").touch()
    assert desktop() is AVX2
    assert "avx-vnni could not be tried: cannot write the cache" in caplog.text


def test_a_set_that_fails_its_self_check_gives_way_until_it_passes(desktop, monkeypatch, caplog):
    def fail(isa, int8_kv):
        raise ConfigError("it is off by 3; try --instruction-set portable")

    with monkeypatch.context() as patch:
        patch.setattr(set_trial, "main_code", fail)
        assert desktop() is AVX2
    assert caplog.messages == ["Using avx2, as avx-vnni could not be tried: it is off by 3"]
    assert desktop(0.5) is AVX_VNNI


def test_a_real_race_runs_each_sets_own_kernel(monkeypatch):
    """Who wins is up to the clock, so only the running is checked."""
    newest, raced = replace(choose(None), on_trial=True), []
    load = set_trial.load_trial_library
    monkeypatch.setattr(set_trial, "load_trial_library", lambda isa: raced.append(isa) or load(isa))
    monkeypatch.setattr(set_trial, "_ROUNDS", 1)
    set_trial._wins(newest, PORTABLE)
    assert raced == [newest, PORTABLE]
