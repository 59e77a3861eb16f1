import json
import random
import re
from collections import Counter

import numpy as np
import pytest

from outrider.speculation.drafters.interface import DraftQuery
from outrider.speculation.drafters.lookup import (
    BYTES_PER_TOKEN,
    LookupDrafter,
    PredictionDrafter,
    reply_memory,
)
from outrider.speculation.drafters.lookup.kernels.layout import LONGEST_MATCH
from outrider.speculation.drafters.lookup.kernels.library import load_library
from outrider.speculation.drafters.lookup.matcher import BYTES_PER_SLOT, SPARE_SLOTS
from tests.replay.record import HELD_OUT, TRACES
from tests.support.running import bare_sequence

SOURCE = list(range(100, 200))


def lookup(remembers=True):
    return LookupDrafter([], None, reply_memory=remembers)


def draft(drafter, sequence, guesses=(), limit=4):
    [answer] = drafter.propose([DraftQuery(sequence, guesses, limit)])
    assert len(answer.signals) == len(answer.tokens) <= limit
    return answer


def write(drafter, sequence, reply):
    """Commit a token at a time, as with every draft rejected, and return the last draft."""
    for token in reply:
        draft(drafter, sequence)
        sequence.tokens.append(token)
    return draft(drafter, sequence).tokens


def replay(drafter, sequence, reply):
    """Decode speculatively. Returns the steps, and each checked guess's signals and outcome."""
    steps, outcomes, text = 0, [], [*sequence.tokens, *reply]
    while len(sequence.tokens) < len(text):
        answer, steps = draft(drafter, sequence, limit=15), steps + 1
        for token, signals, truth in zip(
            answer.tokens, answer.signals, text[len(sequence.tokens) :], strict=False
        ):
            outcomes.append((signals, token == truth))
            if token != truth:
                break
            sequence.tokens.append(token)
        sequence.tokens += text[len(sequence.tokens) :][:1]
    return steps, outcomes


def finish(drafter, reply, **fields):
    drafter.release(bare_sequence([1], reply, **{"finish_reason": "stop"} | fields))


def brute_force(tokens, limit):
    def matched(position):
        length = 0
        while length < position and tokens[position - 1 - length] == tokens[-1 - length]:
            length += 1
        return min(length, LONGEST_MATCH)

    longest = max(map(matched, range(len(tokens))))
    voters = [p for p in reversed(range(len(tokens))) if longest and matched(p) == longest]
    text = list(tokens)
    for offset in range(min(limit, 4 * longest)):
        [(winner, _)] = Counter(text[p + offset] for p in voters).most_common(1)
        voters = [p for p in voters if text[p + offset] == winner]
        text.append(winner)
    return text[len(tokens) :]


def test_a_batch_agrees_with_brute_force():
    """No context here occurs more often than a bucket can hold."""
    choices, drafter, queries = random.Random(0), lookup(), []
    for _ in range(500):
        tokens = [choices.randrange(30) for _ in range(choices.randrange(1, 40))]
        for _ in range(choices.randrange(4)):
            start = choices.randrange(len(tokens))
            tokens += tokens[start : start + choices.randrange(1, 45)]
        if max(Counter(tokens).values()) <= 6:
            prompt = choices.randint(1, len(tokens))
            sequence = bare_sequence(tokens[:prompt], tokens[prompt:])
            queries.append(DraftQuery(sequence, (), choices.randrange(10)))
    drafts = [answer.tokens for answer in drafter.propose(queries)]
    assert drafts == [brute_force(query.sequence.tokens, query.limit) for query in queries]
    assert sum(map(bool, drafts)) > 200


@pytest.mark.parametrize(
    ("tokens", "expected"),
    [
        pytest.param([1, 2, 3], [], id="nothing repeats"),
        pytest.param([1, 2, 5, 9, 2, 6, 9, 2, 6, 1, 2], [5, 9], id="length beats votes"),
        pytest.param([1, 5, 7, 1, 5, 8, 1, 6, 9, 1], [5, 8], id="votes beat recency"),
        pytest.param([1, 5, 7, 1, 6, 9, 1], [6, 9], id="the newest wins a tie"),
        pytest.param([9, 1, 2, 1], [2, 1, 2, 1], id="a loop goes on"),
        pytest.param([7] * 5000, [7] * 12, id="one token for ever"),
    ],
)
def test_what_is_drafted(tokens, expected):
    assert draft(lookup(), bare_sequence(tokens), limit=len(expected) or 4).tokens == expected


@pytest.mark.parametrize("seed", range(10))
def test_guesses_are_continued_and_leave_no_trace(seed):
    choices, asked, undisturbed = random.Random(seed), lookup(), lookup()
    sequence = bare_sequence(SOURCE)
    assert draft(asked, sequence, [7, 120, 121]).tokens == [122, 123, 124, 125]
    # Guesses may make an index grow sooner, which changes what shares a bucket. So none grows.
    while len(sequence.tokens) < len(SOURCE) + SPARE_SLOTS - 16:
        expected = draft(undisturbed, sequence)
        assert draft(asked, sequence) == expected
        draft(asked, sequence, expected.tokens[:2] + choices.sample(SOURCE, choices.randrange(3)))
        sequence.tokens += expected.tokens[: choices.randrange(5)] + choices.sample(SOURCE, 1)


def test_the_history_is_never_read_again():
    class Counting(list):
        read = 0

        def __getitem__(self, span):
            part = super().__getitem__(span)
            self.read += len(part)
            return part

    drafter, sequence = lookup(), bare_sequence(range(5000))
    sequence.tokens = Counting(sequence.tokens)
    assert write(drafter, sequence, range(1000)) == [1000, 1001, 1002, 1003]
    assert sequence.tokens.read == 6000


# Later copies of each pair of the source's tokens, which outvote it and lead astray.
DECOYS = [token for _ in range(2) for first in SOURCE for token in (first, first + 1, 0)]
EDITS = {
    "one token replaced": ([*SOURCE[:20], 7], 121),
    "a span replaced": ([*SOURCE[:20], 7, 8, 9, 125], 126),
    "a span inserted": ([*SOURCE[:20], 7, 8, 9, 120], 121),
    "a span deleted": ([*SOURCE[:20], 128], 129),
    "one edit after another": ([*SOURCE[:20], 7, 121, 122, 123, 8, 9, 126], 127),
}


@pytest.mark.parametrize(("reply", "resumes_at"), EDITS.values(), ids=EDITS)
def test_a_copy_resumes_straight_after_an_edit(reply, resumes_at):
    expected = list(range(resumes_at, resumes_at + 4))
    assert brute_force(SOURCE + DECOYS + reply, 4) != expected
    assert write(lookup(), bare_sequence(SOURCE + DECOYS), reply) == expected
    assert (
        write(PredictionDrafter(), bare_sequence([1], prediction=SOURCE + DECOYS), reply)
        == expected
    )


def test_a_copy_keeps_its_place_among_lines_that_are_alike():
    lines = [token for number in range(100, 140) for token in (*range(12), number)]
    drafter, sequence = lookup(), bare_sequence([99, *lines, 98], [99])
    steps, _ = replay(drafter, sequence, lines)
    assert steps <= len(lines) // 16 + 2


def test_a_prediction_is_drafted_from_its_start_to_its_end():
    drafter, sequence = PredictionDrafter(), bare_sequence([1, 150], prediction=SOURCE)
    assert drafter.estimated_rows(DraftQuery(sequence, (), 4))
    assert not drafter.estimated_rows(DraftQuery(bare_sequence([1]), (), 4))
    assert draft(drafter, sequence).tokens == SOURCE[:4]
    assert draft(drafter, sequence, SOURCE[:3]).tokens == SOURCE[3:7]
    assert write(drafter, sequence, [7, 8, *SOURCE[:-2]]) == SOURCE[-2:]
    drafter.release(sequence)
    assert draft(drafter, sequence).tokens == SOURCE[-2:]


def test_earlier_replies_vote_and_end_where_they_ended():
    drafter = lookup()
    for ending in ([5, 6], [5, 6], [7, 8]):
        finish(drafter, [*SOURCE, *ending])
    assert write(drafter, bare_sequence([2]), SOURCE) == [5, 6]


@pytest.mark.parametrize("stored", [None, "", "a"])
@pytest.mark.parametrize("asking", [None, "", "a"])
def test_replies_are_shared_only_under_the_same_salt(stored, asking):
    drafter = lookup()
    finish(drafter, SOURCE, drafter_salt=stored)
    found = draft(drafter, bare_sequence([2], SOURCE[:9], drafter_salt=asking)).tokens
    assert found == (SOURCE[9:13] if stored == asking else [])


@pytest.mark.parametrize(("remembers", "finish_reason"), [(False, "stop"), (True, None)])
def test_a_reply_is_not_remembered(remembers, finish_reason):
    drafter = lookup(remembers)
    finish(drafter, SOURCE, finish_reason=finish_reason)
    assert draft(drafter, bare_sequence([2], SOURCE[:9])).tokens == []


def test_the_oldest_replies_are_forgotten_even_while_one_is_being_copied(monkeypatch):
    monkeypatch.setattr(reply_memory, "MAX_TOKENS_PER_SALT", 4000)
    drafter, sequence = lookup(), bare_sequence([2])
    for start in (1000, 3000):
        finish(drafter, range(start, start + 1900))
    assert write(drafter, sequence, range(4800, 4820)) == [4820, 4821, 4822, 4823]
    finish(drafter, range(6000, 6300))
    assert write(drafter, sequence, [4820]) == [4821, 4822, 4823, 4824]
    assert write(drafter, bare_sequence([2]), range(1000, 1020)) == []


@pytest.mark.parametrize("length", [10, 50_000])
def test_the_memory_of_replies_is_bounded(length):
    memory, salts = reply_memory.ReplyMemory(), 30 if length > 10 else 7000
    for salt in map(str, range(salts)):
        memory.remember(salt, range(length))
    assert sum(t.size_in_bytes for t in memory.by_salt.values()) <= reply_memory.REPLY_MEMORY_BYTES
    assert "0" not in memory.by_salt
    assert str(salts - 1) in memory.by_salt


class Words:
    """A tokenizer for which, as for real ones, escaping changes the tokens around an escape."""

    def __init__(self, *texts):
        words = sorted({word for text in texts for word in self.split(text)})
        self.pieces, self.encoded = [word.encode() for word in words], 0
        self._ids = {word: token for token, word in enumerate(words)}

    @staticmethod
    def split(text):
        return re.findall(r" ?\w+|\s+|[^\w\s]", text)

    def encode(self, text):
        self.encoded += 1
        return [self._ids[word] for word in self.split(text)]


CODE = "".join(f'def f{n}():\n\tprint("é{n}\\\\", x{n})\n' for n in range(30))


def test_text_is_found_inside_a_json_string():
    call = json.dumps({"old": CODE}, ensure_ascii=False)
    words = Words(CODE, call)
    prompt, reply = words.encode(CODE), words.encode(call)
    words.encoded = 0
    unaware, _ = replay(lookup(), bare_sequence(prompt), reply)
    steps, _ = replay(
        LookupDrafter(words.pieces, words.encode, False), bare_sequence(prompt), reply
    )
    assert steps <= len(reply) // 16 + 12 < unaware // 2
    assert words.encoded == 1


def test_a_reply_that_does_not_quote_pays_nothing_for_it():
    text = 'A \\frac of it,\nand a "word".'
    words = Words(CODE, text)
    prompt, reply = words.encode(CODE), words.encode(text)
    words.encoded = 0
    write(LookupDrafter(words.pieces, words.encode, False), bare_sequence(prompt), reply)
    assert words.encoded == 0


def test_a_running_request_stays_within_its_stated_memory():
    drafter = LookupDrafter([b'"\\'], lambda text: [0] * 6 * len(text), reply_memory=False)
    predictor = PredictionDrafter()
    sequence = bare_sequence([0] * 20_000, id=0, prediction=[0] * 10**5, max_length=20_300)
    write(drafter, sequence, [0] * 300)
    draft(predictor, sequence)
    texts = [drafter._texts[0], drafter._quoted[0], *predictor._texts[0]]
    spare = len(texts) * (SPARE_SLOTS + 32) * BYTES_PER_SLOT
    assert sum(text.size_in_bytes for text in texts) <= BYTES_PER_TOKEN * 20_300 + spare
    drafter.release(sequence)
    predictor.release(sequence)
    assert not drafter._texts | drafter._quoted | predictor._texts


@pytest.mark.parametrize(("path", "error", "bias"), [(TRACES, 0.6, 0.03), (HELD_OUT, 0.85, 0.1)])
def test_the_prior_predicts_recorded_replies(path, error, bias):
    drafter, outcomes = lookup(), []
    for trace in map(json.loads, path.read_text().splitlines()):
        sequence = bare_sequence(trace["prompt_tokens"], finish_reason="stop")
        outcomes += replay(drafter, sequence, trace["reply_tokens"])[1]
        drafter.release(sequence)
    signals, right = map(np.array, zip(*outcomes, strict=True))
    chances = 1 / (1 + np.exp(-signals @ drafter.prior))
    assert np.mean((chances - right) ** 2) < error * right.var()
    assert abs(chances.mean() - right.mean()) < bias


def test_the_matcher_is_compiled_once_and_again_if_damaged(tmp_path, monkeypatch, capsys):
    def compiles():
        assert load_library.__wrapped__().addresses["answer_all"]
        return "Compiling" in capsys.readouterr().err

    monkeypatch.setenv("OUTRIDER_CACHE", str(tmp_path))
    monkeypatch.setattr("outrider.system.progress._SECONDS_BETWEEN_LINES", 0)
    load_library.__wrapped__()
    assert "kernels: 100%" in capsys.readouterr().err
    assert not compiles()
    [path] = tmp_path.glob("kernels/lookup-*")
    path.write_bytes(path.read_bytes()[::-1])
    assert compiles()
    monkeypatch.setenv("OUTRIDER_CACHE", str(path / "cannot be a folder"))
    assert compiles()
