"""Compiles each quantized type's matmul for one of four kinds of card, which take turns."""

import re
import subprocess
import tempfile
from itertools import cycle

import torch
import triton
from triton.runtime.jit import JITFunction

from outrider.backends.torch import triton_kernels
from outrider.backends.torch.codings import CODINGS
from outrider.models.specs import Matrix
from outrider.weights.types import WeightType
from tests.backends.torch.ahead_of_time import LEAST_SHARED_MEMORY, AbsentCard, run
from tests.backends.torch.rig import weight_of

MOST_SPILLED = 16  # The assembler may spill a few registers to fit one more program on a core.


def compiled(kind, capability, rows):
    binaries = []
    JITFunction.run = lambda *a, warmup, **named: binaries.append(run(*a, warmup=True, **named))
    triton.runtime.driver.set_active(AbsentCard(capability))
    weight = weight_of(Matrix("m", 64, 1024), kind, WeightType.BF16, "meta")
    triton_kernels.linear(torch.empty(rows, 1024, dtype=weight.dtype, device="meta"), weight)
    [binary] = binaries
    assert binary.metadata.shared <= LEAST_SHARED_MEMORY, (kind, binary.metadata)
    return binary


def spilled_bytes(binary):
    with tempfile.NamedTemporaryFile() as file:
        file.write(binary.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        return int(re.search(r"STACK:(\d+)", subprocess.check_output(command, text=True))[1])


if __name__ == "__main__":
    for kind, capability in zip(CODINGS, cycle([80, 89, 90, 120])):
        spilled = spilled_bytes(compiled(kind, capability, rows=8))
        assert spilled <= MOST_SPILLED, f"{kind} spills {spilled} bytes in decoding"
    compiled(WeightType.INT8_G32, 89, rows=32)  # which needs the most shared memory
    compiled(WeightType.FP8_G128, 80, rows=256)  # That card has no FP8 instructions.
