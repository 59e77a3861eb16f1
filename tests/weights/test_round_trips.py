"""Whatever a format's own library writes, our reader reads back equal."""

import io
import math

import gguf
import numpy as np
import safetensors.torch
import torch
from gguf import GGUFValueType
from hypothesis import given
from hypothesis import strategies as st

from outrider.weights.folders.safetensors_file import read_safetensors
from outrider.weights.folders.torch_file import read_torch
from outrider.weights.gguf.header import read_header
from outrider.weights.listing import local_file
from outrider.weights.scaled_blocks import SCALED_SCHEMES
from outrider.weights.types import WeightType
from outrider.weights.weight_file import WeightFile
from tests.support.gguf_files import finish

NAMES = st.text(min_size=1, max_size=12)
SEEDS = st.integers(0, 2**32 - 1)
DTYPES = {
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F64": torch.float64,
    "I64": torch.int64,
    "I32": torch.int32,
    "U8": torch.uint8,
}
GGUF_VALUES = {
    GGUFValueType.BOOL: st.booleans(),
    GGUFValueType.STRING: st.text(max_size=20),
    GGUFValueType.FLOAT32: st.floats(width=32, allow_nan=False),
    GGUFValueType.FLOAT64: st.floats(allow_nan=False),
}
for bits in 8, 16, 32, 64:
    half = 2 ** (bits - 1)
    for prefix, low, high in ("UINT", 0, 2 * half - 1), ("INT", -half, half - 1):
        extremes = st.sampled_from([low, high])
        GGUF_VALUES[GGUFValueType[f"{prefix}{bits}"]] = extremes | st.integers(low, high)


def random_bytes(seed, shape):
    return np.random.default_rng(seed).integers(0, 256, shape, np.uint8)


def bytes_of(tensor):
    flat = torch.empty(tensor.numel(), dtype=tensor.dtype).copy_(tensor.detach().flatten())
    return flat.view(torch.uint8).numpy().tobytes() if len(flat) else b""


def in_memory(data):
    return WeightFile("file", len(data), lambda: io.BytesIO(data))


def assert_reads(entry, expected, data):
    """Check the whole tensor, and a range that may begin and end at any byte."""
    assert entry.read(0, len(expected)) == expected
    start, stop = sorted(data.draw(st.integers(0, len(expected))) for _ in range(2))
    assert entry.read(start, stop - start) == expected[start:stop]


def assert_holds(entries, tensors, data):
    assert sorted(entry.name for entry in entries) == sorted(tensors)
    for entry in entries:
        tensor = tensors[entry.name]
        assert (DTYPES[entry.dtype], entry.shape) == (tensor.dtype, tensor.shape)
        assert_reads(entry, bytes_of(tensor), data)


@st.composite
def gguf_tensors(draw):
    """Draw a type, a shape and the bytes."""
    kinds = [kind for kind in WeightType if kind not in (WeightType.NVFP4, *SCALED_SCHEMES)]
    kind = draw(st.sampled_from(kinds))
    *outer, blocks = draw(st.lists(st.integers(1, 3), min_size=1, max_size=4))
    stored = random_bytes(draw(SEEDS), (*outer, blocks * kind.block_bytes))
    return kind, (*outer, blocks * kind.block_size), stored


@st.composite
def torch_tensors(draw, least=0):
    """Draw random bits, in a shape with at least this many dimensions and items along each."""
    dtype = draw(st.sampled_from(list(DTYPES.values())))
    shape = draw(st.lists(st.integers(least, 5), min_size=least, max_size=4))
    count = math.prod(shape)
    stored = random_bytes(draw(SEEDS), (count + 1) * dtype.itemsize)
    return torch.from_numpy(stored).view(dtype)[:count].clone().reshape(shape)


@st.composite
def views(draw, bases):
    """Draw a tensor that shares a storage, and is permuted, sliced or indexed."""
    view = draw(st.sampled_from(bases))
    view = view.permute(draw(st.permutations(range(view.ndim))))
    slices = st.builds(slice, st.integers(0, 1), st.none(), st.integers(1, 2))
    view = view[tuple(draw(slices | st.integers(0, size - 1)) for size in view.shape)]
    return torch.nn.Parameter(view, requires_grad=False) if draw(st.booleans()) else view


@given(
    fields=st.fixed_dictionaries(GGUF_VALUES),
    arrays=st.fixed_dictionaries(
        {}, optional={kind: st.lists(v, min_size=1, max_size=3) for kind, v in GGUF_VALUES.items()}
    ),
    tensors=st.dictionaries(NAMES, gguf_tensors(), max_size=4),
    alignment=st.sampled_from([None, 1, 8, 256]),
    data=st.data(),
)
def test_gguf(tmp_path_factory, fields, arrays, tensors, alignment, data):
    path = tmp_path_factory.getbasetemp() / "round-trip.gguf"
    writer = gguf.GGUFWriter(path, "llama")
    if alignment:
        writer.add_custom_alignment(alignment)
    for kind, value in fields.items():
        writer.add_key_value(f"one.{kind.name}", value, kind)
    for kind, values in arrays.items():
        writer.add_key_value(f"many.{kind.name}", values, GGUFValueType.ARRAY, kind)
    for name, (kind, _, stored) in tensors.items():
        writer.add_tensor(name, stored, raw_dtype=gguf.GGMLQuantizationType[kind.name])
    written = {key: field.value for key, field in writer.kv_data[0].items()}
    finish(writer)

    metadata, found = read_header(local_file(path))
    assert metadata == written
    assert [tensor.name for tensor in found] == list(tensors)
    for tensor, (kind, shape, stored) in zip(found, tensors.values(), strict=True):
        assert (tensor.type, tensor.shape) == (kind, shape)
        assert_reads(tensor, stored.tobytes(), data)


@given(
    tensors=st.dictionaries(NAMES, torch_tensors(), max_size=4),
    metadata=st.none() | st.dictionaries(NAMES, NAMES, min_size=1, max_size=2),
    data=st.data(),
)
def test_safetensors(tensors, metadata, data):
    file = in_memory(safetensors.torch.save(tensors, metadata))
    assert_holds(read_safetensors(file), tensors, data)


@given(
    bases=st.lists(torch_tensors(least=1), min_size=1, max_size=2),
    is_zip=st.booleans(),
    protocol=st.integers(2, 5),
    data=st.data(),
)
def test_torch_files(bases, is_zip, protocol, data):
    tensors = data.draw(st.dictionaries(NAMES, views(bases) | torch_tensors(), max_size=4))
    saved = io.BytesIO()
    torch.save(tensors, saved, pickle_protocol=protocol, _use_new_zipfile_serialization=is_zip)
    assert_holds(read_torch(in_memory(saved.getvalue())), tensors, data)


def test_an_empty_view_may_begin_past_the_end_of_the_file():
    saved = io.BytesIO()
    torch.save({"empty": torch.ones(1, 4)[1:, 3]}, saved, _use_new_zipfile_serialization=False)
    [entry] = read_torch(in_memory(saved.getvalue()))
    assert (entry.shape, entry.read(0, 0)) == ((0,), b"")
