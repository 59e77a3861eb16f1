"""EAGLE-3 and MTP, which draft one token after another.

The row at position i pairs token i with a hidden state from position i - 1. That is the target's
wherever the target has been, and beyond that the head's own, which it leaves in the same memo.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

from outrider.models.heads.parts import HeadBase, HeadLayer
from outrider.models.layer import matrix_of, norm_of
from outrider.models.ops import HiddenStateCache, Ops, Tensor

# Position 0 has no state before it, so its row is never attended to.
FIRST_POSITION = 1


@dataclass(frozen=True, kw_only=True)
class ChainHead(HeadBase, ABC):
    """With `feeds_normed`, a later guess gets the hidden state from after the last norm."""

    output_norm: str
    feeds_normed: bool

    def draft_extend(self, ops: Ops[Tensor], states: Sequence[Tensor]) -> None:
        ops.store_hidden(self._fuse(ops, states), self._hidden_cache)
        _, inputs = self._up_to_the_last_layer(ops)
        self.layers[-1].store(ops, inputs)

    def forward(self, ops: Ops[Tensor]) -> Tensor:
        """For segments of one row."""
        x = _through(ops, self.layers[-1], *self._up_to_the_last_layer(ops))
        normed = ops.norm(x, norm_of(self.layers[-1].spec, self.output_norm))
        ops.store_hidden(normed if self.feeds_normed else x, self._hidden_cache)
        return ops.linear(ops.output_rows(normed), self.output)

    @abstractmethod
    def _fuse(self, ops: Ops[Tensor], states: Sequence[Tensor]) -> Tensor:
        """The target's states as one, of the head's width."""

    @abstractmethod
    def _enter(self, ops: Ops[Tensor], token: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """The first layer's residual, and the input of its attention."""

    @property
    def _hidden_cache(self) -> HiddenStateCache:
        return HiddenStateCache("hidden state", self.layers[0].spec.hidden_size)

    def _up_to_the_last_layer(self, ops: Ops[Tensor]) -> tuple[Tensor, Tensor]:
        x, inputs = self._enter(ops, ops.embed(self.embedding), ops.load_hidden(self._hidden_cache))
        for layer, following in pairwise(self.layers):
            x = _through(ops, layer, x, inputs)
            inputs = following.norm(ops, x, "attn_norm")
        return x, inputs


@dataclass(frozen=True, kw_only=True)
class Eagle3(ChainHead):
    """`tap_norm` says whether the states get a norm, `each` or all `together`."""

    target_width: int
    tap_norm: Literal["each", "together"] | None
    norm_before_residual: bool

    def _fuse(self, ops: Ops[Tensor], states: Sequence[Tensor]) -> Tensor:
        spec, width = self.layers[0].spec, len(states) * self.target_width
        if self.tap_norm == "each":
            norms = (
                norm_of(spec, f"blk.{n}.fc_norm", self.target_width) for n in range(len(states))
            )
            states = list(map(ops.norm, states, norms))
        x = ops.concat(*states)
        if self.tap_norm == "together":
            x = ops.norm(x, norm_of(spec, "input_norm", width))
        return ops.linear(x, matrix_of("fc", spec.hidden_size, width))

    def _enter(self, ops: Ops[Tensor], token: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        layer = self.layers[0]
        normed = layer.norm(ops, state, "attn_norm_2")
        inputs = ops.concat(layer.norm(ops, token, "attn_norm"), normed)
        return normed if self.norm_before_residual else state, inputs


@dataclass(frozen=True, kw_only=True)
class Mtp(ChainHead):
    def _fuse(self, ops: Ops[Tensor], states: Sequence[Tensor]) -> Tensor:
        [final_state] = states
        return final_state

    def _enter(self, ops: Ops[Tensor], token: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        layer, width = self.layers[0], self.layers[0].spec.hidden_size
        both = ops.concat(layer.norm(ops, token, "enorm"), layer.norm(ops, state, "hnorm"))
        x = ops.linear(both, matrix_of(layer.name("eh_proj"), width, 2 * width))
        return x, layer.norm(ops, x, "attn_norm")


def _through(ops: Ops[Tensor], layer: HeadLayer, x: Tensor, inputs: Tensor) -> Tensor:
    return layer.add_feed_forward(ops, ops.linear(*layer.attend(ops, inputs), residual=x))
