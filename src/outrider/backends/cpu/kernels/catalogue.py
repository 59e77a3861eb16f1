"""Every kernel that the back end compiles, by name."""

from functools import partial
from itertools import product

from outrider.backends.cpu.formats import BlockFormat, PanelFormat, panel_format
from outrider.backends.cpu.kernels import (
    attention,
    delta_rule,
    draw,
    experts,
    kv_cache,
    limits,
    matmul,
    small_ops,
)
from outrider.backends.cpu.kernels.activations import (
    Activations,
    Int8Activations,
    Layout,
    PlainRows,
)
from outrider.backends.cpu.kernels.kv_cache import KvFormat
from outrider.jit.compiler import Library
from outrider.jit.instruction_sets import InstructionSet
from outrider.jit.kernel import Kernel
from outrider.jit.thread_pool import pool_kernels
from outrider.weights.quantization import NATIVE_TYPES


def kv_format(isa: InstructionSet, full_precision: bool, int8: bool = False) -> KvFormat:
    return KvFormat(isa, "f32", 4, int8) if full_precision else KvFormat(isa, "f16", 2, int8)


def has_int8_kv(library: Library) -> bool:
    return "attend_int8" in library.kernels


def activation_layout(panels: PanelFormat, full_precision: bool) -> Activations:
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
    layouts: list[Layout] = [PlainRows()]
    for kind, full_precision in product(NATIVE_TYPES, (True, False)):
        panels = panel_format(isa, kind, full_precision)
        layouts.append(tiled := activation_layout(panels, full_precision))
        kernels[f"embed_{panels.name}"] = Kernel(partial(matmul.embed, panels))
        kernels[f"matmul_{panels.name}_{tiled.name}"] = Kernel(
            partial(matmul.matmul, panels, tiled)
        )
    for layout in layouts:
        for op in (small_ops.gather, small_ops.add, small_ops.activate, small_ops.norm):
            kernels[f"{op.__name__}_{layout.name}"] = Kernel(partial(op, isa, layout))
    for kv in (kv_format(isa, True, int8_kv), kv_format(isa, False, int8_kv)):
        kernels[f"store_kv_{kv.heads_name}"] = Kernel(partial(kv_cache.store_kv, kv))
        kernels[f"attend_{kv.heads_name}"] = Kernel(partial(attention.attend, kv))
        kernels[f"store_inputs_{kv.name}"] = Kernel(partial(delta_rule.store_inputs, kv))
        kernels[f"gated_delta_rule_{kv.name}"] = Kernel(partial(delta_rule.gated_delta_rule, kv))
        kernels[f"store_hidden_{kv.name}"] = Kernel(partial(kv_cache.store_hidden, kv))
        kernels[f"load_hidden_{kv.name}"] = Kernel(partial(kv_cache.load_hidden, kv))
    return kernels
