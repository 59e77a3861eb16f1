"""EAGLE-3's config and tensor names."""

from dataclasses import replace
from typing import Literal

from outrider.models.decoder import Decoder
from outrider.models.heads.chain import FIRST_POSITION, Eagle3
from outrider.models.heads.config import HeadConfig, Holdings


class Eagle3Config(HeadConfig):
    naming = HeadConfig.naming.plus(
        {
            "layers.#.hidden_norm": "attn_norm_2",
            "input_norm": "input_norm",
            "fc_norm.#": "fc_norm",
        }
    )
    gguf_naming = replace(HeadConfig.gguf_naming, interleaved=True).plus(
        {"enc.output_norm": "input_norm"}
    )

    norm_before_residual: bool = False
    norm_before_fc: bool = False
    fc_norm: bool = False
    norm_output: bool = False
    use_aux_hidden_state: Literal[True] = True

    def aux_layers(self, target_layers: int) -> list[int]:
        return self.aux_hidden_state_layer_ids or [2, target_layers // 2, target_layers - 3]

    def head(self, target: Decoder, holdings: Holdings) -> Eagle3:
        first, *others = (replace(each, first=FIRST_POSITION) for each in self._layers(holdings))
        return Eagle3(
            layers=(replace(first, inputs=2 * self.hidden_size), *others),
            output_norm="output_norm",
            feeds_normed=self.norm_output,
            target_width=target.spec.hidden_size,
            tap_norm="each" if self.fc_norm else "together" if self.norm_before_fc else None,
            norm_before_residual=self.norm_before_residual,
            **self._ends(target, holdings),
        )
