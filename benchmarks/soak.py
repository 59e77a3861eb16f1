"""Many clients, a small pool, hang-ups and malformed requests: nothing may fail, leak or differ.

    python benchmarks/soak.py --requests 2000 --clients 32

One request in five hangs up, and one in ten is malformed. It ends with status 1 if a check fails.
"""

import argparse
import contextlib
import json
import random
import sys
import threading
import time
import uuid
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from child_server import ChildServer, child_server

from outrider.api.errors import OutriderError
from outrider.bench.layout import table

HANG_UP_SHARE, MALFORMED_SHARE, WARM_UP_SHARE = 0.2, 0.1, 0.15
MOST_GROWTH, SAMPLE_SIZE = 0.05, 100
WORDS = ("river", "horse", "bread", "winter", "a map", "the market", "copper", "an old song")
SYSTEMS = ("Be brief.", "Answer like a sailor, and mention the weather. " * 3, "Use lists.")
SCHEMA = {"properties": {"name": {"type": "string", "maxLength": 12}}, "required": ["name"]}
TOOL = {"type": "function", "function": {"name": "find", "parameters": SCHEMA}}
SPOILERS = (
    lambda text: text[: len(text) // 2],
    lambda text: b"\xff" + text,
    lambda text: b"[" * 200 + text,
    lambda text: text[:-1] + b', "temperature": NaN}',
    lambda text: text[:-1] + b', "logit_bias": {"-4": 1}}',
    lambda text: text[:-1] + b', "stop": [[]], "mirostat": 2}',
    lambda text: text[:-1] + b', "guided_regex": "(", "tool_choice": "auto"}',
)
# What differs between two runs of one request.
VOLATILE = {
    "id",
    "call_id",
    "created",
    "created_at",
    "timings",
    "speculation",
    "usage",
    "tokens_cached",
}


class Case(NamedTuple):
    route: str
    body: dict[str, Any]
    spoiled: bytes | None
    hang_up_after: float | None


def make_case(dice: random.Random) -> Case:
    text = f"Write about {' and '.join(dice.choices(WORDS, k=dice.randint(1, 8)))}."
    system, user = dice.choice(SYSTEMS), {"role": "user", "content": text}
    chat = {"messages": [{"role": "system", "content": system}, user]}
    route, body = dice.choice(
        [
            ("/v1/chat/completions", chat),
            ("/v1/chat/completions", chat | {"n": 2, "logprobs": True}),
            ("/v1/chat/completions", chat | {"json_schema": SCHEMA | {"type": "object"}}),
            (
                "/v1/chat/completions",
                {"messages": [user], "tools": [TOOL], "tool_choice": "required"},
            ),
            ("/v1/completions", {"prompt": [text, system], "stop": ["\n\n"]}),
            ("/v1/completions", {"prompt": text, "echo": True, "logprobs": 1}),
            ("/v1/completions", {"prompt": text, "best_of": 3, "stream": False}),
            ("/v1/responses", {"input": text, "instructions": system}),
            ("/v1/messages", {"messages": [user], "system": system}),
            ("/completion", {"prompt": text, "repeat_penalty": 1.1}),
        ]
    )
    longest = 160 if dice.random() < 0.15 else 40  # the long ones outgrow their pages
    common = {"max_tokens": dice.randint(1, longest), "ignore_eos": longest > 40}
    common |= {"seed": dice.randrange(1000)}
    common |= {"temperature": dice.choice([0, 0.8]), "stream": dice.random() < 0.5}
    body, fate = common | {"cache_salt": dice.choice("abc")} | body, dice.random()
    if fate < MALFORMED_SHARE:
        return Case(route, body, dice.choice(SPOILERS)(json.dumps(body).encode()), None)
    hangs_up = fate < MALFORMED_SHARE + HANG_UP_SHARE
    return Case(route, body, None, dice.choice([0, 0.05, 0.5, 2]) if hangs_up else None)


def play(server: ChildServer, case: Case) -> tuple[str, Any]:
    """What became of it, and its reply if that was not streamed."""
    if case.hang_up_after is not None:
        with contextlib.closing(server.connect()) as connection:
            connection.request("POST", case.route, json.dumps(case.body | {"max_tokens": 200}))
            time.sleep(case.hang_up_after)
        return "hung up", None
    try:
        with server.request(case.route, case.spoiled or case.body) as response:
            text = response.read()
    except OSError as error:
        return f"FAILED: {error!r}", None
    if response.status != (400 if case.spoiled else 200):
        return f"FAILED: status {response.status}", None
    if case.spoiled:
        return "refused", None
    if b'"timings"' not in text:
        return "FAILED: the reply has no end", None
    return "answered", None if case.body["stream"] else lasting(json.loads(text))


def lasting(reply: Any) -> Any:
    if isinstance(reply, dict):
        return {key: lasting(value) for key, value in reply.items() if key not in VOLATILE}
    return list(map(lasting, reply)) if isinstance(reply, list) else reply


@contextlib.contextmanager
def health_watched(server: ChildServer) -> Iterator[list[float]]:
    seconds, over = list[float](), threading.Event()

    def watch() -> None:
        while not over.wait(0.2):
            started = time.perf_counter()
            server.answer("/health")
            seconds.append(time.perf_counter() - started)

    with ThreadPoolExecutor(1) as watcher:
        watching = watcher.submit(watch)
        try:
            yield seconds
        finally:
            over.set()
        watching.result()


def soak(server: ChildServer, cases: list[Case], clients: int) -> list[tuple[str, str, bool]]:
    outcomes, resident = [], []
    warm_up = int(len(cases) * WARM_UP_SHARE)
    with ThreadPoolExecutor(clients) as pool, health_watched(server) as health:
        for some in (cases[:warm_up], cases[warm_up:]):
            outcomes += pool.map(lambda case: play(server, case), some)
            resident.append(server.process.memory_info().rss)
    deadline = time.monotonic() + 10
    while (held := server.metric("vllm:kv_cache_usage_perc")) and time.monotonic() < deadline:
        time.sleep(0.1)
    preemptions = server.metric("vllm:num_preemptions_total")

    whole = [(case, reply) for case, (_, reply) in zip(cases, outcomes, strict=True) if reply]
    sample, same = whole[:: max(len(whole) // SAMPLE_SIZE, 1)], 0
    for case, reply in sample:
        alone = case.body | {"speculation": "off", "cache_salt": uuid.uuid4().hex}
        same += lasting(server.answer(case.route, alone)) == reply
    growth, counts = resident[1] / resident[0] - 1, Counter(fate for fate, _ in outcomes)
    slowest, logged = max(health, default=0), server.log.read_text().count("Traceback")
    return [
        *((fate, str(n), not fate.startswith("FAILED")) for fate, n in counts.most_common()),
        ("preemptions", f"{preemptions:.0f}", True),
        ("tracebacks in the log", str(logged), not logged),
        ("pages held at the end", f"{held:.0%}", not held),
        (
            "memory, warm and at the end",
            "{:.0f} and {:.0f} MB".format(*(r / 1e6 for r in resident)),
            growth <= MOST_GROWTH,
        ),
        ("slowest health check, s", f"{slowest:.2f} of {len(health)}", True),
        ("same as alone, plain and cold", f"{same} of {len(sample)}", same == len(sample) > 0),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="default: %(default)s")
    add("--draft", help="default: none")
    add("--requests", type=int, default=2000, help="default: %(default)s")
    add("--clients", type=int, default=32, help="default: %(default)s")
    add("--kv-cache-tokens", type=int, default=512, help="default: %(default)s")
    add("--seed", type=int, default=0, help="default: %(default)s")
    arguments = parser.parse_args()
    dice = random.Random(arguments.seed)
    cases = [make_case(dice) for _ in range(arguments.requests)]
    flags = [arguments.model, "--kv-cache-tokens", arguments.kv_cache_tokens]
    try:
        with child_server(
            *flags, *(["--draft", arguments.draft] if arguments.draft else [])
        ) as server:
            checks = soak(server, cases, arguments.clients)
    except OutriderError as error:
        sys.exit(f"error: {error}")
    print("\n".join(table([[name, value, "" if ok else "FAILED"] for name, value, ok in checks])))
    sys.exit(not all(ok for *_, ok in checks))


if __name__ == "__main__":
    main()
