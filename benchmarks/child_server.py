"""`outrider serve` in a process of its own, for the benchmarks that measure the server itself."""

import json
import re
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from http.client import HTTPConnection, HTTPResponse
from pathlib import Path
from typing import Any

import psutil
from prometheus_client.parser import text_string_to_metric_families

from outrider.api.errors import ConfigError

_SILENCE_SECONDS = 600


class ChildServer:
    def __init__(self, process: psutil.Process, port: int, log: Path) -> None:
        self.process, self.port, self.log = process, port, log
        self.url = f"http://127.0.0.1:{port}"

    @contextmanager
    def request(self, route: str, body: object = None) -> Iterator[HTTPResponse]:
        """A POST if it has a body. Leaving the block hangs up."""
        content = body if isinstance(body, bytes | None) else json.dumps(body).encode()
        with closing(self.connect()) as connection:
            connection.request("GET" if body is None else "POST", route, content)
            with connection.getresponse() as response:
                yield response

    def connect(self) -> HTTPConnection:
        return HTTPConnection("127.0.0.1", self.port, timeout=_SILENCE_SECONDS)

    def answer(self, route: str, body: object = None) -> Any:
        with self.request(route, body) as response:
            if response.status != 200:
                raise ConfigError(f"{route} answered {response.status}: {response.read(300)!r}")
            return json.load(response)

    def metric(self, name: str) -> float:
        with self.request("/metrics") as response:
            families = text_string_to_metric_families(response.read().decode())
        return sum(s.value for family in families for s in family.samples if s.name == name)


def capping_memory(megabytes: int) -> Callable[[], None]:
    """For `before`: a cap on the server's data, as in a container."""
    return lambda: resource.setrlimit(resource.RLIMIT_DATA, (megabytes * 10**6,) * 2)


@contextmanager
def child_server(
    *arguments: object, before: Callable[[], None] | None = None
) -> Iterator[ChildServer]:
    """`before` runs in the child, before the server does."""
    command = [sys.executable, "-m", "outrider", "serve", "--port", "0", *map(str, arguments)]
    with (
        tempfile.NamedTemporaryFile() as output,
        subprocess.Popen(command, stderr=output, preexec_fn=before) as process,
    ):
        log = Path(output.name)
        try:
            while not (port := re.search(r"Serving +http://[\d.]+:(\d+)\s", log.read_text())):
                if process.poll() is not None:
                    reason = log.read_text().strip().rpartition("\n")[2].removeprefix("error: ")
                    raise ConfigError(f"the server did not start: {reason}")
                time.sleep(0.1)
            yield ChildServer(psutil.Process(process.pid), int(port[1]), log)
        finally:
            process.terminate()
