"""What differs between a GPU and the CPU: the kernels, the padding, the graphs and the waiting."""

import gc
import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch

from outrider.api.errors import first_line
from outrider.backends.step import MAX_OUTPUTS
from outrider.backends.torch.kernels import Kernels
from outrider.backends.torch.tables import TableShape
from outrider.system.arrays import round_up

logger = logging.getLogger(__name__)

# A tensor core takes 8 rows, so fewer would take as long.
_BUCKETS = (8, 16, 32, 48, 64, 96, 128, 192, 256, 384, 512)
_OUTPUT_BUCKETS = (16, 128, MAX_OUTPUTS)
_LARGE_BUCKET = 256


@dataclass(frozen=True, kw_only=True)
class Device:
    """A device that `pads` runs only a few shapes, and so can have a graph for each."""

    place: torch.device
    kernels: Kernels
    pads: bool
    has_graphs: bool
    int8_kv: bool = False

    def padded(self, shape: TableShape) -> TableShape:
        if not self.pads:
            return TableShape(shape.rows, max(shape.outputs, 1))
        rows = next((n for n in _BUCKETS if n >= shape.rows), round_up(shape.rows, _LARGE_BUCKET))
        if shape.outputs > MAX_OUTPUTS:
            raise ValueError("the batch needs output rows that the model lacks")
        return TableShape(rows, min(rows, *(n for n in _OUTPUT_BUCKETS if n >= shape.outputs)))

    def shapes(self, most_rows: int) -> list[TableShape]:
        """Return every padded shape, the largest first so that the others reuse its memory."""
        every = (
            TableShape(rows, min(outputs, rows))
            for rows in range(1, most_rows + 1)
            for outputs in _OUTPUT_BUCKETS
        )
        return sorted(set(map(self.padded, every)), reverse=True)

    def current(self) -> AbstractContextManager[object]:
        """Make this the thread's current GPU, which is where Triton launches its kernels."""
        return torch.cuda.device(self.place) if self.place.type == "cuda" else _one_thread()

    def upload(self, array: np.ndarray) -> torch.Tensor:
        """Queue a copy to the device, without waiting for the work before it."""
        staged = torch.from_numpy(array)
        if self.place.type == "cuda":
            staged = staged.pin_memory()
        return staged.to(self.place, non_blocking=True)

    def download(self, tensor: torch.Tensor) -> torch.Tensor:
        """Queue a copy to the host, which may be read after `wait`. All results leave this way."""
        copy = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=self.place.type == "cuda")
        return copy.copy_(tensor, non_blocking=True)

    def wait(self) -> None:
        if self.place.type == "cuda":
            torch.cuda.current_stream(self.place).synchronize()


class Graphs:
    """CUDA graphs that share one memory pool, so each must leave its results outside it."""

    # Once a capture has failed, this process tries no other.
    failed: ClassVar[torch.cuda.CUDAGraph | None] = None

    def __init__(self) -> None:
        # PyTorch's own stream for this belongs to whichever GPU captured first.
        self._pool, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        """Return a quicker way to do the work, or else the work itself."""
        work()  # Triton compiles at the first launch, which cannot be captured
        if Graphs.failed:
            return work
        graph = torch.cuda.CUDAGraph()
        try:
            with (
                _without_garbage_collection(),
                torch.cuda.stream(self._stream),  # which is left even if the capture fails
                torch.cuda.graph(
                    graph, self._pool, self._stream, capture_error_mode="thread_local"
                ),
            ):
                work()
        except RuntimeError as error:
            Graphs.failed = graph  # kept, as the allocator may still point to it
            self._clean_up()
            logger.warning("Running without CUDA graphs, which is slower: %s", first_line(error))
            return work
        return graph.replay

    def _clean_up(self) -> None:
        """A broken capture leaves PyTorch's allocator and its random generator still capturing."""
        with suppress(RuntimeError):
            torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), self._pool)
        with suppress(RuntimeError), torch.cuda.graph(torch.cuda.CUDAGraph(), stream=self._stream):
            torch.zeros(1, device="cuda")


@contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Freeing an old model's graphs or pinned memory would break a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextmanager
def _one_thread() -> Iterator[None]:
    """Run PyTorch on one thread, so that no sum is split. Single rows are quicker that way too."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
