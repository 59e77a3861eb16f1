"""Damages models and reads them, in a process of its own with a cap on its memory.

    python -m tests.support.fuzzing FOLDER_OF_MODELS SEED CASES

Prints a summary as JSON. Any error but a ModelError counts as a fault.
"""

import io
import json
import pickletools
import random
import re
import resource
import sys
import time
import traceback
import zipfile
from collections import Counter
from pathlib import Path

from outrider.api.errors import ModelError
from outrider.models.registry import parse_config
from outrider.weights.locate import open_checkpoint

MEMORY_CAP = 512 << 20
NUMBERS = [0, 1, 2, 8, 9, 255, 1 << 15, 1 << 22, (1 << 31) - 1, (1 << 32) - 1, 1 << 62, -1]
JSON_VALUES = [
    *(str(number) for number in NUMBERS),
    *("null", "true", "1.5", "1e999", "NaN", "9" * 5000, '""', '"../x"', r'"\u0000"', r'"\ud800"'),
    *("[]", "{}", "[[]]", "[0, 0]", '{"a": []}', "[" * 100_000, "[" * 400 + "]" * 400),
]
OPCODES = [opcode.code.encode("latin-1") for opcode in pickletools.opcodes]
PICKLE_PIECES = [
    *OPCODES,
    b"Nr\xff\xff\xff\x7f0",  # a vast memo index
    b"\x8e" + (1 << 40).to_bytes(8, "little"),  # a vast length
    b"})" + b"\x85" * 5000 + b"Ns",  # a deeply nested key
    b"})" + b"q\x00h\x00\x86" * 200 + b"Ns",  # a key whose hash would take 2**200 steps
]
JSON_TOKEN = re.compile(rb'"[^"]*"|-?[\d.]+|\[[^\[\]]*\]|\{[^{}]*\}|true|false|null')


def damage_bytes(data, choices):
    start = choices.randrange(len(data) + 1)
    width = choices.choice([1, 2, 4, 8])
    number = (choices.choice(NUMBERS) % 256**width).to_bytes(width, "little")
    source = choices.randrange(len(data) + 1)
    return data[:start] + choices.choice(
        [
            b"",
            choices.randbytes(1) + data[start + 1 :],
            number + data[start + width :],
            data[source : source + width] + data[start + width :],
            data[start + width :],
        ]
    )


def damage_json(data, choices):
    token = JSON_TOKEN.search(data, choices.randrange(len(data))) or JSON_TOKEN.search(data)
    return data[: token.start()] + choices.choice(JSON_VALUES).encode() + data[token.end() :]


def damage_pickles(data, count, choices):
    stream = io.BytesIO(data)
    starts = [at for _ in range(count) for _, _, at in pickletools.genops(stream)]
    pieces = [data[a:b] for a, b in zip(starts, [*starts[1:], stream.tell()], strict=True)]
    for _ in range(choices.randint(1, 2)):
        at, piece = choices.randrange(len(pieces)), choices.choice([PICKLE_PIECES, pieces])
        pieces[at : at + choices.randint(0, 1)] = [choices.choice(piece)]
    return b"".join(pieces) + stream.read()


def damage_archive(data, choices):
    with zipfile.ZipFile(io.BytesIO(data)) as old, zipfile.ZipFile(out := io.BytesIO(), "w") as new:
        for name in old.namelist():
            entry = old.read(name)
            new.writestr(name, damage_pickles(entry, 1, choices) if ".pkl" in name else entry)
    return out.getvalue()


def damage(path, data, choices):
    if path.suffix == ".gguf" or choices.random() < 0.4:
        for _ in range(choices.choice([1, 1, 3])):
            data = damage_bytes(data, choices)
        return data
    if path.suffix == ".json":
        return damage_json(data, choices)
    if path.suffix == ".safetensors":
        end = 8 + int.from_bytes(data[:8], "little")
        header = damage_json(data[8:end], choices)
        return len(header).to_bytes(8, "little") + header + data[end:]
    return damage_archive(data, choices) if data[:2] == b"PK" else damage_pickles(data, 5, choices)


def outcome_of(folder):
    try:
        checkpoint = open_checkpoint(str(folder), parse_config)
        checkpoint.stamp()
        for tensor in checkpoint.tensors.values():
            tensor.floats()
    except ModelError:
        return "refused"
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        return f"fault: {type(error).__name__} in {place.name}, {place.filename}:{place.lineno}"
    return "opened"


def main(root, seed, cases):
    originals = {path: path.read_bytes() for path in sorted(Path(root).glob("*/*"))}
    assert {outcome_of(path.parent) for path in originals} == {"opened"}
    in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (in_use + MEMORY_CAP,) * 2)
    # Every folder has the same config, so one copy is enough to damage.
    configs = [path for path in originals if path.name == "config.json"]
    files = [path for path in originals if path not in configs[1:]]
    choices, outcomes, slowest = random.Random(seed), Counter(), 0.0
    for _ in range(int(cases)):
        path = choices.choice(files)
        path.write_bytes(damage(path, originals[path], choices))
        started = time.process_time()
        outcomes[outcome_of(path.parent)] += 1
        slowest = max(slowest, time.process_time() - started)
        path.write_bytes(originals[path])
    print(json.dumps({"outcomes": outcomes, "slowest_seconds": slowest}))


if __name__ == "__main__":
    main(*sys.argv[1:])
