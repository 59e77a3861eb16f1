"""Every kernel that the back end compiles, by name."""

from functools import partial
from itertools import product

from outrider.backends.cpu.formats import NATIVE_TYPES, BlockFormat, PanelFormat, panel_format
from outrider.backends.cpu.kernels import activations, attention, draw, kv_cache, limits, matmul
from outrider.backends.cpu.kernels.activations import Activations, Int8Activations
from outrider.backends.cpu.kernels.kv_cache import KvFormat
from outrider.jit.instruction_sets import InstructionSet
from outrider.jit.kernel import Kernel
from outrider.jit.thread_pool import pool_kernels


def kv_format(isa: InstructionSet, full_precision: bool) -> KvFormat:
    return KvFormat(isa, "f32", 4) if full_precision else KvFormat(isa, "f16", 2)


def activation_layout(panels: PanelFormat, full_precision: bool) -> Activations:
    if isinstance(panels, BlockFormat) and not full_precision:
        return Int8Activations(panels.isa, panels.bits)
    return Activations(panels.isa)


def all_kernels(isa: InstructionSet) -> dict[str, Kernel]:
    kernels = pool_kernels(isa) | {
        "draw": Kernel(partial(draw.draw, isa)),
        "gather_rows": Kernel(activations.gather_rows),
        "merge_parts": Kernel(partial(attention.merge_parts, isa)),
        "read_through": Kernel(limits.read_through),
    }
    for bits, dot in isa.dots.items():
        kernels[f"multiply_only_q{bits}"] = Kernel(partial(limits.multiply_only, isa, dot))
    for layout in (Activations(isa), *(Int8Activations(isa, bits) for bits in isa.dots)):
        for producer in (activations.copy, activations.rms_norm, activations.swiglu):
            kernels[f"{producer.__name__}_{layout.name}"] = Kernel(partial(producer, layout))
    for kind, full_precision in product(NATIVE_TYPES, (True, False)):
        panels = panel_format(isa, kind, full_precision)
        layout = activation_layout(panels, full_precision)
        kernels[f"embed_{panels.name}"] = Kernel(partial(matmul.embed, panels))
        kernels[f"matmul_{panels.name}_{layout.name}"] = Kernel(
            partial(matmul.matmul, panels, layout)
        )
    for kv in (kv_format(isa, True), kv_format(isa, False)):
        kernels[f"store_kv_{kv.name}"] = Kernel(partial(kv_cache.store_kv, kv))
        kernels[f"attend_{kv.name}"] = Kernel(partial(attention.attend, kv))
    return kernels
