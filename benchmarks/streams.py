"""The share of the server's processor time that HTTP and detokenizing take, with many streams.

    python benchmarks/streams.py --streams 256

HTTP is all the time of the threads that read, prepare and write requests, system calls included.
Detokenizing is timed on the engine's thread, with the hand-over of each step's text.
"""

import argparse
import asyncio
import contextlib
import json
import multiprocessing
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

from outrider.api.config import Config
from outrider.api.errors import OutriderError
from outrider.bench.layout import table
from outrider.loading.loader import load
from outrider.sequence.sequence import Sequence
from outrider.server.listener import HttpServer
from outrider.server.settings import ServerSettings
from outrider.service.service import Service
from outrider.text.detokenizer import Detokenizer

HTTP_THREADS = ("outrider-http", "outrider-lane", "asyncio")


def run_clients(port: int, streams: int, tokens: int) -> None:
    async def read_stream(number: int) -> None:
        message = {"role": "user", "content": f"Tell story number {number}."}
        fields = {"messages": [message], "max_tokens": tokens, "ignore_eos": True, "stream": True}
        body = json.dumps(fields | {"seed": number, "stop": ["The End", "###"]})
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        head = "POST /v1/chat/completions HTTP/1.1\r\nHost: x\r\nConnection: close\r\n"
        writer.write(f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode())
        assert b'"timings"' in await reader.read()

    async def read_all() -> None:
        await asyncio.gather(*map(read_stream, range(streams)))

    asyncio.run(read_all())


def http_seconds() -> float:
    threads = [thread for thread in threading.enumerate() if thread.name.startswith(HTTP_THREADS)]
    return sum(time.clock_gettime(time.pthread_getcpuclockid(t.ident or 0)) for t in threads)


def timed(method: Callable[..., Any], seconds: Counter[str]) -> Callable[..., Any]:
    def wrapper(*arguments: Any, **named: Any) -> Any:
        started = time.thread_time()
        result = method(*arguments, **named)
        seconds["text"] += time.thread_time() - started
        return result

    return wrapper


def measure(service: Service, port: int, streams: int, tokens: int) -> list[str]:
    seconds = Counter[str]()
    Detokenizer.push = timed(Detokenizer.push, seconds)
    Sequence.report = timed(Sequence.report, seconds)
    clients = multiprocessing.get_context("spawn").Process(
        target=run_clients, args=(port, streams, tokens)
    )
    http, total = -http_seconds(), -time.process_time()
    clients.start()
    clients.join()
    http, total = http + http_seconds(), total + time.process_time()
    if clients.exitcode:
        sys.exit("error: a stream did not come to its end")
    parts = {
        "HTTP": http,
        "Detokenizing": seconds["text"],
        "Both": http + seconds["text"],
        "All": total,
    }
    count = service.stats().generated_tokens
    rows = ([k, f"{s:.2f}", f"{1e6 * s / count:.0f}", f"{s / total:.1%}"] for k, s in parts.items())
    return table([["Part", "Seconds", "Microseconds a token", "Share"], *rows])


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="default: %(default)s")
    add("--streams", type=int, default=256, help="all in one batch (default: %(default)s)")
    add("--max-tokens", type=int, default=64, help="default: %(default)s")
    arguments = parser.parse_args()
    try:
        config = Config(model=arguments.model, max_running_requests=arguments.streams)
        with (
            contextlib.closing(HttpServer(ServerSettings(port=0))) as server,
            contextlib.closing(Service(load(config))) as service,
        ):
            server.state.open(service)
            port = int(server.url.rpartition(":")[2])
            print("\n".join(measure(service, port, arguments.streams, arguments.max_tokens)))
    except OutriderError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
