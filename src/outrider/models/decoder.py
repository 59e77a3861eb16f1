"""The decoder of every family. Its weights go by GGUF's names, which are the same for all."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from outrider.models.config import ModelConfig
from outrider.models.layer import Layer, matrix_of, norm_of, scaled
from outrider.models.ops import FINAL_STATE, Matrix, Ops, Rope, Tensor, Vector


@dataclass(frozen=True)
class Decoder:
    spec: ModelConfig

    @cached_property
    def rotation(self) -> Rope:
        return self.spec.rotation()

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

    def layer(self, number: int) -> Layer:
        spec = self.spec.of_layer(number)
        rotation = self.rotation if spec.rope == self.spec.rope else spec.rotation()
        layer = Layer(spec, rotation, number)
        kv_source = self.spec.variants[number].kv_source if self.spec.variants else None
        return layer if kv_source is None else layer.sharing(self.layer(kv_source).attention)

    def forward(self, ops: Ops[Tensor]) -> Tensor:
        return self.trace(ops, ())[0]

    def trace(self, ops: Ops[Tensor], aux_layers: Sequence[int]) -> tuple[Tensor, list[Tensor]]:
        spec, output = self.spec, self.output
        ends_are_tapped = spec.layers in aux_layers or FINAL_STATE in aux_layers
        states = [x := self._embed(ops)]
        layer_inputs = self._embed_for_layers(ops, x) if spec.layer_input_size else ()
        for number in range(spec.layers):
            layer, own_input = self.layer(number), layer_inputs[number] if layer_inputs else None
            x = layer.add_attention(ops, x)
            if number == spec.layers - 1 and not ends_are_tapped:
                x = ops.output_rows(x)  # the others have left their keys and values, and are done
                own_input = None if own_input is None else ops.output_rows(own_input)
            states.append(x := layer.finish(ops, layer.add_feed_forward(ops, x), own_input))
        states.append(x := ops.norm(x, norm_of(spec, "output_norm")) if spec.final_norm else x)
        if ends_are_tapped:
            x = ops.output_rows(x)
        if output.inputs != spec.hidden_size:
            x = ops.linear(x, matrix_of("project_out", output.inputs, spec.hidden_size))
        logits = scaled(ops, ops.linear(x, output), spec.logit_scale)
        if cap := spec.logit_cap:
            logits = ops.scale(ops.activate(ops.scale(logits, 1 / cap), "tanh"), cap)
        return logits, [states[tap] for tap in aux_layers]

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

    def _embed_for_layers(self, ops: Ops[Tensor], x: Tensor) -> Sequence[Tensor]:
        """Each layer's own input: a row of a second table, plus a projection of the first's."""
        spec, size = self.spec, self.spec.layer_input_size
        table = Matrix("per_layer_token_embd.weight", spec.vocab_size, spec.layers * size)
        projection = matrix_of("per_layer_model_proj", table.inputs, spec.hidden_size)
        projected = ops.scale(ops.linear(x, projection), spec.hidden_size**-0.5)
        gain = Vector("per_layer_proj_norm.weight", size)
        normed = ops.norm_heads(projected, gain, spec.norm_epsilon)
        both = ops.add(normed, ops.scale(ops.embed(table), size**0.5))
        return ops.split(ops.scale(both, 0.5**0.5), spec.layers)
