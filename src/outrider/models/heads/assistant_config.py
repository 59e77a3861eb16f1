"""The config and the tensors of Gemma 4's assistant."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, Literal

from outrider.models.attention.gqa import GroupedQueryAttention
from outrider.models.attention.shared_kv import KvSharingAttention
from outrider.models.binding import Naming, bind
from outrider.models.config import ModelConfig
from outrider.models.decoder import Decoder
from outrider.models.families.base import Size
from outrider.models.families.gemma4 import Gemma4
from outrider.models.gemma_layers import Gemma4Layer
from outrider.models.gguf_config import config_of_gguf, unprefixed_metadata
from outrider.models.heads.assistant import Assistant
from outrider.models.heads.config import OWN_OUTPUT
from outrider.models.heads.fit import HeadRequirements, HeadTarget, require_fit
from outrider.models.heads.model import HeadModel
from outrider.models.heads.readout import Clusters, Codebook, Readout
from outrider.models.inventory import Inventory
from outrider.models.ops import FINAL_STATE
from outrider.models.registry import validated
from outrider.models.specs import AttentionSpec, Matrix, Vector
from outrider.weights.checkpoint import Checkpoint
from outrider.weights.tensor import TOKEN_ORDER

_CENTROIDS, _MEMBERS = "centroids.weight", "cluster_members.weight"


class AssistantConfig(Gemma4):
    """The assistant's config. `use_ordered_embeddings` puts the tokens in equal clusters."""

    naming = Gemma4.naming.plus(
        {
            "lm_head": OWN_OUTPUT,
            "pre_projection": "nextn.pre_projection.weight",
            "post_projection": "nextn.post_projection.weight",
            "masked_embedding.centroids": _CENTROIDS,
            TOKEN_ORDER: _MEMBERS,
        }
    )
    gguf_naming = Gemma4.gguf_naming.plus(
        {
            "output": OWN_OUTPUT,
            "nextn.pre_projection": "nextn.pre_projection.weight",
            "nextn.post_projection": "nextn.post_projection.weight",
        }
    )

    backbone_hidden_size: Size = 1536
    use_ordered_embeddings: bool = False
    num_centroids: Size = 2048
    centroid_intermediate_top_k: Size = 32
    hidden_size_per_layer_input: Literal[0] | None = 0
    enable_moe_block: Literal[False] = False

    def decoder_config(self) -> ModelConfig:
        clusters, chosen = self.num_centroids, self.centroid_intermediate_top_k
        if self.use_ordered_embeddings and (self.vocab_size % clusters or chosen > clusters):
            raise ValueError(
                f"{self.vocab_size} tokens do not make {clusters} clusters, "
                f"of which {chosen} are chosen"
            )
        return super().decoder_config()

    def adapted(self, checkpoint: Checkpoint) -> Checkpoint:
        return self._with_scalars_spread(checkpoint)

    def head(self, name: str, host: HeadTarget) -> Assistant:
        target, width = host.decoder, self.backbone_hidden_size
        own = [self.attention(layer.number) for layer in self.config.layers]
        sources = _last_kv_caches(target)
        needs = HeadRequirements(width, width, None, (), self.vocab_size)
        require_fit(name, needs, host, more_differences=dict.fromkeys(_misfits(own, sources)))
        sharing = (
            KvSharingAttention(**vars(each), kv_source=sources[bool(each.window)], anchored=True)
            for each in own
        )
        centroids = Matrix(_CENTROIDS, self.num_centroids, self.hidden_size, role="output")
        return Assistant(
            layers=tuple(
                replace(layer, attention=attention)
                for layer, attention in zip(self.config.layers, sharing, strict=True)
            ),
            aux_layers=(FINAL_STATE,),
            embedding=target.embedding,
            borrowed=(target.embedding,),
            embedding_scale=target.config.embedding_scale,
            output=Matrix(OWN_OUTPUT, self.vocab_size, self.hidden_size, role="output"),
            centroids=centroids if self.use_ordered_embeddings else None,
            max_positions=target.max_positions,
        )

    def _kv_source(self, number: int) -> None:
        """Ignore `num_kv_shared_layers`, since every layer reads a KV cache of the target's."""


def _last_kv_caches(target: Decoder) -> dict[bool, AttentionSpec]:
    """Return the KV caches of a Gemma 4's last windowed layer (True) and last full one (False)."""
    return {
        bool(layer.attention.window): layer.attention.attention_spec(layer)
        for layer in target.config.layers
        if isinstance(layer, Gemma4Layer) and isinstance(layer.attention, GroupedQueryAttention)
    }


def _misfits(
    own: Sequence[GroupedQueryAttention], sources: dict[bool, AttentionSpec]
) -> Iterator[str]:
    if not sources:
        yield "it reads the keys and values of a Gemma 4 model, and the target is of another family"
        return
    for attention in own:
        kind = "windowed" if attention.window else "full"
        wanted = f"{attention.kv_heads} KV heads of {attention.head_size}"
        if not (source := sources.get(bool(attention.window))):
            yield f"it reads the keys and values of a {kind} layer, and the target has none"
        elif wanted != (found := f"{source.kv_heads} KV heads of {source.head_size}"):
            yield f"its {kind} layers read {wanted}, and the target's {found}"


def build_assistant(checkpoint: Checkpoint, host: HeadTarget) -> HeadModel:
    name = checkpoint.name
    fields = _gguf_config(checkpoint) if checkpoint.is_gguf else checkpoint.config
    config = validated(name, AssistantConfig, fields)
    head = config.head(name, host)
    weights = Inventory.of_head(head).weights() | {OWN_OUTPUT: head.output}
    if head.centroids:
        weights[_MEMBERS] = Vector(_MEMBERS, config.vocab_size)
    naming = _with_one_table(config.naming_in(checkpoint), checkpoint)
    tensors = bind(config.adapted(checkpoint), naming, weights)
    readout = Readout(vocab_size=config.vocab_size, logit_count=config.vocab_size)
    if head.centroids:
        members = tensors[_MEMBERS].token_ids(name, config.vocab_size)
        members = members.reshape(config.num_centroids, -1)
        table = Codebook(tensors[OWN_OUTPUT], members)
        clusters = Clusters(table, members, config.centroid_intermediate_top_k)
        readout = replace(readout, logit_count=config.num_centroids, clusters=clusters)
    return HeadModel("Gemma 4 assistant", head, tensors, readout)


def _gguf_config(checkpoint: Checkpoint) -> dict[str, Any]:
    """Read a GGUF file's config, which has no clusters, and counts every layer as one for MTP."""
    own = unprefixed_metadata(checkpoint)
    return {
        **config_of_gguf(checkpoint),
        **AssistantConfig.gguf_fields(own, checkpoint),
        "num_hidden_layers": own.get("block_count"),
        "backbone_hidden_size": own.get("embedding_length_out"),
    }


def _with_one_table(naming: Naming, checkpoint: Checkpoint) -> Naming:
    """Ignore the assistant's own embedding table, unless it stands in for a tied output matrix."""
    table = "token_embd" if naming.native else "embed_tokens"
    if OWN_OUTPUT in naming.held_in(checkpoint):
        return replace(naming, unused=(*naming.unused, table))
    return naming.plus({table: OWN_OUTPUT})
