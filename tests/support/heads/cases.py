"""Tiny heads that use every option of each format, for a target of `TARGET_LAYERS` layers."""

from collections.abc import Callable
from dataclasses import dataclass

from tests.support.families import rope
from tests.support.heads import deepspec, dflash, eagle3, latent_mtp, mtp, qwen4_mtp
from tests.support.heads.parts import Head

TARGET_LAYERS = 8
REDUCED = {"draft_vocab_size": 200}
SELECTOR = {"conv_kernel_size": 2, "conv_group_size": 16, "selector_rank": 32, "selector_top_k": 16}
ODD_SELECTOR = {
    "conv_kernel_size": 3,
    "conv_group_size": 8,
    "selector_rank": 24,
    "selector_top_k": 5,
}
SCALES = {"input_embedding_scale": 4.0, "output_multiplier": 1.7, "final_logit_softcapping": 6.0}
LLAMA_3 = rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0)


@dataclass(frozen=True)
class Case:
    writer: Callable[..., Head]
    options: dict
    # Whether llama.cpp's converter takes the head and keeps all that defines it.
    is_convertible: bool = False

    def write(self, folder, target_folder, **changes) -> Head:
        return self.writer(folder, target_folder, **(self.options | changes))


def window(size):
    kinds = ["sliding_attention", "full_attention"]
    return {"use_sliding_window": True, "sliding_window": size, "layer_types": kinds}


def dflash_case(settings, *, is_convertible=True, **fields):
    return Case(dflash.write_original, {"settings": settings, **fields}, is_convertible)


def wrapped_case(algorithm, block_size, aux_layers, **fields):
    common = {
        "algorithm": algorithm,
        "block_size": block_size,
        "aux_hidden_state_layer_ids": aux_layers,
    }
    return Case(dflash.write_speculators, common | fields)


def deepspec_case(architecture, case):
    options = {"writer": case.writer, "architecture": architecture}
    return Case(deepspec.write, options | case.options)


def deepspec_block_case(**fields):
    case = wrapped_case("dspark", 7, [2, 4, 7], sample_from_anchor=True, **fields)
    return deepspec_case("Qwen3DSparkModel", case)


def eagle3_case(*, is_convertible=False, **fields):
    return Case(eagle3.write_speculators, fields, is_convertible)


CASES = {
    "dflash": dflash_case({"target_layer_ids": [0, 3, 6]}, block_size=8),
    "dflash, all defaults": dflash_case({}, num_hidden_layers=3, is_convertible=False),
    "dflash, scaled and causal": dflash_case(
        {"block_size": 5, "target_layer_ids": [2, 4]} | SCALES, is_causal=True
    ),
    "dflash with a window": dflash_case({"block_size": 6, "target_layer_ids": [1, 5]}, **window(9)),
    "dflash2": dflash_case({"block_size": 8, "target_layer_ids": [1, 3, 5]} | SELECTOR),
    "dflash2 with a two-way window": dflash_case(
        {"block_size": 7, "target_layer_ids": [2, 6]} | ODD_SELECTOR | SCALES,
        is_causal=False,
        **window(7),
    ),
    "dflash2 for glm5_next": Case(
        dflash.write_for_glm5_next,
        {"settings": {"block_size": 8, "target_layer_ids": [0, 2]} | SELECTOR},
    ),
    "speculators dflash with a window": wrapped_case("dflash", 6, [1, 4, 7], layer=window(9)),
    "speculators dflash, reduced, from the anchor": wrapped_case(
        "dflash", 4, [0, 5], sample_from_anchor=True, **REDUCED
    ),
    "speculators dflash2 with a two-way window": wrapped_case(
        "dflash2", 8, [2, 4, 6], layer=window(8), sliding_window_non_causal=True, **SELECTOR
    ),
    "speculators dflash2, from the anchor": wrapped_case(
        "dflash2", 5, [3, 7], sample_from_anchor=True, **ODD_SELECTOR
    ),
    "dspark": deepspec_block_case(markov_rank=24),
    "deepspec dflash": deepspec_block_case(markov_rank=0, enable_confidence_head=False),
    "speculators dspark, reduced, with a shortlist": wrapped_case(
        "dspark", 5, [1, 6], sample_from_anchor=False, markov_rank=16, shortlist=20, **REDUCED
    ),
    "eagle3": Case(eagle3.write_original, REDUCED, is_convertible=True),
    "speculators eagle3": eagle3_case(
        norm_before_residual=True, layer=LLAMA_3, is_convertible=True, **REDUCED
    ),
    "speculators eagle3, norm before fc": eagle3_case(
        norm_before_fc=True,
        eagle_aux_hidden_state_layer_ids=[1, 3, 7],
        has_embedding=False,
        is_convertible=True,
    ),
    "speculators eagle3, qwen3, a norm for each layer": eagle3_case(
        family="qwen3",
        fc_norm=True,
        norm_output=True,
        eagle_aux_hidden_state_layer_ids=[0, 2, 5, 6],
    ),
    "speculators eagle3, two layers": eagle3_case(
        family="qwen3", layer={"num_hidden_layers": 2}, norm_before_residual=True, **REDUCED
    ),
    "deepspec eagle3": deepspec_case(
        "Qwen3Eagle3Model",
        eagle3_case(family="qwen3", eagle_aux_hidden_state_layer_ids=[1, 2, 4, 6, 7]),
    ),
    "mtp": Case(mtp.write, {}, is_convertible=True),
    "mtp without copies": Case(mtp.write, {"has_copies": False}, is_convertible=True),
    "qwen3.5 mtp": Case(mtp.write_qwen, {"case": "qwen3.5"}, is_convertible=True),
    "qwen3.5 moe mtp": Case(mtp.write_qwen, {"case": "qwen3.5 moe"}, is_convertible=True),
    "qwen3_next mtp": Case(mtp.write_qwen, {"case": "qwen3_next"}, is_convertible=True),
    "qwen4_exp mtp": Case(qwen4_mtp.write, {}, is_convertible=True),
    **{
        f"{case} mtp": Case(latent_mtp.write, {"case": case}, is_convertible=True)
        for case in ("deepseek_v3", "glm_moe_dsa", "glm5_next")
    },
}
CONVERTIBLE = [name for name, case in CASES.items() if case.is_convertible]
