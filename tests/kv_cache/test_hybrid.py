"""Windows and recurrent state, against a program that knows what each slot was given."""

import random

import numpy as np
import pytest

from outrider import EngineError
from outrider.backends.model_runner import Capacity
from outrider.loading.memory import HybridFootprint
from outrider.worker.model_worker import Extension, ModelWorker

WINDOWED, RECURRENT = HybridFootprint(40, 1, 0, rows=64), HybridFootprint(3, 1, 1, rows=64)
KINDS = pytest.mark.parametrize("trail", [WINDOWED, RECURRENT], ids=["windowed", "recurrent"])


class CheckingProgram:
    """A slot holds a hash of the whole text up to it. Every read checks that it follows on."""

    def __init__(self, trail):
        self.trail, self.pages, self.windowed, self.state_checkpoints = trail, {}, {}, {}
        self.rows = self.longest_replay = 0

    def run(self, batch):
        written = [slot for segment in batch for _, slot in segment.saves]
        read = {segment.resumes.slot for segment in batch if segment.resumes}
        assert len(set(written) - read) == len(written)
        for segment in batch:
            self._run(segment)
        return np.zeros((sum(segment.outputs for segment in batch), 1))

    def _run(self, segment):
        def text_to(position):
            return self.pages[segment.pages[position // 16]][position % 16] if position >= 0 else 0

        stop = segment.start + len(segment.tokens)
        for position, token in enumerate(segment.tokens, segment.start):
            text = hash((text_to(position - 1), token))
            for pool, pages in ((self.pages, segment.pages), (self.windowed, segment.window_table)):
                pool.setdefault(pages[position // 16], {})[position % 16] = text
        first = segment.start
        if self.trail.state_checkpoint_bytes:
            first, slot = segment.resumes or (0, None)
            assert first <= segment.start
            assert self.state_checkpoints.get(slot, 0) == text_to(first - 1)
            assert all(first < position <= stop for position, _ in segment.saves)
            self.state_checkpoints |= {
                slot: text_to(position - 1) for position, slot in segment.saves
            }
        for position in range(max(first - self.trail.reach, 0), stop):
            assert self.windowed[segment.window_table[position // 16]][position % 16] == text_to(
                position
            )
        self.rows += len(segment.tokens)
        self.longest_replay = max(self.longest_replay, segment.start - first)

    def copy_page(self, source, destination):
        self.pages[destination] = dict(self.pages[source])

    def copy_window_page(self, source, destination):
        self.windowed[destination] = dict(self.windowed[source])

    def discard_pages(self, pages):
        for page in pages:
            self.pages.pop(page, None)


def worker_for(trail, sequences=8, pages=400, idle_pages=400):
    window_pages, state_checkpoints = trail.slots(sequences, 10**6)
    sizes = {
        "window_pages": window_pages,
        "state_checkpoints": state_checkpoints,
        "reach": trail.reach,
    }
    capacity = Capacity(
        rows=trail.rows, positions=10**6, pages=pages, idle_pages=idle_pages, **sizes
    )
    worker = ModelWorker(runner := CheckingProgram(trail), capacity, 1)
    worker.runner = runner
    return worker


class Text:
    def __init__(self, worker, prompt):
        self.worker, self.tokens, self.state = worker, list(prompt), worker.new_state()
        self.state.expect_return(len(prompt))

    def extension(self, rows, drafts=()):
        """As the engine does: drafts come only after the last token."""
        state = self.state
        if state.length < len(self.tokens) - 1:
            state.reuse(self.tokens, len(self.tokens) - 1)
        known = self.tokens[state.length : state.length + rows]
        drafts = list(drafts[: rows - 1]) if state.length == len(self.tokens) - 1 else []
        if state.reserve(len(self.tokens) + len(drafts)):
            return Extension(state, known + drafts, 0, len(drafts))
        return None

    def accept(self, tokens):
        if self.state.length >= len(self.tokens):
            self.tokens += tokens[: self.state.length - len(self.tokens) + 1]
            self.state.rewind(len(self.tokens) - 1)
        self.state.publish_full_pages(self.tokens, self.state.length)

    def say(self, reply):
        """Gives the rows that its prompt took."""
        before, rest = self.worker.runner.rows, len(self.tokens) + len(reply)
        for token in reply:
            length = len(self.tokens)
            while len(self.tokens) == length:
                self.worker.forward([self.extension(self.worker.capacity.rows)])
                self.accept([token])
        assert len(self.tokens) == rest
        return self.worker.runner.rows - before - (len(reply) - 1)

    def finish(self):
        self.state.publish(self.tokens, self.state.length)
        self.state.release()


def turn(worker, prompt, reply):
    rows = (text := Text(worker, prompt)).say(reply)
    text.finish()
    return rows


def words(first, count):
    return list(range(first, first + count))


@KINDS
@pytest.mark.parametrize(
    ("sequences", "pages", "idle_pages"), [(1, 40, 40), (2, 60, 0), (3, 50, 10), (8, 400, 400)]
)
def test_every_pass_finds_its_own_text_whatever_the_others_do(trail, sequences, pages, idle_pages):
    choices, worker = random.Random(pages), worker_for(trail, sequences, pages, idle_pages)
    texts, past, reused = [], [words(0, 150)], 0
    for _ in range(1500):
        if len(texts) < 5 and choices.random() < 0.15:
            opening = choices.choice([*past[-3:], *(text.tokens for text in texts)])
            cut = choices.choice([len(opening), len(opening) - 5, choices.randrange(300)])
            texts.append(Text(worker, opening[:cut][:300] + [1] * choices.choice([1, 1, 70])))
        batch, rows = {}, trail.rows
        for text in texts:
            right = [int(choices.random() < 0.1) for _ in range(choices.choice([1, 3, 60]))]
            drafts = right[:-1] + [2] * choices.randrange(4)
            length, share = text.state.length, min(rows, choices.choice([1, 20, 64]))
            if share and (extension := text.extension(share, drafts)):
                batch[text], rows = (extension, right), rows - len(extension.tokens)
            reused += text.state.length - length
        worker.forward([extension for extension, _ in batch.values()])
        for text in list(texts):
            if text in batch:
                text.accept(batch[text][1])
            if choices.random() < (0.04 if text in batch else 0.2) or len(text.tokens) > 400:
                text.finish()
                past.append(text.tokens)
                if choices.random() < 0.7 or len(text.tokens) > 400:  # or else it was preempted
                    texts.remove(text)
    for text in texts:
        text.finish()
    pool = worker.pages
    assert reused > 500
    assert worker.runner.longest_replay <= 96
    assert (pool.free, pool.windowed.claimed, pool.state_checkpoints.claimed) == (pages, 0, 0)
    for page in [pool.take() for _ in range(pages)]:
        assert page not in pool.windowed
    for slots in pool.windowed, pool.state_checkpoints:
        assert [slots.take() for _ in range(slots.size)] == list(range(slots.size))


@KINDS
def test_a_long_text_holds_no_more_than_a_short_one(trail):
    text, in_use = Text(worker := worker_for(trail), words(0, 5)), []
    for _ in range(400):
        text.say([7])
        pool, pages = worker.pages, text.state.pages
        in_use.append(
            [sum(p in each for p in pages) for each in (pool.windowed, pool.state_checkpoints)]
        )
    assert max(in_use[-16:]) == max(in_use[80:96])


@KINDS
@pytest.mark.parametrize("length", [192, 195, 207])
@pytest.mark.parametrize("dropped", [0, 4, 16])
def test_a_turn_that_drops_the_reasoning_goes_on_where_it_parts(trail, length, dropped):
    worker, prompt = worker_for(trail), words(0, length)
    turn(worker, prompt, words(1000, 300))
    assert turn(worker, prompt[: length - dropped] + words(2000, 30), [1]) == 30


@KINDS
def test_a_turn_that_keeps_the_reply_goes_on_near_its_end(trail):
    worker, prompt, reply = worker_for(trail), words(0, 100), words(1000, 205)
    turn(worker, prompt, reply)
    assert turn(worker, prompt + reply[:-3] + words(2000, 30), [1]) == 30


@KINDS
@pytest.mark.parametrize("chunk", [16, 64, 256])
@pytest.mark.parametrize("length", [203, 300, 520])
def test_a_place_where_texts_have_parted_once_is_kept(trail, chunk, length):
    worker, system = worker_for(trail._replace(rows=chunk)), words(0, length)
    rows = [turn(worker, system + words(1000 * user, 150), [1, 2]) for user in (1, 2, 3, 4)]
    assert rows == [length + 150, length + 150, 150, 150]


@KINDS
def test_side_requests_leave_a_chat_in_a_small_cache(trail):
    worker, prompt = worker_for(trail, sequences=5, idle_pages=100), words(0, 300)
    turn(worker, prompt, words(1000, 50))
    for side in (2, 3, 4):
        turn(worker, words(1000 * side, 120), words(1000, 40))
    assert turn(worker, prompt + words(9000, 30), [1]) == 30


@KINDS
def test_a_pool_is_as_full_as_what_runs_out_first(trail):
    worker = worker_for(trail, sequences=2)
    assert worker.new_state().reserve(320)
    assert worker.pages.held_share == 0.5


@KINDS
def test_a_rollback_that_cannot_be_done_is_an_error(trail):
    state = (worker := worker_for(trail)).new_state()
    state.reserve(192)
    for start in range(0, 192, 64):
        worker.forward([Extension(state, words(start, 64), 0)])
    state.rewind(180)
    with pytest.raises(EngineError, match="cannot go back from 180 tokens to 100"):
        state.rewind(100)
