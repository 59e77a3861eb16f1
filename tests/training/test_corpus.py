"""The cached text that training resumes from."""

import contextlib
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from outrider.api.errors import ConfigError
from outrider.system.disk_cache import CacheOrigin
from outrider.training.corpus import Corpus, Transcript


def transcript(number):
    rows = np.full((8, 4), number, np.float16)
    return Transcript(
        np.int32([number]), np.arange(8, dtype=np.int32), rows, rows.astype("i"), rows
    )


def opened(path, room=10**6):
    return contextlib.closing(Corpus(path, CacheOrigin("model", "model"), room))


def numbers_in(corpus):
    assert all((each.states == each.prompt[0]).all() for each in corpus)
    return [int(each.prompt[0]) for each in corpus]


def test_only_the_newest_are_kept_and_a_users_text_never_reaches_the_disk(tmp_path):
    room = 10 * transcript(0).size
    with opened(tmp_path / "text", room) as corpus:
        for number in range(40):
            corpus.add(transcript(number), private=number % 4 == 1)
        assert numbers_in(corpus) == [*range(30, 40)]
    with opened(tmp_path / "text") as corpus:
        stored = numbers_in(corpus)
    assert stored[-8:] == [30, 31, 32, 34, 35, 36, 38, 39]
    assert len(stored) < 20
    assert not any(number % 4 == 1 for number in stored)


@given(at=st.integers(0, 10**6), damage=st.binary(max_size=12), cut=st.booleans())
def test_damage_loses_only_what_follows_it(tmp_path_factory, at, damage, cut):
    with opened(path := tmp_path_factory.mktemp("corpus") / "text") as corpus:
        for number in range(4):
            corpus.add(transcript(number), private=False)
    content = path.read_bytes()
    at %= len(content)
    path.write_bytes(content[:at] + damage + (b"" if cut else content[at + len(damage) :]))
    with opened(path) as corpus:
        kept = numbers_in(corpus)
        corpus.add(transcript(9), private=False)
    assert kept == [*range(len(kept))]
    assert len(kept) >= 4 * at // len(content)
    with opened(path) as corpus:
        assert numbers_in(corpus) == [*kept, 9]


def test_a_full_disk_is_said_once_and_training_goes_on(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=10**6))
    with opened(tmp_path / "text") as corpus:
        for number in range(3):
            corpus.add(transcript(number), private=False)
        assert numbers_in(corpus) == [0, 1, 2]
    assert ["the disk is full" in line for line in caplog.messages] == [True]


def test_a_second_run_on_the_same_model_is_refused(tmp_path):
    with opened(tmp_path / "text"), pytest.raises(ConfigError, match="already training"):
        opened(tmp_path / "text")
