import json
import random
import shutil
import subprocess
import sys

import gguf
import pytest
import torch

from outrider import LLM, OutriderError, SamplingParams
from tests.support.gguf_files import write_gguf
from tests.support.weight_files import some_tensors, write_small_gguf, write_weights


def write_models(root, config):
    """The tensors are tiny, so that most damage lands in a header."""
    tensors = {name: tensor[..., :2].clone() for name, tensor in some_tensors().items()}
    halves = {"w_blocks": torch.ones(2, 1, 16).byte(), "w_scales": torch.ones(2, 1).byte()}
    shutil.copy(config, write_weights(root / "safetensors-mxfp4", halves))
    for shards in 1, 2:
        for kind in "safetensors", "zip", "stream":
            shutil.copy(config, write_weights(root / f"{kind}-{shards}", tensors, kind, shards))
        write_small_gguf(root / f"gguf-{shards}/m.gguf", tensors, split_max_tensors=shards * 2 - 2)


@pytest.mark.skipif(sys.platform != "linux", reason="the cap on memory needs Linux")
def test_damaged_files_open_or_are_refused_quickly_and_in_little_memory(
    target, tmp_path, pytestconfig
):
    write_models(tmp_path, target / "config.json")
    command = [sys.executable, "-m", "tests.support.fuzzing", tmp_path, "0", "2000"]
    summary = json.loads(subprocess.check_output(command, cwd=pytestconfig.rootpath))
    assert summary["outcomes"].keys() == {"opened", "refused"}
    assert summary["slowest_seconds"] < 1


def test_random_damage_to_a_gguf_header_never_escapes_as_another_error(target, tmp_path):
    good = write_gguf(tmp_path / "good.gguf", target)
    choices, original = random.Random(0), good.read_bytes()
    header_bytes, refused = gguf.GGUFReader(good).data_offset, 0
    for attempt in range(300):
        data = bytearray(original)
        start, stop = choices.choice(
            [(0, 500), (0, header_bytes), (header_bytes - 1400, header_bytes)]
        )
        data[choices.randrange(start, stop)] = choices.randrange(256)
        (path := tmp_path / f"{attempt}.gguf").write_bytes(data)
        try:
            with LLM(path, threads=1) as llm:
                llm.generate([5, 6], SamplingParams(max_tokens=2))
        except OutriderError:
            refused += 1
    assert refused > 150
