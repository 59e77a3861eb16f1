"""Gemma 4's assistant, which drafts one token after another over its target's keys and values.

It stores none of its own. Every guess of a chain stands at the position of the first, and knows
of the guesses before it only through the hidden state that the last one left in the memo.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from outrider.models.layer import Layer, matrix_of, norm_of
from outrider.models.ops import FINAL_STATE, HiddenStateCache, Matrix, Ops, Tensor


@dataclass(frozen=True, kw_only=True)
class Assistant:
    """
    Attributes:
        embedding: The target's, as is `embedding_scale`.
        centroids: If given, a row is their scores and then the features for `output`, of which the
            readout needs only a few rows.
    """

    layers: tuple[Layer, ...]
    embedding: Matrix
    embedding_scale: float
    output: Matrix
    centroids: Matrix | None
    max_positions: int
    aux_layers: tuple[int, ...] = (FINAL_STATE,)

    @property
    def vocab_size(self) -> int:
        return self.embedding.outputs

    @property
    def borrowed(self) -> tuple[Matrix, ...]:
        return (self.embedding,)

    def draft_extend(self, ops: Ops[Tensor], states: Sequence[Tensor]) -> None:
        [final_state] = states
        ops.store_hidden(final_state, self._hidden_cache)

    def forward(self, ops: Ops[Tensor]) -> Tensor:
        """For segments of one row."""
        spec, outer = self.layers[0].spec, self._hidden_cache.width
        token = ops.scale(ops.embed(self.embedding), self.embedding_scale)
        both = ops.concat(token, ops.load_hidden(self._hidden_cache))
        x = ops.linear(both, matrix_of("nextn.pre_projection", spec.hidden_size, 2 * outer))
        for layer in self.layers:
            x = layer.finish(ops, layer.add_feed_forward(ops, layer.add_attention(ops, x)))
        x = ops.norm(x, norm_of(spec, "output_norm"))
        state = ops.linear(x, matrix_of("nextn.post_projection", outer, spec.hidden_size))
        ops.store_hidden(state, self._hidden_cache)
        x = ops.output_rows(x)
        if self.centroids:
            return ops.concat(ops.linear(x, self.centroids), x)
        return ops.linear(x, self.output)

    @property
    def _hidden_cache(self) -> HiddenStateCache:
        return HiddenStateCache("hidden state", self.embedding.inputs)
