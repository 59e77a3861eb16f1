"""Builds an encoder from a checkpoint of BERT, RoBERTa, XLM-RoBERTa or Nomic BERT."""

import re
from dataclasses import replace
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

from outrider.api.errors import ModelError
from outrider.models.attention.gqa import GroupedQueryAttention
from outrider.models.binding import GGUF_NAMING, Naming, bind
from outrider.models.families.base import (
    ACTIVATIONS,
    ActivationName,
    Count,
    CountOrZero,
    Epsilon,
    Size,
)
from outrider.models.ffn.dense import Mlp
from outrider.models.gguf_config import unprefixed_metadata
from outrider.models.inventory import Inventory
from outrider.models.layer import NormConfig
from outrider.models.pooling.dense import Dense
from outrider.models.pooling.encoder import Encoder
from outrider.models.pooling.nomic_bert import NOMIC_BERT, NOMIC_MODULES, NomicBert
from outrider.models.pooling.task import architecture_of
from outrider.models.registry import naming_faults_in_config
from outrider.models.rope import Context
from outrider.models.specs import Matrix
from outrider.system.arrays import FloatArray
from outrider.weights.checkpoint import Checkpoint
from outrider.weights.tensor import StoredTensor, computed

_NAMING = Naming(
    {
        "embeddings.word_embeddings": "token_embd",
        "embeddings.position_embeddings": "position_embd",
        "embeddings.token_type_embeddings": "token_types",
        "embeddings.LayerNorm": "token_embd_norm",
        "encoder.layer.#.attention.self.query": "attn_q",
        "encoder.layer.#.attention.self.key": "attn_k",
        "encoder.layer.#.attention.self.value": "attn_v",
        "encoder.layer.#.attention.output.dense": "attn_output",
        "encoder.layer.#.attention.output.LayerNorm": "attn_output_norm",
        "encoder.layer.#.intermediate.dense": "ffn_up",
        "encoder.layer.#.output.dense": "ffn_down",
        "encoder.layer.#.output.LayerNorm": "layer_output_norm",
    },
    other_parts=("pooler", "classifier", "cls", "lm_head"),
)
_GGUF_NAMING = replace(GGUF_NAMING, other_parts=("cls",))
_GGUF_FIELDS = {
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "block_count": "num_hidden_layers",
    "attention.head_count": "num_attention_heads",
    "attention.layer_norm_epsilon": "layer_norm_eps",
    "tokenizer.ggml.token_type_count": "type_vocab_size",
}
_TYPES = "token_types.weight"


class _Bert(BaseModel):
    """The fields of config.json, with the defaults that transformers gives them."""

    model_config = ConfigDict(allow_inf_nan=False)

    model_type: str = "bert"
    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Count
    num_attention_heads: Count
    max_position_embeddings: Context = 512
    type_vocab_size: Count = 2
    hidden_act: Literal["gelu", ActivationName] = "gelu"
    layer_norm_eps: Epsilon = 1e-12
    pad_token_id: CountOrZero | None = 1
    position_embedding_type: Literal["absolute"] | None = None
    is_decoder: Literal[False] = False

    @property
    def first_position(self) -> int:
        """RoBERTa counts on from its padding token. GGUF files leave out the rows before that."""
        return 0 if self.model_type == "bert" else (self.pad_token_id or 0) + 1

    def encoder(self) -> Encoder:
        heads, positions = self.num_attention_heads, self.max_position_embeddings
        if self.hidden_size % heads or positions <= self.first_position:
            raise ValueError("its heads do not divide hidden_size, or it has no positions")
        activation = "gelu_erf" if self.hidden_act == "gelu" else ACTIVATIONS[self.hidden_act]
        return Encoder(
            vocab_size=self.vocab_size,
            max_positions=positions - self.first_position,
            token_types=self.type_vocab_size,
            hidden_size=self.hidden_size,
            layer_count=self.num_hidden_layers,
            norm=NormConfig(self.layer_norm_eps, layer_norm=True),
            attention=GroupedQueryAttention(
                heads=heads,
                kv_heads=heads,
                head_size=self.hidden_size // heads,
                rope=None,
                qkv_bias=True,
                output_bias=True,
            ),
            mlp=Mlp(
                inner_size=self.intermediate_size, activation=activation, gated=False, bias=True
            ),
        )


def build_encoder(checkpoint: Checkpoint) -> tuple[Encoder, dict[str, StoredTensor]]:
    with naming_faults_in_config(checkpoint.name):
        fields = _gguf_fields(checkpoint) if checkpoint.is_gguf else checkpoint.config
        family = NomicBert if architecture_of(checkpoint) in NOMIC_BERT else _Bert
        config = family.model_validate(fields)
        encoder = config.encoder()
    name, width = encoder.positions.name, encoder.hidden_size
    weights = Inventory(encoder).weights()
    weights[_TYPES] = Matrix(_TYPES, config.type_vocab_size, width)
    del weights[name]
    if isinstance(config, _Bert):
        weights[name] = Matrix(name, config.max_position_embeddings, width)
    stored = _plainly_named(checkpoint)
    if (types := stored.get(_TYPES)) and len(types.shape) == 1:  # GGUF drops a dimension of one.
        stored[_TYPES] = types.part(0, (1, *types.shape))
    own = _NAMING if isinstance(config, _Bert) else _NAMING.plus(NOMIC_MODULES)
    naming = _GGUF_NAMING if checkpoint.is_gguf else own
    tensors = bind(replace(checkpoint, tensors=stored), naming, weights)
    types = tensors.pop(_TYPES)

    def summed() -> FloatArray:
        if isinstance(config, NomicBert):
            return types.floats()[:1].repeat(encoder.max_positions, axis=0)
        sums = types.floats()[:, None] + tensors[name].floats()[config.first_position :]
        return sums.reshape(-1, width)

    return encoder, tensors | {name: computed(name, (encoder.positions.outputs, width), summed)}


def find_classifier(checkpoint: Checkpoint, width: int) -> list[Dense]:
    """Return the two layers with which a cross-encoder scores its first token's state."""
    name, tensors = checkpoint.name, _plainly_named(checkpoint)
    if architecture_of(checkpoint) in NOMIC_BERT:
        raise ModelError(f"{name} is a Nomic BERT, which is supported for embedding only")
    if checkpoint.is_gguf:
        inner, outer = "cls", "cls.output"
        if ("cls.weight" in tensors) != ("cls.output.weight" in tensors):
            raise ModelError(
                f"{name} lacks the pooler of BERT's classifier, which llama.cpp's converter "
                "leaves out, so its scores would be wrong; use the model's folder or hub id"
            )
    elif checkpoint.config.get("model_type") == "bert":
        inner, outer = "pooler.dense", "classifier"
    else:
        inner, outer = "classifier.dense", "classifier.out_proj"
    if f"{outer}.weight" not in tensors:
        raise ModelError(f"{name} has no classifier, so it can embed but cannot rerank")
    first = Dense.find(name, tensors, inner, width, tanh=True)
    return [first, Dense.find(name, tensors, outer, first.outputs, tanh=False)]


def _gguf_fields(checkpoint: Checkpoint) -> dict[str, Any]:
    own, table = unprefixed_metadata(checkpoint), checkpoint.tensors.get("token_embd.weight")
    fields = {field: own[key] for key, field in _GGUF_FIELDS.items() if key in own}
    return own | fields | ({"vocab_size": table.shape[0]} if table else {})


def _plainly_named(checkpoint: Checkpoint) -> dict[str, StoredTensor]:
    """Drop the prefix of a model with a head, and give the oldest norms today's names."""
    tensors = {}
    for stored, tensor in checkpoint.tensors.items():
        name = re.sub(r"^(bert|roberta|nomic_bert)\.", "", stored)
        name = name.replace("Norm.gamma", "Norm.weight").replace("Norm.beta", "Norm.bias")
        tensors[name] = replace(tensor, name=name)
    return tensors
