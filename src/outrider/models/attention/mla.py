"""Multi-head latent attention (MLA), over all positions or those that an indexer selects."""

from dataclasses import dataclass, replace
from typing import Literal

from outrider.models.attention.indexer import LightningIndexer, SharedSelection
from outrider.models.layer import Layer, NormConfig
from outrider.models.ops import Ops, Tensor
from outrider.models.rope import RopeConfig
from outrider.models.specs import LatentAttention, Matrix


@dataclass(frozen=True, kw_only=True)
class MultiHeadLatentAttention:
    """The absorbed form: a head's key matrix acts on its query, and its value matrix on its result.

    Expanding the latents into keys and values would round differently, so prefill does not either.
    With a `rope`, each query has a further part that rotates, and all heads share one such key.
    """

    heads: int
    query_rank: int | None  # None means that one matrix makes the queries.
    latent_size: int
    key_size: int  # It leaves out the part that rotates.
    value_size: int
    norm: NormConfig  # For the latents and the queries' low rank.
    rope: RopeConfig | None = None
    indexer: LightningIndexer | SharedSelection | None = None
    exact_key_matrices: bool = False  # They were quantized once, and may not be rounded again.
    first: Literal[0, 1] = 0  # As in `LatentAttention`.

    def forward(
        self, ops: Ops[Tensor], layer: Layer, x: Tensor, residual: Tensor | None = None
    ) -> Tensor:
        queries, latents, keys = self._project(ops, layer, x)
        selection = None
        if rank := self.query_rank:
            low_rank = ops.norm(queries[0], self.norm.named(layer.name("attn_q_a_norm"), rank))
            if self.indexer:
                selection = self.indexer.select(ops, layer, x, low_rank, rank)
            queries = [*ops.linears(low_rank, *self._query_matrices(layer, "attn_q_b", rank))]

        to_latent = self._of_each_head(layer, "attn_k_b", self.latent_size, self.key_size)
        if self.exact_key_matrices:
            to_latent = replace(to_latent, role="sensitive")
        absorbed = ops.linear_heads(queries[0], to_latent)
        rotated = ops.rotate(queries[1], self.rope.for_ops, self.rope.size) if self.rope else None
        x = ops.attend_latent(absorbed, latents, selection, self._spec(layer), rotated, keys)
        to_values = self._of_each_head(layer, "attn_v_b", self.value_size, self.latent_size)
        output = layer.matrix("attn_output", layer.hidden_size, self.heads * self.value_size)
        return layer.add_linear(ops, ops.linear_heads(x, to_values), output, residual)

    def store(self, ops: Ops[Tensor], layer: Layer, x: Tensor) -> None:
        """Cache what later rows attend to, without attending."""
        _, latents, keys = self._project(ops, layer, x)
        ops.store_latents(latents, keys, self._spec(layer))
        if isinstance(self.indexer, LightningIndexer):
            self.indexer.store(ops, layer, x)

    def _project(
        self, ops: Ops[Tensor], layer: Layer, x: Tensor
    ) -> tuple[list[Tensor], Tensor, Tensor | None]:
        """Return the queries' parts or their low rank, the latents, and the rotated keys."""
        hidden, rope = layer.hidden_size, self.rope
        matrices = [layer.matrix("attn_kv_a_mqa", self.latent_size, hidden)]
        matrices += [layer.matrix("attn_k_rope", rope.size, hidden)] if rope else []
        if self.query_rank:
            matrices.append(layer.matrix("attn_q_a", self.query_rank, hidden))
        else:
            matrices += self._query_matrices(layer, "attn_q", hidden)
        latents, *rest = ops.linears(x, *matrices)
        latents = ops.norm(latents, self.norm.named(layer.name("attn_kv_a_norm"), self.latent_size))
        keys = ops.rotate(rest.pop(0), rope.for_ops, rope.size) if rope else None
        return rest, latents, keys

    def _query_matrices(self, layer: Layer, module: str, inputs: int) -> list[Matrix]:
        sizes = {module: self.key_size} | ({"attn_q_rope": self.rope.size} if self.rope else {})
        return [layer.matrix(name, self.heads * size, inputs) for name, size in sizes.items()]

    def _of_each_head(self, layer: Layer, module: str, outputs: int, inputs: int) -> Matrix:
        return replace(layer.matrix(module, outputs, inputs), experts=self.heads)

    def _spec(self, layer: Layer) -> LatentAttention:
        rotated, gain = (self.rope.size, self.rope.score_gain) if self.rope else (0, 1)
        return LatentAttention(
            layer=layer.number,
            heads=self.heads,
            latent_size=self.latent_size,
            scale=gain * (self.key_size + rotated) ** -0.5,
            key_size=rotated,
            first=self.first,
        )
