"""Every kernel that the back end compiles, by name."""

from collections.abc import Iterable
from functools import partial
from itertools import product

from outrider.backends.cpu.format_table import FORMATS, panel_format
from outrider.backends.cpu.formats import BlockFormat, PanelFormat
from outrider.backends.cpu.kernels import (
    attention,
    delta_rule,
    draw,
    encoder,
    experts,
    int16_matmul,
    kv_cache,
    limits,
    lora,
    matmul,
    small_ops,
)
from outrider.backends.cpu.kernels.activations import (
    Activations,
    HalvedActivations,
    Int8Activations,
    Layout,
    PlainRows,
)
from outrider.backends.cpu.kernels.kv_cache import kv_format
from outrider.backends.cpu.low_bit_formats import LowBitFormat
from outrider.jit.compiler import Library
from outrider.jit.instruction_sets import InstructionSet
from outrider.jit.kernel import Kernel
from outrider.jit.thread_pool import pool_kernels
from outrider.weights.quantization import FLOAT_TYPES
from outrider.weights.types import WeightType

TRIAL_TYPE = WeightType.Q4_K
_COMMON_NAMES = "Q8_0", "Q6_K", "Q5_K", "Q5_0", "Q4_K", "Q4_0", "IQ4_XS", "IQ4_NL", "MXFP4"
# Every first start waits for these types' kernels. The others' are compiled when they are needed.
COMMON_TYPES = (*(WeightType[name] for name in _COMMON_NAMES), *FLOAT_TYPES)
RARE_TYPES = tuple(kind for kind in FORMATS if kind not in COMMON_TYPES)


def has_int8_kv(library: Library) -> bool:
    return "attend_int8" in library.kernels


def activation_layout(panels: PanelFormat, full_precision: bool) -> Activations:
    if isinstance(panels, LowBitFormat) and not full_precision:
        return HalvedActivations(panels.isa, panels.block_size, panels.dot_bits)
    if isinstance(panels, BlockFormat) and not full_precision:
        return Int8Activations(panels.isa, panels.block_size, panels.dot_bits)
    return Activations(panels.isa, panels.block_size)


def all_kernels(isa: InstructionSet, int8_kv: bool = False) -> dict[str, Kernel]:
    """List the kernels. Attention is slow to compile, so it is for an 8-bit KV cache or floats."""
    kernels = pool_kernels(isa) | {
        "draw": Kernel(partial(draw.draw, isa)),
        "norm_heads": Kernel(partial(small_ops.norm_heads, isa)),
        "copy": Kernel(partial(small_ops.copy, isa)),
        "convolve": Kernel(partial(small_ops.convolve, isa)),
        "route": Kernel(partial(experts.route, isa)),
        "sort_by_expert": Kernel(experts.sort_by_expert),
        "sum_choices": Kernel(experts.sum_choices),
        "merge_splits": Kernel(partial(attention.merge_splits, isa)),
        "read_through": Kernel(limits.read_through),
    }
    for bits, dot in isa.dots.items():
        kernels[f"multiply_only_q{bits}"] = Kernel(partial(limits.multiply_only, isa, dot))
    for kind in COMMON_TYPES:
        kernels |= type_kernels(kind, isa)
    layouts: list[Layout] = [PlainRows(), *layouts_of(isa, COMMON_TYPES)]
    for layout in layouts:
        kernels |= layout_kernels(layout, isa)
    for kv in (kv_format(isa, True, int8_kv), kv_format(isa, False, int8_kv)):
        kernels[f"store_kv_{kv.heads_name}"] = Kernel(partial(kv_cache.store_kv, kv))
        kernels[f"copy_slot_{kv.heads_name}"] = Kernel(partial(kv_cache.copy_kv_slot, kv))
        kernels[f"attend_{kv.heads_name}"] = Kernel(partial(attention.attend, kv))
        for step in (delta_rule.store_inputs, delta_rule.gated_delta_rule):
            kernels[f"{step.__name__}_{kv.name}"] = Kernel(partial(step, kv, False))
        kernels[f"store_hidden_{kv.name}"] = Kernel(partial(kv_cache.store_hidden, kv))
        kernels[f"load_hidden_{kv.name}"] = Kernel(partial(kv_cache.load_hidden, kv))
    return kernels | lora.lora_kernels(isa)


def type_kernels(kind: WeightType, isa: InstructionSet) -> dict[str, Kernel]:
    """List the kernels that read weights of one type."""
    kernels = {}
    for full_precision in True, False:
        panels = panel_format(isa, kind, full_precision)
        tiled = activation_layout(panels, full_precision)
        kernels[f"embed_{panels.name}"] = Kernel(partial(matmul.embed, panels))
        kernels[f"matmul_{panels.name}_{tiled.name}"] = Kernel(
            partial(matmul.matmul, panels, tiled)
        )
    return kernels


def layout_kernels(layout: Layout, isa: InstructionSet) -> dict[str, Kernel]:
    """List the kernels that write activations in one layout."""
    ops = small_ops.gather, small_ops.add, small_ops.activate, small_ops.norm
    return {f"{op.__name__}_{layout.name}": Kernel(partial(op, isa, layout)) for op in ops}


def layouts_of(isa: InstructionSet, kinds: Iterable[WeightType]) -> list[Activations]:
    """List the layouts that these types' matmuls read, each once."""
    ways = product(kinds, (True, False))
    layouts = (activation_layout(panel_format(isa, kind, full), full) for kind, full in ways)
    return list(dict.fromkeys(layouts))


def trial_kernels(isa: InstructionSet) -> dict[str, Kernel]:
    """List the few kernels on which two instruction sets are raced."""
    panels = panel_format(isa, TRIAL_TYPE, full_precision=False)
    tiles = partial(matmul.matmul, panels, activation_layout(panels, full_precision=False))
    return pool_kernels(isa) | {"matmul": Kernel(tiles)}


def encoder_kernels(isa: InstructionSet) -> dict[str, Kernel]:
    stores = encoder.store_heads, encoder.store_rotated_heads
    generators = *stores, encoder.attend_to_text, int16_matmul.matmul_int16
    return {each.__name__: Kernel(partial(each, isa)) for each in generators} | {
        "round_rows": Kernel(partial(int16_matmul.round_rows, isa, None)),
        "round_gelu_rows": Kernel(partial(int16_matmul.round_rows, isa, "gelu_erf")),
    }
