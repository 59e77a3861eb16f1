"""The noise of the Gumbel-max draw, as `backends.noise` defines it."""

import torch
import triton
import triton.language as tl

from outrider.backends import noise
from outrider.backends.torch.triton_kernels.launching import await_inputs, launch

STRETCH = tl.constexpr(2048)
SHIFTS, MULTIPLIERS = tl.constexpr(noise.MIX_SHIFTS), tl.constexpr(noise.MIX_MULTIPLIERS)
UNIFORM_BITS, LARGEST_UNIFORM = (
    tl.constexpr(noise.UNIFORM_BITS),
    tl.constexpr(noise.LARGEST_UNIFORM),
)


def gumbel(keys: torch.Tensor, count: int) -> torch.Tensor:
    y = keys.new_empty(len(keys), count, dtype=torch.float32)
    launch(_noise, (len(keys), triton.cdiv(count, STRETCH.value)), keys, count, y)
    return y


@triton.jit
def _noise(keys: tl.tensor, count: tl.tensor, y: tl.tensor) -> None:
    await_inputs()
    row, tokens = tl.program_id(0), tl.program_id(1) * STRETCH + tl.arange(0, STRETCH)
    key_low, key_high = tl.load(keys + 2 * row), tl.load(keys + 2 * row + 1)
    bits = _mix(_mix((tokens ^ key_low).to(tl.uint32)) + key_high.to(tl.uint32))
    tl.store(y + row * count + tokens, _gumbel(bits), tokens < count)


@triton.jit
def _mix(bits: tl.tensor) -> tl.tensor:
    bits = (bits ^ (bits >> SHIFTS[0])) * MULTIPLIERS[0]
    bits = (bits ^ (bits >> SHIFTS[1])) * MULTIPLIERS[1]
    return bits ^ (bits >> SHIFTS[2])


@triton.jit
def _gumbel(bits: tl.tensor) -> tl.tensor:
    whole = (bits >> (32 - UNIFORM_BITS)).to(tl.float32)
    u = tl.minimum((whole + 0.5) * 2.0**-UNIFORM_BITS, LARGEST_UNIFORM)
    # `1 - u` would round a small u away, so there the series of -log(1 - u) stands in.
    series = u * (1 + u * (1 / 2 + u * (1 / 3 + u * (1 / 4 + u / 5))))
    return -tl.log(tl.where(u < 2.0**-5, series, -tl.log(1 - u)))
