import pytest

from outrider.backends.cpu.backend import CpuBackend
from outrider.backends.cpu.library import load_library
from outrider.jit.instruction_sets import choose
from tests.support.running import INSTRUCTION_SETS


@pytest.fixture(scope="module", params=INSTRUCTION_SETS)
def library(request):
    return load_library(choose(request.param))


@pytest.fixture(scope="module")
def alone(library):
    return CpuBackend(library, threads=1)
