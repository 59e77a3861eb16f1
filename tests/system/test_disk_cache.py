import os
import shutil
from unittest import mock

import pytest

from outrider import LLM, SamplingParams
from outrider.speculation.drafters.lookup.kernels.library import load_library
from outrider.system.disk_cache import cached
from tests.support.checkpoints import write_folder

PAYLOAD = bytes(range(256)) * 40_000


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("OUTRIDER_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def fetch(stamp="one"):
    """Whether the payload had to be produced."""
    produced = []
    pieces = [PAYLOAD[:1000], PAYLOAD[1000:]]
    assert cached("kind/entry", stamp, lambda: produced.append(1) or pieces) == PAYLOAD
    return bool(produced)


def test_an_entry_is_reused_until_its_stamp_changes():
    assert [fetch(), fetch(), fetch("two"), fetch("two")] == [True, False, True, False]


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[:5],
        lambda data: data[:-1],
        lambda data: data + b"\0",
        lambda data: data[:9999] + b"x" + data[10000:],
    ],
)
def test_a_damaged_entry_is_rebuilt(folder, damage):
    fetch()
    (folder / "kind/entry").write_bytes(damage((folder / "kind/entry").read_bytes()))
    assert [fetch(), fetch()] == [True, False]


def test_without_a_writable_folder_the_entry_lives_in_memory(folder, caplog):
    folder.write_text("a file where the folder should be")
    assert [fetch(), fetch()] == [True, True]
    assert "stays in memory" in caplog.text


def test_unfinished_files_do_not_pile_up(folder):
    def failing():
        yield PAYLOAD
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        cached("kind/entry", "one", failing)
    (folder / "kind/tmp0killed0.partial").touch()
    os.utime(folder / "kind/tmp0killed0.partial", (0, 0))
    fetch()
    assert [path.name for path in (folder / "kind").iterdir()] == ["entry"]


def test_changed_weights_are_packed_again(tmp_path, folder):
    def logprob():
        os.utime(tmp_path / "model/model.safetensors", (1, 1))  # as in a reproducible image
        with LLM(tmp_path / "model") as llm:
            return llm.generate([5], SamplingParams(max_tokens=1, seed=0, logprobs=0)).logprobs

    write_folder(tmp_path / "model")
    before = logprob()
    write_folder(tmp_path / "model", initializer_range=0.2)
    after = logprob()
    shutil.rmtree(folder / "weights")
    assert before != after == logprob()


def test_what_the_compiler_child_prints_is_not_taken_for_code(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("print('hello', end='')")
    monkeypatch.syspath_prepend(tmp_path)
    assert load_library.__wrapped__().addresses["answer_all"]  # the quickest to compile


def test_a_failure_to_produce_is_not_blamed_on_the_cache(caplog):
    produce = mock.Mock(side_effect=RuntimeError("out of memory"))
    with pytest.raises(RuntimeError, match="out of memory"):
        cached("a.bin", "stamp", produce)
    assert (produce.call_count, caplog.text) == (1, "")
