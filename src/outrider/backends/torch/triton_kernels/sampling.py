"""The Gumbel-max draw, with the noise that `backends.noise` defines.

One kernel sums up each stretch of a row, and a second joins the stretches.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from outrider.backends import noise, row_sampling
from outrider.backends.torch.kernels import DrawSettings
from outrider.backends.torch.triton_kernels.launching import await_inputs, launch

STRETCH, SETTINGS = tl.constexpr(2048), tl.constexpr(len(DrawSettings._fields))
NOTHING, COLDEST = tl.constexpr(float("-inf")), tl.constexpr(row_sampling.COLDEST)
NOT_FINITE = tl.constexpr(row_sampling.NOT_FINITE)
NOTHING_ALLOWED = tl.constexpr(row_sampling.NOTHING_ALLOWED)
# Of a stretch: the best score and its token, the largest logit, the mass, and what is wrong.
SUMMARY, UNSOUND, NOT_A_NUMBER = tl.constexpr(5), tl.constexpr(1), tl.constexpr(2)
SHIFTS, MULTIPLIERS = tl.constexpr(noise.MIX_SHIFTS), tl.constexpr(noise.MIX_MULTIPLIERS)
UNIFORM_BITS, LARGEST_UNIFORM = (
    tl.constexpr(noise.UNIFORM_BITS),
    tl.constexpr(noise.LARGEST_UNIFORM),
)


def draw(logits: Tensor, processed: Tensor, floors: Tensor | None, settings: Tensor) -> Tensor:
    rows, count = logits.shape
    stretches = triton.cdiv(count, STRETCH.value)
    summaries = logits.new_empty(rows, stretches, SUMMARY.value)
    y, own = logits.new_empty(rows, 2, dtype=torch.float64), (processed, processed.stride(0))
    inputs = logits, logits.stride(0), *own, floors, settings, count
    launch(_summarize, (rows, stretches), *inputs, summaries, num_warps=8, fuses=False)
    padded = triton.next_power_of_2(stretches)
    launch(_choose, (rows,), summaries, *own, settings, stretches, y, padded, num_warps=1)
    return y


# Alignment decides which thread adds which logit, so it is not looked at.
@triton.jit(do_not_specialize=["logits", "stride", "processed", "processed_stride", "settings"])
def _summarize(
    logits: tl.tensor,
    stride: tl.tensor,
    processed: tl.tensor,
    processed_stride: tl.tensor,
    floors: tl.tensor,
    settings: tl.tensor,
    count: tl.tensor,
    summaries: tl.tensor,
) -> None:
    await_inputs()
    row, places = tl.program_id(0).to(tl.int64), tl.arange(0, STRETCH)
    tokens, settings = tl.program_id(1) * STRETCH + places, settings + row * SETTINGS
    raw = tl.load(logits + row * stride + tokens, tokens < count, 0.0)
    values = tl.load(processed + row * processed_stride + tokens, tokens < count, NOTHING)
    scores, temperature = values, tl.load(settings + 2).to(tl.float32, bitcast=True)
    if temperature > 0:
        key_low, key_high = tl.load(settings), tl.load(settings + 1)
        bits = _mix(_mix((tokens ^ key_low).to(tl.uint32)) + key_high.to(tl.uint32))
        scores += _gumbel(bits) * temperature
    if floors is not None:
        scores = tl.where(values < tl.load(floors + row), NOTHING, scores)
    best, peak = tl.max(scores), tl.max(values)
    summary = summaries + (row * tl.num_programs(1) + tl.program_id(1)) * SUMMARY
    tl.store(summary, best)
    tl.store(summary + 1, tl.min(tl.where(scores == best, places, STRETCH - 1)))
    tl.store(summary + 2, peak)
    tl.store(summary + 3, tl.sum(_weights(values, peak, temperature)))
    unsound = tl.max(tl.where(tl.abs(raw) < -NOTHING, 0, UNSOUND))
    tl.store(summary + 4, unsound | tl.max(tl.where(values != values, NOT_A_NUMBER, 0)))


@triton.jit(do_not_specialize=["processed", "stride", "settings", "stretches"])
def _choose(
    summaries: tl.tensor,
    processed: tl.tensor,
    stride: tl.tensor,
    settings: tl.tensor,
    stretches: tl.tensor,
    y: tl.tensor,
    padded_stretches: tl.constexpr,
) -> None:
    await_inputs()
    row, numbers = tl.program_id(0).to(tl.int64), tl.arange(0, padded_stretches)
    summary, real = summaries + (row * stretches + numbers) * SUMMARY, numbers < stretches
    bests, peaks = tl.load(summary, real, NOTHING), tl.load(summary + 2, real, NOTHING)
    tokens = numbers * STRETCH + tl.load(summary + 1, real, 0.0).to(tl.int32)
    token = tl.min(tl.where(bests == tl.max(bests), tokens, stretches * STRETCH))
    peak, fault = tl.max(peaks), tl.max(tl.load(summary + 4, real, 0.0)).to(tl.int32)
    settings += row * SETTINGS
    temperature = tl.load(settings + 2).to(tl.float32, bitcast=True)
    mass = tl.sum(tl.load(summary + 3, real, 0.0) * _weights(peaks, peak, temperature))
    drawn = (peak > NOTHING) & (fault < NOT_A_NUMBER)
    own = tl.load(processed + row * stride + token, drawn, NOTHING)
    tl.store(y + 2 * row + 1, tl.where(drawn, _weights(own, peak, temperature) / mass, 0.0))
    forced, from_drafter = tl.load(settings + 3), tl.load(settings + 4)
    token = tl.where(forced >= 0, forced, tl.where(drawn, token, NOTHING_ALLOWED))
    tl.store(y + 2 * row, tl.where((fault & UNSOUND > 0) & (from_drafter == 0), NOT_FINITE, token))


@triton.jit
def _weights(logits: tl.tensor, peak: tl.tensor, temperature: tl.tensor) -> tl.tensor:
    """Return probabilities relative to the peak's. A greedy row's are at a temperature of 1."""
    warmth = tl.where(temperature > 0, tl.maximum(temperature, COLDEST), 1.0)
    return tl.exp(tl.where(logits == peak, 0.0, logits - peak) / warmth)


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
