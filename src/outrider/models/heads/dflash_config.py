"""The configs and tensor names of DFlash and DFlash2."""

from collections.abc import Container, Mapping
from dataclasses import replace
from typing import Literal

from pydantic import AliasChoices, Field

from outrider.models.config import ModelConfig
from outrider.models.decoder import Decoder
from outrider.models.families.base import Count
from outrider.models.heads.block import BlockHead, DFlash2Sizes, DraftBlock
from outrider.models.heads.config import HeadConfig
from outrider.models.heads.parts import HeadLayer
from outrider.models.heads.readout import Codebook, Readout, Selector
from outrider.models.ops import DRAFT_PASS_ROWS
from outrider.models.rope import Scale
from outrider.models.specs import Matrix
from outrider.weights.tensor import StoredTensor

_CODEBOOKS = ("selector_predecessor.weight", "selector_successor.weight")


class DFlashConfig(HeadConfig):
    naming = HeadConfig.naming.plus({"hidden_norm": "hidden_norm"})
    gguf_naming = HeadConfig.gguf_naming.plus({"enc.output_norm": "hidden_norm"})

    block_size: int = Field(16, ge=2, le=DRAFT_PASS_ROWS)
    mask_token_id: int = Field(ge=0)
    sample_from_anchor: bool = False
    is_causal: bool | None = Field(None, validation_alias=AliasChoices("is_causal", "causal"))
    sliding_window_non_causal: bool = False
    input_embedding_scale: Scale = 1.0
    output_multiplier: Scale = 1.0
    final_logit_softcapping: float = Field(0.0, le=1e18)
    speculators_model_type: str | None = None
    # These variants are refused, since they would load and then draft badly.
    attention_sink_bias: Literal[False] = False
    attention_value_scale: Literal[1] = 1
    use_swa: Literal[False] = False
    causal_head: Literal[False] = False
    projector_type: None = None

    @property
    def default_draft_tokens(self) -> int:
        return self.speculative_tokens or self._block.drafts_in(self.block_size)

    @property
    def window(self) -> int | None:
        window = super().window
        if window and window < self.block_size:
            raise ValueError("sliding_window must not be shorter than block_size")
        # In the speculators layout, the window counts only the positions before the anchor.
        return window + 1 if window and self._anchored else window

    def decoder_config(self) -> ModelConfig:
        if self.target_hidden_size not in (None, self.hidden_size):
            raise ValueError("a DFlash head must be as wide as its target")
        return super().decoder_config()

    def aux_layers(self, target_layers: int) -> list[int]:
        count, layers = self.num_hidden_layers, [target_layers // 2]
        if count > 1:
            layers = [round(1 + j * (target_layers - 4) / (count - 1)) for j in range(count)]
        return self._stated_aux_layers or [layer + 1 for layer in layers]

    def head(self, target: Decoder, held: Container[str]) -> BlockHead:
        return BlockHead(
            layers=tuple(
                HeadLayer.of(layer, causal=self._is_causal(layer.number), anchored=self._anchored)
                for layer in self._layers(held)
            ),
            block=self._block,
            embedding_scale=self.input_embedding_scale,
            dflash2=None,
            **self._ends(target, held),
        )

    def refine(self, readout: Readout, tensors: Mapping[str, StoredTensor]) -> Readout:
        softcap = self.final_logit_softcapping if self.final_logit_softcapping > 0 else None
        return replace(readout, multiplier=self.output_multiplier, softcap=softcap)

    @property
    def _block(self) -> DraftBlock:
        return DraftBlock(self.block_size, self.mask_token_id, self.sample_from_anchor)

    @property
    def _anchored(self) -> bool:
        return self.speculators_model_type is not None

    def _is_causal(self, number: int) -> bool:
        if self.is_causal is None:
            return self._is_sliding(number) and not self.sliding_window_non_causal
        return self.is_causal


def _in_and_out(sublayer: str, part: str) -> str:
    return f"{sublayer}_conv_in_{part} {sublayer}_conv_out_{part}"


class DFlash2Config(DFlashConfig):
    naming = DFlashConfig.naming.plus(
        {
            "layers.#.attention_conv.base_kernel": _in_and_out("attn", "base"),
            "layers.#.attention_conv.kernel_projection": _in_and_out("attn", "proj"),
            "layers.#.mlp_conv.base_kernel": _in_and_out("ffn", "base"),
            "layers.#.mlp_conv.kernel_projection": _in_and_out("ffn", "proj"),
            "candidate_selector.predecessor_codebook": "selector_predecessor",
            "candidate_selector.successor_codebook": "selector_successor",
            "candidate_selector.hidden_projection": "selector_hidden",
        }
    )
    gguf_naming = DFlashConfig.gguf_naming.plus(
        {
            f"blk.#.{sublayer}_conv_{part}": _in_and_out(sublayer, part)
            for sublayer in ("attn", "ffn")
            for part in ("base", "proj")
        }
    )

    conv_kernel_size: Count = 2
    conv_group_size: Count = 16
    selector_rank: Count = 256
    selector_top_k: Count = 16

    def decoder_config(self) -> ModelConfig:
        if self.hidden_size % self.conv_group_size:
            raise ValueError("hidden_size must be a multiple of conv_group_size")
        if self.is_reduced:
            raise ValueError("DFlash2 cannot have a reduced vocabulary")
        return super().decoder_config()

    def head(self, target: Decoder, held: Container[str]) -> BlockHead:
        sizes = DFlash2Sizes(self.conv_kernel_size, self.conv_group_size, self.selector_rank)
        return replace(super().head(target, held), dflash2=sizes)

    def readout_weights(self) -> list[Matrix]:
        return [Matrix(name, self.vocab_size, self.selector_rank) for name in _CODEBOOKS]

    def refine(self, readout: Readout, tensors: Mapping[str, StoredTensor]) -> Readout:
        predecessors, successors = (Codebook(tensors[name]) for name in _CODEBOOKS)
        selector = Selector(predecessors, successors, self.selector_top_k)
        return replace(super().refine(readout, tensors), selector=selector)
