"""The decoder of every family. Its weights go by GGUF's names, which are the same for all."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from outrider.core.ops import FINAL_STATE, Matrix, Ops, Rotation, Tensor
from outrider.models.layer import Layer, matrix_of, norm_of, scaled
from outrider.models.spec import Spec


@dataclass(frozen=True)
class Decoder:
    spec: Spec
    rotation: Rotation

    @property
    def vocab_size(self) -> int:
        return self.spec.vocab_size

    @property
    def max_positions(self) -> int:
        return self.spec.max_positions

    @property
    def embedding(self) -> Matrix:
        spec = self.spec
        shape = spec.vocab_size, spec.embedding_size or spec.hidden_size
        return Matrix("token_embd.weight", *shape, role="output" if spec.tied else "body")

    @property
    def output(self) -> Matrix:
        table = self.embedding
        return table if self.spec.tied else replace(table, name="output.weight", role="output")

    def forward(self, ops: Ops[Tensor]) -> Tensor:
        return self.trace(ops, ())[0]

    def trace(self, ops: Ops[Tensor], taps: Sequence[int]) -> tuple[Tensor, list[Tensor]]:
        spec, output = self.spec, self.output
        ends_are_tapped = spec.layers in taps or FINAL_STATE in taps
        states = [x := self._embed(ops)]
        for number in range(spec.layers):
            layer = Layer(spec, self.rotation, number)
            x = layer.add_attention(ops, x)
            if number == spec.layers - 1 and not ends_are_tapped:
                x = ops.output_rows(x)  # the others have left their keys and values, and are done
            states.append(x := layer.add_feed_forward(ops, x))
        states.append(x := ops.norm(x, norm_of(spec, "output_norm")) if spec.final_norm else x)
        if ends_are_tapped:
            x = ops.output_rows(x)
        if output.inputs != spec.hidden_size:
            x = ops.linear(x, matrix_of("project_out", output.inputs, spec.hidden_size))
        return scaled(ops, ops.linear(x, output), spec.logit_scale), [states[tap] for tap in taps]

    def _embed(self, ops: Ops[Tensor]) -> Tensor:
        spec, table = self.spec, self.embedding
        x = scaled(ops, ops.embed(table), spec.embedding_scale)
        if table.inputs != spec.hidden_size:
            x = ops.linear(x, matrix_of("project_in", spec.hidden_size, table.inputs))
        if spec.first_position is None:
            return x
        shape = spec.first_position + spec.max_positions, spec.hidden_size
        positions = Matrix("position_embd.weight", *shape, role="sensitive")
        return ops.add(x, ops.embed_positions(positions, spec.first_position))
