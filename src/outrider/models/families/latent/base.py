"""What the families with MLA have in common. Their experts are those of GLM-4-MoE."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Annotated, Any, Literal, Self

import numpy as np
from gguf import ExpertGatingFuncType
from pydantic import Field

from outrider.models.attention.mla import MultiHeadLatentAttention
from outrider.models.config import ModelConfig
from outrider.models.families.base import Count, Family
from outrider.models.families.glm import Glm4Moe
from outrider.models.families.latent import tensors
from outrider.models.layer import Layer, NormConfig, Sublayer
from outrider.models.rearranging import StoredModule
from outrider.models.rope import Share
from outrider.models.row_order import RowOrder, pairs_apart
from outrider.weights.checkpoint import Checkpoint

HeadSize = Annotated[int, Field(gt=0, le=1024)]
_SCORING = {ExpertGatingFuncType.SOFTMAX: "softmax", ExpertGatingFuncType.SIGMOID: "sigmoid"}


class LatentFamily(Glm4Moe):
    naming = replace(
        Glm4Moe.naming.plus(tensors.modules_in(is_gguf=False)),
        prefixes=("model.", "language_model.", "model."),
        other_parts=("visual.", "vision_tower.", "mm_projector."),
    )
    gguf_naming = Glm4Moe.gguf_naming.plus(tensors.modules_in(is_gguf=True))

    head_dim: int | None = None  # Published configs give it several meanings, so it is not used.
    partial_rotary_factor: Share | None = None
    attention_bias: Literal[False] = False
    q_lora_rank: Count | None = 1536
    kv_lora_rank: HeadSize = 512
    qk_nope_head_dim: HeadSize = 128
    qk_rope_head_dim: HeadSize = 64
    v_head_dim: HeadSize = 128
    rope_interleave: bool = True
    quantized_kv_b: bool = False  # Only the checkpoint's tensors tell this.

    mlp_bias: Literal[False] = False
    mlp_layer_types: list[Literal["dense", "sparse"]] | None = None
    moe_layer_freq: Literal[1] = 1
    scoring_func: str = Field("sigmoid", pattern="^sigmoid$")
    topk_method: str = Field("noaux_tc", pattern="^noaux_tc$")

    @classmethod
    def gguf_fields(cls, metadata: Mapping[str, Any], checkpoint: Checkpoint) -> dict[str, Any]:
        """A key that is left out has llama.cpp's default, or is refused if there is none."""
        # Files from before `attn_k_b` have the heads' true sizes under the usual keys.
        key_size, value_size = (
            metadata.get(f"attention.{part}_length_mla") or metadata.get(f"attention.{part}_length")
            for part in ("key", "value")
        )
        rotated = metadata.get("rope.dimension_count")
        plain = key_size - rotated if type(key_size) is int and type(rotated) is int else None
        has_bias = any(".exp_probs_b." in name for name in checkpoint.tensors)
        gating: Any = metadata.get("expert_gating_func")
        scoring = next((name for id_, name in _SCORING.items() if id_ == gating), gating)
        return {
            "num_key_value_heads": None,
            "rotary_dim": None,
            "q_lora_rank": metadata.get("attention.q_lora_rank") or None,
            "qk_nope_head_dim": plain,
            "qk_rope_head_dim": rotated,
            "v_head_dim": value_size,
            "scoring_func": scoring or ("sigmoid" if has_bias else "softmax"),
            "norm_topk_prob": metadata.get("expert_weights_norm", False),
            "routed_scaling_factor": metadata.get("expert_weights_scale") or 1,
            "n_group": metadata.get("expert_group_count") or 1,
            "topk_group": metadata.get("expert_group_used_count") or 1,
        }

    @property
    def head_size(self) -> int:
        """The features of a head that RoPE sees."""
        return self.qk_rope_head_dim

    def decoder_config(self) -> ModelConfig:
        for name in "layer_types", "mlp_layer_types", "indexer_types":
            types = getattr(self, name, None)
            if types is not None and len(types) < self.num_hidden_layers:
                raise ValueError(f"{name} must have an entry for each layer")
        if self.head_size and (self.rope.short_context or self.rope.size != self.head_size):
            raise ValueError("MLA supports neither LongRoPE nor a partial_rotary_factor")
        return super().decoder_config()

    def layer(self, number: int) -> Layer:
        return Layer(
            number=number,
            hidden_size=self.hidden_size,
            max_positions=self.max_positions,
            norm=self.norm(),
            attention=self.mixer(number),
            ffn=self.ffn(number),
        )

    def mixer(self, number: int) -> Sublayer:
        """Return a layer's attention, of whatever kind."""
        return self.mla(number)

    def mla(self, number: int) -> MultiHeadLatentAttention:
        return MultiHeadLatentAttention(
            heads=self.num_attention_heads,
            query_rank=self.q_lora_rank,
            latent_size=self.kv_lora_rank,
            key_size=self.qk_nope_head_dim,
            value_size=self.v_head_dim,
            norm=NormConfig(1e-6),  # As in transformers and DeepSeek's code, whatever rms_norm_eps.
            rope=self.rope if self.head_size else None,
            exact_key_matrices=self.quantized_kv_b,
        )

    def is_dense(self, number: int) -> bool:
        if (types := self.mlp_layer_types) is None:
            return super().is_dense(number)
        return number < len(types) and types[number] == "dense"

    def completed_by(self, checkpoint: Checkpoint) -> Self:
        if not tensors.has_quantized_kv_b(checkpoint):
            return self
        return self.model_validate(self.model_dump() | {"quantized_kv_b": True})

    def order_rows(self) -> dict[str, RowOrder]:
        """Put the features that rotate after all others, and their pairs apart, by module."""
        if not (size := self.head_size):
            return {}
        pairs = pairs_apart(1, size, size * self.rope_interleave)
        heads, plain, latent = self.num_attention_heads, self.qk_nope_head_dim, self.kv_lora_rank
        rows = np.arange(heads * (plain + size)).reshape(heads, -1)
        queries = np.append(rows[:, :plain], rows[:, plain + pairs])
        keys = np.append(np.arange(latent), latent + pairs)
        return {"attn_q": queries, "attn_q_b": queries, "attn_kv_a_mqa": keys}

    def row_order(self, module: str) -> RowOrder | None:
        return self._row_orders.get(tensors.own_name(module))

    def adapted(self, checkpoint: Checkpoint) -> Checkpoint:
        stored = dict(Family.adapted(self, checkpoint).tensors)  # Llama's needs a RoPE.
        for number, module in tensors.attention_modules(checkpoint, stored):
            if number < self.num_hidden_layers + self.mtp_layers:
                self.adapt_layer(number, module)
        return replace(checkpoint, tensors=stored)

    def adapt_layer(self, number: int, module: StoredModule) -> None:
        tensors.adapt_mla(module, self.mla(number))

    @cached_property
    def _row_orders(self) -> dict[str, RowOrder]:
        return self.order_rows()
