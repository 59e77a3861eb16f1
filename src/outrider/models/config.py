"""The description of a decoder, which a family makes from its config.json."""

from dataclasses import dataclass

from outrider.models.attention.gqa import GroupedQueryAttention
from outrider.models.gemma_layers import PerLayerEmbedding
from outrider.models.layer import Layer, NormConfig


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """A decoder's layers, and what comes before and after them. The defaults are Llama's."""

    vocab_size: int
    max_positions: int
    hidden_size: int
    layers: tuple[Layer, ...]
    final_norm: NormConfig | None
    tied: bool  # The token embedding is also the output matrix.
    embedding_size: int | None = None  # If it is not the hidden size, matrices map between them.
    embedding_scale: float = 1.0
    first_position: int | None = None  # With learned positions, their table's row for position 0.
    per_layer_embedding: PerLayerEmbedding | None = None
    streams: int = 1  # Residual streams start as copies of the embedding.
    logit_scale: float = 1.0
    logit_softcap: float | None = None

    @property
    def short_context(self) -> int:
        """The longest sequence that gets LongRoPE's short factors, or 0 if no layer has any."""
        attentions = (layer.attention for layer in self.layers)
        ropes = (each.rope for each in attentions if isinstance(each, GroupedQueryAttention))
        return max((rope.short_context for rope in ropes if rope), default=0)
