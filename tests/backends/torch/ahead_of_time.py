"""Compiles every kernel for one compute capability, such as 90, and prints their names.

The passes run on tensors without values, so one that needed any would fail, as it would in a graph.
"""

import sys
from dataclasses import replace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from outrider.backends.torch import triton_kernels
from outrider.backends.torch.kernels import (
    AttentionMetadata,
    HeadNorms,
    IndexerMetadata,
    RopeTable,
    with_limit,
)
from outrider.backends.torch.pages import Pages
from outrider.backends.trial_models import Gates, OpsOfHeads, Trial
from outrider.models.specs import (
    AttentionSpec,
    HyperConnection,
    Indexer,
    LatentAttention,
    Matrix,
    Rope,
    Routing,
    Vector,
)
from outrider.weights.types import WeightType
from tests.backends.torch.rig import CAPACITY, Hybrid, device_of, runner_of, weight_of

LEAST_SHARED_MEMORY = 99 << 10  # of sm_86, sm_89 and sm_120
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
    assert binary.metadata.target.arch == 90 or binary.metadata.shared <= LEAST_SHARED_MEMORY, (
        binary.metadata
    )
    compiled.add(kernel.__name__)


def launch_every_kernel():
    device = device_of(triton_kernels, "meta", pads=True)
    runner_of(Trial.of(OpsOfHeads(), WeightType.F32), device, WeightType.F32)
    for architecture in (Gates(), Hybrid(2, 4, 128, 128), Hybrid(2, 2, 128, 128, lower_bound=-5.0)):
        runner_of(Trial.of(architecture, WeightType.F32), device, WeightType.BF16)
    logits = torch.empty(1, 128, device="meta")
    grouped = Routing(experts=128, chosen=8, scoring="sigmoid", groups=8, chosen_groups=4)
    triton_kernels.route(logits, logits[0], grouped)
    triton_kernels.activate(logits, "gelu", None, torch.float16)
    triton_kernels.draw(logits, logits, logits, logits.int())
    triton_kernels.rotate(
        logits, RopeTable(logits.view(1, 2, -1), logits.int()), 128, torch.float16
    )


def launch_the_largest_tiles():
    x = torch.empty(256, 1024, dtype=torch.bfloat16, device="meta")
    largest = [(WeightType.BF16, 32), (WeightType.BF16, 256), (WeightType.Q8_0, 256)]
    for kind, rows in largest:
        weight = weight_of(Matrix("m", 64, 1024), kind, WeightType.BF16, "meta")
        triton_kernels.linear(x[:rows], weight)
    wholes, gains = x[0].int(), x[0].float()
    for size, dtype, int8, rows in (
        (128, torch.bfloat16, True, 256),
        (256, torch.bfloat16, False, 8),
        (512, torch.bfloat16, False, 256),
        (512, torch.float32, False, 8),
    ):
        wide = AttentionSpec(layer=0, heads=2, kv_heads=1, head_size=size, scale=1.0, rope=Rope())
        cache, own = (
            Pages([wide], CAPACITY, dtype, x.device, int8).kv_cache(wide),
            x[:rows].to(dtype),
        )
        triton_kernels.attend(own, cache, AttentionMetadata(*[wholes] * 7), wide, gains)
        if int8:
            rope, norms = RopeTable(gains.view(8, 2, -1), wholes), HeadNorms(gains, gains, 1e-6)
            triton_kernels.rotate_and_store(own, own, own, rope, cache, wholes, norms)


def launch_the_extra_kernels():
    x, unused = torch.empty(2048, 64 * 512, device="meta"), Vector("", 0)
    wholes, vector = x[:, 0].int(), x[0]
    connection = HyperConnection(streams=4, iterations=20, epsilon=1e-6, base=unused, scales=unused)
    coefficients = triton_kernels.stream_coefficients(x[:, :24], vector, vector, connection)
    block = triton_kernels.read_streams(x[:, : 4 * 4096], coefficients, 4)
    triton_kernels.write_streams(x[:, : 4 * 4096], block, coefficients, 4)
    weight = weight_of(Matrix("m", 64, 1024), WeightType.BF16, WeightType.BF16, "meta")
    triton_kernels.gated(x[:8], weight, with_limit("silu", 10.0), torch.bfloat16)

    sizes = {"heads": 32, "head_size": 128, "pool_size": 4, "chosen_pools": 512}
    indexer = Indexer(layer=0, gate_bias=unused, **sizes)
    layer = LatentAttention(layer=0, heads=64, latent_size=512, scale=1.0)
    with_rope = replace(layer, key_size=64)
    one_kv_head = replace(layer, heads=12, latent_size=256, key_size=256)
    for dtype, rows in (torch.bfloat16, 8), (torch.bfloat16, 2048), (torch.float32, 2048):
        pages, own = Pages([indexer, layer], CAPACITY, dtype, x.device), x[:rows]
        pools, metadata = pages.index_cache(indexer), IndexerMetadata(*[wholes] * 3, 128 << 10)
        triton_kernels.store_index_keys(own[:, :128], own, vector, pools, wholes)
        selection = triton_kernels.select_positions(own, own, pools, metadata, indexer)
        seen, own = AttentionMetadata(*[wholes[:rows]] * 7), own.to(dtype)
        triton_kernels.attend_latent(own, None, pages.of[layer], seen, selection, layer)
        # DeepSeek's dense MLA, and one KV head of Qwen's sparse attention.
        triton_kernels.attend_latent(own, own, pages.of[layer], seen, None, with_rope)
        triton_kernels.attend_latent(None, own, pages.of[layer], seen, selection, one_kv_head)


if __name__ == "__main__":
    JITFunction.run = compile_instead
    triton.runtime.driver.set_active(AbsentCard(int(sys.argv[1])))
    launch_every_kernel()
    launch_the_largest_tiles()
    launch_the_extra_kernels()
    print(*sorted(compiled))
