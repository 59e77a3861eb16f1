import pytest

from outrider.jit.instruction_sets import choose
from tests.support.running import INSTRUCTION_SETS


@pytest.fixture(params=INSTRUCTION_SETS)
def isa(request):
    return choose(request.param)
