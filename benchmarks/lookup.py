"""What lookup costs a step, against a Numba KMP scan: `python benchmarks/lookup.py`.

The text is Python's standard library, as code and its documentation's prose, split into words.
Every contender sees the same requests, each a token longer at every step, on one thread.
It needs `pip install numba`.
"""

import argparse
import re
import statistics
import sysconfig
import time
from array import array
from collections.abc import Callable, Iterator
from pathlib import Path
from types import SimpleNamespace

import numba
import numpy as np
from numpy.typing import NDArray

from outrider.speculation.drafters.interface import DraftQuery
from outrider.speculation.drafters.lookup import LookupDrafter
from outrider.speculation.drafters.lookup.matcher import IndexedText, Matcher, pack_query

DRAFT_TOKENS = 5
SHORTEST_NGRAM, LONGEST_NGRAM = 2, 5
# With the warm-up, fewer than a text's spare slots: growth is reported as indexing.
STEPS = 32
# More than a last-level cache holds, as a model's weights are.
SWEPT_BYTES = 256 << 20

Tokens = NDArray[np.int32]
# Prepares a step, given the length of the histories, and returns the part to be timed.
Contender = Callable[[int], Callable[[], object]]


@numba.njit
def kmp_scan(histories, length, drafts, counts):
    """Find each history's longest repeated end, as a prefix of the history read backwards."""
    border = np.zeros(LONGEST_NGRAM, np.int32)
    for request in range(len(histories)):
        backwards = histories[request, :length][::-1]
        longest = found_at = matched = 0
        index = 1
        while index < length:
            if backwards[matched] == backwards[index]:
                matched += 1
                if matched >= longest:
                    longest, found_at = matched, index
                if index < LONGEST_NGRAM:
                    border[index] = matched
                if matched == LONGEST_NGRAM:
                    matched = border[matched - 1]
                index += 1
            elif matched:
                matched = border[matched - 1]
            else:
                if index < LONGEST_NGRAM:
                    border[index] = 0
                index += 1
        start = length - 1 - found_at + longest
        counts[request] = min(DRAFT_TOKENS, length - start) if longest >= SHORTEST_NGRAM else 0
        for offset in range(counts[request]):
            drafts[request, offset] = histories[request, start + offset]


def kmp(histories: Tokens, length: int) -> Contender:
    drafts = np.zeros((len(histories), DRAFT_TOKENS), np.int32)
    counts = np.zeros(len(histories), np.int32)
    return lambda length: lambda: kmp_scan(histories, length, drafts, counts)


def matcher(histories: Tokens, length: int) -> Contender:
    """The native call that `propose` makes: appending, indexing, searching and voting."""
    native, nothing = Matcher(), IndexedText()
    texts = [IndexedText(history[:length]) for history in histories]
    queries = queries_for(histories[:, :0])

    def prepare(length: int) -> Callable[[], object]:
        words = array("q")
        for query, text, history in zip(queries, texts, histories, strict=True):
            new = history[text.length : length].tolist()
            words.extend(pack_query(query, text, new, text, nothing, nothing))
        return lambda: native.match(words, len(queries), len(queries) * DRAFT_TOKENS)

    return prepare


def propose(histories: Tokens, length: int) -> Contender:
    drafter = LookupDrafter([], lambda text: [], reply_memory=False)
    queries = queries_for(histories[:, :length])

    def prepare(length: int) -> Callable[[], object]:
        for query, history in zip(queries, histories, strict=True):
            query.sequence.tokens += history[len(query.sequence.tokens) : length].tolist()
        return lambda: drafter.propose(queries)

    return prepare


def queries_for(prompts: Tokens) -> list[DraftQuery]:
    sequences = (
        SimpleNamespace(id=number, tokens=tokens, prompt_length=len(tokens), drafter_salt=None)
        for number, tokens in enumerate(prompts.tolist())
    )
    return [DraftQuery(sequence, (), DRAFT_TOKENS) for sequence in sequences]


def library_tokens(count: int) -> Tokens:
    def words() -> Iterator[str]:
        folder = Path(sysconfig.get_path("stdlib"))
        for path in [*folder.glob("pydoc_data/topics.py"), *sorted(folder.glob("*.py"))]:
            yield from re.findall(r" ?[A-Za-z]+|\s+|.", path.read_text(errors="replace"))

    ids: dict[str, int] = {}
    tokens = np.array([ids.setdefault(word, len(ids)) for word in words()], np.int32)
    return np.resize(tokens, count)


def microseconds_a_step(
    histories: Tokens, rounds: int, between_steps: Callable[[], object] = lambda: None
) -> dict[str, list[float]]:
    """Each round's mean, for each contender. They take turns, a round at a time."""
    length = histories.shape[1] - STEPS - 2
    means: dict[str, list[float]] = {}
    for _ in range(rounds):
        for make in (kmp, matcher, propose):
            contender, seconds = make(histories, length), []
            for step in range(STEPS + 2):
                run = contender(length + step)
                between_steps()
                started = time.perf_counter()
                run()
                seconds.append(time.perf_counter() - started)
            means.setdefault(make.__name__, []).append(1e6 * statistics.mean(seconds[2:]))
    return means


def spread(values: list[float]) -> str:
    return f"{statistics.median(values):,.1f} ({min(values):,.1f} to {max(values):,.1f})"


def ratios(above: list[float], below: list[float]) -> str:
    return spread([a / b for a, b in zip(above, below, strict=True)])


def report(title: str, means: dict[str, list[float]]) -> None:
    print(f"\n{title}: microseconds a step")
    for name, values in means.items():
        gain = "" if name == "kmp" else f"KMP takes {ratios(means['kmp'], values)} times as long"
        print(f"  {name:8} {spread(values):34} {gain}")


def main(rounds: int) -> None:
    tokens = library_tokens(256 * (4096 + STEPS + 2))
    # Two tokens in random order fill every bucket, and give every vote the most voters.
    coin_tosses = np.random.default_rng(0).integers(2, size=len(tokens), dtype=np.int32)
    print(f"Median and range of {rounds} rounds; drafts of up to {DRAFT_TOKENS} tokens.")
    for kind, stream in (("Real text", tokens), ("Two tokens", coin_tosses)):
        batch = stream.reshape(256, -1)
        report(f"{kind}, 256 requests of 4,096 tokens", microseconds_a_step(batch, rounds))
        long = stream[: 16 * 64_000].reshape(16, -1)
        # The same ends of the same texts, so that only the length of the history differs.
        short_means = microseconds_a_step(np.ascontiguousarray(long[:, -1000:]), rounds)
        long_means = microseconds_a_step(long, rounds)
        report(f"{kind}, 16 requests of 1,000 tokens", short_means)
        report(f"{kind}, 16 requests of 64,000 tokens", long_means)
        for name in long_means:
            print(f"  {name:8} {ratios(long_means[name], short_means[name])} times that at 1,000")

    weights = np.ones(SWEPT_BYTES // 8)
    one = tokens[None, -(4096 + STEPS + 2) :]
    report("One request, caches swept", microseconds_a_step(one, rounds, weights.max))

    nanoseconds = []
    for _ in range(rounds):
        prompt, started = tokens[:64_000].tolist(), time.perf_counter()
        IndexedText(prompt)
        nanoseconds.append(1e9 * (time.perf_counter() - started) / len(prompt))
    print(f"\nIndexing a prompt of 64,000 tokens: {spread(nanoseconds)} nanoseconds a token")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    main(parser.parse_args().rounds)
