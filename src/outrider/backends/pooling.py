"""The contract between the pooling loop and whatever runs an embedder's or a reranker's network."""

from collections.abc import Generator, Sequence
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from outrider.system.arrays import FloatArray


class PoolingInput(NamedTuple):
    """One text, or a query joined with a document.

    Attributes:
        pooled: The positions whose final hidden states are averaged. There is at least one.
        second: The position from which tokens are of type 1, if any are.
    """

    tokens: NDArray[np.int32]
    pooled: range
    second: int | None = None


# It yields between short forward passes, and returns each text's pooled state.
PoolingJob = Generator[None, None, list[FloatArray]]


class Lane(Protocol):
    """Runs one batch at a time, of up to `tokens` in all. Lanes take turns, pass by pass."""

    @property
    def tokens(self) -> int: ...

    def run(self, texts: Sequence[PoolingInput]) -> PoolingJob:
        """Start a batch. A text's result depends on nothing but that text, bit for bit."""
