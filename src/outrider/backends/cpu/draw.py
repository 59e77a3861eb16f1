"""Calls the kernel of the Gumbel-max draw."""

import numpy as np

from outrider.jit.compiler import Library
from outrider.system.arrays import FloatArray


def draw(library: Library, logits: FloatArray, temperature: float, floor: float, key: int) -> int:
    if len(logits) < library.isa.lanes:
        logits = np.pad(logits, (0, library.isa.lanes), constant_values=-np.inf)
    token = np.zeros(1, np.int64)
    library.call(
        "draw",
        logits=np.ascontiguousarray(logits, np.float32),
        count=len(logits),
        temperature=temperature,
        floor=floor,
        key_low=key & 0xFFFFFFFF,
        key_high=key >> 32,
        out=token,
    )
    return int(token[0])
