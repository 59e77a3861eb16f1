import gguf
import numpy as np
import pytest

from outrider.backends.cpu.format_table import FORMATS
from outrider.weights.quantization import decode, running_type
from outrider.weights.scaled_blocks import SCALED_SCHEMES
from outrider.weights.tensor import INTEGER_TYPES
from outrider.weights.types import WeightType


@pytest.mark.parametrize(
    "name", [kind.name for kind in WeightType if kind not in (WeightType.NVFP4, *SCALED_SCHEMES)]
)
def test_a_type_has_the_block_of_its_namesake_in_gguf_and_decodes(name):
    kind = WeightType[name]
    assert kind.name == name  # Types with blocks of one size are not aliases.
    block = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]]
    assert (kind.block_size, kind.block_bytes) == block
    if kind not in INTEGER_TYPES:
        assert decode(np.zeros((2, kind.bytes_of(512)), np.uint8), kind).shape == (2, 512)


@pytest.mark.parametrize(
    ("stored", "quantization", "expected"),
    [
        ("Q4_0", None, "Q4_0"),
        ("Q4_K", "q4_0", "BF16"),
        ("Q4_K", "none", "BF16"),
        ("F32", None, "BF16"),
        ("F32", "q4_0", "Q4_0"),
    ],
)
def test_a_back_end_with_fewer_kernels_gets_a_type_that_it_has(stored, quantization, expected):
    native = WeightType.Q8_0, WeightType.Q4_0, WeightType.BF16
    assert running_type(WeightType[stored], quantization, "body", native=native).name == expected


def test_the_cpu_has_kernels_for_every_type():
    assert set(FORMATS) == set(WeightType) - set(INTEGER_TYPES)
