"""The Gumbel-max draw, with the noise that `core.noise` defines."""

import numpy as np
import torch
import triton
import triton.language as tl

from outrider.core import noise

STRETCH = tl.constexpr(2048)
SHIFTS, MULTIPLIERS = tl.constexpr(noise.MIX_SHIFTS), tl.constexpr(noise.MIX_MULTIPLIERS)
UNIFORM_BITS, LARGEST_UNIFORM = (
    tl.constexpr(noise.UNIFORM_BITS),
    tl.constexpr(noise.LARGEST_UNIFORM),
)


def draw(logits: torch.Tensor, temperature: float, floor: float, key: int) -> int:
    return int(winner(logits, temperature, floor, key))


def winner(logits: torch.Tensor, temperature: float, floor: float, key: int) -> torch.Tensor:
    """Of equal scores, the lowest token wins."""
    scores = torch.empty_like(logits)
    low, high = np.array([key], "<u8").view("<i4").tolist()  # Triton would widen an unsigned one
    grid = (triton.cdiv(len(logits), STRETCH.value),)
    _perturb[grid](logits, len(logits), float(temperature), float(floor), low, high, scores)
    return scores.argmax()


@triton.jit(do_not_specialize=["key_low", "key_high"])
def _perturb(
    logits: tl.tensor,
    count: tl.tensor,
    temperature: tl.tensor,
    floor: tl.tensor,
    key_low: tl.tensor,
    key_high: tl.tensor,
    scores: tl.tensor,
) -> None:
    tokens = tl.program_id(0) * STRETCH + tl.arange(0, STRETCH)
    values = tl.load(logits + tokens, tokens < count, 0.0)
    bits = _mix(_mix((tokens ^ key_low).to(tl.uint32)) + key_high.to(tl.uint32))
    perturbed = tl.where(values >= floor, values + temperature * _gumbel(bits), float("-inf"))
    tl.store(scores + tokens, perturbed, tokens < count)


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
