"""What a gateway's scrapes of /metrics cost in decoding speed.

    python benchmarks/scrape.py --model HuggingFaceTB/SmolLM2-135M-Instruct

Each round decodes the same short reply four times: alone, scraped, scraped and alone. Decoding is
plain, so that all four do the same work. The scraper shares the server's cores, which a gateway
would not, so its own processor time is shown too.
"""

import argparse
import socket
import statistics
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from child_server import ChildServer, child_server

from outrider.api.errors import ConfigError, OutriderError
from outrider.bench.figures import Figure
from outrider.bench.layout import table

# As Go's client sends it, which gateways use.
REQUEST = (
    b"GET /metrics HTTP/1.1\r\nHost: 127.0.0.1\r\nUser-Agent: Go-http-client/1.1\r\n"
    b"Accept-Encoding: gzip\r\n\r\n"
)


@dataclass
class Scraper:
    """Speaks HTTP by hand on one connection, since a client library costs as much as the server."""

    connection: socket.socket
    period: float
    waits: list[float] = field(default_factory=list)
    own_seconds: float = 0.0
    size: int = 0

    def scrape(self) -> None:
        started = time.perf_counter()
        self.connection.sendall(REQUEST)
        received = self._receive()
        while b"\r\n\r\n" not in received:
            received += self._receive()
        head, _, body = received.partition(b"\r\n\r\n")
        if not head.startswith(b"HTTP/1.1 200"):
            raise ConfigError(f"/metrics answered {head[:40]!r}")
        self.size = int(head.partition(b"content-length:")[2].split()[0])
        while len(body) < self.size:
            body += self._receive()
        self.waits.append(time.perf_counter() - started)

    @contextmanager
    def running(self) -> Iterator[None]:
        done, failures = threading.Event(), []

        def run() -> None:
            due = time.perf_counter()
            try:
                while not done.wait(max(0.0, due - time.perf_counter())):
                    self.scrape()
                    due += self.period
            except (OSError, ConfigError) as error:
                failures.append(error)
            self.own_seconds += time.thread_time()

        thread = threading.Thread(target=run)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()
        if failures:
            raise ConfigError(f"a scrape failed: {failures[0]}")

    def _receive(self) -> bytes:
        if not (received := self.connection.recv(1 << 16)):
            raise ConfigError("the server hung up")
        return received


def measure(server: ChildServer, period: float, tokens: int, rounds: int) -> list[str]:
    def seconds_a_token() -> float:
        body = {"prompt": "The river", "max_tokens": tokens, "ignore_eos": True, "temperature": 0}
        reply = server.answer("/v1/completions", body | {"speculation": "off"})
        return reply["timings"]["predicted_per_token_ms"] / 1000

    seconds_a_token()
    alone, scraped = [], []
    with socket.create_connection(("127.0.0.1", server.port), timeout=60) as connection:
        scraper = Scraper(connection, period)
        for _ in range(rounds):
            before = seconds_a_token()
            with scraper.running():
                scraped.append(2 / (seconds_a_token() + seconds_a_token()))
            alone.append(2 / (before + seconds_a_token()))
    losses = [1 - rate / own for rate, own in zip(scraped, alone, strict=True)]
    error = statistics.stdev(losses) / rounds**0.5
    count = len(scraper.waits)
    return table(
        [
            ["Alone, tokens/s", f"{Figure.of(alone):.1f}"],
            ["Scraped, tokens/s", f"{Figure.of(scraped):.1f}"],
            ["Scrapes", f"{count} of {scraper.size} bytes"],
            ["A scrape's wait, ms", f"{Figure.of(1000 * wait for wait in scraper.waits):.2f}"],
            ["The scraper's own time, ms", f"{1000 * scraper.own_seconds / count:.2f}"],
            ["Speed lost, median", f"{Figure.of(losses):.1%}"],
            ["Speed lost, mean", f"{statistics.mean(losses):.1%}, standard error {error:.1%}"],
        ]
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct", help="default: %(default)s")
    add("--period-ms", type=float, default=50, help="default: %(default)s")
    add("--max-tokens", type=int, default=8, help="default: %(default)s")
    add("--rounds", type=int, default=40, help="default: %(default)s")
    arguments = parser.parse_args()
    if min(arguments.max_tokens, arguments.rounds) < 2 or not 0 < arguments.period_ms <= 60_000:
        parser.error("--max-tokens and --rounds must be at least 2, and --period-ms up to 60000")
    period = arguments.period_ms / 1000
    try:
        with child_server(arguments.model) as server:
            print("\n".join(measure(server, period, arguments.max_tokens, arguments.rounds)))
    except OutriderError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
