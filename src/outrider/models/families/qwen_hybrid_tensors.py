"""Converts Qwen3.5's tensors from their stored forms to those that the decoder uses."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from outrider.api.errors import ModelError
from outrider.models.attention.delta import GatedDeltaNet
from outrider.models.attention.gqa import GroupedQueryAttention
from outrider.weights.checkpoint import Checkpoint
from outrider.weights.quantization import FLOAT_TYPES
from outrider.weights.tensor import StoredTensor, in_pieces

# Every norm but the recurrent layers' own stores its gain less one.
_OFFSET_NORM = re.compile(r"(?<!linear_attn\.)norm(_embedding|_hidden)?\.weight$")


@dataclass(frozen=True)
class TensorAdapter:
    """Rearranges a checkpoint's tensors, and leaves one of a wrong shape for `bind` to refuse."""

    checkpoint: Checkpoint
    hidden_size: int
    attention: GroupedQueryAttention
    delta_net: GatedDeltaNet

    def adapted(self, attention_layers: Iterable[int]) -> Checkpoint:
        tensors = {
            name: self._adapt(each) for name, each in self._unfused(attention_layers).items()
        }
        return replace(self.checkpoint, tensors=tensors)

    def _unfused(self, layers: Iterable[int]) -> dict[str, StoredTensor]:
        """Split attention's fused projections, which GGUF names as it does a recurrent layer's."""
        tensors, attention = dict(self.checkpoint.tensors), self.attention
        queries = 2 * attention.heads * attention.head_size  # with their gates
        keys = attention.kv_heads * attention.head_size
        places = {"q": (0, queries), "k": (queries, keys), "v": (queries + keys, keys)}
        shape = queries + 2 * keys, self.hidden_size
        for layer in layers:
            fused = tensors.get(f"blk.{layer}.attn_qkv.weight")
            if fused and fused.shape == shape and f"blk.{layer}.attn_q.weight" not in tensors:
                del tensors[fused.name]
                for letter, (first, rows) in places.items():
                    name = f"blk.{layer}.attn_{letter}.weight"
                    tensors[name] = replace(fused.part(first, (rows, self.hidden_size)), name=name)
        return tensors

    def _adapt(self, tensor: StoredTensor) -> StoredTensor:
        name = tensor.name
        if name.endswith((".q_proj.weight", ".attn_q.weight")):
            return self._queries_then_gates(tensor)
        if name.endswith("conv1d.weight"):
            return self._flat_convolution(tensor)
        if len(tensor.shape) > 1:
            return tensor
        if name.endswith(".ffn_gate_inp_shexp.weight"):  # llama.cpp drops a dimension of one.
            return replace(tensor, shape=(1, *tensor.shape))
        if self.checkpoint.is_gguf:  # llama.cpp's converter has done what follows.
            return tensor
        if name.endswith(".A_log"):
            return tensor.mapped(lambda logs: -np.exp(logs))
        return tensor.mapped(lambda gains: gains + 1) if _OFFSET_NORM.search(name) else tensor

    def _queries_then_gates(self, tensor: StoredTensor) -> StoredTensor:
        """Put all queries before all gates. As stored, each head's gate follows its query."""
        heads, head_size = self.attention.heads, self.attention.head_size
        if tensor.shape != (2 * heads * head_size, self.hidden_size):
            return tensor
        run = head_size * tensor.row_bytes

        def read(piece: int, offset: int, count: int) -> bytes:
            half, head = divmod(piece, heads)
            return tensor.read((2 * head + half) * run + offset, count)

        return replace(tensor, read=in_pieces(run, read))

    def _flat_convolution(self, tensor: StoredTensor) -> StoredTensor:
        channels, length = self.delta_net.channels, self.delta_net.conv_length
        shapes = (channels, length), (channels, 1, length)
        if tensor.shape not in shapes or tensor.type not in FLOAT_TYPES:
            raise ModelError(
                f"{self.checkpoint.name}: tensor {tensor.name} has shape {list(tensor.shape)}, "
                f"but the config calls for {channels} channels of {length} floats"
            )
        return replace(tensor, shape=(channels * length,))
