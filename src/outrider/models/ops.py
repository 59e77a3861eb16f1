"""The `Ops` interface that models are written against, and what a back end needs of a model."""

from collections.abc import Sequence
from typing import Protocol, TypeVar

from outrider.models.specs import (
    Activation,
    AttentionSpec,
    Convolution,
    DeltaRule,
    Experts,
    HiddenStateCache,
    HyperConnection,
    Indexer,
    LatentAttention,
    Matrix,
    NgramHashes,
    Norm,
    Rope,
    SharedKvAttention,
    Vector,
)

Tensor = TypeVar("Tensor")

# As an auxiliary layer, this means the hidden state after the final norm.
FINAL_STATE = -1
# A drafter's forward pass takes at most this many rows.
DRAFT_PASS_ROWS = 256


class Ops(Protocol[Tensor]):
    """Operations on one row of features for each token of a batch.

    A back end may record the calls once and replay them, so a tensor has no values to look at.
    A row's result depends on nothing but its own sequence, bit for bit. Only a convolution, and
    attention that is anchored or not causal, also depend on where its segment begins and ends.
    """

    def embed(self, table: Matrix) -> Tensor:
        """Return the table's row for each token of the batch."""

    def embed_positions(self, table: Matrix, first: int) -> Tensor:
        """Return the table's row `first + position` for each token of the batch."""

    def embed_ngrams(self, table: Matrix, hashes: NgramHashes) -> Tensor:
        """Return the table's rows for all the heads, side by side."""

    def add(self, x: Tensor, y: Tensor) -> Tensor: ...

    def scale(self, x: Tensor, factor: float) -> Tensor: ...

    def multiply(self, x: Tensor, weight: Vector) -> Tensor:
        """Return `x * weight`."""

    def split(self, x: Tensor, count: int) -> Sequence[Tensor]:
        """Split the features into `count` equal parts."""

    def concat(self, *parts: Tensor) -> Tensor:
        """Join the features of all parts, side by side."""

    def convolve(self, x: Tensor, deltas: Tensor, convolution: Convolution) -> Tensor: ...

    def norm(self, x: Tensor, norm: Norm) -> Tensor: ...

    def norm_heads(self, x: Tensor, weight: Vector, epsilon: float) -> Tensor:
        """Apply an RMS norm to each run of `weight.size` features."""

    def rotate(self, x: Tensor, rope: Rope, head_size: int, shift: int = 0) -> Tensor:
        """Apply RoPE to each head, at `max(position + shift, 0)`. The shift is not positive."""

    def activate(
        self,
        x: Tensor,
        function: Activation,
        times: Tensor | None = None,
        limit: float | None = None,
    ) -> Tensor:
        """Return `function(x) * times`. An `x` of one feature is broadcast.

        With a `limit`, return `function(min(x, limit)) * clip(times, -limit, limit)`.
        """

    def linear(self, x: Tensor, matrix: Matrix, residual: Tensor | None = None) -> Tensor:
        """Return `x @ matrix.T + bias + residual`."""

    def linears(self, x: Tensor, *matrices: Matrix) -> Sequence[Tensor]:
        """Apply several matrices to one input, which a back end may do in one matmul."""

    def linear_heads(self, x: Tensor, matrix: Matrix) -> Tensor:
        """Apply a stack with one matrix for each head, as its `experts`, and with no bias.

        Matrix h maps run h of `matrix.inputs` features to run h of `matrix.outputs`.
        """

    def stream_coefficients(self, logits: Tensor, connection: HyperConnection) -> Tensor:
        """Return each row's pre, post and mix."""

    def read_streams(self, streams: Tensor, coefficients: Tensor, count: int) -> Tensor:
        """Return `sum(pre[i] * streams[i])`, of `count` streams."""

    def write_streams(self, streams: Tensor, x: Tensor, coefficients: Tensor, count: int) -> Tensor:
        """Return new streams, of which number j is `post[j] * x + sum(mix[i, j] * streams[i])`."""

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, layer: AttentionSpec) -> Tensor:
        """Apply RoPE, store the keys and values in the KV cache, and attend over the cache."""

    def store(self, keys: Tensor, values: Tensor, layer: AttentionSpec) -> None:
        """Apply RoPE to the keys, and store them and the values in the KV cache."""

    def attend_shared(self, queries: Tensor, shared_kv: SharedKvAttention) -> Tensor:
        """Apply RoPE to the queries, and attend over another layer's KV cache."""

    def select_positions(
        self,
        queries: Tensor,
        head_weights: Tensor | None,
        keys: Tensor,
        gates: Tensor | None,
        indexer: Indexer,
    ) -> Tensor:
        """Cache the keys and gates, and return each row's selection. No `head_weights` means ones.

        Its form is the back end's own. Only `attend_latent` reads it, in any number of layers.
        """

    def store_index_keys(self, keys: Tensor, gates: Tensor | None, indexer: Indexer) -> None:
        """Only cache the keys and gates."""

    def attend_latent(
        self,
        queries: Tensor | None,
        latents: Tensor,
        selection: Tensor | None,
        layer: LatentAttention,
        key_queries: Tensor | None = None,
        keys: Tensor | None = None,
    ) -> Tensor:
        """Cache the latents and keys, and attend over the selected positions, or over all."""

    def store_latents(self, latents: Tensor, keys: Tensor | None, layer: LatentAttention) -> None:
        """Only cache the latents and keys."""

    def gated_delta_rule(
        self, x: Tensor, forgetting: Tensor, writing: Tensor, rule: DeltaRule
    ) -> Tensor:
        """Run the recurrence. `writing` has a feature for each value head."""

    def store_hidden(self, x: Tensor, hidden_cache: HiddenStateCache) -> None:
        """Store each row in the hidden-state cache, at its position."""

    def load_hidden(self, hidden_cache: HiddenStateCache, back: int = 1) -> Tensor:
        """Return the hidden state stored `back` positions before each row's, or zeros before 0."""

    def moe(self, x: Tensor, router_logits: Tensor, experts: Experts) -> Tensor:
        """Return the weighted sum of the results of the experts that each row is routed to."""

    def output_rows(self, x: Tensor) -> Tensor:
        """Keep only the rows whose logits the batch asks for."""


class Architecture(Protocol):
    """A model that a back end can run."""

    @property
    def vocab_size(self) -> int: ...

    @property
    def max_positions(self) -> int: ...

    def forward(self, ops: Ops[Tensor]) -> Tensor:
        """Return the logits of the batch's output rows."""


class Target(Architecture, Protocol):
    """A model whose hidden states a draft head can read."""

    def forward_with_hidden_states(
        self, ops: Ops[Tensor], aux_layers: Sequence[int]
    ) -> tuple[Tensor, list[Tensor]]:
        """Run `forward`, and also return all rows' hidden states at the auxiliary layers.

        Number i means the residual stream after i layers, or the mean of the streams if there are
        several. `FINAL_STATE` is also allowed.
        """


class DraftHead(Architecture, Protocol):
    """A model that drafts from a target's hidden states.

    Its state lies in the target's pages, and at each position depends only on the tokens up to
    there, so the prefix cache shares it with those pages. `forward` drafts past the target's last
    position, where `draft_extend` will overwrite what it stored.
    """

    @property
    def aux_layers(self) -> Sequence[int]: ...

    @property
    def borrowed(self) -> Sequence[Matrix]:
        """The target's matrices that the head uses too."""

    def draft_extend(self, ops: Ops[Tensor], states: Sequence[Tensor]) -> None:
        """Store what later drafts need of the target's rows, at the end of its forward pass."""
