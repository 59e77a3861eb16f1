"""Loads the matcher's compiled code, which the first start builds and keeps on disk."""

from functools import cache

from outrider.jit.code_cache import object_code
from outrider.jit.compiler import Library
from outrider.jit.instruction_sets import FASTEST_FIRST
from outrider.speculation.drafters.lookup.kernels.drafting import KERNELS

_SOURCES = ("speculation/drafters/lookup/kernels/*.py", "jit/*.py")


@cache
def load_library() -> Library:
    # The matcher waits on memory and branches, so one build serves every processor.
    isa = FASTEST_FIRST["portable"]
    code = object_code("lookup", isa, f"{__package__}.build", _SOURCES)
    return Library(KERNELS, isa, code)
