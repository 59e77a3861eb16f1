"""A damaged file is either read or refused with a `ModelError`, and takes little memory."""

import io
import pickletools
import re
import shutil
import tracemalloc
import zipfile

import gguf
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from outrider import LLM, ModelError, OutriderError, SamplingParams
from outrider.models.registry import parse_config
from outrider.weights.locate import open_checkpoint
from tests.support.gguf_files import write_gguf
from tests.support.weight_files import some_tensors, write_small_gguf, write_weights

MEMORY_LIMIT = 64 << 20
NUMBERS = [0, 1, 2, 8, 9, 255, 1 << 15, 1 << 22, (1 << 31) - 1, (1 << 32) - 1, 1 << 62, -1]
JSON_VALUES = [
    *(str(number) for number in NUMBERS),
    *("null", "true", "1.5", "1e999", "NaN", "9" * 5000, '""', '"../x"', r'"\u0000"', r'"\ud800"'),
    *("[]", "{}", "[[]]", "[0, 0]", '{"a": []}', "[" * 100_000, "[" * 400 + "]" * 400),
]
JSON_TOKENS = [rb'"[^"]*"|-?[\d.]+|true|false|null', rb"\[[^\[\]]*\]", rb"\{[^{}]*\}"]
PICKLE_BOMBS = {
    "a vast memo index": b"Nr\xff\xff\xff\x7f",
    "a vast length": b"\x8e" + (1 << 40).to_bytes(8, "little"),
    "a deeply nested key": b"})" + b"\x85" * 5000 + b"Ns",
    "a key whose hash would take 2**200 steps": b"})" + b"q\x00h\x00\x86" * 200 + b"Ns",
}
OPCODES = [opcode.code.encode("latin-1") for opcode in pickletools.opcodes]


def places(length):
    """Spread positions evenly, since Hypothesis prefers small integers."""
    return st.sampled_from(range(length))


@st.composite
def damaged_bytes(draw, data):
    for _ in range(draw(st.integers(1, 3))):
        start, width = draw(places(len(data) + 1)), draw(st.sampled_from([1, 2, 4, 8]))
        number = draw(st.sampled_from(NUMBERS) | st.integers(0, 255))
        patch, rest = (number % 256**width).to_bytes(width, "little"), data[start + width :]
        # Overwrite, insert, delete or truncate.
        data = data[:start] + [patch + rest, patch + data[start:], rest, b""][draw(places(4))]
    return data


@st.composite
def damaged_json(draw, data):
    token = draw(
        st.sampled_from([each for kind in JSON_TOKENS for each in re.finditer(kind, data)])
    )
    return data[: token.start()] + draw(st.sampled_from(JSON_VALUES)).encode() + data[token.end() :]


@st.composite
def damaged_safetensors_header(draw, data):
    end = 8 + int.from_bytes(data[:8], "little")
    header = draw(damaged_json(data[8:end]))
    return len(header).to_bytes(8, "little") + header + data[end:]


@st.composite
def damaged_pickles(draw, data, count=5):
    """Insert or replace instructions. PyTorch's stream format begins with five pickles."""
    stream = io.BytesIO(data)
    starts = [at for _ in range(count) for _, _, at in pickletools.genops(stream)]
    pieces = [data[a:b] for a, b in zip(starts, [*starts[1:], stream.tell()], strict=True)]
    others = st.sampled_from(list(pieces)) | st.sampled_from([*OPCODES, *PICKLE_BOMBS.values()])
    for _ in range(draw(st.integers(1, 2))):
        at = draw(places(len(pieces)))
        pieces[at : at + draw(st.integers(0, 1))] = [draw(others)]
    return b"".join(pieces) + stream.read()


@st.composite
def damaged_archive(draw, data):
    with zipfile.ZipFile(io.BytesIO(data)) as old, zipfile.ZipFile(out := io.BytesIO(), "w") as new:
        for name in old.namelist():
            entry = old.read(name)
            entry = draw(damaged_pickles(entry, count=1)) if name.endswith(".pkl") else entry
            new.writestr(zipfile.ZipInfo(name), entry)
    return out.getvalue()


# Each folder's format, the file to damage, and the damage that knows that file's structure.
CASES = {
    "gguf": ("gguf", "m.gguf", damaged_bytes),
    "split gguf": ("gguf", "m-00002-of-00002.gguf", damaged_bytes),
    "safetensors": ("safetensors", "model.safetensors", damaged_safetensors_header),
    "zip": ("zip", "pytorch_model.bin", damaged_archive),
    "stream": ("stream", "pytorch_model.bin", damaged_pickles),
    "index": ("safetensors", "model.safetensors.index.json", damaged_json),
    "config": ("safetensors", "config.json", damaged_json),
}


def write_model(folder, kind, is_split, config):
    """The tensors are tiny, so that most damage lands in a header."""
    tensors = {name: tensor[..., :2].clone() for name, tensor in some_tensors().items()}
    if kind == "gguf":
        write_small_gguf(folder / "m.gguf", tensors, split_max_tensors=2 if is_split else 0)
        return
    if kind == "safetensors":
        tensors |= {"w_blocks": torch.ones(2, 1, 16).byte(), "w_scales": torch.ones(2, 1).byte()}
    shutil.copy(config, write_weights(folder, tensors, kind, shards=2 if is_split else 1))


def outcome_of(folder):
    tracemalloc.start()
    try:
        checkpoint = open_checkpoint(str(folder), parse_config)
        checkpoint.stamp()
        for tensor in checkpoint.tensors.values():
            tensor.floats()
    except ModelError:
        return "refused"
    finally:
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert peak < MEMORY_LIMIT
    return "read"


@pytest.mark.parametrize("case", CASES)
def test_a_damaged_file_is_read_or_refused(case, target, tmp_path):
    kind, name, damaged = CASES[case]
    write_model(tmp_path, kind, case in ("split gguf", "index"), target / "config.json")
    original, outcomes = (tmp_path / name).read_bytes(), set()
    assert outcome_of(tmp_path) == "read"

    @settings(max_examples=4 * settings().max_examples)
    @given(damaged(original) | damaged_bytes(original))
    def check(data):
        (tmp_path / name).write_bytes(data)
        if data != original:
            outcomes.add(outcome_of(tmp_path))

    check()
    assert outcomes == {"read", "refused"}


@pytest.mark.parametrize("bomb", PICKLE_BOMBS)
def test_a_pickle_that_would_exhaust_pythons_unpickler_is_refused(bomb, target, tmp_path):
    shutil.copy(target / "config.json", tmp_path)
    (tmp_path / "pytorch_model.bin").write_bytes(b"\x80\x02" + PICKLE_BOMBS[bomb] + b".")
    assert outcome_of(tmp_path) == "refused"


def test_a_model_with_a_damaged_gguf_header_generates_or_is_refused(target, tmp_path):
    good = write_gguf(tmp_path / "good.gguf", target)
    original, end, outcomes = good.read_bytes(), gguf.GGUFReader(good).data_offset, []

    # The model's own keys come first and the tensors' entries last. The tokenizer lies between.
    @given(places(500) | places(end) | st.sampled_from(range(end - 1400, end)), st.integers(1, 255))
    def check(at, flipped_bits):
        data = bytearray(original)
        data[at] ^= flipped_bits
        (path := tmp_path / f"{len(outcomes)}.gguf").write_bytes(data)
        try:
            with LLM(path, threads=1, speculation="off") as llm:
                llm.generate([5, 6], SamplingParams(max_tokens=2))
            outcomes.append("generated")
        except OutriderError:
            outcomes.append("refused")

    check()
    assert set(outcomes) == {"generated", "refused"}
