"""What the configs of separately published heads have in common."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import AliasChoices, Field

from outrider.models.config import ModelConfig
from outrider.models.decoder import Decoder
from outrider.models.families.base import Count, CountOrZero, LayerTypes, Size, windowed_layers
from outrider.models.families.llama import LlamaLike
from outrider.models.heads.assistant import Assistant
from outrider.models.heads.block import BlockHead
from outrider.models.heads.chain import ChainHead
from outrider.models.heads.parts import HeadLayer
from outrider.models.heads.readout import Readout
from outrider.models.ops import Matrix
from outrider.weights.tensor import StoredTensor

AnyHead = Assistant | BlockHead | ChainHead
TapList = Annotated[list[CountOrZero], Field(min_length=1, max_length=64)]

# Not the decoder's names, so that a borrowed table is never taken for the head's own.
OWN_EMBEDDING, OWN_OUTPUT = "head_embd.weight", "head_output.weight"


class Holdings(NamedTuple):
    """What the tensors tell, and the config does not."""

    embedding: bool
    output: bool
    qk_norm: bool


class HeadConfig(LlamaLike):
    """Its layers are Llama's or Qwen3's. `aux_hidden_state_layer_ids` are taps."""

    naming = replace(LlamaLike.naming, unused=("verifier_lm_head", "verifier_norm")).plus(
        {"embed_tokens": "head_embd", "lm_head": "head_output", "fc": "fc", "d2t": "d2t"}
    )
    gguf_naming = LlamaLike.gguf_naming.plus({"token_embd": "head_embd", "output": "head_output"})

    model_type: str = "llama"
    attention_bias: bool = False
    mlp_bias: bool = False
    layer_types: LayerTypes | None = None
    sliding_window: int | None = Field(None, ge=0)
    use_sliding_window: bool | None = None
    max_window_layers: CountOrZero = 28
    rope_is_neox_style: Literal[True] = True
    draft_vocab_size: Size | None = None
    target_hidden_size: Size | None = None
    num_target_layers: Count | None = None
    speculative_tokens: Count | None = None
    aux_hidden_state_layer_ids: TapList | None = Field(
        None,
        validation_alias=AliasChoices(
            "aux_hidden_state_layer_ids", "eagle_aux_hidden_state_layer_ids"
        ),
    )

    @property
    def is_reduced(self) -> bool:
        return self.draft_vocab_size not in (None, self.vocab_size)

    @property
    def usual_drafts(self) -> int | None:
        return self.speculative_tokens

    def spec(self) -> ModelConfig:
        is_qwen = self.model_type.startswith("qwen")
        slides = not is_qwen if self.use_sliding_window is None else self.use_sliding_window
        first_windowed = self.max_window_layers if is_qwen else 0
        unlisted = (
            range(first_windowed, self.num_hidden_layers) if self.use_sliding_window else range(0)
        )
        return replace(
            super().spec(),
            qkv_bias=self.attention_bias,
            output_bias=self.attention_bias,
            mlp_bias=self.mlp_bias,
            window=self.sliding_window if slides else None,
            windowed_layers=windowed_layers(
                self.layer_types, self.num_hidden_layers, otherwise=unlisted
            ),
        )

    @abstractmethod
    def aux_layers(self, target_layers: int) -> list[int]: ...

    @abstractmethod
    def head(self, target: Decoder, holdings: Holdings) -> AnyHead: ...

    def readout_weights(self) -> list[Matrix]:
        """Those that no kernel reads, and that `refine` finds among the tensors."""
        return []

    def refine(self, readout: Readout, tensors: Mapping[str, StoredTensor]) -> Readout:
        return readout

    def _layers(self, holdings: Holdings) -> list[HeadLayer]:
        spec = replace(self.spec(), qk_norm=holdings.qk_norm)
        rotation = spec.rotation()
        return [HeadLayer(spec, rotation, n, inputs=spec.hidden_size) for n in range(spec.layers)]

    def _ends(self, target: Decoder, holdings: Holdings) -> dict[str, Any]:
        """The fields of `HeadBase` that tie it to its target."""
        embedding, output = theirs = target.embedding, target.output
        if holdings.embedding:
            embedding = Matrix(OWN_EMBEDDING, self.vocab_size, self.hidden_size)
        if holdings.output:
            rows = self.draft_vocab_size or self.vocab_size
            output = Matrix(OWN_OUTPUT, rows, self.hidden_size, role="output")
        return {
            "aux_layers": tuple(self.aux_layers(target.spec.layers)),
            "embedding": embedding,
            "output": output,
            "borrowed": tuple(each for each in (embedding, output) if each in theirs),
            "max_positions": target.max_positions,
        }
