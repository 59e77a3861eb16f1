"""`x @ weight.T`, dense or by expert. One program adds up all of a tile's inputs, in order."""

import torch
import triton
import triton.language as tl
from gguf import GGMLQuantizationType as Type

from outrider.backends.torch.weights import Weight
from outrider.weights import blocks

ROWS, COLUMNS, DEPTH = tl.constexpr(16), tl.constexpr(32), tl.constexpr(128)
BLOCK = tl.constexpr(blocks.BLOCK)
_OPERANDS = {torch.float32: tl.float32, torch.float16: tl.float16, torch.bfloat16: tl.bfloat16}


def linear(
    x: torch.Tensor,
    weight: Weight,
    residual: torch.Tensor | None = None,
    bounds: torch.Tensor | None = None,
) -> torch.Tensor:
    experts, outputs, inputs = weight.fused.shape
    y = (x.new_empty if bounds is None else x.new_zeros)(len(x), outputs)
    # Runs of rows come first, so that programs which read the same weights run together.
    runs = triton.cdiv(len(x), ROWS.value) if bounds is None else experts
    _product[runs, triton.cdiv(outputs, COLUMNS.value)](
        *(x, x.stride(0), len(x), bounds),
        *(weight.numbers, weight.scales, weight.bias),
        *(residual, 0 if residual is None else residual.stride(0), y),
        outputs=outputs,
        inputs=inputs,
        nibbles=weight.fused.type == Type.Q4_0,
        operand=_OPERANDS[weight.dtype],
        num_stages=4,
    )
    return y


@triton.jit(do_not_specialize=["row_count"])
def _product(
    x: tl.tensor,
    x_stride: tl.tensor,
    row_count: tl.tensor,
    bounds: tl.tensor,
    numbers: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    residual_stride: tl.tensor,
    y: tl.tensor,
    outputs: tl.constexpr,
    inputs: tl.constexpr,
    nibbles: tl.constexpr,
    operand: tl.constexpr,
) -> None:
    run = tl.program_id(0)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    weight_rows = columns.to(tl.int64)
    if bounds is None:
        top, stop = run * ROWS, tl.minimum(run * ROWS + ROWS, row_count)
    else:
        top, stop = tl.load(bounds + run), tl.load(bounds + run + 1)
        weight_rows += run.to(tl.int64) * outputs

    while top < stop:
        rows = top + tl.arange(0, ROWS)[:, None]
        total = tl.zeros((ROWS, COLUMNS), tl.float32)
        for first in range(0, inputs, DEPTH):
            k = first + tl.arange(0, DEPTH)
            a = tl.load(
                x + rows * x_stride + k[None, :], (rows < stop) & (k[None, :] < inputs), 0.0
            )
            b = _weights(numbers, scales, weight_rows, columns < outputs, first, inputs, nibbles)
            total = tl.dot(a.to(operand), b.to(operand), total, input_precision="ieee")
        inside = (rows < stop) & (columns < outputs)
        if bias is not None:
            total += tl.load(bias + columns, columns < outputs)
        if residual is not None:
            total += tl.load(residual + rows * residual_stride + columns, inside)
        tl.store(y + rows * outputs + columns, total, inside)
        top += ROWS


@triton.jit
def _weights(
    numbers: tl.tensor,
    scales: tl.tensor,
    rows: tl.tensor,
    real: tl.tensor,
    first: tl.tensor,
    inputs: tl.constexpr,
    nibbles: tl.constexpr,
) -> tl.tensor:
    k = first + tl.arange(0, DEPTH)[:, None]
    held = real & (k < inputs)
    if nibbles:  # a block's byte i holds its codes i and i + 16
        half: tl.constexpr = BLOCK // 2
        pairs = tl.load(numbers + rows * (inputs // 2) + k // BLOCK * half + k % half, held, 0)
        values = tl.where(k % BLOCK < half, pairs & 15, pairs >> 4).to(tl.float32) - 8
    else:
        values = tl.load(numbers + rows * inputs + k, held, 0)
    if scales is not None:
        count: tl.constexpr = inputs // BLOCK
        block = first // BLOCK + tl.arange(0, DEPTH // BLOCK)[:, None]
        scale = tl.load(scales + rows * count + block, real & (block < count), 0.0).to(tl.float32)
        spread = tl.broadcast_to(scale[:, None, :], (DEPTH // BLOCK, BLOCK, COLUMNS))
        values = values.to(tl.float32) * tl.reshape(spread, (DEPTH, COLUMNS))
    return values
