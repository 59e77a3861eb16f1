"""Mistral and Mixtral, which GGUF files call "llama", and Mistral 3."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import numpy as np
from pydantic import AliasChoices, AliasPath, Field, model_validator

from outrider.models.attention.gqa import QUERY_SCALES, GroupedQueryAttention
from outrider.models.families.base import Count, Epsilon, LayerTypes, Size
from outrider.models.families.llama import LlamaLike
from outrider.models.ffn.moe import Moe
from outrider.models.rope import Context, RopeScaling, Scale
from outrider.models.specs import Routing
from outrider.system.arrays import FloatArray
from outrider.weights.checkpoint import Checkpoint
from outrider.weights.tensor import computed

_MINISTRAL_DEFAULTS = {
    "head_dim": 128,
    "max_position_embeddings": 262144,
    "rms_norm_eps": 1e-5,
    "sliding_window": None,
}


class Mistral(LlamaLike):
    max_position_embeddings: Context = 131072
    sliding_window: Size | None = 4096
    layer_types: LayerTypes | None = None

    def attention(self, number: int) -> GroupedQueryAttention:
        slides = self._slides(number, self.layer_types, otherwise=True)
        return replace(super().attention(number), window=self.sliding_window if slides else None)


class Mistral3(Mistral):
    """The text model of Mistral Small 3.1 and 3.2, and Ministral 3, whose queries grow."""

    # The text model's prefix is "language_model.model.", "model.language_model." or "model.".
    naming = replace(
        Mistral.naming,
        prefixes=("model.", "language_model.", "model."),
        other_parts=("vision_tower.", "multi_modal_projector."),
    ).plus({QUERY_SCALES.removesuffix(".weight"): QUERY_SCALES})
    gguf_architecture = "mistral3"
    gguf_interleaves = True

    model_type: Literal["mistral3", "mistral", "ministral3"]  # That of a `text_config` wins.
    llama_4_scaling_beta: float = Field(
        0,
        ge=0,
        le=100,
        validation_alias=AliasChoices(
            AliasPath("rope_scaling", "llama_4_scaling_beta"),
            AliasPath("rope_parameters", "llama_4_scaling_beta"),
        ),
    )
    yarn_log_multiplier: Scale | None = None  # Only GGUF files have this field.

    @model_validator(mode="before")
    @classmethod
    def _with_defaults(cls, fields: dict[str, Any]) -> dict[str, Any]:
        if fields.get("model_type") == "ministral3":
            if not (fields.get("rope_parameters") or fields.get("rope_scaling")):
                raise ValueError("ministral3 needs rope_parameters")
            fields = _MINISTRAL_DEFAULTS | fields
        # transformers ties by the outer config, whose default is true, unless there is an lm_head.
        return fields | {"tie_word_embeddings": True} if "text_config" in fields else fields

    @classmethod
    def gguf_fields(cls, metadata: Mapping[str, Any], checkpoint: Checkpoint) -> dict[str, Any]:
        return {
            "sliding_window": None,
            "llama_4_scaling_beta": metadata.get("attention.temperature_scale", 0),
            "yarn_log_multiplier": metadata.get("rope.scaling.yarn_log_multiplier") or None,
        }

    def attention(self, number: int) -> GroupedQueryAttention:
        return replace(super().attention(number), scaled_by_position=self.llama_4_scaling_beta > 0)

    def adapted(self, checkpoint: Checkpoint) -> Checkpoint:
        checkpoint, count = super().adapted(checkpoint), self.max_positions
        if not (beta := self.llama_4_scaling_beta):
            return checkpoint
        period = self.rope.scaling.original_max_position_embeddings or self.max_position_embeddings
        scales = computed(QUERY_SCALES, (count, 1), partial(_query_scales, count, period, beta))
        return replace(checkpoint, tensors={**checkpoint.tensors, QUERY_SCALES: scales})

    def _scaling(self) -> RopeScaling:
        stated = {"mscale": 1.0, "mscale_all_dim": self.yarn_log_multiplier}
        return super()._scaling().model_copy(update=stated if self.yarn_log_multiplier else {})


class Mixtral(Mistral):
    naming = Mistral.naming.plus(
        {
            "layers.#.block_sparse_moe.gate": "ffn_gate_inp",
            "layers.#.block_sparse_moe.experts.#.w1": "ffn_gate_exps",
            "layers.#.block_sparse_moe.experts.#.w3": "ffn_up_exps",
            "layers.#.block_sparse_moe.experts.#.w2": "ffn_down_exps",
        }
    )
    gguf_interleaves = True
    gguf_naming = Mistral.gguf_naming.plus(  # Older files have a tensor for each expert.
        {f"blk.#.ffn_{name}.#": f"ffn_{name}_exps" for name in ("gate", "up", "down")}
    )

    rms_norm_eps: Epsilon = 1e-5
    rope_theta: Scale = 1e6
    sliding_window: Size | None = None
    num_local_experts: Count = 8
    num_experts_per_tok: Count = 2

    def ffn(self, number: int) -> Moe:
        routing = Routing(experts=self.num_local_experts, chosen=self.num_experts_per_tok)
        return self.moe(routing, self.intermediate_size)


def _query_scales(positions: int, period: int, beta: float) -> FloatArray:
    periods = np.arange(positions)[:, None] // period
    return np.asarray(1 + beta * np.log1p(periods), np.float32)
