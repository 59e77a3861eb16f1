"""The MTP layer of Qwen3.8-Flash-Next, which reads and keeps all the residual streams.

It attends to every position and leaves its indexer out. Within the indexer's budget that is the
same. Beyond it, that can cost acceptance, but never changes a reply.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from outrider.models.binding import Naming, bind
from outrider.models.decoder import FINAL_STREAMS, Decoder
from outrider.models.families.qwen4 import GATE_PARTS, unit_gains
from outrider.models.heads.chain import FIRST_POSITION
from outrider.models.heads.parts import HeadAttention, HeadBase, HeadLayer
from outrider.models.inventory import Inventory
from outrider.models.ops import Ops, Tensor
from outrider.models.specs import HiddenStateCache
from outrider.models.streams import GatedStreamLayer, normed_streams
from outrider.weights.checkpoint import Checkpoint
from outrider.weights.tensor import StoredTensor

_MODULES = {
    "mtp.fc_embedding": "blk.0.e_proj.weight",
    "mtp.fc_hidden": "blk.0.h_proj.weight",
    **{f"mtp.hyper_connection_mixer.{p}": f"output_hc_{own}" for p, own in GATE_PARTS.items()},
    "blk.#.hc_norm": "hc_norm",
}


@dataclass(frozen=True, kw_only=True)
class StreamHeadLayer(GatedStreamLayer, HeadLayer):
    attention: HeadAttention


@dataclass(frozen=True, kw_only=True)
class StreamMtp(HeadBase):
    """A `ChainHead` in all but its layer. Each stream is paired with the token on its own."""

    layers: tuple[StreamHeadLayer]
    has_one_projection: bool  # GGUF files join the token's projection and the streams'.

    def draft_extend(self, ops: Ops[Tensor], states: Sequence[Tensor]) -> None:
        [layer], [streams] = self.layers, states
        ops.store_hidden(streams, self._hidden_cache)
        layer.store_kv(ops, layer.block_input(ops, self._enter(ops), "attn")[0])

    def forward(self, ops: Ops[Tensor]) -> Tensor:
        [layer] = self.layers
        x = layer.add_ffn(ops, layer.add_attention(ops, self._enter(ops)))
        ops.store_hidden(x, self._hidden_cache)
        return ops.linear(layer.merged(ops, ops.output_rows(x)), self.output)

    @property
    def _hidden_cache(self) -> HiddenStateCache:
        return HiddenStateCache("streams", self.layers[0].streams * self.hidden_size)

    def _enter(self, ops: Ops[Tensor]) -> Tensor:
        [layer], width = self.layers, self.hidden_size
        token, state = ops.embed(self.embedding), ops.load_hidden(self._hidden_cache)
        token = layer.normed(ops, token, "enorm")
        state = normed_streams(ops, layer, state, layer.name("hnorm"), layer.streams)
        streams = ops.split(state, layer.streams)
        if self.has_one_projection:
            both = layer.matrix("eh_proj", width, 2 * width)
            return ops.concat(*(ops.linear(ops.concat(token, each), both) for each in streams))
        token = ops.linear(token, layer.matrix("e_proj", width, width))
        projection = layer.matrix("h_proj", width, width)
        return ops.concat(*(ops.linear(each, projection, token) for each in streams))


def build_stream_mtp(
    layer: GatedStreamLayer, target: Decoder, own: Checkpoint, naming: Naming
) -> tuple[StreamMtp, dict[str, StoredTensor]]:
    """Build the head from a checkpoint of just its `own` tensors."""
    dense = {name: value for name, value in vars(layer.attention).items() if name != "indexer"}
    attention = HeadAttention(**dense, first=FIRST_POSITION)
    head = StreamMtp(
        layers=(StreamHeadLayer(**vars(replace(layer, attention=attention))),),
        aux_layers=(FINAL_STREAMS,),
        embedding=target.embedding,
        output=target.output,
        borrowed=(target.embedding, target.output),
        max_positions=target.max_positions,
        has_one_projection=own.is_gguf,
    )
    ones = unit_gains(layer.number, layer.hidden_size)
    tensors = {ones.name: ones}
    for name, tensor in own.tensors.items():
        if ".indexer." not in name:
            name = re.sub(r"^blk\.\d+\.nextn\.hc_head", "output_hc", name)
            tensors[name] = replace(tensor, name=name)
    weights = Inventory.of_head(head).weights()
    return head, bind(replace(own, tensors=tensors), naming.plus(_MODULES), weights)
