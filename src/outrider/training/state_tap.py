"""Reads the target's hidden states out of its own forward pass, on any back end."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from outrider.backends.interface import ModelPlan
from outrider.backends.model_runner import ForwardPass
from outrider.kv_cache.page_table import PageTable
from outrider.loading.resolve import ResolvedModel
from outrider.models.ops import DRAFT_PASS_ROWS, FINAL_STATE, Ops, Tensor
from outrider.models.specs import HiddenStateCache, Matrix, Norm, Vector
from outrider.system.arrays import FloatArray
from outrider.weights.tensor import computed

_GAIN, _EPSILON = "tap_norm.weight", 1e-6


@dataclass(frozen=True, kw_only=True)
class StateTap:
    """A draft head with no matrices, whose output for a row is the target's state before it."""

    aux_layers: tuple[int, ...]
    hidden_size: int
    vocab_size: int
    max_positions: int
    borrowed: tuple[Matrix, ...] = ()

    def draft_extend(self, ops: Ops[Tensor], states: Sequence[Tensor]) -> None:
        # Before the final norm, a state can be too large for the cache's 16 bits.
        norm = Norm(Vector(_GAIN, self.hidden_size), _EPSILON)
        pairs = zip(self.aux_layers, states, strict=True)
        parts = [x if layer == FINAL_STATE else ops.norm(x, norm) for layer, x in pairs]
        ops.store_hidden(ops.concat(*parts), self._cache)

    def forward(self, ops: Ops[Tensor]) -> Tensor:
        return ops.output_rows(ops.load_hidden(self._cache))

    @property
    def _cache(self) -> HiddenStateCache:
        return HiddenStateCache("hidden state", len(self.aux_layers) * self.hidden_size)


def plan_tap(target: ResolvedModel, aux_layers: tuple[int, ...]) -> ModelPlan:
    decoder, width = target.model.decoder, target.model.decoder.config.hidden_size
    tap = StateTap(
        aux_layers=aux_layers,
        hidden_size=width,
        vocab_size=decoder.vocab_size,
        max_positions=decoder.max_positions,
    )
    tensors = {_GAIN: computed(_GAIN, (width,), lambda: np.ones(1, np.float32))}
    return target.platform.plan(tap, target.plan.checkpoint, tensors, "head")


def states_before(tap: ForwardPass, table: PageTable, first: int) -> FloatArray:
    """Return the state that comes before each computed token, from position `first` on."""
    parts = []
    for start in range(first, table.length, DRAFT_PASS_ROWS):
        rows = min(DRAFT_PASS_ROWS, table.length - start)
        parts.append(tap.all_logits([table.draft_segment([0] * rows, start, rows)]))
    return np.vstack(parts)
