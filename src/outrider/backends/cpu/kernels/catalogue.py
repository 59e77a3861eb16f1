"""Every kernel that the back end compiles, by name."""

from functools import partial

from outrider.backends.cpu.formats import NATIVE_TYPES, BlockFormat, PanelFormat, panel_format
from outrider.backends.cpu.kernels import activations, attention, draw, matmul
from outrider.backends.cpu.kernels.activations import Activations, Int8Activations
from outrider.backends.cpu.kernels.attention import KvFormat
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
        "read_through": Kernel(matmul.read_through),
    }
    for layout in (Activations(isa), *(Int8Activations(isa, bits) for bits in isa.dots)):
        for producer in (activations.copy, activations.rms_norm, activations.swiglu):
            kernels[f"{producer.__name__}_{layout.name}"] = Kernel(partial(producer, layout))
    for kind in NATIVE_TYPES:
        panels = panel_format(isa, kind)
        kernels[f"embed_{kind.name}"] = Kernel(partial(matmul.embed, panels))
        for layout in (activation_layout(panels, True), activation_layout(panels, False)):
            product = Kernel(partial(matmul.matmul, panels, layout))
            kernels[f"matmul_{kind.name}_{layout.name}"] = product
    for kv in (kv_format(isa, True), kv_format(isa, False)):
        kernels[f"store_kv_{kv.name}"] = Kernel(partial(attention.store_kv, kv))
        kernels[f"attend_{kv.name}"] = Kernel(partial(attention.attend, kv))
    return kernels
