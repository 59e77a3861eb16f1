"""DFlash and DFlash2, which draft a whole block in one pass.

A block is the newest token and then mask tokens. It attends to itself, and to keys and values
that every layer makes straight from the target's states.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from outrider.models.heads.parts import HeadBase, HeadLayer
from outrider.models.layer import matrix_of, norm_of, scaled
from outrider.models.ops import Convolution, Matrix, Ops, Tensor, Vector


@dataclass(frozen=True)
class DraftBlock:
    """Row i guesses its own token, or the next one if `anchor_guesses`."""

    size: int
    mask_token: int
    anchor_guesses: bool = False

    def guesses_in(self, rows: int) -> int:
        return rows if self.anchor_guesses else rows - 1


@dataclass(frozen=True)
class Refinements:
    """What DFlash2 adds: convolutions around each sublayer, and the selector's features."""

    convolution_length: int
    group_size: int
    selector_rank: int


@dataclass(frozen=True, kw_only=True)
class BlockHead(HeadBase):
    block: DraftBlock
    embedding_scale: float
    refinements: Refinements | None

    def draft_extend(self, ops: Ops[Tensor], states: Sequence[Tensor]) -> None:
        spec = self.layers[0].spec
        fusion = matrix_of("fc", spec.hidden_size, len(states) * spec.hidden_size)
        context = ops.norm(ops.linear(ops.concat(*states), fusion), norm_of(spec, "hidden_norm"))
        for layer in self.layers:
            layer.store(ops, context)

    def forward(self, ops: Ops[Tensor]) -> Tensor:
        """Each row's logits, followed by its features for the selector, if there is one."""
        spec = self.layers[0].spec
        x = scaled(ops, ops.embed(self.embedding), self.embedding_scale)
        for layer in self.layers:
            x = self._add(ops, x, layer, "attn", partial(layer.attend, ops))
            x = self._add(ops, x, layer, "ffn", partial(layer.mlp, ops, size=spec.inner_size))
        x = ops.norm(ops.output_rows(x), norm_of(spec, "output_norm"))
        logits = ops.linear(x, self.output)
        if not self.refinements:
            return logits
        projection = matrix_of("selector_hidden", self.refinements.selector_rank, spec.hidden_size)
        return ops.concat(logits, ops.linear(x, projection))

    def _add(
        self,
        ops: Ops[Tensor],
        x: Tensor,
        layer: HeadLayer,
        name: str,
        sublayer: Callable[[Tensor], tuple[Tensor, Matrix]],
    ) -> Tensor:
        """A `sublayer` leaves its last product to be done."""
        inputs = layer.norm(ops, x, f"{name}_norm")
        if not self.refinements:
            return ops.linear(*sublayer(inputs), residual=x)
        before, to_deltas_before = _convolution(self.refinements, layer, f"{name}_conv_in")
        after, to_deltas_after = _convolution(self.refinements, layer, f"{name}_conv_out")
        deltas_before, deltas_after = ops.linears(inputs, to_deltas_before, to_deltas_after)
        outputs = ops.linear(*sublayer(ops.convolve(inputs, deltas_before, before)))
        return ops.add(x, ops.convolve(outputs, deltas_after, after))


def _convolution(sizes: Refinements, layer: HeadLayer, module: str) -> tuple[Convolution, Matrix]:
    """With the matrix that gives its deltas."""
    length, width = sizes.convolution_length, layer.spec.hidden_size
    base = Vector(layer.name(f"{module}_base.weight"), length * width)
    to_deltas = matrix_of(layer.name(f"{module}_proj"), length * width // sizes.group_size, width)
    return Convolution(base, length, sizes.group_size), to_deltas
