"""Gemma 4's assistant, which drafts one token after another over its target's KV cache.

It has no KV cache of its own. Every token of a draft stands at the position of the first, and
knows of those before it only through the hidden state that the last one left in the cache.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from outrider.models.heads.parts import HeadBase
from outrider.models.layer import matrix_of
from outrider.models.ops import Ops, Tensor
from outrider.models.specs import HiddenStateCache, Matrix


@dataclass(frozen=True, kw_only=True)
class Assistant(HeadBase):
    embedding_scale: float  # This and the embedding are the target's.
    # With centroids, a row of the result holds their scores and then the features for `output`,
    # of which the readout needs only a few rows.
    centroids: Matrix | None

    def draft_extend(self, ops: Ops[Tensor], states: Sequence[Tensor]) -> None:
        [final_state] = states
        ops.store_hidden(final_state, self._hidden_cache)

    def forward(self, ops: Ops[Tensor]) -> Tensor:
        """Draft one token for each segment, which must be of one row."""
        width, outer = self.hidden_size, self._hidden_cache.width
        token = ops.scale(ops.embed(self.embedding), self.embedding_scale)
        both = ops.concat(token, ops.load_hidden(self._hidden_cache))
        x = ops.linear(both, matrix_of("nextn.pre_projection", width, 2 * outer))
        for layer in self.layers:
            x = layer.add_ffn(ops, layer.add_attention(ops, x))
        x = self._normed(ops, x, "output_norm")
        state = ops.linear(x, matrix_of("nextn.post_projection", outer, width))
        ops.store_hidden(state, self._hidden_cache)
        x = ops.output_rows(x)
        if self.centroids:
            return ops.concat(ops.linear(x, self.centroids), x)
        return ops.linear(x, self.output)

    @property
    def _hidden_cache(self) -> HiddenStateCache:
        return HiddenStateCache("hidden state", self.embedding.inputs)
