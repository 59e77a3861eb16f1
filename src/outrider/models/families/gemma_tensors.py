"""The names of Gemma's tensors, and those that its checkpoints lack or store in another form."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from outrider.models import binding
from outrider.models.attention.gqa import GroupedQueryAttention
from outrider.models.attention.shared_kv import KvSharingAttention
from outrider.models.binding import Naming
from outrider.models.families.llama import LlamaLike
from outrider.weights.checkpoint import Checkpoint
from outrider.weights.tensor import computed

# The text model's names begin with "model.language_model.", "language_model.model." or "model.".
NAMING = replace(
    LlamaLike.naming,
    prefixes=("model.", "language_model.", "model."),
    other_parts=(
        *("vision_tower.", "vision_embedder.", "embed_vision.", "multi_modal_projector."),
        *("audio_tower.", "embed_audio."),
    ),
).plus(
    {
        "embed_tokens_per_layer": "per_layer_token_embd",
        "per_layer_model_projection": "per_layer_model_proj",
        "per_layer_projection_norm": "per_layer_proj_norm",
        "layers.#.self_attn.v_norm": "attn_v_norm",
        "layers.#.post_attention_layernorm": "post_attention_norm",
        "layers.#.pre_feedforward_layernorm": "ffn_norm",
        "layers.#.post_feedforward_layernorm": "post_ffw_norm",
        "layers.#.pre_feedforward_layernorm_2": "pre_ffw_norm_2",
        "layers.#.post_feedforward_layernorm_1": "post_ffw_norm_1",
        "layers.#.post_feedforward_layernorm_2": "post_ffw_norm_2",
        "layers.#.router.proj": "ffn_gate_inp",
        "layers.#.router.scale": "ffn_gate_inp_norm.weight",
        "layers.#.router.per_expert_scale": "exp_scales.weight",
        "layers.#.experts.gate_up_proj": "ffn_gate_exps.weight ffn_up_exps.weight",
        "layers.#.experts.down_proj": "ffn_down_exps.weight",
        "layers.#.per_layer_input_gate": "inp_gate",
        "layers.#.per_layer_projection": "proj",
        "layers.#.post_per_layer_input_norm": "post_norm",
        "layers.#.layer_scalar": "layer_output_scale.weight",
    }
)
GGUF_NAMING = binding.GGUF_NAMING.plus(
    {
        "blk.#.ffn_gate_inp.scale": "ffn_gate_inp_norm.weight",
        "blk.#.ffn_down_exps.scale": "exp_scales.weight",
    }
)

_SCALARS = (".layer_scalar", ".layer_output_scale.weight")
_KEYS_AND_VALUES = ("attn_k", "attn_v", "attn_k_norm")


def with_one_added_to_norms(checkpoint: Checkpoint) -> Checkpoint:
    norms = {
        name: tensor.mapped(lambda gains: gains + 1)
        for name, tensor in checkpoint.tensors.items()
        if name.endswith("norm.weight")
    }
    return replace(checkpoint, tensors={**checkpoint.tensors, **norms})


def with_scalars_spread(checkpoint: Checkpoint, width: int) -> Checkpoint:
    """Turn each layer's output scale, which is one number, into a weight for each feature."""
    scalars = {
        name: computed(name, (width,), tensor.floats)
        for name, tensor in checkpoint.tensors.items()
        if name.endswith(_SCALARS) and tensor.shape == (1,)
    }
    return replace(checkpoint, tensors={**checkpoint.tensors, **scalars})


def with_own_keys_and_values(
    checkpoint: Checkpoint, naming: Naming, attentions: Sequence[GroupedQueryAttention]
) -> Checkpoint:
    """Drop the unused projections that published checkpoints keep for layers with shared KV.

    The other layers get a vector of ones for their value norm, which has no stored weight.
    """
    idle, norms = set[str](), {}
    for number, attention in enumerate(attentions):
        if isinstance(attention, KvSharingAttention):
            idle |= {f"blk.{number}.{module}" for module in _KEYS_AND_VALUES}
            continue
        form = "blk.{}.attn_v_norm" if naming.native else "layers.{}.self_attn.v_norm"
        name = f"{form.format(number)}.weight"
        norms[name] = computed(name, (attention.head_size,), lambda: np.ones(1, np.float32))

    def is_idle(name: str) -> bool:
        return any(each.rpartition(".")[0] in idle for each in naming.held_by(naming.address(name)))

    kept = {name: tensor for name, tensor in checkpoint.tensors.items() if not is_idle(name)}
    return replace(checkpoint, tensors=norms | kept)
