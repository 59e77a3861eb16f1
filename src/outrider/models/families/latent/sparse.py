"""What the families with sparse attention have in common: an indexer, which layers may share."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from outrider.models.attention.indexer import LightningIndexer, SharedSelection
from outrider.models.attention.mla import MultiHeadLatentAttention
from outrider.models.families.base import Count, CountOrZero
from outrider.models.families.latent.base import HeadSize, LatentFamily
from outrider.models.row_order import RowOrder, pairs_apart
from outrider.weights.checkpoint import Checkpoint


def _spelled_out(types: object) -> object:
    """Read a pattern such as "FSS", or GGUF's flags, as the list that a config would have."""
    if not isinstance(types, str | list):
        return types
    return ["full" if t in ("F", True) else "shared" if t in ("S", False) else t for t in types]


_IndexerTypes = Annotated[list[Literal["full", "shared"]] | None, BeforeValidator(_spelled_out)]


class SparseLatentFamily(LatentFamily):
    q_lora_rank: Count = 1536
    index_n_heads: Count = 32
    index_head_dim: HeadSize = 128
    index_topk: int = Field(2048, gt=0, le=65536)
    indexer_rope_interleave: bool = False
    # Each of these three, if it is given, overrides those after it.
    indexer_types: _IndexerTypes = None
    index_topk_pattern: _IndexerTypes = None
    index_topk_freq: CountOrZero | None = 1
    index_skip_topk_offset: CountOrZero = 2

    @classmethod
    def gguf_fields(cls, metadata: Mapping[str, Any], checkpoint: Checkpoint) -> dict[str, Any]:
        return super().gguf_fields(metadata, checkpoint) | {
            "index_n_heads": metadata.get("attention.indexer.head_count"),
            "index_head_dim": metadata.get("attention.indexer.key_length"),
            "index_topk": metadata.get("attention.indexer.top_k"),
            "indexer_types": metadata.get("attention.indexer.types"),
        }

    def mla(self, number: int) -> MultiHeadLatentAttention:
        attention = super().mla(number)
        if self._has_indexer(number):
            return replace(attention, indexer=self.indexer())
        if not self.follows_a_selection(number):
            raise ValueError(f"layer {number} has no indexer, and follows no layer that has one")
        return replace(attention, indexer=SharedSelection())

    def indexer(self) -> LightningIndexer:
        return LightningIndexer(
            heads=self.index_n_heads,
            head_size=self.index_head_dim,
            top_k=self.index_topk,
            rope=self.rope if self.head_size else None,
        )

    def order_rows(self) -> dict[str, RowOrder]:
        if not (self.head_size and self.indexer_rope_interleave):
            return super().order_rows()
        queries = pairs_apart(self.index_n_heads, self.index_head_dim, self.head_size)
        key = queries[: self.index_head_dim]
        own = {"indexer_q_b": queries, "indexer_k": key, "indexer_k_norm": key}
        return super().order_rows() | own

    def follows_a_selection(self, number: int) -> bool:
        return number > 0

    def _has_indexer(self, number: int) -> bool:
        if number >= self.num_hidden_layers:  # An MTP layer has its own.
            return True
        if not (types := self.indexer_types or self.index_topk_pattern):
            every = self.index_topk_freq or 1
            return max(number - self.index_skip_topk_offset + 1, 0) % every == 0
        if number >= len(types):
            raise ValueError("index_topk_pattern must have an entry for each layer")
        return types[number] == "full"
