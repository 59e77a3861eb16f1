"""Clients that switch among more models than fit: nothing may fail, differ or pass the budget.

    python benchmarks/several_models.py A.gguf B.gguf C.gguf --fit 2

It also times a switch back to each model after it was unloaded. It ends with status 1 if a check
fails.
"""

import argparse
import contextlib
import itertools
import random
import statistics
import sys
import threading
import time
import uuid
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from child_server import ChildServer, child_server

from outrider.api.errors import ConfigError
from outrider.system.progress import format_bytes

TOPICS = ("a river", "bread", "winter", "an old map", "copper", "the market")
HANG_UP_SHARE, SWITCHES = 0.15, 5
PLAIN = {"speculation": "off"}
# Small, so that weights are most of a share, and a model that stayed would pass the budget.
CONTEXT = ("--max-model-len", 256, "--kv-cache-tokens", 512)


def case(model: str, number: int) -> dict[str, Any]:
    messages = [{"role": "user", "content": f"Write about {TOPICS[number]}."}]
    sampling = {"seed": number, "temperature": 0.7 * (number % 2), "max_tokens": 24}
    return {"model": model, "messages": messages, "cache_salt": uuid.uuid4().hex} | sampling


def reply_to(server: ChildServer, body: dict[str, Any]) -> str:
    return str(server.answer("/v1/chat/completions", body)["choices"][0]["message"])


def unload(server: ChildServer, model: str) -> None:
    server.answer("/api/generate", {"model": model, "keep_alive": 0})
    while server.metric("outrider_model_loaded"):
        time.sleep(0.05)


def one_by_one(models: list[str]) -> tuple[dict[tuple[str, int], str], list[int]]:
    """Return each case's reply under plain decoding, and each model's share of the memory."""
    expected, shares = {}, []
    with child_server(*models, *CONTEXT) as server:
        for model in models:
            for number in range(len(TOPICS)):
                expected[model, number] = reply_to(server, case(model, number) | PLAIN)
            shares.append(server.answer("/api/ps")["models"][0]["size"])
            seconds = []
            for _ in range(SWITCHES):
                unload(server, model)
                time.sleep(1)
                started = time.perf_counter()
                reply_to(server, case(model, 0) | {"max_tokens": 1})
                seconds.append(time.perf_counter() - started)
            unload(server, model)
            took = f"{statistics.median(seconds):.2f} s (at most {max(seconds):.2f})"
            print(f"{model}: up to {format_bytes(shares[-1])}; first token, unloaded: {took}")
    return expected, shares


def soak(server: ChildServer, expected: dict[tuple[str, int], str], seed: int) -> str:
    dice = random.Random(seed)
    key = dice.choice([*expected])
    if dice.random() < HANG_UP_SHARE:
        with server.request("/v1/chat/completions", case(*key) | {"stream": True}) as response:
            return "hung up" if response.status == 200 else f"status {response.status}"
    try:
        return "same" if reply_to(server, case(*key)) == expected[key] else "changed"
    except ConfigError as error:
        return str(error)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--fit", type=int, default=2, help="how many models the budget holds")
    parser.add_argument("--requests", type=int, default=300)
    parser.add_argument("--clients", type=int, default=6)
    arguments = parser.parse_args()
    expected, shares = one_by_one(arguments.models)
    budget = round(max(map(sum, itertools.combinations(shares, arguments.fit))) + 10**7, -6)
    sizes, done = [0], threading.Event()
    with child_server(
        *arguments.models, *CONTEXT, "--memory-limit", f"{budget // 10**6}MB"
    ) as server:

        def watch() -> None:
            while not done.wait(0.02):
                sizes.append(server.process.memory_info().rss)

        with ThreadPoolExecutor(arguments.clients + 1) as clients, contextlib.ExitStack() as stack:
            stack.callback(done.set)
            clients.submit(watch)
            seeds = range(arguments.requests)
            outcomes = Counter(clients.map(lambda seed: soak(server, expected, seed), seeds))
        loads = server.metric("outrider_model_loads_total")
    first, last = max(sizes[: len(sizes) // 2]), max(sizes[len(sizes) // 2 :])
    print(f"{dict(outcomes)}, with {loads:.0f} loads")
    print(
        f"Peak memory: {format_bytes(first)}, then {format_bytes(last)}, of {format_bytes(budget)}"
    )
    sys.exit(bool(outcomes.keys() - {"same", "hung up"}) or max(sizes) > budget)


if __name__ == "__main__":
    main()
