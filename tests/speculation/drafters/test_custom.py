"""Users' own drafters: the adapter, the loader, the conformance check and whole replies."""

import itertools
import math
import sys
import threading
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import torch

from outrider import LLM, ConfigError, EngineError, PlannerControls, SamplingParams, check_drafter
from outrider.speculation.drafters.custom import guard
from outrider.speculation.drafters.custom.drafter import CustomDrafter
from outrider.speculation.drafters.custom.failures import DrafterError
from outrider.speculation.drafters.custom.loader import load_drafter
from outrider.speculation.drafters.custom.token_view import TokenView
from outrider.speculation.drafters.interface import DraftQuery
from outrider.text.tokenizer_files.folder_tokenizer import load_folder_tokenizer
from tests.support.running import bare_sequence, essence, run_cli, wait_until

EXAMPLE = f"{Path(__file__).parents[3] / 'examples' / 'ngram_drafter.py'}:NgramDrafter"
VOCAB_SIZE = 290


class Made:
    """A drafter with the methods and attributes given."""

    def __init__(self, propose=lambda request: [5], **others):
        vars(self).update(others, propose=propose)


class UnprintableError(Exception):
    def __str__(self):
        raise SystemExit


def raising(error):
    def method(_):
        raise error

    return method


def query(request_id=0, limit=3, guesses=()):
    sequence = bare_sequence([7, 8], [9], id=request_id, drafter_salt="a")
    return DraftQuery(sequence, guesses, limit)


@pytest.fixture(autouse=True)
def own_import_path(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))


@pytest.fixture
def adapt(target):
    tokenizer = load_folder_tokenizer(target)
    return lambda drafter: closing(CustomDrafter(drafter, tokenizer, VOCAB_SIZE))


@pytest.fixture
def gate(monkeypatch):
    """Waiting for it is a stall, until the test opens it or ends."""
    monkeypatch.setattr(guard, "LONGEST_STEP_SECONDS", 0.05)
    event = threading.Event()
    yield event
    event.set()


@pytest.mark.parametrize(
    ("answer", "tokens"),
    [
        (None, []),
        ((), []),
        (np.array([]), []),
        ((4, 5), [4, 5]),
        ([0, np.uint16(VOCAB_SIZE - 1), torch.tensor(6)], [0, VOCAB_SIZE - 1, 6]),
        (np.arange(9), [0, 1, 2]),
        (torch.arange(9), [0, 1, 2]),
        (range(10**15), [0, 1, 2]),
        ([(4, 1), [np.int64(5), np.float32(0)], 6, "beyond the limit"], [4, 5, 6]),
    ],
)
def test_answers_become_plain_tokens_within_the_limit(adapt, answer, tokens):
    with adapt(Made(lambda request: answer)) as drafter:
        [draft] = drafter.propose([query()])
    assert draft.tokens == tokens
    assert all(type(token) is int for token in draft.tokens)
    assert np.isfinite(draft.signals).all()
    assert [len(signals) for signals in draft.signals] == [len(drafter.prior)] * len(tokens)


def test_confidence_is_believed_at_first(adapt):
    with adapt(Made(lambda request: [(4, 0.9), (5, 0.2), 6])) as drafter:
        [draft] = drafter.propose([query()])
    assert 1 / (1 + np.exp(-np.dot(draft.signals, drafter.prior))) == pytest.approx([0.9, 0.2, 0.5])


@pytest.mark.parametrize(
    ("propose", "message"),
    [
        (lambda _: 5, r"5 \(int\) in place of a list"),
        (lambda _: "river", r"\(str\) in place of a list"),
        (lambda _: b"river", r"\(bytes\) in place of a list"),
        (lambda _: {4, 5}, r"\(set\) in place of a list"),
        (lambda _: (n for n in itertools.count()), r"\(generator\) in place of a list"),
        (lambda _: np.zeros((1, 3), int), "flat array"),
        (lambda _: [np.arange(3)], "in place of a token id"),
        (lambda _: [True], r"\(bool\) in place of a token id"),
        (lambda _: [np.True_], "in place of a token id"),
        (lambda _: np.ones(2), r"\(float\) in place of a token id"),
        (lambda _: [4, -1], "-1 .* from 0 to 289"),
        (lambda _: [VOCAB_SIZE], "290 .* from 0 to 289"),
        (lambda _: [(4, math.nan)], "nan .* a confidence"),
        (lambda _: [(4, -0.7)], "-0.7 .* a confidence"),
        (lambda _: [(4, "high")], "'high' .* a confidence"),
        (lambda request: request.tokens.append(4), "propose raised AttributeError"),
        (raising(SystemExit(3)), "propose raised SystemExit: 3"),
        (raising(KeyboardInterrupt()), "propose raised KeyboardInterrupt"),
        (raising(StopIteration()), "propose raised StopIteration"),
        (raising(UnprintableError()), "propose raised UnprintableError"),
        (raising(ValueError("a\n\x1bb" * 999)), r"^propose raised ValueError: a ba b.{,200}$"),
    ],
)
def test_a_failure_names_its_cause_and_does_not_last(adapt, propose, message):
    users = Made(propose)
    with adapt(users) as drafter:
        with pytest.raises(DrafterError, match=message):
            drafter.propose([query()])
        users.propose = lambda request: [5]
        assert drafter.propose([query()])[0].tokens == [5]


def test_the_calls_that_a_drafter_gets(adapt):
    calls, threads = [], set()

    def record(argument):
        calls.append(argument)
        threads.add(threading.current_thread())

    with adapt(Made(record, setup=record, release=record)) as drafter:
        first, second = query(1, limit=5), query(2)
        assert (drafter.estimated_rows(first), drafter.estimated_rows(query(guesses=[4]))) == (1, 0)
        drafter.propose([first, second])
        first.sequence.tokens.append(10)
        for sequence in (second.sequence, second.sequence, query(3).sequence):
            drafter.release(sequence)
    [thread] = threads
    wait_until(lambda: not thread.is_alive())
    vocabulary, request, _, *released = calls
    assert released == [2, 1]
    assert (request.id, request.prompt_length, request.limit, request.cache_salt) == (1, 2, 5, "a")
    assert request.tokens == [7, 8, 9]
    assert vocabulary.size == VOCAB_SIZE
    assert vocabulary.decode(vocabulary.encode("the café<|im_end|>")) == "the café<|im_end|>"


def test_the_view_reads_like_the_list_that_it_was_made_from():
    tokens = [4, 5, 6, 7]
    view, copy = TokenView(tokens), list(tokens)
    tokens += [8, 9]
    ends = [None, *range(-6, 7)]
    for start, stop, step in itertools.product(ends, ends, (None, 2, -1, -3)):
        assert view[start:stop:step] == copy[start:stop:step]
    assert (view[-1], len(view), list(view), np.array(view).tolist()) == (7, 4, copy, copy)
    with pytest.raises(IndexError):
        view[4]


def test_a_stalled_drafter_is_not_asked_again_until_it_returns(adapt, gate, monkeypatch):
    asked, released = [], []

    def propose(request):
        asked.append(request.id)
        gate.wait()
        return [request.id]

    with adapt(Made(propose, release=released.append)) as drafter:
        with pytest.raises(DrafterError, match=r"stalled: no answer within 0\.05 s"):
            drafter.propose([query(1), query(2)])
        wait_until(lambda: asked)
        for request_id in (1, 2):
            drafter.release(query(request_id).sequence)
        with pytest.raises(DrafterError, match="still stalled"):
            drafter.propose([query(3)])
        monkeypatch.undo()
        gate.set()
        wait_until(lambda: released)
        assert drafter.propose([query(4)])[0].tokens == [4]
        assert (asked, released) == ([1, 4], [1])


def test_a_stalled_release_holds_up_neither_the_engine_nor_closing(adapt, monkeypatch):
    gate = threading.Event()
    with adapt(Made(release=lambda request_id: gate.wait())) as drafter:
        drafter.propose([query()])
        drafter.release(query().sequence)
        monkeypatch.setattr(guard, "LONGEST_STEP_SECONDS", 0.05)
        with pytest.raises(DrafterError, match="stalled"):
            drafter.propose([query(1)])
    gate.set()


def test_the_first_call_and_unread_tokens_earn_more_time(adapt, monkeypatch):
    allowed, wait = [], guard.wait
    with adapt(Made()) as drafter:
        monkeypatch.setattr(
            guard, "wait", lambda tasks, seconds: allowed.append(seconds) or wait(tasks)
        )
        growing = query()
        for growth in (0, 0, 1000, 1, 100_000):
            growing.sequence.tokens += [4] * growth
            drafter.propose([growing])
    assert allowed == pytest.approx([5, 1, 3, 1.002, 5])


def test_a_failed_release_is_reported_by_the_next_call(adapt):
    error = KeyError("gone")
    with adapt(Made(release=raising(error))) as drafter:
        drafter.propose([query()])
        drafter.release(query().sequence)
        with pytest.raises(DrafterError, match="release raised KeyError") as caught:
            drafter.propose([query(1)])
    assert caught.value.__cause__ is error


def test_a_failed_setup_refuses_the_load(adapt, gate, monkeypatch):
    with pytest.raises(ConfigError, match="Made cannot start: setup raised OSError: no table"):
        adapt(Made(setup=raising(OSError("no table"))))
    monkeypatch.setattr(guard, "SETUP_SECONDS", 0.05)
    with pytest.raises(ConfigError, match="Made cannot start: it stalled"):
        adapt(Made(setup=lambda vocabulary: gate.wait()))


@pytest.mark.parametrize(
    ("name", "shown"),
    [(None, "Made"), ("\n", "Made"), ("é\n\x1b\ud800b", "é b"), ("x" * 999, "x" * 57 + "...")],
    ids=["none", "blank", "unprintable", "long"],
)
def test_names_are_short_and_printable(adapt, name, shown):
    with adapt(Made(name=name)) as drafter:
        assert drafter.name == shown


MODULE = """
from __future__ import annotations
from dataclasses import dataclass
from riders_neighbour import TOKEN

@dataclass
class Guesser:
    token: int = TOKEN
    def propose(self, request): return [self.token]
    @classmethod
    def create(cls): return cls()

class Needy(Guesser):
    def __init__(self, table): pass

class Async:
    async def propose(self, request): pass

def factory(): return Guesser()
def forgetful(): Guesser()
instance = Guesser()
"""


@pytest.fixture
def project(tmp_path, monkeypatch):
    for folder in (tmp_path, tmp_path / "inner"):
        folder.mkdir(exist_ok=True)
        (folder / "riders.py").write_text(MODULE)
    (tmp_path / "riders_neighbour.py").write_text("TOKEN = 5")
    (tmp_path / "broken.py").write_text("def (")
    (tmp_path / "quitter.py").write_text("raise SystemExit('one\\ntwo')")
    monkeypatch.chdir(tmp_path)
    yield tmp_path
    for module in ("riders", "riders_neighbour"):
        sys.modules.pop(module, None)


@pytest.mark.parametrize("source", ["riders", "inner/riders.py"])
@pytest.mark.parametrize("name", ["Guesser", "Guesser.create", "factory", "instance"])
def test_a_spec_names_a_class_a_factory_or_an_instance(project, source, name):
    assert load_drafter(f"{source}:{name}").propose(None) == [5]


def test_a_file_can_import_its_neighbours(project):
    (project / "riders_neighbour.py").rename(project / "inner" / "riders_neighbour.py")
    assert load_drafter("inner/riders.py:Guesser").propose(None) == [5]


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("riders", "write it as module:Class"),
        ("nowhere:Guesser", "No module named 'nowhere'"),
        ("nowhere.py:Guesser", "no such file"),
        ("broken:Guesser", "importing it raised SyntaxError"),
        ("quitter.py:Guesser", "SystemExit: one two"),
        ("riders:Gueser", r"riders\.py has no Gueser"),
        ("riders:Needy", "without arguments raised TypeError.*'table'"),
        ("riders:forgetful", "NoneType has no method propose"),
        ("riders:Async", "propose must not be async"),
        (7, "int has no method propose"),
    ],
)
def test_a_bad_spec_is_refused_in_one_line(project, spec, message):
    with pytest.raises(ConfigError, match=f"^cannot load the drafter .*{message}.*$"):
        load_drafter(spec)


class Summing:
    """Guesses from a running sum of each request's tokens, so any stale state shows."""

    def __init__(self):
        self.states = {}

    def key(self, request):
        return request.id

    def unread(self, request, read):
        return request.tokens[read:]

    def propose(self, request):
        read, total = self.states.get(self.key(request), (0, 0))
        total += sum(self.unread(request, read))
        self.states[self.key(request)] = len(request.tokens), total
        return [total % 256] * request.limit

    def release(self, request_id):
        del self.states[request_id]


class ReadsOneToken(Summing):
    def unread(self, request, read):
        return request.tokens[-1:] if read else request.tokens


class TrustsItsGuess(Summing):
    def propose(self, request):
        guesses = super().propose(request)
        read, total = self.states[request.id]
        self.states[request.id] = read + 1, total + guesses[0]
        return guesses


class ExpectsGrowth(Summing):
    def unread(self, request, read):
        return [request.tokens[read], *request.tokens[read + 1 :]]


class SharesState(Summing):
    def key(self, request):
        return None

    def release(self, request_id):
        self.states.clear()


class NeverForgives(Summing):
    def release(self, request_id):
        self.states[request_id] = None


def test_sound_drafters_conform_and_are_left_holding_nothing():
    check_drafter(EXAMPLE)
    check_drafter(drafter := Summing(), texts=["a"])
    assert not drafter.states


@pytest.mark.parametrize(
    ("drafter", "message"),
    [
        (TrustsItsGuess, "whatever was guessed.* for a new request with the same tokens"),
        (ReadsOneToken, "grow by several tokens"),
        (ExpectsGrowth, "asked about twice.*IndexError"),
        (Made(lambda request: [range(16)[request.limit]]), "the limit may change"),
        (Made(lambda request: [request.tokens[-2]]), "a single token"),
        (SharesState, "interleaved"),
        (NeverForgives, "asked about again.*TypeError"),
        (Made(release=raising(KeyError())), "release raised KeyError"),
        (Made(lambda request: [256]), "from 0 to 255"),
        (Made(lambda request: None), "never guessed"),
    ],
)
def test_the_check_names_the_broken_rule(drafter, message):
    with pytest.raises(ConfigError, match=message):
        check_drafter(drafter)


def test_the_check_can_allow_chance_and_a_models_own_ids():
    tokens = itertools.count(40_000)
    check_drafter(Made(lambda request: [next(tokens)]), vocab_size=49_152, repeatable=False)


PROMPTS = ["the rider rides ahead of the herd and the rider rides", "when the water"]
PARAMS = SamplingParams(max_tokens=40, temperature=0.8, seed=1, logprobs=2, ignore_eos=True)
# The tiny model is too quick for any drafter to pay, so the planner is told that steps are slow.
SLOW_STEPS = PlannerControls(step_costs="1:5000,32:6000")
ALONE = {"speculation": "fixed", "lookup": False, "controls": SLOW_STEPS}


@pytest.fixture(scope="module")
def plain(target):
    with LLM(target, speculation="off") as llm:
        return llm.generate(PROMPTS, PARAMS)


def replies_with(drafter, target, plain, **settings):
    with LLM(target, drafters=[drafter], **settings) as llm:
        replies = llm.generate(PROMPTS, PARAMS)
    assert list(map(essence, replies)) == list(map(essence, plain))
    return [reply.stats.speculation for reply in replies]


@pytest.mark.parametrize("speculation", ["fixed", "auto"])
def test_a_good_drafter_saves_steps_and_changes_nothing(target, plain, speculation):
    replies = {reply.stats.prompt_tokens: reply.token_ids for reply in plain}
    threads = set()

    def propose(request):
        threads.add(threading.current_thread())
        return replies[request.prompt_length][len(request.tokens) - request.prompt_length :]

    settings = ALONE | {"speculation": speculation, "strict_drafters": True}
    for stats in replies_with(Made(propose, name="seer"), target, plain, **settings):
        assert stats.by_drafter["seer"].accepted == stats.by_drafter["seer"].drafted > 20
        assert stats.tokens_per_step > 3
    [thread] = threads
    wait_until(lambda: not thread.is_alive())


@pytest.mark.parametrize("speculation", ["fixed", "auto"])
@pytest.mark.parametrize("fault", ["raises", "stalls", "nonsense"])
def test_a_broken_drafter_is_benched_and_changes_nothing(target, plain, gate, fault, speculation):
    faults = {"raises": sys.exit, "stalls": lambda _: gate.wait(), "nonsense": lambda _: [10**6]}
    settings = ALONE | {"speculation": speculation}
    all_stats = replies_with(Made(faults[fault]), target, plain, **settings)
    assert any("drafter_failed" in stats.stood_down for stats in all_stats)
    assert all(stats.tokens_per_step == 1 for stats in all_stats)


def test_strict_mode_fails_the_request_and_keeps_the_engine(target, plain):
    error = ZeroDivisionError("my own bug")
    drafter = Made(raising(error))
    with LLM(target, drafters=[drafter], strict_drafters=True, **ALONE) as llm:
        with pytest.raises(EngineError, match="ZeroDivisionError: my own bug") as caught:
            llm.generate(PROMPTS[0], PARAMS)
        assert caught.value.__cause__.__cause__ is error
        drafter.propose = lambda request: [5]
        assert essence(llm.generate(PROMPTS[0], PARAMS)) == essence(plain[0])


def test_the_command_line_loads_the_example(target):
    command = ["generate", target, PROMPTS[0], "--max-tokens", 40]
    result = run_cli(*command, "--drafter", EXAMPLE, "--strict-drafters")
    assert result.returncode == 0, result.stderr
    assert "ngram" in result.stderr.replace(EXAMPLE, "")
    assert result.stdout == run_cli(*command, "--speculation", "off").stdout


def test_the_command_line_reports_a_strict_failure_and_a_bad_spec(target, project):
    (project / "buggy.py").write_text("class Buggy:\n    def propose(self, request): 1 / 0")
    for spec, message in (("buggy:Buggy", "ZeroDivisionError"), ("buggy:Bugy", "has no Bugy")):
        flags = ["--drafter", spec, "--strict-drafters", "--speculation", "fixed", "--no-lookup"]
        result = run_cli("generate", target, PROMPTS[0], *flags)
        assert result.returncode != 0
        assert message in result.stderr.splitlines()[-1]
