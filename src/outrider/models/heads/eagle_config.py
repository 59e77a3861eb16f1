"""EAGLE-3's config and tensor names."""

from collections.abc import Container
from typing import Literal

from outrider.models.decoder import Decoder
from outrider.models.heads.chain import FIRST_POSITION, Eagle3
from outrider.models.heads.config import HeadConfig
from outrider.models.heads.parts import HeadLayer


class Eagle3Config(HeadConfig):
    naming = HeadConfig.naming.plus(
        {
            "layers.#.hidden_norm": "attn_norm_2",
            "input_norm": "input_norm",
            "fc_norm.#": "fc_norm",
        }
    )
    gguf_naming = HeadConfig.gguf_naming.plus({"enc.output_norm": "input_norm"})
    gguf_interleaves = True

    norm_before_residual: bool = False
    norm_before_fc: bool = False
    fc_norm: bool = False
    norm_output: bool = False
    use_aux_hidden_state: Literal[True] = True

    def aux_layers(self, target_layers: int) -> list[int]:
        return self._stated_aux_layers or [2, target_layers // 2, target_layers - 3]

    def head(self, target: Decoder, held: Container[str]) -> Eagle3:
        first, *others = (HeadLayer.of(each, first=FIRST_POSITION) for each in self._layers(held))
        return Eagle3(
            layers=(HeadLayer.of(first, input_size=2 * self.hidden_size), *others),
            output_norm="output_norm",
            feeds_normed=self.norm_output,
            target_width=target.config.hidden_size,
            aux_norm="each" if self.fc_norm else "together" if self.norm_before_fc else None,
            norm_before_residual=self.norm_before_residual,
            **self._ends(target, held),
        )
