"""What the ops are told: their weights, their settings, and the state that they keep."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

from outrider.weights.types import Role

# "gelu" is the approximation by tanh, and "gelu_erf" is exact.
# "capped_glu" also changes the factor that it comes with:
# `g * sigmoid(GLU_SHARPNESS * g) * (clip(times, -GLU_CAP, GLU_CAP) + 1)`, for g = min(x, GLU_CAP).
# "root_sigmoid" is `sigmoid(sign(x) * sqrt(max(abs(x), LEAST_SQUARE)))`.
Activation = Literal[
    "silu", "gelu", "relu", "sigmoid", "tanh", "capped_glu", "gelu_erf", "identity", "root_sigmoid"
]
GLU_SHARPNESS, GLU_CAP, LEAST_SQUARE = 1.702, 7.0, 1e-6


@dataclass(frozen=True)
class Vector:
    """A weight of one dimension, such as a bias or a norm's gain."""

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
        """Yield each expert's matrix, or just this one if it has no experts."""
        return map(self.of_expert, range(self.experts)) if self.experts else iter([self])


@dataclass(frozen=True)
class Norm:
    """The norm `x / sqrt(mean(x * x) + epsilon) * weight + bias`.

    If `centered`, it is a layer norm, which first subtracts the mean of x.
    """

    weight: Vector
    epsilon: float
    bias: Vector | None = None
    centered: bool = False


@dataclass(frozen=True)
class Rope:
    """A RoPE: with n frequencies, features i and i + n rotate by `position * frequencies[i]`.

    They are also multiplied by `amplitude`. A head's features from 2n on stay as they are.
    Under LongRoPE, a `short` segment uses `short_frequencies` instead.
    """

    frequencies: tuple[float, ...] = ()
    amplitude: float = 1.0
    short_frequencies: tuple[float, ...] = ()

    def frequencies_for(self, short: bool) -> tuple[float, ...]:
        return (short and self.short_frequencies) or self.frequencies


@dataclass(frozen=True, kw_only=True)
class AttentionSpec:
    """One layer of attention, and so the KV cache that a sequence keeps for it."""

    layer: int
    heads: int
    kv_heads: int
    head_size: int
    scale: float  # It multiplies the scores.
    rope: Rope
    window: int | None = None  # The positions that a query sees, its own included.
    anchored: bool = False  # The window is that of the segment's first row, and grows from there.
    first: int = 0  # A query sees no earlier position than this, other than its own.
    causal: bool = True  # If false, a query also sees the rest of its segment.
    windowed: bool = False  # The cache lies in window pages, which are freed behind the window.
    sinks: Vector | None = None  # For each head, one more score, unscaled and with no value.
    softcap: float | None = None  # A scaled score s becomes `softcap * tanh(s / softcap)`.

    def over(self, kv_source: "AttentionSpec", anchored: bool = False) -> "SharedKvAttention":
        """Describe this layer's queries attending over the KV cache of `kv_source`."""
        return SharedKvAttention(
            kv_source=kv_source,
            heads=self.heads,
            scale=self.scale,
            rope=self.rope,
            anchored=anchored,
        )


@dataclass(frozen=True, kw_only=True)
class SharedKvAttention:
    """Attention of `heads` query heads over the KV cache that `kv_source` has stored.

    A row sees what the same row of `kv_source` sees. If `anchored`, every row instead gets the RoPE
    of its segment's anchor, and sees the positions before that, within the window of `kv_source`.
    """

    kv_source: AttentionSpec
    heads: int
    scale: float
    rope: Rope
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

    With a `lower_bound` it is Kimi's delta attention (KDA). `forgetting` and its bias are then
    [value head, key_size], `decay` still has one number for each head, and row k of S decays as

        S[k] *= exp(lower_bound * sigmoid(-decay * (forgetting[k] + forgetting_bias[k])))

    The inputs lie in window pages, and S only in state checkpoints, so a rollback moves a length.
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
    # Value head j has key head `j % key_heads`, and not `j // (value_heads // key_heads)`.
    tiled: bool = False
    lower_bound: float | None = None

    @property
    def decays_per_head(self) -> int:
        """How many features of `forgetting` each value head has."""
        return 1 if self.lower_bound is None else self.key_size

    @property
    def channels(self) -> int:
        return 2 * self.key_heads * self.key_size + self.value_heads * self.value_size


@dataclass(frozen=True)
class HiddenStateCache:
    """Hidden states that a sequence keeps for each position, in the pages of its KV cache.

    With a `reach`, they lie in window pages, and may be read that many positions later. Without,
    they stay, for the next position alone to read.
    """

    name: str
    width: int
    reach: int | None = None


@dataclass(frozen=True, kw_only=True)
class NgramHashes:
    """The rows of an embedding table for the n-grams that end at a token, one for each head.

    The n-grams are from 2 to `len(multipliers)` long, and each length has an equal run of heads.
    With t[k] as the token k positions back, head h takes this row:

        offsets[h] + xor(t[k] * multipliers[k] for k in range(n)) % sizes[h]

    No product reaches 2 ** 63. An earlier `boundary` token hides those before it, which then count
    as that token, as do those before the sequence. The last tokens lie in window pages.
    """

    layer: int
    multipliers: tuple[int, ...]
    sizes: tuple[int, ...]
    offsets: tuple[int, ...]
    boundary: int

    @property
    def heads_per_length(self) -> int:
        return len(self.sizes) // (len(self.multipliers) - 1)


@dataclass(frozen=True, kw_only=True)
class LatentAttention:
    """Multi-head latent attention (MLA) in its absorbed form, and so its cache of latents.

    A position has one latent for all heads, and one key if there is a `key_size`. Over the
    positions p that a row has selected, in ascending order, a head gives

        softmax(scale * (query @ latent[p] + key_query @ key[p])) @ latent[p]

    Without the first product, this is attention over one KV head, whose value is the latent.
    A head's bits do not depend on how many `heads` there are, so ranks can share them out.
    """

    layer: int
    heads: int
    latent_size: int
    scale: float
    key_size: int = 0
    first: Literal[0, 1] = 0  # A query sees no earlier position than this, other than its own.


@dataclass(frozen=True, kw_only=True)
class Indexer:
    """Sparse attention's choice of positions, and so its cache of their keys and gates.

    Pool n is the `pool_size` positions from `n * pool_size` on, and never crosses a page. With
    `gate_bias` as [pool_size, head_size], and a softmax over the pool's positions for each feature:

        pool_key = sum(softmax(gates + gate_bias) * keys)
        score = sum(head_weights[h] * relu(queries[h] @ pool_key) for h in range(heads))

    Without a `gate_bias` there are no gates, and a pool's key is that of its last position.

    The row at position p scores the `(p + 1) // pool_size` complete pools. It selects the positions
    of the best `chosen_pools`, or of all if they are fewer, and the rest of those up to p, which
    lie in the open pool. Of equal scores, 0.0 and -0.0 included, the lower pool wins.

    A rollback only moves a length. A back end may also cache a pool's key, if it makes it anew
    whenever the pool's last position is stored.
    """

    layer: int
    heads: int
    head_size: int
    pool_size: int
    chosen_pools: int
    gate_bias: Vector | None = None

    @property
    def most_selected(self) -> int:
        """The most positions that a row selects."""
        return (self.chosen_pools + 1) * self.pool_size - 1


State = AttentionSpec | HiddenStateCache | DeltaRule | LatentAttention | Indexer | NgramHashes


def window_reach(state: State) -> int | None:
    """Return how many positions back a state reads window pages, or None if it uses none."""
    if isinstance(state, DeltaRule):
        return state.length - 1
    if isinstance(state, NgramHashes):
        return len(state.multipliers) - 1
    if isinstance(state, HiddenStateCache):
        return state.reach
    return state.window if isinstance(state, AttentionSpec) and state.windowed else None


@dataclass(frozen=True)
class Convolution:
    """A causal convolution with weights for each row, which stops at its segment's first row.

    `y[i, c] = sum((base[t, c] + deltas[i, t, c // group_size]) * x[i - t, c])`, for t < `length`.
    """

    base: Vector
    length: int
    group_size: int


@dataclass(frozen=True, kw_only=True)
class HyperConnection:
    """How a block reads and writes n residual `streams`, which lie side by side in a row (mHC).

    A row's logits and `base` each have three parts, of n, n and n * n features. With
    `z = logits * scales[part] + base`, its coefficients are these three, side by side:

        pre = sigmoid(z) + epsilon
        post = 2 * sigmoid(z)
        mix = softmax(z as [n, n], along each row) + epsilon, and then Sinkhorn's iterations

    Each of the `iterations` divides the rows of mix by `their sums + epsilon`, and then its
    columns likewise. The first one leaves out the rows.
    """

    streams: int
    iterations: int
    epsilon: float
    base: Vector
    scales: Vector


@dataclass(frozen=True, kw_only=True)
class Routing:
    """A row goes to the `chosen` experts with the best score plus bias, weighted by score."""

    experts: int
    chosen: int
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    normalized: bool = True  # The weights are divided by their sum, before `scale` multiplies them.
    scale: float = 1.0
    # The experts form equal groups. Only the `chosen_groups` whose best `group_ranks` add up to
    # the most may be chosen from.
    groups: int = 1
    chosen_groups: int = 1
    group_ranks: Literal[1, 2] = 2


@dataclass(frozen=True, kw_only=True)
class Experts:
    """A MoE layer's experts, of which each computes `down(activation(gate(x)) * up(x))`.

    `bias` is the routing's bias. `scales` multiplies each expert's routing weight, last of all.
    `limit` is that of `Ops.activate`.
    """

    routing: Routing
    bias: Vector | None
    gate: Matrix
    up: Matrix
    down: Matrix
    activation: Activation
    scales: Vector | None = None
    limit: float | None = None
