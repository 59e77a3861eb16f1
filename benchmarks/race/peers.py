"""Starts the servers of entrants.toml, each with an empty home folder and no telemetry."""

import argparse
import shlex
import socket
import subprocess
import tempfile
import time
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from string import Template

from race.results import THREADS, TYPES

from outrider.api.errors import ConfigError
from outrider.api.params import SamplingParams
from outrider.bench.endpoint import Endpoint, RemoteServerError
from outrider.bench.remote import RemoteContender

ENTRANTS = tomllib.loads(Path(__file__).with_name("entrants.toml").read_text())
_NO_TELEMETRY = {"CI": "true", "HF_HUB_OFFLINE": "1", "ORT_DISABLE_TELEMETRY": "1"}
_START_SECONDS = 180


def absolute(name: str) -> Path:
    return Path(name).absolute()


def parser_of(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(usage=description)
    parser.add_argument("type", choices=TYPES)
    parser.add_argument("--peers", type=absolute, required=True, help="the folder of their builds")
    parser.add_argument("--models", type=absolute, required=True, help="the folder of model files")
    return parser


def command_of(peer: str, setting: str, given: argparse.Namespace, port: int = 0) -> list[str]:
    names = {"PEERS": given.peers, "MODELS": given.models, "HERE": Path(__file__).parent}
    names |= {"TYPE": given.type, "BITS": TYPES[given.type], "THREADS": THREADS, "PORT": port}
    words = shlex.split(f"{ENTRANTS[peer]['command']} {ENTRANTS[peer]['settings'][setting]}")
    return [Template(word).substitute(names) for word in words]


@contextmanager
def peer_server(peer: str, setting: str, given: argparse.Namespace) -> Iterator[str]:
    """Yield the URL of a server that has answered its first request."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command, url = command_of(peer, setting, given, port), f"http://127.0.0.1:{port}"
    with (
        tempfile.TemporaryDirectory() as home,
        (log := Path(home, "log")).open("wb") as output,
        subprocess.Popen(
            command, env={"HOME": home} | _NO_TELEMETRY, cwd=home, stdout=output, stderr=output
        ) as process,
    ):
        try:
            deadline = time.monotonic() + _START_SECONDS
            while not _answers(url):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise ConfigError(f"{peer}, {setting} did not start:\n{log.read_text()[-900:]}")
                time.sleep(0.2)
            yield url
        finally:
            process.kill()


def _answers(url: str) -> bool:
    try:
        RemoteContender(Endpoint(url), "", SamplingParams(temperature=0)).try_out(chat=True)
    except RemoteServerError:
        return False
    return True
