"""The operations that architectures are written in, and the weights and state that they name."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal, Protocol, TypeVar

from outrider.weights.types import Role

Tensor = TypeVar("Tensor")

# "gelu" is the approximation by tanh. "capped_glu" also changes the factor that it comes with:
# `g * sigmoid(GLU_SHARPNESS * g) * (clip(times, -GLU_CAP, GLU_CAP) + 1)`, for g = min(x, GLU_CAP).
Activation = Literal["silu", "gelu", "relu", "sigmoid", "tanh", "capped_glu"]
GLU_SHARPNESS, GLU_CAP = 1.702, 7.0
FINAL_STATE = -1
# A drafter's forward pass takes at most this many rows.
DRAFT_PASS_ROWS = 256


@dataclass(frozen=True)
class Vector:
    name: str
    size: int


@dataclass(frozen=True)
class Matrix:
    """A weight that maps `inputs` features to `outputs`, or one such for each of `experts`.

    The experts' biases lie one after another in the one `bias`.
    """

    name: str
    outputs: int
    inputs: int
    bias: Vector | None = None
    role: Role = "body"
    experts: int = 0

    def of_expert(self, expert: int) -> "Matrix":
        return replace(self, name=f"{self.name}/{expert}", bias=None, experts=0)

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
class Rope:
    """With n frequencies, a head's features i and i + n turn by `position * frequencies[i]`.

    They are also multiplied by `amplitude`. The features from 2n on stay as they are.
    Under LongRoPE, a `short` segment turns by `short_frequencies` instead.
    """

    frequencies: tuple[float, ...] = ()
    amplitude: float = 1.0
    short_frequencies: tuple[float, ...] = ()

    def frequencies_for(self, short: bool) -> tuple[float, ...]:
        return (short and self.short_frequencies) or self.frequencies


@dataclass(frozen=True, kw_only=True)
class Attention:
    """One layer of attention, and so the keys and values that a sequence keeps for it.

    Attributes:
        scale: Multiplies the scores.
        window: A query sees this many positions, its own included.
        anchored: If so, the window is that of its segment's first row, and grows from there.
        first: A query sees no earlier position than this, other than its own.
        causal: If not, a query also sees the rest of its segment.
        windowed: Its keys and values lie in the recent pages, which go once the window has passed.
        sinks: For each head, one more score in the softmax, which has no value and is not scaled.
    """

    layer: int
    heads: int
    kv_heads: int
    head_size: int
    scale: float
    rotation: Rope
    window: int | None = None
    anchored: bool = False
    first: int = 0
    causal: bool = True
    windowed: bool = False
    sinks: Vector | None = None

    def over(self, kv_source: "Attention", anchored: bool = False) -> "SharedKvAttention":
        """Its queries, on the keys and values of `kv_source`, which may be itself."""
        return SharedKvAttention(
            kv_source=kv_source,
            heads=self.heads,
            scale=self.scale,
            rotation=self.rotation,
            anchored=anchored,
        )


@dataclass(frozen=True, kw_only=True)
class SharedKvAttention:
    """Attention of `heads` query heads over the keys and values that `kv_source` has stored.

    A row sees what the lender's row sees. If `anchored`, every row instead turns as at its
    segment's anchor, and sees the positions before that: all, or as many as the lender's window.
    """

    kv_source: Attention
    heads: int
    scale: float
    rotation: Rope
    anchored: bool = False


@dataclass(frozen=True, kw_only=True)
class DeltaRule:
    """A recurrent layer: a causal convolution, and then the gated delta rule for each value head.

    Queries, keys and values lie side by side, as `channels`. With c = `convolution` as
    [channel, `length`], row i's are `silu(sum(c[:, length - 1 - t] * x[i - t]))`, where rows before
    the sequence are zero. Each head of the queries and keys is then divided by
    `sqrt(sum of squares + 1e-6)`, and the queries by `sqrt(key_size)` too. A value head's state
    S is [key_size, value_size] in float32, and starts as zeros:

        S *= exp(decay * softplus(forgetting + forgetting_bias))
        S += outer(key, sigmoid(writing) * (value - key @ S))
        result = query @ S

    Its inputs lie in the recent pages, and S only in snapshots, so undoing rows moves a length.

    Attributes:
        tiled: Value head j has key head `j % key_heads`, and not `j // (value_heads // key_heads)`.
    """

    layer: int
    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    length: int
    convolution: Vector
    decay: Vector
    forgetting_bias: Vector
    tiled: bool = False

    @property
    def channels(self) -> int:
        return 2 * self.key_heads * self.key_size + self.value_heads * self.value_size


@dataclass(frozen=True)
class HiddenStateCache:
    """Features that a sequence keeps for each position, beside its keys and values."""

    name: str
    width: int


State = Attention | HiddenStateCache | DeltaRule


def reach_of(state: State) -> int | None:
    """How far back it reads the recent pages, or None if it lies in those that are kept."""
    if isinstance(state, DeltaRule):
        return state.length - 1
    return state.window if isinstance(state, Attention) and state.windowed else None


@dataclass(frozen=True)
class Convolution:
    """`y[i, c] = sum((base[t, c] + deltas[i, t, c // group_size]) * x[i - t, c])` for t < `length`.

    It reaches no further back than the first row of its segment.
    """

    base: Vector
    length: int
    group_size: int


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
    """Each computes `down(activation(gate(x)) * up(x))`. `bias` is the routing's.

    `scales` multiplies each expert's weight, last of all.
    """

    routing: Routing
    bias: Vector | None
    gate: Matrix
    up: Matrix
    down: Matrix
    activation: Activation
    scales: Vector | None = None


class Ops(Protocol[Tensor]):
    """Operations on one row of features for each token of a batch.

    A back end may record the calls once and replay them, so a tensor has no values to look at.
    A row's result depends on nothing but its own sequence, bit for bit. Only a convolution, and
    attention that is anchored or not causal, also depend on where its segment begins and ends.
    """

    def embed(self, table: Matrix) -> Tensor:
        """The table's row for each token of the batch."""

    def embed_positions(self, table: Matrix, first: int) -> Tensor:
        """The table's row `first + position` for each token of the batch."""

    def add(self, x: Tensor, y: Tensor) -> Tensor: ...

    def scale(self, x: Tensor, factor: float) -> Tensor: ...

    def multiply(self, x: Tensor, weight: Vector) -> Tensor:
        """`x * weight`."""

    def split(self, x: Tensor, count: int) -> Sequence[Tensor]:
        """Its features, in equal stretches."""

    def concat(self, *parts: Tensor) -> Tensor:
        """Their features, side by side."""

    def convolve(self, x: Tensor, deltas: Tensor, convolution: Convolution) -> Tensor: ...

    def norm(self, x: Tensor, norm: Norm) -> Tensor: ...

    def norm_heads(self, x: Tensor, weight: Vector, epsilon: float) -> Tensor:
        """An RMS norm of each stretch of `weight.size` features."""

    def activate(self, x: Tensor, function: Activation, times: Tensor | None = None) -> Tensor:
        """`function(x) * times`. An `x` of one feature stands for all those of `times`."""

    def linear(self, x: Tensor, matrix: Matrix, residual: Tensor | None = None) -> Tensor:
        """`x @ matrix.T + bias + residual`."""

    def linears(self, x: Tensor, *matrices: Matrix) -> Sequence[Tensor]:
        """`linear` for several matrices that share their input."""

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, layer: Attention) -> Tensor:
        """Rotate queries and keys, store keys and values, then attend over the stored ones."""

    def store(self, keys: Tensor, values: Tensor, layer: Attention) -> None:
        """`attend`, without queries."""

    def attend_shared(self, queries: Tensor, shared_kv: SharedKvAttention) -> Tensor:
        """`attend`, without keys and values."""

    def gated_delta_rule(
        self, x: Tensor, forgetting: Tensor, writing: Tensor, rule: DeltaRule
    ) -> Tensor:
        """The gates have a feature for each value head."""

    def store_hidden(self, x: Tensor, hidden_cache: HiddenStateCache) -> None:
        """File each row under its position."""

    def load_hidden(self, hidden_cache: HiddenStateCache) -> Tensor:
        """What is filed under the position before each row's, or zeros at position 0."""

    def moe(self, x: Tensor, router_logits: Tensor, experts: Experts) -> Tensor:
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


class Target(Architecture, Protocol):
    def trace(self, ops: Ops[Tensor], aux_layers: Sequence[int]) -> tuple[Tensor, list[Tensor]]:
        """`forward`, and the hidden states of all rows at each tap.

        Tap i is the residual stream after i layers, and `FINAL_STATE` is what the output head sees.
        """


class DraftHead(Architecture, Protocol):
    """Drafts from a target's hidden states. Its state lies in the target's pages, and at each
    position depends on the tokens up to there alone. So it is shared and reused with those pages.

    `forward` drafts past the target's last position, where `draft_extend` will overwrite it.
    """

    @property
    def aux_layers(self) -> Sequence[int]: ...

    @property
    def borrowed(self) -> Sequence[Matrix]:
        """The target's matrices that it uses too."""

    def draft_extend(self, ops: Ops[Tensor], states: Sequence[Tensor]) -> None:
        """Ends each of the target's passes, and stores what later drafts need of its rows."""
