"""Tensors that are put into another order as they are read."""

import numpy as np
import pytest
import torch
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from outrider import ModelError
from tests.support.weight_files import opened, write_weights

RANDOM = torch.Generator().manual_seed(0)
CODES = torch.randint(256, (3, 4, 2, 16), generator=RANDOM, dtype=torch.uint8)
SCALES = torch.randint(2, 250, (3, 4, 2), generator=RANDOM, dtype=torch.uint8)
MXFP4 = {"w_blocks": CODES, "w_scales": SCALES}


def assert_holds(tensor, expected):
    """Also when it is read from any byte on."""
    np.testing.assert_array_equal(tensor.floats(), expected)
    whole = tensor.read(0, tensor.shape[0] * tensor.row_bytes)
    for start in range(0, len(whole) - 41, 13):
        assert tensor.read(start, 41) == whole[start : start + 41]


def test_mxfp4_from_two_shards_is_what_transformers_decodes(tmp_path):
    tensor = opened(write_weights(tmp_path, MXFP4, shards=2)).tensors["w"]
    expected = convert_moe_packed_tensors(CODES, SCALES, dtype=torch.float32).mT
    assert_holds(tensor, expected)
    assert_holds(tensor.even_rows_first(), expected[:, [0, 2, 1, 3]])


def test_each_matrix_of_a_stack_is_transposed(tmp_path):
    stack = torch.randn(3, 5, 4, generator=RANDOM).bfloat16()
    tensor = opened(write_weights(tmp_path, {"w": stack})).tensors["w"].transposed()
    assert_holds(tensor, stack.float().mT)


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({"w_blocks": CODES}, "w_blocks without w_scales"),
        ({"w_scales": SCALES}, "w_scales without w_blocks"),
        (MXFP4 | {"w_scales": SCALES[:2]}, r"\[2, 4, 2\], are not those of an MXFP4 matrix"),
        ({"w_blocks": CODES[0, 0], "w_scales": SCALES[0, 0]}, "not those of an MXFP4 matrix"),
        ({"w_blocks": CODES[:0], "w_scales": SCALES[:0]}, "not those of an MXFP4 matrix"),
        (MXFP4 | {"w": torch.ones(2)}, "both as floats and as MXFP4"),
        ({"w": CODES}, "has type U8"),
    ],
)
def test_halves_that_make_no_mxfp4_tensor(tmp_path, tensors, message):
    with pytest.raises(ModelError, match=message):
        opened(write_weights(tmp_path, tensors))
