"""Turns folders of floats into NVFP4 ones, as ModelOpt or compressed-tensors saves them."""

from functools import partial

import torch

from tests.weights.quantized_files import Format, write_quantized

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
CONFIGS = {
    "modelopt": {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["lm_head"]},
    "compressed-tensors": {"quant_method": "compressed-tensors", "format": "nvfp4-pack-quantized"},
}


def quantized(weight, writer="modelopt"):
    """A module's tensors, by their last names, and the floats that they stand for."""
    blocks = weight.float().unflatten(1, (-1, 16))
    unit = blocks.abs().max() / (6 * 448)
    scales = (blocks.abs().amax(2) / 6 / unit).clamp(2**-9, 448).to(torch.float8_e4m3fn)
    steps = scales.float() * unit if writer == "modelopt" else scales.float() / (1 / unit)
    codes = ((blocks / steps[..., None])[..., None] - E2M1).abs().argmin(3)
    packed = (codes[..., ::2] | codes[..., 1::2] << 4).flatten(1).to(torch.uint8)
    if writer == "modelopt":
        own = {"weight": packed, "weight_scale_2": unit, "input_scale": torch.tensor(0.01)}
    else:
        own = {"weight_packed": packed, "weight_global_scale": 1 / unit[None]}
        own["input_global_scale"] = torch.tensor([100.0])
    return own | {"weight_scale": scales}, (E2M1[codes] * steps[..., None]).flatten(1)


def write_nvfp4(source, folder, is_quantized, writer="modelopt", dequantized=None):
    stored_as = Format(partial(quantized, writer=writer), CONFIGS[writer])
    return write_quantized(source, folder, stored_as, is_quantized, dequantized)
