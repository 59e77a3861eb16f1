"""Quantizes matrices and folders into each scaled format, as its specification lays it out."""

import json
import shutil
from typing import NamedTuple

import torch
from safetensors.torch import load_file, save_file

from tests.support.checkpoints import edit_json


class Format(NamedTuple):
    """A way to store a module. `write` gives its tensors by their last names, and their floats."""

    write: object
    config: dict


def spread(numbers, block, shape):
    """Repeat each block's number for all its weights."""
    wide = numbers.float().repeat_interleave(block[0], -2).repeat_interleave(block[1], -1)
    return wide[..., : shape[-2], : shape[-1]]


def largest(weight, block):
    return torch.nn.functional.max_pool2d(weight[None], block, ceil_mode=True)[0]


def words(codes, bits, axis=-1, order=None):
    """Pack codes along an axis, from the low end of each word."""
    codes = codes.movedim(axis, -1).long()
    codes = torch.nn.functional.pad(codes, (0, -codes.shape[-1] % (32 // bits)))
    fields = codes.unflatten(-1, (-1, 32 // bits))[..., order or slice(None)]
    return (fields << torch.arange(0, 32, bits)).sum(-1).int().movedim(-1, axis).contiguous()


def integers(weight, bits, group, dtype, symmetric):
    """Return unsigned codes, scales, zero points and the floats that they stand for."""
    block, top = (1, group if group > 0 else weight.shape[-1]), 2**bits - 1
    high, low = largest(weight, block).clamp(min=0), largest(-weight, block).clamp(min=0)
    scales = ((2 * torch.maximum(high, low) if symmetric else high + low) / top).to(dtype)
    zeros = torch.full_like(low, 2 ** (bits - 1)) if symmetric else (low / scales).round()
    zeros = zeros.clamp(0, top)
    steps, offsets = (spread(each, block, weight.shape) for each in (scales, zeros))
    codes = (weight / steps + offsets).round().clamp(0, top)
    return codes, scales, zeros, (codes - offsets) * steps


def fp8(block, dtype=torch.float32, part="weight_scale", reshape=lambda scales: scales):
    def write(weight):
        whole = [side or size for side, size in zip(block, weight.shape[-2:], strict=True)]
        scales = largest(weight.abs(), whole) / 440
        if dtype.itemsize == 1:
            scales = scales.log2().ceil().exp2()
            stored = (scales.log2() + 127).to(torch.uint8).view(dtype)
        else:
            scales = stored = scales.to(dtype)
        steps = spread(scales, whole, weight.shape)
        codes = (weight / steps).to(torch.float8_e4m3fn)
        return {"weight": codes, part: reshape(stored)}, codes.float() * steps

    return write


def compressed(stored_as, **weights):
    groups = {"group_0": {"weights": weights}}
    return {"quant_method": "compressed-tensors", "format": stored_as, "config_groups": groups}


def packed(bits, group, dtype, symmetric=True):
    def write(weight):
        codes, scales, zeros, floats = integers(weight, bits, group, dtype, symmetric)
        parts = {"weight_packed": words(codes, bits), "weight_scale": scales}
        parts["weight_shape"] = torch.tensor(weight.shape)
        return parts | ({} if symmetric else {"weight_zero_point": words(zeros, bits, -2)}), floats

    return Format(write, compressed("pack-quantized", num_bits=bits, group_size=group))


def int8(symmetric):
    def write(weight):
        codes, scales, zeros, floats = integers(weight, 8, -1, torch.bfloat16, symmetric)
        parts = {"weight": (codes - 128).to(torch.int8), "weight_scale": scales}
        signed = (zeros - 128).to(torch.int8)
        return parts | ({} if symmetric else {"weight_zero_point": signed}), floats

    return Format(write, compressed("int-quantized", num_bits=8))


def awq(group):
    def write(weight):
        codes, scales, zeros, floats = integers(weight, 4, group, torch.float16, False)
        qweight, qzeros = (words(x.T, 4, order=[0, 2, 4, 6, 1, 3, 5, 7]) for x in (codes, zeros))
        return {"qweight": qweight, "qzeros": qzeros, "scales": scales.T.contiguous()}, floats

    return Format(write, {"quant_method": "awq", "bits": 4, "group_size": group, "version": "GEMM"})


def gptq(bits, group, version="gptq"):
    def write(weight):
        codes, scales, zeros, floats = integers(weight, bits, group, torch.float16, False)
        stored_zeros = (zeros - int(version == "gptq")) % 2**bits
        numbers = torch.arange(weight.shape[1]) // (group if group > 0 else weight.shape[1])
        parts = {"qweight": words(codes.T, bits, 0), "qzeros": words(stored_zeros.T, bits)}
        return parts | {"scales": scales.T.contiguous(), "g_idx": numbers.int()}, floats

    config = {"quant_method": "gptq", "bits": bits, "group_size": group}
    return Format(write, config | {"checkpoint_format": version})


def _block_fp8(dtype):
    config = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    return Format(fp8((128, 128), dtype, "weight_scale_inv"), config)


def _modelopt(algorithm, block, reshape):
    config = {"quant_method": "modelopt", "quant_algo": algorithm}
    return Format(fp8(block, reshape=reshape), config)


FORMATS = {
    "fp8-block": _block_fp8(torch.float32),
    "fp8-ue8m0": _block_fp8(torch.float8_e8m0fnu),
    "fp8-tensor": Format(
        fp8((0, 0), torch.bfloat16, reshape=torch.squeeze), {"quant_method": "fp8"}
    ),
    "fp8-channel": Format(fp8((1, 0), torch.bfloat16), compressed("float-quantized", num_bits=8)),
    "fp8-small-blocks": Format(
        fp8((16, 64), torch.float16), compressed("float-quantized", block_structure=[16, 64])
    ),
    "mxfp8": Format(fp8((1, 32), torch.uint8), compressed("mxfp8-quantized", group_size=32)),
    "modelopt-channel": _modelopt("FP8_PER_CHANNEL_PER_TOKEN", (1, 0), lambda s: s[..., 0]),
    "modelopt-block": _modelopt("FP8_PB_WO", (128, 128), lambda s: s[..., None, :, None]),
    "w4a16": packed(4, 128, torch.bfloat16),
    "w4a16-32-bf16": packed(4, 32, torch.bfloat16),
    "w4a16-32-f16": packed(4, 32, torch.float16),
    "w4a16-96-f32": packed(4, 96, torch.float32),
    "w4a16-asym": packed(4, 64, torch.bfloat16, symmetric=False),
    "w4a16-channel": packed(4, -1, torch.float32, symmetric=False),
    "w8a16": packed(8, 128, torch.bfloat16),
    "w8a16-asym": packed(8, 32, torch.float16, symmetric=False),
    "w8a8": int8(symmetric=True),
    "w8a8-asym": int8(symmetric=False),
    "awq": awq(128),
    "gptq": gptq(4, 128),
    "gptq-v2": gptq(4, 32, "gptq_v2"),
    "gptq-8": gptq(8, -1),
}


def write_quantized(source, folder, stored_as, is_quantized, dequantized=None):
    """Copy `source`, quantizing each matrix whose module's name passes `is_quantized`.

    `dequantized` names one more folder to write, which has the same weights as float32.
    """
    copies = [folder, dequantized] if dequantized else [folder]
    for copy in copies:
        shutil.copytree(source, copy, dirs_exist_ok=True)
    places = {}
    for file in source.glob("*.safetensors"):
        tensors, floats = load_file(file), load_file(file)
        for name, weight in list(tensors.items()):
            module = name.removesuffix(".weight")
            if weight.ndim == 2 and module != name and is_quantized(module):
                parts, floats[name] = stored_as.write(tensors.pop(name).float())
                floats[name] = floats[name].contiguous()
                tensors |= {f"{module}.{part}": tensor for part, tensor in parts.items()}
        for copy, contents in zip(copies, (tensors, floats), strict=False):
            save_file(contents, copy / file.name, {"format": "pt"})
        places |= dict.fromkeys(tensors, file.name)
    if (index := folder / "model.safetensors.index.json").exists():
        index.write_text(json.dumps({"weight_map": places}))
    edit_json(folder / "config.json", quantization_config=stored_as.config)
    return folder
