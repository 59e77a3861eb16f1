"""gpt-oss: windows in every other layer, attention sinks, and experts with biases."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from pydantic import Field

from outrider.api.errors import ModelError
from outrider.models.attention.gqa import GroupedQueryAttention
from outrider.models.families.base import Count, Epsilon, Family, LayerTypes, Size
from outrider.models.families.llama import LlamaLike
from outrider.models.ffn.moe import Moe
from outrider.models.rope import Context, RopeScaling, Scale
from outrider.models.specs import GLU_CAP, GLU_SHARPNESS, Routing
from outrider.weights.checkpoint import Checkpoint
from outrider.weights.quantization import FLOAT_TYPES
from outrider.weights.tensor import StoredTensor
from outrider.weights.types import WeightType

_YARN = RopeScaling(
    rope_type="yarn", factor=32, original_max_position_embeddings=4096, truncate=False
)
_STACKED = re.compile(
    r"\.mlp\.experts\.(?P<module>gate_up|down)_proj(?P<bias>_bias)?$"
    r"|\.ffn_(?P<gguf_module>gate|up|down)_exps\.bias$"
)


class GptOss(LlamaLike):
    naming = LlamaLike.naming.plus(
        {
            "layers.#.self_attn.sinks": "attn_sinks.weight",
            "layers.#.mlp.router": "ffn_gate_inp",
            "layers.#.mlp.experts.gate_up_proj": "ffn_gate_exps.weight ffn_up_exps.weight",
            "layers.#.mlp.experts.gate_up_proj_bias": "ffn_gate_exps.bias ffn_up_exps.bias",
            "layers.#.mlp.experts.down_proj": "ffn_down_exps.weight",
            "layers.#.mlp.experts.down_proj_bias": "ffn_down_exps.bias",
        }
    )
    gguf_architecture = "gpt-oss"
    gguf_naming = Family.gguf_naming.plus({"blk.#.post_attention_norm": "ffn_norm"})
    quantizations = ("mxfp4",)

    num_key_value_heads: Count | None = 8
    head_dim: Count | None = 64
    max_position_embeddings: Context = 131072
    rms_norm_eps: Epsilon = 1e-5
    rope_theta: Scale = 150000.0
    yarn_truncate: bool | None = None  # Only GGUF files have this field.
    attention_bias: bool = True
    sliding_window: Size | None = 128
    layer_types: LayerTypes | None = None
    num_local_experts: Count = Field(128, alias="num_experts")
    num_experts_per_tok: Count = 4
    swiglu_limit: float = GLU_CAP
    swiglu_alpha: float = GLU_SHARPNESS

    @classmethod
    def gguf_fields(cls, metadata: Mapping[str, Any], checkpoint: Checkpoint) -> dict[str, Any]:
        # The published files do not say that the model's YaRN ramp has fractional ends.
        return {
            "yarn_truncate": metadata.get("rope.scaling.yarn_truncate", False),
            "rope_parameters": {"rope_type": "default"},  # unless the file states a scaling
        }

    def attention(self, number: int) -> GroupedQueryAttention:
        slides = self._slides(number, self.layer_types, otherwise=number % 2 == 0)
        return replace(
            super().attention(number),
            window=self.sliding_window if slides else None,
            qkv_bias=self.attention_bias,
            output_bias=self.attention_bias,
            sinks=True,
        )

    def ffn(self, number: int) -> Moe:
        for field, only in ("swiglu_limit", GLU_CAP), ("swiglu_alpha", GLU_SHARPNESS):
            if (stated := getattr(self, field)) != only:
                raise ValueError(f"{field} is {stated}, and only {only} is supported")
        routing = Routing(experts=self.num_local_experts, chosen=self.num_experts_per_tok)
        moe = self.moe(routing, self.intermediate_size)
        return replace(moe, activation="capped_glu", linear_biases=True)

    def adapted(self, checkpoint: Checkpoint) -> Checkpoint:
        tensors = {n: self._adapted(checkpoint.name, t) for n, t in checkpoint.tensors.items()}
        return replace(checkpoint, tensors=tensors)

    def _adapted(self, model: str, tensor: StoredTensor) -> StoredTensor:
        """Undo a folder's layout: gate and up rows alternate, and floats are [inputs, outputs]."""
        if not (found := _STACKED.search(tensor.name)):
            return tensor
        module, experts = found["module"] or found["gguf_module"], self.num_local_experts
        hidden, inner = self.hidden_size, self.intermediate_size
        shapes = {"gate_up": (2 * inner, hidden), "down": (hidden, inner)}
        outputs, inputs = shapes.get(module, (inner, hidden))
        if found["bias"] or found["gguf_module"]:
            if tensor.type not in FLOAT_TYPES:
                raise ModelError(f"{model}: the bias {tensor.name} is quantized")
            tensor.require_shape(model, (experts, outputs))
            tensor = replace(tensor, shape=(experts * outputs,))
        elif tensor.type != WeightType.MXFP4:  # `transposed` refuses the other quantized types.
            tensor.require_shape(model, (experts, inputs, outputs))
            tensor = tensor.transposed()
        else:
            tensor.require_shape(model, (experts, outputs, inputs))
        return tensor.even_rows_first() if module == "gate_up" else tensor

    def _scaling(self) -> RopeScaling:
        scaling = self.rope_scaling or self.rope_parameters or _YARN
        if self.yarn_truncate is None:
            return scaling
        return scaling.model_copy(update={"truncate": self.yarn_truncate})
