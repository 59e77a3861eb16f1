"""The operations that architectures are written in, and the weights and state that they name."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal, Protocol, TypeVar

Tensor = TypeVar("Tensor")

# "gelu" is the approximation by tanh.
Activation = Literal["silu", "gelu", "relu"]
# Rounding hurts a "head" more than the "body". A "sensitive" matrix is small, and never rounded.
Role = Literal["body", "head", "sensitive"]


@dataclass(frozen=True)
class Vector:
    name: str
    size: int


@dataclass(frozen=True)
class Matrix:
    """A weight that maps `inputs` features to `outputs`, or one such for each of `experts`."""

    name: str
    outputs: int
    inputs: int
    bias: Vector | None = None
    role: Role = "body"
    experts: int = 0

    def of_expert(self, expert: int) -> "Matrix":
        return replace(self, name=f"{self.name}/{expert}", experts=0)

    def parts(self) -> Iterator["Matrix"]:
        """Each expert's matrix, or just this one."""
        return map(self.of_expert, range(self.experts)) if self.experts else iter([self])


@dataclass(frozen=True)
class Norm:
    """`x / sqrt(mean(x * x) + epsilon) * weight + bias`, less x's mean first if `centered`."""

    weight: Vector
    epsilon: float
    bias: Vector | None = None
    centered: bool = False


@dataclass(frozen=True)
class Rotation:
    """With n frequencies, a head's features i and i + n turn by `position * frequencies[i]`.

    They are also multiplied by `amplitude`. The features from 2n on stay as they are.
    """

    frequencies: tuple[float, ...] = ()
    amplitude: float = 1.0


@dataclass(frozen=True, kw_only=True)
class Attention:
    """One layer of causal attention, and so the keys and values that a sequence keeps for it.

    Attributes:
        scale: Multiplies the scores.
        window: A query sees this many positions, its own included.
    """

    layer: int
    heads: int
    kv_heads: int
    head_size: int
    scale: float
    rotation: Rotation
    window: int | None = None


@dataclass(frozen=True, kw_only=True)
class Routing:
    """A row goes to the `chosen` experts with the best score plus bias, weighted by their scores.

    Attributes:
        normalized: The weights are divided by their sum, before `scale` multiplies them.
        groups: The experts are cut into this many groups. Only the `chosen_groups` whose best two
            add up to the most may be chosen from.
    """

    experts: int
    chosen: int
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    normalized: bool = True
    scale: float = 1.0
    groups: int = 1
    chosen_groups: int = 1


@dataclass(frozen=True, kw_only=True)
class Experts:
    """Each computes `down(activation(gate(x)) * up(x))`. `bias` is the routing's."""

    routing: Routing
    bias: Vector | None
    gate: Matrix
    up: Matrix
    down: Matrix
    activation: Activation


class Ops(Protocol[Tensor]):
    """Operations on one row of features for each token of a batch.

    A back end may record the calls once and replay them, so a tensor has no values to look at.
    A row's result depends on nothing but its own sequence, bit for bit.
    """

    def embed(self, table: Matrix) -> Tensor:
        """The table's row for each token of the batch."""

    def embed_positions(self, table: Matrix, first: int) -> Tensor:
        """The table's row `first + position` for each token of the batch."""

    def add(self, x: Tensor, y: Tensor) -> Tensor: ...

    def scale(self, x: Tensor, factor: float) -> Tensor: ...

    def norm(self, x: Tensor, norm: Norm) -> Tensor: ...

    def norm_heads(self, x: Tensor, weight: Vector, epsilon: float) -> Tensor:
        """An RMS norm of each stretch of `weight.size` features."""

    def activate(self, x: Tensor, function: Activation, times: Tensor | None = None) -> Tensor:
        """`function(x) * times`."""

    def linear(self, x: Tensor, matrix: Matrix, residual: Tensor | None = None) -> Tensor:
        """`x @ matrix.T + bias + residual`."""

    def linears(self, x: Tensor, *matrices: Matrix) -> Sequence[Tensor]:
        """`linear` for several matrices that share their input."""

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, layer: Attention) -> Tensor:
        """Rotate queries and keys, store keys and values, then attend over the stored ones."""

    def mix_experts(self, x: Tensor, router_logits: Tensor, experts: Experts) -> Tensor:
        """The weighted sum of the results of the experts that each row is routed to."""

    def output_rows(self, x: Tensor) -> Tensor:
        """Only the rows whose logits the batch asks for."""


class Architecture(Protocol):
    @property
    def vocab_size(self) -> int: ...

    @property
    def max_positions(self) -> int: ...

    def forward(self, ops: Ops[Tensor]) -> Tensor:
        """The logits of the batch's output rows."""
