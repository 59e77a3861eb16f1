"""Replicas on a local Ray cluster: prefix hits, a kill in mid-stream, and rates for a projection.

    python benchmarks/replicas.py

Every replica has one thread. It exits with 1 if under 90% of later turns find their conversation
cached, or if the kill loses or changes a reply.
"""

import argparse
import json
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import count, pairwise

from child_server import ChildServer, child_server

from outrider.api.errors import OutriderError
from outrider.system.machine import processor_name

CHAT = "/v1/chat/completions"
SYSTEM = "You are the guide of a river museum. Answer briefly, and stay with the visitor's topic. "
FOLLOW_UPS = ("Go on.", "Why is that?", "Sum it up.")
STREAMS_EACH, KILLED_STREAMS, CONVERSATIONS = 8, 20, 24
_stories = count()


def together(work: Callable, items: range, at_once: int) -> list:
    with ThreadPoolExecutor(at_once) as pool:
        return list(pool.map(work, items))


def story(server: ChildServer, tokens: int, number: int) -> tuple[str | None, float]:
    """The text, unless the stream failed, and its longest pause."""
    message = {"role": "user", "content": f"Tell story number {number}."}
    body = {"messages": [message], "seed": number, "max_tokens": tokens, "ignore_eos": True}
    with server.request(CHAT, body | {"stream": True}) as reply:
        lines = [(time.perf_counter(), line) for line in reply if line.startswith(b"data: {")]
    events = [json.loads(line[6:]) for _, line in lines]
    if not events or "timings" not in events[-1]:
        return None, 0.0
    text = "".join(event["choices"][0]["delta"].get("content") or "" for event in events)
    return text, max((b - a for (a, _), (b, _) in pairwise(lines)), default=0.0)


def converse(server: ChildServer, number: int) -> list[bool]:
    """For each later turn, whether the whole prompt of the turn before came from the cache."""
    messages, usages = [{"role": "system", "content": SYSTEM * 4}], []
    for question in (f"What is in room {number}?", *FOLLOW_UPS):
        messages.append({"role": "user", "content": question})
        reply = server.answer(CHAT, {"messages": messages, "seed": number, "max_tokens": 24})
        messages.append(reply["choices"][0]["message"])
        usages.append(reply["usage"])
    return [
        later["prompt_tokens_details"]["cached_tokens"] >= earlier["prompt_tokens"]
        for earlier, later in pairwise(usages)
    ]


def prefix_hits(server: ChildServer) -> bool:
    turns = together(partial(converse, server), range(CONVERSATIONS), STREAMS_EACH)
    hits = [hit for later in turns for hit in later]
    with server.request("/metrics") as page:
        counts = [
            line.split()[-1]
            for line in page
            if line.startswith(b"vllm:request_prompt_tokens_count")
        ]
    shares = " and ".join(f"{float(each):.0f}" for each in counts)
    print(
        f"Prefix hits  {sum(hits)} of {len(hits)} later turns; the replicas served {shares} turns"
    )
    return statistics.fmean(hits) >= 0.9


def kill(server: ChildServer, tokens: int) -> bool:
    streams = partial(
        together, partial(story, server, tokens), range(KILLED_STREAMS), KILLED_STREAMS
    )
    expected, made = streams(), partial(server.metric, "vllm:generation_tokens_total")
    processes = server.process.children(recursive=True)
    victim = next(each for each in processes if "replica-0" in "".join(each.cmdline()))
    halfway = made() + KILLED_STREAMS * tokens / 2
    with ThreadPoolExecutor() as pool:
        running = pool.submit(streams)
        while made() < halfway and not running.done():
            time.sleep(0.05)
        victim.kill()
        killed = time.perf_counter()
        while server.metric("outrider_replica_up") < 2:
            time.sleep(0.5)
        replaced, replies = time.perf_counter() - killed, running.result()
    same = sum(a is not None and a == b for (a, _), (b, _) in zip(replies, expected, strict=True))
    replayed, pause = server.metric("outrider_replays_total"), max(pause for _, pause in replies)
    print(
        f"Kill         {same} of {KILLED_STREAMS} streams unchanged, {replayed:.0f} replayed; "
        f"longest pause {pause:.1f} s; replaced in {replaced:.0f} s"
    )
    return same == KILLED_STREAMS and replayed > 0


def rates(server: ChildServer, streams: int, tokens: int) -> tuple[float, float]:
    """Tokens a second, and tokens for each second of the listening process's processor time."""
    first = 1000 * (next(_stories) + 1)  # new prompts, or lookup would know the replies
    started, busy = time.perf_counter(), sum(server.process.cpu_times()[:2])
    together(partial(story, server, tokens), range(first, first + streams), streams)
    seconds, busy = time.perf_counter() - started, sum(server.process.cpu_times()[:2]) - busy
    return streams * tokens / seconds, streams * tokens / max(busy, 0.01)


def median_rates(
    name: str, server: ChildServer, replicas: int, tokens: int, rounds: int
) -> list[float]:
    measure = partial(rates, server, STREAMS_EACH * max(replicas, 1))
    measure(4)
    columns = list(zip(*(measure(tokens) for _ in range(rounds)), strict=True))
    total, ingress = (f"{statistics.median(c):.0f} ({min(c):.0f} to {max(c):.0f})" for c in columns)
    print(f"{name:<12} {total} tokens/s" + f"; ingress {ingress} a core-second" * bool(replicas))
    return [*map(statistics.median, columns)]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="default: %(default)s")
    add("--max-tokens", type=int, default=128, help="default: %(default)s")
    add("--rounds", type=int, default=3, help="default: %(default)s")
    arguments = parser.parse_args()
    serve = partial(child_server, arguments.model, "--threads", 1)
    timed = partial(median_rates, tokens=arguments.max_tokens, rounds=arguments.rounds)
    print(processor_name())
    try:
        with serve() as server:
            timed("Without Ray", server, 0)
        with serve("--replicas", 1) as server:
            each, ingress = timed("1 replica", server, 1)
        with serve("--replicas", 2) as server:
            while server.metric("outrider_replica_up") < 2:
                time.sleep(0.5)
            hit = prefix_hits(server)
            timed("2 replicas", server, 2)
            unharmed = kill(server, arguments.max_tokens)
    except OutriderError as error:
        sys.exit(f"error: {error}")
    for replicas in (10, 100):
        total = replicas * each
        print(f"Projection   {replicas}: {total:.0f} tokens/s, {total / ingress:.1f} ingress cores")
    sys.exit(not (hit and unharmed))


if __name__ == "__main__":
    main()
