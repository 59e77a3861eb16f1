"""Qwen3.5's tensors, from the forms that they are stored in to those that the decoder uses."""

import re
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from outrider.api.errors import ModelError
from outrider.models.config import ModelConfig, Recurrence
from outrider.weights.checkpoint import Checkpoint
from outrider.weights.quantization import FLOAT_TYPES
from outrider.weights.tensor import StoredTensor, in_pieces

# Every norm but the recurrent layers' own stores its gain less one.
_OFFSET_NORM = re.compile(r"(?<!linear_attn\.)norm(_embedding|_hidden)?\.weight$")


def adapt_tensors(checkpoint: Checkpoint, spec: ModelConfig, recurrence: Recurrence) -> Checkpoint:
    """A tensor of an unexpected shape is left for binding to refuse."""

    def adapt(name: str, tensor: StoredTensor) -> StoredTensor:
        if name.endswith((".q_proj.weight", ".attn_q.weight")):
            return _queries_then_gates(tensor, spec)
        if name.endswith("conv1d.weight"):
            return _flat_convolution(checkpoint.name, tensor, recurrence)
        if len(tensor.shape) > 1:
            return tensor
        if name.endswith(".ffn_gate_inp_shexp.weight"):  # llama.cpp drops a dimension of one
            return replace(tensor, shape=(1, *tensor.shape))
        if checkpoint.is_gguf:  # the converter has done what follows
            return tensor
        if name.endswith(".A_log"):
            return tensor.mapped(lambda logs: -np.exp(logs))
        return tensor.mapped(lambda gains: gains + 1) if _OFFSET_NORM.search(name) else tensor

    tensors = _attention_unfused(checkpoint.tensors, spec, recurrence)
    return replace(checkpoint, tensors={name: adapt(name, each) for name, each in tensors.items()})


def _attention_unfused(
    tensors: Mapping[str, StoredTensor], spec: ModelConfig, recurrence: Recurrence
) -> dict[str, StoredTensor]:
    """In GGUF, attention's three projections as one have the name of a recurrent layer's."""
    unfused = dict(tensors)
    queries, keys = 2 * spec.heads * spec.head_size, spec.kv_heads * spec.head_size
    places = {"q": (0, queries), "k": (queries, keys), "v": (queries + keys, keys)}
    shape = queries + 2 * keys, spec.hidden_size
    for layer in set(range(spec.layers + spec.spare_layers)).difference(recurrence.layers):
        fused = tensors.get(f"blk.{layer}.attn_qkv.weight")
        if fused and fused.shape == shape and f"blk.{layer}.attn_q.weight" not in tensors:
            del unfused[fused.name]
            for letter, (first, rows) in places.items():
                name = f"blk.{layer}.attn_{letter}.weight"
                unfused[name] = replace(fused.part(first, (rows, spec.hidden_size)), name=name)
    return unfused


def _queries_then_gates(tensor: StoredTensor, spec: ModelConfig) -> StoredTensor:
    """As stored, each head's query is followed by its gate."""
    if tensor.shape != (2 * spec.heads * spec.head_size, spec.hidden_size):
        return tensor
    run = spec.head_size * tensor.row_bytes

    def read(piece: int, offset: int, count: int) -> bytes:
        half, head = divmod(piece, spec.heads)
        return tensor.read((2 * head + half) * run + offset, count)

    return replace(tensor, read=in_pieces(run, read))


def _flat_convolution(model: str, tensor: StoredTensor, shape: Recurrence) -> StoredTensor:
    channels = shape.channels
    shapes = (channels, shape.length), (channels, 1, shape.length)
    if tensor.shape not in shapes or tensor.type not in FLOAT_TYPES:
        raise ModelError(
            f"{model}: tensor {tensor.name} has shape {list(tensor.shape)}, "
            f"but the config calls for {channels} channels of {shape.length} floats"
        )
    return replace(tensor, shape=(channels * shape.length,))
