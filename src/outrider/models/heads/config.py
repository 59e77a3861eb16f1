"""What the configs of separately published heads have in common."""

from abc import abstractmethod
from collections.abc import Container, Mapping
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, Field

from outrider.models.attention.gqa import GroupedQueryAttention
from outrider.models.decoder import Decoder
from outrider.models.families.base import Count, CountOrZero, LayerTypes, Size
from outrider.models.families.llama import Llama
from outrider.models.gguf_config import config_of_gguf, unprefixed_metadata
from outrider.models.heads.assistant import Assistant
from outrider.models.heads.block import BlockHead
from outrider.models.heads.chain import ChainHead
from outrider.models.heads.parts import HeadLayer
from outrider.models.heads.readout import Readout
from outrider.models.heads.self_taught import SelfTaughtHead
from outrider.models.heads.stream_mtp import StreamMtp
from outrider.models.specs import Matrix
from outrider.weights.checkpoint import Checkpoint
from outrider.weights.tensor import StoredTensor

AnyHead = Assistant | BlockHead | ChainHead | SelfTaughtHead | StreamMtp
LayerList = Annotated[list[CountOrZero], Field(min_length=1, max_length=64)]

# These differ from the decoder's names, so that a borrowed table is never taken for the head's own.
OWN_EMBEDDING, OWN_OUTPUT = "head_embd.weight", "head_output.weight"
_GGUF_FIELDS = {
    "target_layers": "aux_hidden_state_layer_ids",
    "attention.causal": "is_causal",
    "embedding_scale": "input_embedding_scale",
    "logit_scale": "output_multiplier",
}


class HeadConfig(Llama):
    """The config of a head whose layers are Llama's or Qwen3's."""

    naming = replace(Llama.naming, unused=("verifier_lm_head", "verifier_norm")).plus(
        {"embed_tokens": "head_embd", "lm_head": "head_output", "fc": "fc", "d2t": "d2t"}
    )
    gguf_naming = Llama.gguf_naming.plus({"token_embd": "head_embd", "output": "head_output"})
    gguf_interleaves = False

    model_type: str = "llama"
    layer_types: LayerTypes | None = None
    sliding_window: int | None = Field(None, ge=0)
    use_sliding_window: bool | None = None
    max_window_layers: CountOrZero = 28
    rope_is_neox_style: Literal[True] = True
    draft_vocab_size: Size | None = None
    target_hidden_size: Size | None = None
    num_target_layers: Count | None = None
    speculative_tokens: Count | None = None
    aux_hidden_state_layer_ids: LayerList | None = Field(
        None,
        validation_alias=AliasChoices(
            "aux_hidden_state_layer_ids", "eagle_aux_hidden_state_layer_ids"
        ),
    )
    # These name layers by their outputs, so each is one below its auxiliary layer.
    target_layer_ids: LayerList | None = None

    @property
    def is_reduced(self) -> bool:
        return self.draft_vocab_size not in (None, self.vocab_size)

    @property
    def default_draft_tokens(self) -> int | None:
        return self.speculative_tokens

    @property
    def window(self) -> int | None:
        slides = not self._is_qwen if self.use_sliding_window is None else self.use_sliding_window
        return self.sliding_window if slides else None

    def attention(self, number: int) -> GroupedQueryAttention:
        window = self.window if self._is_sliding(number) else None
        return replace(super().attention(number), window=window)

    @abstractmethod
    def aux_layers(self, target_layers: int) -> list[int]: ...

    @abstractmethod
    def head(self, target: Decoder, held: Container[str]) -> AnyHead:
        """Build the head. `held` names its checkpoint's weights, which say what it may borrow."""

    def readout_weights(self) -> list[Matrix]:
        """List the weights that no kernel reads, and that `refine` takes from the tensors."""
        return []

    def refine(self, readout: Readout, tensors: Mapping[str, StoredTensor]) -> Readout:
        return readout

    @property
    def _stated_aux_layers(self) -> list[int]:
        return self.aux_hidden_state_layer_ids or [n + 1 for n in self.target_layer_ids or ()]

    @property
    def _is_qwen(self) -> bool:
        return self.model_type.startswith("qwen")

    def _is_sliding(self, number: int) -> bool:
        first = self.max_window_layers if self._is_qwen else 0
        unlisted = bool(self.use_sliding_window) and number >= first
        return self._slides(number, self.layer_types, otherwise=unlisted)

    def _layers(self, held: Container[str]) -> list[HeadLayer]:
        qk_norm = "blk.0.attn_q_norm.weight" in held  # A head's config does not say.
        return [HeadLayer.of(layer, qk_norm=qk_norm) for layer in self.config.layers]

    def _ends(self, target: Decoder, held: Container[str]) -> dict[str, Any]:
        """Return the fields of `HeadBase` that depend on the target."""
        embedding, output = theirs = target.embedding, target.output
        if OWN_EMBEDDING in held:
            embedding = Matrix(OWN_EMBEDDING, self.vocab_size, self.hidden_size)
        if OWN_OUTPUT in held or self.is_reduced:
            rows = self.draft_vocab_size or self.vocab_size
            output = Matrix(OWN_OUTPUT, rows, self.hidden_size, role="output")
        return {
            "aux_layers": tuple(self.aux_layers(len(target.config.layers))),
            "embedding": embedding,
            "output": output,
            "borrowed": tuple(each for each in (embedding, output) if each in theirs),
            "max_positions": target.max_positions,
        }


def settings_in_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """Flatten a head's config, from its authors' layout or the speculators layout."""
    flat: dict[str, Any] = {}
    nested = map(config.get, ("transformer_layer_config", "dflash_config"))
    for part in (_eagle_settings(config), config, *nested):  # the later ones win
        if isinstance(part, Mapping):
            flat |= {key: value for key, value in part.items() if value is not None}
    flat.pop("text_config", None)  # In a head's config, it describes the target.
    match flat:
        case {"rope_parameters": {"sliding_attention": for_every_layer}}:
            flat["rope_parameters"] = for_every_layer
    if flat.get("speculators_model_type"):
        flat.setdefault("block_size", 8)
        flat.setdefault("sample_from_anchor", False)  # A head without this key is older than it.
    if flat.get("speculators_model_type") == "dflash2":
        flat.setdefault("sliding_window_non_causal", True)
    if flat.get("model_type") == "qwen3":
        flat.setdefault("head_dim", 128)
    match flat:
        case {"speculators_config": {"proposal_methods": [{"speculative_tokens": count}, *_]}}:
            flat["speculative_tokens"] = count
    return flat


def _eagle_settings(config: Mapping[str, Any]) -> Any:
    """Shift SpecForge's ids, which alone begin at 1, from layers' outputs to their inputs."""
    match settings := config.get("eagle_config"):
        case {"eagle_aux_hidden_state_layer_ids": [1, *_] as ids, **others}:
            aux_layers = [each + 1 if isinstance(each, int) else each for each in ids]
            return {**others, "eagle_aux_hidden_state_layer_ids": aux_layers}
    return settings


def settings_of(checkpoint: Checkpoint) -> dict[str, Any]:
    if not checkpoint.is_gguf:
        return settings_in_config(checkpoint.config)
    own = unprefixed_metadata(checkpoint)
    flat = {_GGUF_FIELDS.get(key, key): value for key, value in own.items()}
    flat["mask_token_id"] = own.get("tokenizer.ggml.mask_token_id")
    if isinstance(tokens := own.get("tokenizer.ggml.tokens"), list):
        flat["vocab_size"] = len(tokens)
    if isinstance(pattern := own.get("attention.sliding_window_pattern"), list):
        flat["layer_types"] = ["sliding_attention" if on else "full_attention" for on in pattern]
    if output := checkpoint.tensors.get("output.weight"):
        flat["draft_vocab_size"] = output.shape[0]
    return settings_in_config(flat | config_of_gguf(checkpoint))
