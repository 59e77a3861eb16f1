"""How ranks find each other, and how the first on each machine starts the others there."""

import contextlib
import json
import socket
import subprocess
import time
from collections.abc import Mapping
from importlib.metadata import version
from typing import Any

import torch

from outrider.api.config import Config
from outrider.api.errors import ConfigError
from outrider.backends.torch.parallel.links import Links, encode
from outrider.system.child import start_module

JOIN_SECONDS = 600
_RETRY_SECONDS, _HELLO_SECONDS, _NAME_SECONDS, _EXIT_SECONDS = 0.2, 10, 60, 5
_LONGEST_HELLO = 1 << 16
# Ranks must agree on these settings, which decide the bits or the order of the collectives.
_AGREED = (
    *("tensor_parallel_size", "nnodes"),
    *("quantization", "dtype", "kv_cache_dtype", "enforce_eager"),
)
_INHERITED = (*_AGREED, "model", "draft", "backend", "gpu_memory_utilization", "node_rank")

Child = subprocess.Popen[bytes]


def ranks_here(config: Config) -> range:
    count = config.tensor_parallel_size // config.nnodes
    return range(config.node_rank * count, (config.node_rank + 1) * count)


def place_of(config: Config, local_rank: int = 0) -> torch.device:
    """Give a machine's ranks its GPUs in order, from the one that `--device` names."""
    if (name := (config.device or "cuda").lower()) == "cpu":
        return torch.device("cpu")
    return torch.device("cuda", int(name.removeprefix("cuda").removeprefix(":") or 0) + local_rank)


def start_children(config: Config, address: tuple[str, int]) -> dict[int, Child]:
    """Start this machine's other ranks, out of Ctrl-C's reach. They end with their links."""
    children, settings = {}, {name: getattr(config, name) for name in _INHERITED}
    settings |= {"master_addr": address[0], "master_port": address[1]}
    for local_rank, rank in enumerate(ranks_here(config)[1:], start=1):
        child = start_module(__package__, stdin=subprocess.PIPE, start_new_session=True)
        own = settings | {"device": str(place_of(config, local_rank))}
        assert child.stdin
        with child.stdin:
            child.stdin.write(encode({"rank": rank, "config": own}))
        children[rank] = child
    return children


def end_children(children: Mapping[int, Child]) -> None:
    deadline = time.monotonic() + _EXIT_SECONDS
    for child in children.values():
        with contextlib.suppress(subprocess.TimeoutExpired):
            child.wait(max(deadline - time.monotonic(), 0))
        child.kill()
        child.wait()


def listen(config: Config) -> socket.socket:
    host, port = _address(config)
    deadline = time.monotonic() + _NAME_SECONDS
    while True:
        try:
            family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
            return socket.create_server(address, family=family)
        except OSError as error:
            # A pod's name reaches DNS a little after the pod starts.
            if not isinstance(error, socket.gaierror) or time.monotonic() > deadline:
                raise ConfigError(
                    f"rank 0 cannot listen on {host}:{port}: {error.strerror}; "
                    "--master-addr must be this machine's, and --master-port free"
                ) from None
        time.sleep(_RETRY_SECONDS)


def admit(
    config: Config, listener: socket.socket, links: Links, children: Mapping[int, Child]
) -> None:
    """Wait for every follower, and refuse to start if one differs from the leader."""
    listener.settimeout(_RETRY_SECONDS)
    deadline = time.monotonic() + JOIN_SECONDS
    while missing := set(range(1, config.tensor_parallel_size)) - links.peers.keys():
        links.check()
        if dead := [rank for rank, child in children.items() if child.poll() is not None]:
            raise ConfigError(f"rank {dead[0]} died as it started")
        if time.monotonic() > deadline:
            raise ConfigError(f"rank {min(missing)} has not joined in {JOIN_SECONDS} s")
        try:
            connection, _ = listener.accept()
        except TimeoutError:
            continue
        match _first_message(connection, min(time.monotonic() + _HELLO_SECONDS, deadline)):
            case {"rank": int(rank), "settings": dict(settings)} if _belongs(
                config, rank, settings
            ):
                # Even a rank that is refused gets a link, over which to hear why.
                links.add(rank if rank in missing else -1, connection)
                require_same(_settings(config), {rank: settings})
                if rank not in missing:
                    raise ConfigError(f"two processes are rank {rank}; check each --node-rank")
            case _:  # such as a probe of the port
                connection.close()


def connect(config: Config, rank: int, links: Links) -> tuple[str, int]:
    """Join the leader, and return its address."""
    host, port = _address(config)
    # A machine's other ranks start only once the leader is known to listen.
    deadline = time.monotonic() + JOIN_SECONDS * (rank == ranks_here(config)[0])
    while True:
        try:
            connection = socket.create_connection((host, port), _HELLO_SECONDS)
            break
        except OSError as error:
            if time.monotonic() > deadline:
                raise ConfigError(f"cannot reach rank 0 at {host}:{port}: {error}") from None
        time.sleep(_RETRY_SECONDS)
    connection.sendall(encode({"rank": rank, "settings": _settings(config)}))
    links.add(0, connection)
    return host, port


def require_same(own: Mapping[str, Any], others: Mapping[int, Mapping[str, Any]]) -> None:
    for rank, theirs in others.items():
        for name, value in own.items():
            if theirs.get(name) != value:
                raise ConfigError(
                    f"the ranks differ in {name}: "
                    f"rank 0 has {value}, and rank {rank} has {theirs.get(name)}"
                )


def _settings(config: Config) -> dict[str, Any]:
    versions = {"Outrider's version": version("outrider"), "PyTorch's version": torch.__version__}
    flags = {f"--{name.replace('_', '-')}": getattr(config, name) for name in _AGREED}
    return versions | flags | {"--device": place_of(config).type}


def _address(config: Config) -> tuple[str, int]:
    return config.master_addr or "127.0.0.1", config.rendezvous_port


def _belongs(config: Config, rank: int, settings: Mapping[str, Any]) -> bool:
    """A rank out of range is a stranger, unless it is an Outrider that expects another size."""
    ranks, theirs = config.tensor_parallel_size, settings.get("--tensor-parallel-size")
    return 0 < rank < ranks or (settings.keys() >= _settings(config).keys() and theirs != ranks)


def _first_message(connection: socket.socket, deadline: float) -> Any:
    line = bytearray()
    with contextlib.suppress(OSError, ValueError, RecursionError):
        while len(line) < _LONGEST_HELLO and (left := deadline - time.monotonic()) > 0:
            connection.settimeout(left)
            # Byte by byte, so that nothing after the line is lost.
            if (byte := connection.recv(1)) in (b"", b"\n"):
                return json.loads(line)
            line += byte
    return None
