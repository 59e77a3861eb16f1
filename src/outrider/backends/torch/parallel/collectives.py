"""The all-gather between ranks: NCCL's on GPUs, and gloo's on CPU tensors."""

import contextlib
import os
import socket
import threading
import time
from datetime import timedelta
from typing import Any

import psutil
import torch
from torch import Tensor, distributed

from outrider.backends.torch.parallel.links import HEARTBEAT_SECONDS, STALLED_SECONDS, Links

# The links' own limit comes first, since it can say more.
_TIMEOUT = timedelta(seconds=STALLED_SECONDS + 5)


class Collectives:
    """A process group of its own, so that a program's default group is left alone.

    While `is_loading`, ranks may be minutes apart, as they read weights and compile kernels. They
    then meet over the links before each gather, which waits for as long as all are alive.
    """

    def __init__(self, links: Links, ranks: int, place: torch.device) -> None:
        self._links, self._ranks, self._is_gpu = links, ranks, place.type == "cuda"
        self._place, self.is_loading = place, False
        connection = next(iter(links.peers.values())).connection
        store, address = _store(links, connection), connection.getsockname()[0]
        self._group = (_nccl if self._is_gpu else _gloo)(store, links.rank, ranks, address)
        links.on_failure(lambda _: self.abort())
        # NCCL connects and takes its memory at the first collective, which no graph could capture.
        with torch.cuda.device(place) if self._is_gpu else contextlib.nullcontext():
            self.all_gather(torch.zeros(1, device=place)).cpu()

    def all_gather(self, x: Tensor) -> Tensor:
        links = self._links
        if self.is_loading:
            # A captured gather does not run, so a rank that ran it would wait for ever. The group
            # ends here, since a capture that fails swallows the error.
            with links.ending_on_error():
                links.exchange("captured gather" if _is_captured(x) else "gather")
        shards = x.new_empty(self._ranks, *x.shape)
        work = self._group._allgather_base(shards.view(-1), x.contiguous().view(-1))
        # Nothing can interrupt gloo, so look up now and then. NCCL's wait only orders two streams.
        while not (self._is_gpu or work.is_completed()):
            links.check()
            with contextlib.suppress(RuntimeError):
                work.wait(timedelta(seconds=HEARTBEAT_SECONDS))
        work.wait()
        if links.last_progress is not None:
            links.last_progress = time.monotonic()
        return shards

    def from_leader(self, count: int, numbers: Tensor | None = None) -> Tensor:
        """Return the `count` whole `numbers` that only rank 0 has, without the host seeing them."""
        own = torch.zeros(count, device=self._place) if numbers is None else numbers
        return self.all_gather(own.int())[0]

    def abort(self) -> None:
        """Release a GPU that waits for a rank that is gone. That may itself take long."""
        if self._is_gpu:
            threading.Thread(target=self._group.abort, daemon=True).start()


def _is_captured(x: Tensor) -> bool:
    return x.is_cuda and torch.cuda.is_current_stream_capturing()


def _store(links: Links, connection: socket.socket) -> Any:
    """Open the store in which the ranks leave their addresses, on the leader's own address."""
    if links.rank:
        port = links.receive()[0]["store"]
        return distributed.TCPStore(connection.getpeername()[0], port, timeout=_TIMEOUT)
    # Given only a host, PyTorch would listen on every interface.
    listener = socket.create_server((connection.getsockname()[0], 0), family=connection.family)
    host, port = listener.getsockname()[:2]
    store = distributed.TCPStore(
        host, port, is_master=True, timeout=_TIMEOUT, master_listen_fd=listener.detach()
    )
    links.send({"store": port})
    return store


def _gloo(store: Any, rank: int, ranks: int, address: str) -> Any:
    gloo = distributed.ProcessGroupGloo
    options = gloo._Options()
    options._devices, options._timeout = [gloo.create_device(hostname=address)], _TIMEOUT
    return gloo(store, rank, ranks, options)


def _nccl(store: Any, rank: int, ranks: int, address: str) -> Any:
    for interface, addresses in psutil.net_if_addrs().items():
        if any(each.address == address for each in addresses):
            os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")
    # Or PyTorch would kill the process before its requests had heard of the failure.
    os.environ.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "0")
    return distributed.ProcessGroupNCCL(store, rank, ranks, _TIMEOUT)
