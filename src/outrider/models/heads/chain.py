"""EAGLE-3 and MTP, which draft one token after another.

The row at position i pairs token i with the hidden state of position i - 1. That is the target's
wherever the target has run. Further on it is the head's own, in the same hidden-state cache.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Final, Literal

from outrider.models.heads.parts import HeadBase, HeadLayer, LatentHeadLayer
from outrider.models.layer import Layer, matrix_of
from outrider.models.ops import Ops, Tensor
from outrider.models.specs import HiddenStateCache

# Position 0 has no state before it, so its row is never attended to.
FIRST_POSITION: Final = 1


@dataclass(frozen=True, kw_only=True)
class ChainHead(HeadBase, ABC):
    layers: tuple[HeadLayer | LatentHeadLayer, ...]
    output_norm: str
    feeds_normed: bool  # The next draft token gets the hidden state from after the output norm.

    def draft_extend(self, ops: Ops[Tensor], states: Sequence[Tensor]) -> None:
        ops.store_hidden(self._fuse(ops, states), self._hidden_cache)
        _, inputs = self._up_to_the_last_layer(ops)
        self.layers[-1].store_kv(ops, inputs)

    def forward(self, ops: Ops[Tensor]) -> Tensor:
        """Draft one token for each segment, which must be of one row."""
        x = _through(ops, self.layers[-1], *self._up_to_the_last_layer(ops))
        normed = self._normed(ops, x, self.output_norm)
        ops.store_hidden(normed if self.feeds_normed else x, self._hidden_cache)
        return ops.linear(ops.output_rows(normed), self.output)

    @abstractmethod
    def _fuse(self, ops: Ops[Tensor], states: Sequence[Tensor]) -> Tensor:
        """Combine the target's hidden states into one of the head's width."""

    @abstractmethod
    def _enter(self, ops: Ops[Tensor], token: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """Return the first layer's residual, and the input of its attention."""

    @property
    def _hidden_cache(self) -> HiddenStateCache:
        return HiddenStateCache("hidden state", self.hidden_size)

    def _up_to_the_last_layer(self, ops: Ops[Tensor]) -> tuple[Tensor, Tensor]:
        x, inputs = self._enter(ops, ops.embed(self.embedding), ops.load_hidden(self._hidden_cache))
        for layer, following in pairwise(self.layers):
            x = _through(ops, layer, x, inputs)
            inputs = following.normed(ops, x, "attn_norm")
        return x, inputs


@dataclass(frozen=True, kw_only=True)
class Eagle3(ChainHead):
    target_width: int
    aux_norm: Literal["each", "together"] | None  # How the auxiliary hidden states get a norm.
    norm_before_residual: bool

    def _fuse(self, ops: Ops[Tensor], states: Sequence[Tensor]) -> Tensor:
        size, width = self.target_width, len(states) * self.target_width
        if self.aux_norm == "each":
            states = [self._normed(ops, x, f"blk.{n}.fc_norm", size) for n, x in enumerate(states)]
        x = ops.concat(*states)
        if self.aux_norm == "together":
            x = self._normed(ops, x, "input_norm", width)
        return ops.linear(x, matrix_of("fc", self.hidden_size, width))

    def _enter(self, ops: Ops[Tensor], token: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        layer = self.layers[0]
        normed = layer.normed(ops, state, "attn_norm_2")
        inputs = ops.concat(layer.normed(ops, token, "attn_norm"), normed)
        return normed if self.norm_before_residual else state, inputs


@dataclass(frozen=True, kw_only=True)
class Mtp(ChainHead):
    def _fuse(self, ops: Ops[Tensor], states: Sequence[Tensor]) -> Tensor:
        [final_state] = states
        return final_state

    def _enter(self, ops: Ops[Tensor], token: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        layer, width = self.layers[0], self.hidden_size
        both = ops.concat(layer.normed(ops, token, "enorm"), layer.normed(ops, state, "hnorm"))
        x = ops.linear(both, layer.matrix("eh_proj", width, 2 * width))
        return x, layer.normed(ops, x, "attn_norm")


def _through(ops: Ops[Tensor], layer: Layer, x: Tensor, inputs: Tensor) -> Tensor:
    return layer.add_ffn(ops, layer.attention.forward(ops, layer, inputs, residual=x))
