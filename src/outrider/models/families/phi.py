"""Phi-3, 3.5 and 4: Mistral with fused matrices and LongRoPE."""

from outrider.models.families.base import Epsilon, Size
from outrider.models.families.mistral import Mistral
from outrider.models.rope import Context, RopeScaling


class Phi3(Mistral):
    naming = Mistral.naming.plus(
        {
            "layers.#.self_attn.qkv_proj": "attn_q attn_k attn_v",
            "layers.#.mlp.gate_up_proj": "ffn_gate ffn_up",
        }
    )
    gguf_architecture = "phi3"
    gguf_naming = Mistral.gguf_naming.plus({"blk.#.ffn_up": "ffn_gate ffn_up"})

    max_position_embeddings: Context = 4096
    original_max_position_embeddings: Context = 4096
    rms_norm_eps: Epsilon = 1e-5
    sliding_window: Size | None = None

    def _scaling(self) -> RopeScaling:
        scaling = super()._scaling()
        kind = "longrope" if scaling.rope_type == "yarn" else scaling.rope_type  # an early name
        original = self.original_max_position_embeddings
        return scaling.model_copy(
            update={"rope_type": kind, "original_max_position_embeddings": original}
        )
