"""Compiles every kernel for sm_90 and the largest for sm_86, and prints their names.

The passes run on tensors without values, so one that needed any would fail, as it would in a graph.
"""

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from outrider.backends.torch import triton_kernels
from outrider.backends.torch.kernels import AttentionMetadata
from outrider.backends.trial_models import EveryOp, Gates, OpsOfHeads, Recurrent, Trial, Windows
from outrider.models.ops import AttentionSpec, Matrix, Rope, Routing
from outrider.weights.types import WeightType
from tests.backends.torch.rig import Hybrid, device_of, runner_of, weight_of

LEAST_SHARED_MEMORY = 99 << 10  # of sm_86 and sm_89
compiled, run = set(), JITFunction.run


class AbsentCard:
    def __init__(self, capability):
        self.capability = capability

    def get_current_device(self):
        return self.capability

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)


def compile_instead(kernel, *arguments, warmup, **named):
    binary = run(kernel, *arguments, warmup=True, **named)
    assert binary.asm["cubin"]
    overlaps = binary.metadata.target.arch >= 90
    assert ("griddepcontrol.wait" in binary.asm["ptx"]) == binary.metadata.launch_pdl == overlaps
    assert overlaps or binary.metadata.shared <= LEAST_SHARED_MEMORY, binary.metadata
    compiled.add(kernel.__name__)


def launch_every_kernel():
    device = device_of(triton_kernels, "meta", pads=True)
    runner_of(Trial.of(OpsOfHeads(), WeightType.F32), device, WeightType.F32)
    for architecture in (EveryOp(), Windows(), Gates(), Recurrent(), Hybrid(2, 4, 128, 128)):
        runner_of(Trial.of(architecture, WeightType.F32), device, WeightType.BF16)
    logits = torch.empty(1, 128, device="meta")
    grouped = Routing(experts=128, chosen=8, scoring="sigmoid", groups=8, chosen_groups=4)
    triton_kernels.route(logits, logits[0], grouped)
    triton_kernels.activate(logits, "gelu", None, torch.float16)
    triton_kernels.gumbel(logits[:, :2].int(), 1000)


def launch_the_largest_tiles():
    x = torch.empty(256, 1024, dtype=torch.bfloat16, device="meta")
    products = (
        (WeightType.BF16, 16),
        (WeightType.BF16, 256),
        (WeightType.Q8_0, 256),
        (WeightType.Q4_0, 16),
    )
    for kind, rows in (*products, (WeightType.MXFP4, 256)):
        triton_kernels.linear(
            x[:rows], weight_of(Matrix("m", 64, 1024), kind, WeightType.BF16, "meta")
        )
    for size, dtype in ((256, torch.bfloat16), (512, torch.bfloat16), (512, torch.float32)):
        wide = AttentionSpec(layer=0, heads=2, kv_heads=1, head_size=size, scale=1.0, rope=Rope())
        stored, sinks = x.new_empty(16, 2, 1, size, dtype=dtype), x[0].float()
        triton_kernels.attend(
            x.to(dtype), stored, AttentionMetadata(*[x[0].int()] * 6), wide, sinks
        )


if __name__ == "__main__":
    JITFunction.run = compile_instead
    triton.runtime.driver.set_active(AbsentCard(90))
    launch_every_kernel()
    launch_the_largest_tiles()
    triton.runtime.driver.set_active(AbsentCard(86))
    launch_the_largest_tiles()
    print(*sorted(compiled))
