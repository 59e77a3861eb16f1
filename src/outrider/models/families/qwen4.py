"""Qwen3.8-Flash-Next and Qwen4: Qwen3.5 with gated streams, sparse attention and hashed n-grams."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import BeforeValidator, Field, PrivateAttr, field_validator

from outrider.api.errors import ModelError
from outrider.models.attention.delta import GatedDeltaNet
from outrider.models.attention.sparse_gqa import MeanPoolIndexer, SparseAttention
from outrider.models.config import ModelConfig
from outrider.models.families.base import ACTIVATIONS, Count, Size
from outrider.models.families.qwen_hybrid import Qwen35Moe
from outrider.models.ffn.moe import Moe
from outrider.models.layer import Layer, Sublayer
from outrider.models.ngram_embedding import NgramEmbedding
from outrider.models.rearranging import StoredModule
from outrider.models.row_order import joined
from outrider.models.specs import NgramHashes, Routing
from outrider.models.streams import GatedStreamLayer
from outrider.weights.checkpoint import Checkpoint
from outrider.weights.tensor import HASH_CONSTANTS, StoredTensor, computed
from outrider.weights.types import WeightType

GATE_PARTS = {"hc_norm": "norm", "input_mix_weight_down": "down", "input_mix_weight_up": "up"}
_MODULES = {
    **{f"hyper_connection_mixer.{part}": f"output_hc_{own}" for part, own in GATE_PARTS.items()},
    **{
        f"layers.#.{block}_hyper_connection.{part}": f"hc_{own_block}_{own}"
        for block, own_block in (("attn", "attn"), ("mlp", "ffn"))
        for part, own in (GATE_PARTS | {"block_inject_weight": "inject"}).items()
    },
    **{f"layers.#.ple.norm_{part}": f"ple_norm_{part}" for part in ("key", "query", "conv")},
    "layers.#.ple.key_proj": "ple_key",
    "layers.#.ple.value_proj": "ple_value",
    "layers.#.self_attn.indexer.index_qk_proj": "indexer_q indexer_k",
    "layers.#.self_attn.indexer.q_layernorm": "indexer_q_norm",
    "layers.#.self_attn.indexer.k_layernorm": "indexer_k_norm",
}
_GGUF_MODULES = {
    "blk.#.hc_attn_down_inject": "hc_attn_down hc_attn_inject",
    "blk.#.hc_ffn_down_inject": "hc_ffn_down hc_ffn_inject",
    "blk.#.indexer.q_proj": "indexer_q",
    "blk.#.indexer.k_proj": "indexer_k",
    "blk.#.indexer.q_norm": "indexer_q_norm",
    "blk.#.indexer.k_norm": "indexer_k_norm",
}
_GGUF_FIELDS = {
    "hyper_connection.count": "hc_count",
    "hyper_connection.low_rank": "hc_lowrank",
    "attention.indexer.head_count": "indexer_n_heads",
    "attention.indexer.key_length": "indexer_head_dim",
    "attention.indexer.top_k": "indexer_budget",
    "ple.ngram_size": "ngram_size",
    "ple.heads_per_ngram": "heads_per_ngram",
    "ple.conv_kernel": "ple_conv_kernel_size",
    "ple.eos_token_id": "eos_token_id",
    "ple.layer_multipliers": "layer_multipliers",
    "ple.head_vocab_sizes": "ngram_heads_vocab_sizes",
    "ple.head_offsets": "ngram_heads_offsets",
}
_SPARSE_LAYER_TYPES = "indexed_attention", "qwen_sparse_attention"
_FirstOfList = BeforeValidator(lambda ids: ids[0] if isinstance(ids, list) and ids else ids)


class Qwen4Exp(Qwen35Moe):
    # `adapted` adds tensors under the decoder's own names.
    naming = replace(Qwen35Moe.naming.plus(_MODULES), native=True)
    gguf_architecture = "qwen4exp"
    gguf_naming = Qwen35Moe.gguf_naming.plus(_GGUF_MODULES)

    num_local_experts: Count = Field(512, alias="num_experts")
    num_experts_per_tok: Count = 10
    norm_topk_prob: bool = True
    output_gate_type: Literal["silu", "sigmoid"] | None = None  # type: ignore[assignment]
    hc_count: int = Field(4, ge=2, le=8)
    hc_lowrank: Count = 320

    indexer_n_heads: Count
    indexer_kv_heads: Literal[1] = 1
    indexer_head_dim: int = Field(gt=0, le=1024)
    indexer_budget: int = Field(gt=0, le=65536)
    indexer_compress_ratio: Literal[2, 4, 8, 16]  # A pool may not cross a page.

    ple_layer_ids: frozenset[Count] | None = None  # They count from one.
    ple_conv_kernel_size: int = Field(4, ge=2, le=8)
    ngram_size: int = Field(3, ge=2, le=8)
    heads_per_ngram: int = Field(8, gt=0, le=64)
    eos_token_id: Annotated[int | None, _FirstOfList] = None
    # Only GGUF files have these fields. A folder has them as tensors, for each layer.
    layer_multipliers: tuple[int, ...] = ()
    ngram_heads_vocab_sizes: tuple[int, ...] = ()
    ngram_heads_offsets: tuple[int, ...] = ()

    _ngrams: Mapping[int, NgramEmbedding] = PrivateAttr(default_factory=dict)  # by layer

    @field_validator("layer_types", mode="before")
    @classmethod
    def _as_published(cls, types: object) -> object:
        if isinstance(types, list):
            return ["full_attention" if each in _SPARSE_LAYER_TYPES else each for each in types]
        return types

    @classmethod
    def gguf_fields(cls, metadata: Mapping[str, Any], checkpoint: Checkpoint) -> dict[str, Any]:
        fields = {field: metadata[key] for key, field in _GGUF_FIELDS.items() if key in metadata}
        match metadata.get("attention.compress_ratios"):
            case [*ratios] if (used := [r for r in ratios if r]) and used[1:] == used[:-1]:
                fields["indexer_compress_ratio"] = used[0]
            case other:
                fields["indexer_compress_ratio"] = other
        match metadata.get("ple.layers"):
            case [int(number)]:
                fields["ple_layer_ids"] = [number + 1]
            case [_, *_]:
                raise ModelError(f"{checkpoint.name}: ple.layers must name just one layer")
        return super().gguf_fields(metadata, checkpoint) | fields | {"output_gate_type": "sigmoid"}

    def completed_by(self, checkpoint: Checkpoint) -> Self:
        family = self.model_copy()
        vars(family).pop("config", None)
        family._ngrams = {
            number - 1: self._ngram_embedding(checkpoint, number - 1)
            for number in self.ple_layer_ids or ()
        }
        return family

    def decoder_config(self) -> ModelConfig:
        if max(self.ple_layer_ids or [0]) > self.num_hidden_layers:
            raise ValueError(f"ple_layer_ids names a layer past all {self.num_hidden_layers}")
        if self.ple_layer_ids and self.eos_token_id not in range(self.vocab_size):
            raise ValueError("the n-gram embeddings need an eos_token_id within the vocabulary")
        return replace(super().decoder_config(), streams=self.hc_count, final_norm=None)

    def layer(self, number: int) -> Layer:
        return GatedStreamLayer(
            **vars(super().layer(number)),
            streams=self.hc_count,
            rank=self.hc_lowrank,
            embedding=self._ngrams.get(number),
        )

    def attention(self, number: int) -> SparseAttention:
        indexer = MeanPoolIndexer(
            heads=self.indexer_n_heads,
            head_size=self.indexer_head_dim,
            pool_size=self.indexer_compress_ratio,
            top_k=self.indexer_budget,
        )
        return SparseAttention(**vars(super().attention(number)), indexer=indexer)

    def moe(self, routing: Routing, inner_size: int) -> Moe:
        return super().moe(replace(routing, normalized=self.norm_topk_prob), inner_size)

    def adapted(self, checkpoint: Checkpoint) -> Checkpoint:
        """Join each n-gram table's shards, part its convolution's taps, and add the constants."""
        stored, count, hidden = dict(checkpoint.tensors), self.hc_count, self.hidden_size
        added = [unit_gains(number, hidden) for number in range(self.num_hidden_layers)]
        for number in self._ngrams:
            block, module = f"blk.{number}.ple_", _ngram_module(checkpoint, number, stored)
            added.append(replace(_take_table(module, checkpoint), name=f"{block}embd.weight"))
            for name in HASH_CONSTANTS:
                stored.pop(f"{module.prefix}ple_embedding.{name}", None)
            added += self._taps(module, block, checkpoint.is_gguf)
            sums = np.eye(count, dtype=np.float32).repeat(hidden, axis=1) / hidden**0.5
            added.append(computed(f"{block}sums.weight", sums.shape, sums.view))
        tensors = super().adapted(replace(checkpoint, tensors=stored)).tensors
        return replace(checkpoint, tensors={**tensors, **{each.name: each for each in added}})

    def _delta_net(self) -> GatedDeltaNet:
        gate = self.output_gate_type or ACTIVATIONS[self.hidden_act]
        return replace(super()._delta_net(), gate=gate)

    def _ngram_embedding(self, checkpoint: Checkpoint, number: int) -> NgramEmbedding:
        """Read the hashes' constants, and refuse any with which a row would miss the table."""
        module = _ngram_module(checkpoint, number, dict(checkpoint.tensors))
        heads = (self.ngram_size - 1) * self.heads_per_ngram
        lengths = [self.ngram_size, heads, heads]
        multipliers, sizes, offsets = constants = [
            getattr(self, name) if checkpoint.is_gguf else _take_integers(module, name, length)
            for name, length in zip(HASH_CONSTANTS, lengths, strict=True)
        ]
        rows, width = _take_table(module, checkpoint).shape
        if not (
            list(map(len, constants)) == lengths
            and all(0 <= each * (self.vocab_size - 1) < 2**63 for each in multipliers)
            and all(0 <= at < at + size <= rows for at, size in zip(offsets, sizes, strict=True))
        ):
            raise ModelError(
                f"{checkpoint.name}: the n-gram hashes of layer {number} do not fit its config "
                f"and its table of {rows} rows"
            )
        hashes = NgramHashes(
            layer=number,
            multipliers=multipliers,
            sizes=sizes,
            offsets=offsets,
            boundary=self.eos_token_id or 0,
        )
        return NgramEmbedding(
            hashes=hashes,
            table_rows=rows,
            table_width=width,
            streams=self.hc_count,
            conv_length=self.ple_conv_kernel_size,
        )

    def _taps(self, module: StoredModule, block: str, is_gguf: bool) -> list[StoredTensor]:
        """Return the convolution's weights for a row itself, and then for ever earlier ones."""
        width, length = self.hc_count * self.hidden_size, self.ple_conv_kernel_size
        stored = module.take("conv1d.weight", width, *[1] * (not is_gguf), length)
        taps = computed(stored.name, (length, width), lambda: stored.floats().squeeze().T[::-1])
        return [
            replace(taps.part(n * width, (width,)), name=f"{block}tap_{n}.weight")
            for n in range(length)
        ]


class Qwen4(Qwen4Exp):
    gguf_architecture = None  # type: ignore[assignment]

    intermediate_size: Size = 12288

    def ffn(self, number: int) -> Sublayer:
        return self.mlp()


def unit_gains(number: int, size: int) -> StoredTensor:
    """Return the gains with which a layer norms each stream, before that stream's own."""
    return computed(f"blk.{number}.hc_norm.weight", (size,), lambda: np.ones(1, np.float32))


def _ngram_module(
    checkpoint: Checkpoint, number: int, tensors: dict[str, StoredTensor]
) -> StoredModule:
    if checkpoint.is_gguf:
        return StoredModule(checkpoint.name, f"blk.{number}.ple_", tensors)
    stem = next((name.partition("layers.")[0] for name in tensors if ".ple." in name), "")
    return StoredModule(checkpoint.name, f"{stem}layers.{number}.ple.", tensors)


def _take_table(module: StoredModule, checkpoint: Checkpoint) -> StoredTensor:
    """Take the n-gram table as one view, since it is far too large to be read at once."""
    name = f"{module.prefix}ple_embedding.ngram_embedding"
    name = "per_layer_token_embd" if checkpoint.is_gguf else name
    is_a_shard = re.compile(rf"{re.escape(name)}\.shard_\d+\.weight").fullmatch
    count = sum(1 for each in module.tensors if is_a_shard(each))
    names = [f"{name}.shard_{n}.weight" for n in range(count)] or [f"{name}.weight"]
    if missing := next((each for each in names if each not in module.tensors), None):
        raise ModelError(f"{module.model} lacks the tensor {missing}, which its config calls for")
    shards = [module.tensors.pop(each) for each in names]
    for shard in shards:
        shard.require_shape(module.model, (shard.shape[0], shards[0].shape[-1]))
        if shard.type != shards[0].type:
            raise ModelError(f"{module.model}: {shard.name} differs in type from the other shards")
    return joined(shards)


def _take_integers(module: StoredModule, name: str, count: int) -> tuple[int, ...]:
    tensor = module.take(f"ple_embedding.{name}", count)
    if tensor.type != WeightType.I64:
        raise ModelError(f"{module.model}: {tensor.name} must hold I64, not {tensor.type.name}")
    return tuple(tensor.rows(0, count).view("<i8").ravel().tolist())
