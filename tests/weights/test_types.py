import gguf
import numpy as np
import pytest

from outrider.weights.quantization import decode
from outrider.weights.tensor import INTEGER_TYPES
from outrider.weights.types import WeightType


@pytest.mark.parametrize("name", WeightType.__members__)
def test_a_type_has_the_block_of_its_namesake_in_gguf_and_decodes(name):
    kind = WeightType[name]
    assert kind.name == name  # Types with blocks of one size are not aliases.
    block = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]]
    assert (kind.block_size, kind.block_bytes) == block
    if kind not in INTEGER_TYPES:
        assert decode(np.zeros((2, kind.bytes_of(512)), np.uint8), kind).shape == (2, 512)
