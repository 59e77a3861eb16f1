"""The operations that architectures are written in, and the weights and state that they name."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol, TypeVar

Tensor = TypeVar("Tensor")


@dataclass(frozen=True)
class Vector:
    """A one-dimensional weight, by its name in the checkpoint."""

    name: str
    size: int


@dataclass(frozen=True)
class Matrix:
    """A weight that maps `inputs` features to `outputs`, by its name in the checkpoint."""

    name: str
    outputs: int
    inputs: int
    bias: Vector | None = None
    is_output_head: bool = False


@dataclass(frozen=True)
class Attention:
    """One layer of causal attention, and so the keys and values that a sequence keeps for it.

    Features i and i + head_size / 2 of a head rotate by `position * rope_frequencies[i]`.
    """

    layer: int
    heads: int
    kv_heads: int
    head_size: int
    rope_frequencies: tuple[float, ...]


class Ops(Protocol[Tensor]):
    """Operations on one row of features for each token of a batch.

    A back end may record the calls once and replay them, so a tensor has no values to look at.
    A row's result depends on nothing but its own sequence, bit for bit.
    """

    def embed(self, table: Matrix) -> Tensor:
        """The table's row for each token of the batch."""

    def rms_norm(self, x: Tensor, weight: Vector, epsilon: float) -> Tensor:
        """`x / sqrt(mean(x * x) + epsilon) * weight`."""

    def linear(self, x: Tensor, matrix: Matrix, residual: Tensor | None = None) -> Tensor:
        """`x @ matrix.T + bias + residual`."""

    def linears(self, x: Tensor, *matrices: Matrix) -> Sequence[Tensor]:
        """`linear` for several matrices that share their input."""

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, layer: Attention) -> Tensor:
        """Rotate queries and keys, store keys and values, then attend over the stored ones."""

    def swiglu(self, gate: Tensor, up: Tensor) -> Tensor:
        """`gate * sigmoid(gate) * up`."""

    def output_rows(self, x: Tensor) -> Tensor:
        """Only the rows whose logits the batch asks for."""


class Architecture(Protocol):
    @property
    def vocab_size(self) -> int: ...

    @property
    def max_positions(self) -> int: ...

    def forward(self, ops: Ops[Tensor]) -> Tensor:
        """The logits of the batch's output rows."""
