"""Quantizes a model with compressed-tensors, by rounding to nearest, with no calibration text."""

import copy
import shutil

import torch
import transformers
from compressed_tensors import quantization
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization.lifecycle.forward import dequantize, quantize
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam


def schemes_of(preset):
    """The preset, but with groups of 64 in the rows of 576 weights, which 128 does not divide."""
    wide, narrow = (
        quantization.preset_name_to_scheme(preset, [f"re:.*({names})_proj$"])
        for names in ("down", "q|k|v|o|gate|up")
    )
    if narrow.weights.group_size == 128:
        narrow.weights.group_size = 64
    return {"wide": wide, "narrow": narrow}


def calibrate(module):
    """Set a module's scales from its weights' ranges, and return the floats that it will hold."""
    args, weight = module.quantization_scheme.weights, module.weight.data
    block = args.block_structure or (1, args.group_size or weight.shape[1])
    block = weight.shape if args.strategy == "tensor" else block
    high, low = (
        sign * torch.nn.functional.max_pool2d(sign * weight[None], tuple(block), ceil_mode=True)[0]
        for sign in (1, -1)
    )
    if (whole := getattr(module, "weight_global_scale", None)) is not None:
        whole.data = generate_gparam(low.min(), high.max())
    scales, zeros = calculate_qparams(low, high, args, whole)
    scales, zeros = (each.reshape(module.weight_scale.shape) for each in (scales, zeros))
    module.weight_scale.data = scales = scales.to(module.weight_scale.dtype)
    module.weight_zero_point.data = zeros
    codes = quantize(weight, scales, zeros, args, global_scale=whole)
    return dequantize(codes.float(), scales.float(), zeros, args, torch.float32, global_scale=whole)


def write_compressed(source, folder, schemes):
    """Write a quantized folder, and return a model of the floats that it stands for."""
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.bfloat16)
    floats = copy.deepcopy(model).float()
    config = quantization.QuantizationConfig(config_groups=schemes)
    quantization.apply_quantization_config(model, config)
    for name, module in model.named_modules():
        if hasattr(module, "weight_scale"):
            floats.get_submodule(name).weight.data = calibrate(module)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    for file in source.glob("tokenizer*"):
        shutil.copy(file, folder)
    return floats
