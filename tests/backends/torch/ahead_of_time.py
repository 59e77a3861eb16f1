"""Compiles for sm_90 every launch of some passes, and prints the kernels' names.

The passes run on tensors without values, so one that needed any would fail, as it would in a graph.
"""

import torch
import triton
from gguf import GGMLQuantizationType as Type
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import JITFunction, mangle_type

from outrider.backends.torch import triton_kernels
from outrider.backends.torch.kernels import Sight
from outrider.backends.torch.triton_kernels.sampling import winner
from outrider.backends.trial_models import EveryOp, OneProduct, OpsOfHeads, Trial
from outrider.core.ops import Attention, Rotation, Routing
from tests.backends.torch.rig import device_of, program_of

LEAST_SHARED_MEMORY = 99 << 10  # of sm_86 and sm_89
compiled = set()


def compile_instead(kernel, *arguments, grid, warmup, num_stages=3, **named):
    values = dict(zip(kernel.arg_names, arguments, strict=False)) | named
    fixed = {
        p.name: values[p.name] for p in kernel.params if p.is_constexpr or values[p.name] is None
    }
    signature = {n: "constexpr" if n in fixed else mangle_type(values[n]) for n in kernel.arg_names}
    source, options = ASTSource(kernel, signature, fixed), {"num_stages": num_stages}
    binary = triton.compile(source, GPUTarget("cuda", 90, 32), options)
    assert binary.asm["cubin"]
    assert binary.metadata.shared <= LEAST_SHARED_MEMORY, (kernel, binary.metadata.shared)
    compiled.add(kernel.__name__)


if __name__ == "__main__":
    JITFunction.run = compile_instead
    device = device_of(triton_kernels, "meta", pads=True)
    for architecture, kind, floats in (
        (EveryOp, Type.F32, Type.BF16),
        (OpsOfHeads, Type.F32, Type.F32),
        (OneProduct, Type.Q8_0, Type.BF16),
        (OneProduct, Type.Q4_0, Type.F16),
    ):
        program_of(Trial.of(architecture(), kind), device, floats)
    logits = torch.empty(1, 128, device="meta")
    grouped = Routing(experts=128, chosen=8, scoring="sigmoid", groups=8, chosen_groups=4)
    triton_kernels.route(logits, logits[0], grouped)
    triton_kernels.activate(logits, "gelu", None)
    wide = Attention(layer=0, heads=1, kv_heads=1, head_size=256, scale=1.0, rotation=Rotation())
    numbers, stored = logits[0].int(), logits.new_empty(16, 2, 1, 256)
    triton_kernels.attend(logits.new_empty(1, 256), stored, Sight(*[numbers] * 4), wide)
    winner(logits[0], 1.0, 0.0, 2**63)
    print(*sorted(compiled))
