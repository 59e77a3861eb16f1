"""Times a small request and /health beside the heaviest requests that the limits allow.

    python benchmarks/neighbours.py --model HuggingFaceTB/SmolLM2-135M-Instruct

The server runs under a cap on its data, as in a container. Each figure is the slowest answer
while the load lasted. Half of the small requests have a grammar.
"""

import argparse
import contextlib
import json
import random
import resource
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import psutil
from child_server import ChildServer, capping_memory, child_server

from outrider.api.errors import OutriderError
from outrider.bench.layout import table

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
REQUEST_SECONDS, HEALTH_SECONDS = 2.0, 0.5
ENDLESS = {"prompt": "Once", "max_tokens": -1, "ignore_eos": True}
NESTED_GAPS = 'root ::= node\nnode ::= "(" node? ")" gap "\\n"\ngap ::= "\\n"*'

chance = random.Random(0)


class Load(NamedTuple):
    """`clients` each send the body, or only its first `stop_after` bytes."""

    body: Callable[[], dict[str, object]]
    route: str = COMPLETIONS
    clients: int = 1
    stop_after: int | None = None


def words(count: int) -> list[str]:
    return ["".join(chance.choices("etaoinshrdlu", k=7)) for _ in range(count)]


def ids(count: int) -> list[int]:
    return chance.choices(range(20, 290), k=count)


def many_keys(count: int) -> dict[str, object]:
    return {f"k{index}": 0 for index in range(count)}


LOADS = {
    "nothing": Load(dict, clients=0),
    "grammar with nested gaps": Load(
        lambda: {"prompt": "(()", "grammar": NESTED_GAPS, "n_predict": 200}, "/completion"
    ),
    "regex of 100,000 letters, n=16": Load(
        lambda: {"prompt": "a", "guided_regex": "(a{100}){1000}", "n": 16, "max_tokens": 50}
    ),
    "20 grammars that never compile": Load(
        lambda: {"prompt": "a", "guided_regex": "((a{100}){1000}){999}"}, clients=20
    ),
    "30 lists of 1,000 bad words": Load(
        lambda: {"prompt": "a", "bad_words": words(1000), "max_tokens": 1}, clients=30
    ),
    "8 x 6 prompts of 400,000 characters": Load(
        lambda: {"prompt": [" ".join(words(50_000))] * 6, "truncate_prompt_tokens": 2}, clients=8
    ),
    "490,000 unknown fields": Load(lambda: {"prompt": "a", **many_keys(490_000)}),
    "290,000 keys in a tool, 4 times": Load(
        lambda: {
            "messages": [{"role": "user", "content": "a"}],
            "tools": [{"function": {"name": "f", "parameters": many_keys(290_000)}}],
        },
        CHAT,
        clients=4,
    ),
    "50,000 messages, 4 times": Load(
        lambda: {"messages": [{"role": "user", "content": "a"}] * 50_000}, CHAT, clients=4
    ),
    "1,400,000 ids, 4 times": Load(
        lambda: {"prompt": ids(1_400_000), "truncate_prompt_tokens": 2}, clients=4
    ),
    "n=128 without end": Load(lambda: ENDLESS | {"n": 128}),
    "2 x 1,024 replies without end": Load(
        lambda: ENDLESS | {"prompt": words(8), "n": 128, "stream": True}, clients=2
    ),
    "n=128 with every sampler": Load(
        lambda: (
            ENDLESS
            | {"n": 128, "logprobs": 20, "top_p": 0.999, "repetition_penalty": 1.1}
            | {"stop": words(1024), "bad_words": words(1024), "stream": True}
            | {"logit_bias": dict.fromkeys(range(290), 0.1)}
        )
    ),
    "64 prompts of 1,000 tokens, scored": Load(
        lambda: {"prompt": [ids(1000) for _ in range(64)], "prompt_logprobs": 10}
    ),
    "/tokenize of 1 MB, 16 times": Load(
        lambda: {"content": " ".join(words(125_000))}, "/tokenize", clients=16
    ),
    "1,100 uploads that stop": Load(lambda: {"prompt": "a"}, clients=1100, stop_after=1),
    "20 uploads that stop at 15 MB": Load(
        lambda: {"prompt": "a" * 16_000_000}, clients=20, stop_after=15_000_000
    ),
}


@contextlib.contextmanager
def under(load: Load, server: ChildServer) -> Iterator[set[str]]:
    """Gives the statuses that the load's own requests get. Leaving the block hangs up."""
    body, statuses = json.dumps(load.body()).encode(), set[str]()
    head = f"POST {load.route} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n"
    message = head.encode() + body[: load.stop_after]

    def client(peer: socket.socket) -> None:
        with contextlib.suppress(OSError):
            peer.sendall(message)
            statuses.update(peer.recv(12).decode().split()[1:])
            while peer.recv(1 << 20):
                pass

    with contextlib.ExitStack() as stack:
        for _ in range(load.clients):
            peer = stack.enter_context(socket.create_connection(("127.0.0.1", server.port)))
            (thread := threading.Thread(target=client, args=[peer])).start()
            stack.callback(thread.join)
            stack.callback(hang_up, peer)
        yield statuses


def hang_up(peer: socket.socket) -> None:
    with contextlib.suppress(OSError):
        peer.shutdown(socket.SHUT_RDWR)


def slowest(ask: Callable[[], object], seconds: float) -> float:
    end, worst = time.perf_counter() + seconds, 0.0
    while (started := time.perf_counter()) < end:
        ask()
        worst = max(worst, time.perf_counter() - started)
        time.sleep(0.05)
    return worst


def measure(name: str, server: ChildServer, seconds: float) -> list[str]:
    most_bytes = 0

    def small_request() -> None:
        message = {"role": "user", "content": f"What is {chance.randrange(10**9)} plus one?"}
        grammar = chance.choice([{}, {"guided_regex": "[0-9]+"}])
        server.answer(CHAT, {"messages": [message], "max_tokens": 1} | grammar)

    def weigh() -> None:
        nonlocal most_bytes
        with contextlib.suppress(psutil.NoSuchProcess):
            family = server.process, *server.process.children(recursive=True)
            most_bytes = max(most_bytes, sum(each.memory_full_info().pss for each in family))
        time.sleep(0.3)

    probes = small_request, lambda: server.answer("/health"), weigh
    with under(LOADS[name], server) as statuses, ThreadPoolExecutor(len(probes)) as threads:
        request, health, _ = threads.map(slowest, probes, [seconds] * len(probes))
        status = " ".join(sorted(statuses)) or "-"
    while server.metric("vllm:num_requests_running"):
        time.sleep(0.1)
    verdict = "ok" if request <= REQUEST_SECONDS and health <= HEALTH_SECONDS else "SLOW"
    return [name, status, f"{request:.2f}", f"{health:.2f}", f"{most_bytes / 1e6:.0f}", verdict]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="default: %(default)s")
    add("--cap", type=int, default=1500, help="megabytes of data (default: %(default)s)")
    add("--seconds", type=float, default=8, help="of each load (default: %(default)s)")
    add("--only", default="", help="run the loads whose names have this text")
    arguments = parser.parse_args()

    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most_files, 4096), most_files))
    lines = [["Beside", "Its status", "Request, s", "/health, s", "Resident MB", ""]]
    try:
        with child_server(arguments.model, before=capping_memory(arguments.cap)) as server:
            names = [name for name in LOADS if arguments.only in name]
            lines += [measure(name, server, arguments.seconds) for name in names]
    except (OutriderError, OSError) as error:
        sys.exit(f"error: {error}")
    finally:
        print("\n".join(table(lines)))
    sys.exit(any(line[-1] == "SLOW" for line in lines))


if __name__ == "__main__":
    main()
