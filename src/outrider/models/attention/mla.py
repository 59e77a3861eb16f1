"""Multi-head latent attention (MLA) without RoPE, over the positions that an indexer selects."""

from dataclasses import dataclass, replace

from outrider.models.attention.indexer import PooledIndexer
from outrider.models.layer import Layer
from outrider.models.ops import LatentAttention, Ops, Tensor


@dataclass(frozen=True, kw_only=True)
class MultiHeadLatentAttention:
    """The absorbed form: a head's key matrix acts on its query, and its value matrix on its result.

    Expanding the latents into keys and values would round differently, so prefill does not either.
    """

    heads: int
    query_rank: int
    latent_size: int
    key_size: int
    value_size: int
    indexer: PooledIndexer

    def forward(
        self, ops: Ops[Tensor], layer: Layer, x: Tensor, residual: Tensor | None = None
    ) -> Tensor:
        hidden, heads = layer.hidden_size, self.heads
        rank, latent = self.query_rank, self.latent_size
        query_latent, latents = ops.linears(
            x, layer.matrix("attn_q_a", rank, hidden), layer.matrix("attn_kv_a_mqa", latent, hidden)
        )
        query_latent = ops.norm(query_latent, layer.norm.named(layer.name("attn_q_a_norm"), rank))
        latents = ops.norm(latents, layer.norm.named(layer.name("attn_kv_a_norm"), latent))
        selection = self.indexer.select(ops, layer, x, query_latent, rank)

        key_matrices = replace(layer.matrix("attn_k_b", latent, self.key_size), experts=heads)
        value_matrices = replace(layer.matrix("attn_v_b", self.value_size, latent), experts=heads)
        spec = LatentAttention(
            layer=layer.number, heads=heads, latent_size=latent, scale=self.key_size**-0.5
        )
        queries = ops.linear(query_latent, layer.matrix("attn_q_b", heads * self.key_size, rank))
        x = ops.attend_latent(ops.linear_heads(queries, key_matrices), latents, selection, spec)
        output = layer.matrix("attn_output", hidden, heads * self.value_size)
        return layer.add_linear(ops, ops.linear_heads(x, value_matrices), output, residual)
