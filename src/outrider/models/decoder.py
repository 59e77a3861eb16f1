"""The forward pass of every family. Its weights go by GGUF's names, which all families share."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from outrider.models.config import ModelConfig
from outrider.models.layer import matrix_of, scaled
from outrider.models.ops import FINAL_STATE, Ops, Tensor
from outrider.models.specs import Matrix
from outrider.models.streams import copied_to_streams, mean_of_streams, merged_streams

# As an auxiliary layer, this means all the streams after the last layer, side by side.
FINAL_STREAMS = -2


@dataclass(frozen=True)
class Decoder:
    config: ModelConfig

    @property
    def vocab_size(self) -> int:
        return self.config.vocab_size

    @property
    def max_positions(self) -> int:
        return self.config.max_positions

    @property
    def embedding(self) -> Matrix:
        config = self.config
        shape = config.vocab_size, config.embedding_size or config.hidden_size
        return Matrix("token_embd.weight", *shape, role="output" if config.tied else "body")

    @property
    def output(self) -> Matrix:
        table = self.embedding
        return table if self.config.tied else replace(table, name="output.weight", role="output")

    def forward(self, ops: Ops[Tensor]) -> Tensor:
        return self.forward_with_hidden_states(ops, ())[0]

    def forward_with_hidden_states(
        self, ops: Ops[Tensor], aux_layers: Sequence[int]
    ) -> tuple[Tensor, list[Tensor]]:
        """Return the logits, and the hidden states at a draft head's auxiliary layers."""
        config, count = self.config, len(self.config.layers)
        head_reads_the_end = not {count, FINAL_STATE, FINAL_STREAMS}.isdisjoint(aux_layers)
        x = self._embed(ops)
        states = {0: x}
        layer_inputs: Sequence[Tensor | None] = [None] * count
        if config.per_layer_embedding:
            layer_inputs = config.per_layer_embedding.forward(ops, x, self.embedding, count)
        x = copied_to_streams(ops, x, config.streams)
        carried: dict[str, Any] = {}  # Each pass has its own, since threads may share a decoder.
        layers = [replace(layer, carried=carried) for layer in config.layers]
        for layer, layer_input in zip(layers, layer_inputs, strict=True):
            x = layer.add_attention(ops, x)
            if layer.number == count - 1 and not head_reads_the_end:
                # Rows that need no logits have stored their last keys and values, and are done.
                x = ops.output_rows(x)
                layer_input = None if layer_input is None else ops.output_rows(layer_input)
            x = layer.add_ffn(ops, x, layer_input)
            if layer.number + 1 in aux_layers:  # The others' memory can be used again.
                states[layer.number + 1] = mean_of_streams(ops, x, config.streams)
        states[FINAL_STREAMS] = x
        x = merged_streams(ops, x, layers[-1])
        if config.final_norm:
            x = ops.norm(x, config.final_norm.named("output_norm", config.hidden_size))
        states[FINAL_STATE] = x
        logits = self._logits(ops, ops.output_rows(x) if head_reads_the_end else x)
        return logits, [states[number] for number in aux_layers]

    def _embed(self, ops: Ops[Tensor]) -> Tensor:
        config, table = self.config, self.embedding
        x = scaled(ops, ops.embed(table), config.embedding_scale)
        if table.inputs != config.hidden_size:
            x = ops.linear(x, matrix_of("project_in", config.hidden_size, table.inputs))
        if config.first_position is None:
            return x
        shape = config.first_position + config.max_positions, config.hidden_size
        positions = Matrix("position_embd.weight", *shape, role="sensitive")
        return ops.add(x, ops.embed_positions(positions, config.first_position))

    def _logits(self, ops: Ops[Tensor], x: Tensor) -> Tensor:
        config, output = self.config, self.output
        if output.inputs != config.hidden_size:
            x = ops.linear(x, matrix_of("project_out", output.inputs, config.hidden_size))
        logits = scaled(ops, ops.linear(x, output), config.logit_scale)
        if cap := config.logit_softcap:
            logits = ops.scale(ops.activate(ops.scale(logits, 1 / cap), "tanh"), cap)
        return logits
