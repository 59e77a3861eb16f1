"""Writes a GGUF file of Qwen3's architecture, with random weights, at the speed of the disk."""

import itertools
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple

import gguf
import numpy as np
from tokenizers.pre_tokenizers import ByteLevel

from outrider.backends.trial_models import random_tensor
from outrider.weights.types import WeightType

# The blocks repeat after a prime number of them, so that no two rows of a matrix are alike.
_POOL_BLOCKS = 1_000_003


class Shape(NamedTuple):
    layers: int
    hidden: int
    inner: int
    heads: int
    kv_heads: int
    vocab: int
    head_size: int = 128


SHAPES = {"8b": Shape(36, 4096, 12288, 32, 8, 151936), "tiny": Shape(1, 256, 256, 2, 1, 512)}


def write_model(path: Path, shape: Shape, mix: str) -> Path:
    """`mix` is a type's name, or Q4_K_M."""
    writer = gguf.GGUFWriter(path, "qwen3")
    writer.add_block_count(shape.layers)
    writer.add_context_length(40960)
    writer.add_embedding_length(shape.hidden)
    writer.add_feed_forward_length(shape.inner)
    writer.add_head_count(shape.heads)
    writer.add_head_count_kv(shape.kv_heads)
    writer.add_key_length(shape.head_size)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_rope_freq_base(1e6)
    _add_tokenizer(writer, shape.vocab)
    tensors = [(name, dims, _type_of(name, dims, shape, mix)) for name, dims in _tensors(shape)]
    for name, dims, kind in tensors:
        size, code = kind.bytes_of(int(np.prod(dims))), gguf.GGMLQuantizationType[kind.name]
        writer.add_tensor_info(f"{name}.weight", dims, np.dtype("f"), size, code)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for _, dims, kind in tensors:
        writer.write_tensor_data(np.ones(dims, "f") if len(dims) == 1 else _blocks(dims, kind))
    writer.close()
    _blocks.cache_clear()
    return path


def _tensors(shape: Shape) -> Iterator[tuple[str, tuple[int, ...]]]:
    hidden, inner, head = shape.hidden, shape.inner, shape.head_size
    yield from dict.fromkeys(("token_embd", "output"), (shape.vocab, hidden)).items()
    yield "output_norm", (hidden,)
    of_a_layer = {
        **dict.fromkeys(("attn_norm", "ffn_norm"), (hidden,)),
        **dict.fromkeys(("attn_q_norm", "attn_k_norm"), (head,)),
        **dict.fromkeys(("attn_k", "attn_v"), (shape.kv_heads * head, hidden)),
        **dict.fromkeys(("ffn_gate", "ffn_up"), (inner, hidden)),
        "attn_q": (shape.heads * head, hidden),
        "attn_output": (hidden, shape.heads * head),
        "ffn_down": (hidden, inner),
    }
    for layer in range(shape.layers):
        yield from ((f"blk.{layer}.{name}", dims) for name, dims in of_a_layer.items())


def _type_of(name: str, dims: tuple[int, ...], shape: Shape, mix: str) -> WeightType:
    if len(dims) == 1:
        return WeightType.F32
    if mix != "Q4_K_M":
        return WeightType[mix]
    # As llama.cpp makes it: six bits for the output, and for two matrices in half of the layers.
    finer = name == "output"
    if name.endswith(("attn_v", "ffn_down")):
        layer, eighth = int(name.split(".")[1]), shape.layers // 8
        finer = not eighth <= layer < 7 * shape.layers // 8 or (layer - eighth) % 3 == 2
    return WeightType.Q6_K if finer else WeightType.Q4_K


@cache
def _blocks(dims: tuple[int, ...], kind: WeightType) -> np.ndarray:
    count = int(np.prod(dims))
    pool = _pool(
        kind, min(count // kind.block_size, _POOL_BLOCKS if kind.block_size == 1 else 40009)
    )
    return np.resize(pool, kind.bytes_of(count))


@cache
def _pool(kind: WeightType, blocks: int) -> np.ndarray:
    return random_tensor("pool", (blocks, kind.block_size), kind).rows(0, blocks).ravel()


def _add_tokenizer(writer: gguf.GGUFWriter, size: int) -> None:
    letters = sorted(ByteLevel.alphabet())
    lower = [letter for letter in letters if letter.isascii() and letter.isalnum()]
    words = itertools.chain(*(itertools.product(lower, repeat=length) for length in (2, 3)))
    merged = ["".join(word) for word in itertools.islice(words, size - len(letters) - 1)]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("qwen2")
    writer.add_token_list([*letters, *merged, "<|endoftext|>"])
    writer.add_token_types([gguf.TokenType.NORMAL] * (size - 1) + [gguf.TokenType.CONTROL])
    writer.add_token_merges([f"{word[:-1]} {word[-1]}" for word in merged])
    writer.add_eos_token_id(size - 1)
