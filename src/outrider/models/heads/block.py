"""DFlash, DFlash2 and DSpark, which draft a whole block in one pass.

A block is the newest token and then mask tokens. It attends to itself, and to keys and values
that every layer makes straight from the target's states.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from outrider.models.heads.parts import HeadBase, HeadLayer
from outrider.models.layer import Sublayer, matrix_of, scaled
from outrider.models.ops import Ops, Tensor
from outrider.models.specs import Convolution, Matrix


@dataclass(frozen=True)
class DraftBlock:
    """A block's layout. Row i drafts its own token, or with `anchor_drafts` the next one."""

    size: int
    mask_token: int
    anchor_drafts: bool = False

    def drafts_in(self, rows: int) -> int:
        return rows if self.anchor_drafts else rows - 1


@dataclass(frozen=True)
class DFlash2Sizes:
    """The sizes of what DFlash2 adds: convolutions around each sublayer, and a selector."""

    convolution_length: int
    group_size: int
    selector_rank: int


@dataclass(frozen=True, kw_only=True)
class BlockHead(HeadBase):
    layers: tuple[HeadLayer, ...]
    block: DraftBlock
    embedding_scale: float
    dflash2: DFlash2Sizes | None

    def draft_extend(self, ops: Ops[Tensor], states: Sequence[Tensor]) -> None:
        fusion = matrix_of("fc", self.hidden_size, len(states) * self.hidden_size)
        context = self._normed(ops, ops.linear(ops.concat(*states), fusion), "hidden_norm")
        for layer in self.layers:
            layer.store_kv(ops, context)

    def forward(self, ops: Ops[Tensor]) -> Tensor:
        """Return each row's logits, followed by its features for DFlash2's selector."""
        x = scaled(ops, ops.embed(self.embedding), self.embedding_scale)
        for layer in self.layers:
            x = self._add(ops, x, layer, "attn", layer.attention)
            x = self._add(ops, x, layer, "ffn", layer.ffn)
        x = self._normed(ops, ops.output_rows(x), "output_norm")
        logits = ops.linear(x, self.output)
        if not self.dflash2:
            return logits
        projection = matrix_of("selector_hidden", self.dflash2.selector_rank, self.hidden_size)
        return ops.concat(logits, ops.linear(x, projection))

    def _add(
        self, ops: Ops[Tensor], x: Tensor, layer: HeadLayer, name: str, sublayer: Sublayer
    ) -> Tensor:
        inputs = layer.normed(ops, x, f"{name}_norm")
        if not self.dflash2:
            return sublayer.forward(ops, layer, inputs, residual=x)
        before, to_deltas_before = _convolution(self.dflash2, layer, f"{name}_conv_in")
        after, to_deltas_after = _convolution(self.dflash2, layer, f"{name}_conv_out")
        deltas_before, deltas_after = ops.linears(inputs, to_deltas_before, to_deltas_after)
        outputs = sublayer.forward(ops, layer, ops.convolve(inputs, deltas_before, before))
        return ops.add(x, ops.convolve(outputs, deltas_after, after))


def _convolution(sizes: DFlash2Sizes, layer: HeadLayer, module: str) -> tuple[Convolution, Matrix]:
    """Return a convolution, and the matrix that computes its deltas."""
    length, width = sizes.convolution_length, layer.hidden_size
    base = layer.vector(f"{module}_base.weight", length * width)
    to_deltas = layer.matrix(f"{module}_proj", length * width // sizes.group_size, width)
    return Convolution(base, length, sizes.group_size), to_deltas
