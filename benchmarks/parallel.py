"""Counts the collectives and bytes of a step of GLM-5.3-Flash, and projects their time on a link.

    python benchmarks/parallel.py --ranks 4

The counts come from the code that splits a model. The times are a projection from assumed links:
nothing is measured.
"""

import argparse

from outrider.backends.torch.parallel.shard import Shard
from outrider.bench.layout import table
from outrider.models.decoder import Decoder
from outrider.models.registry import parse_config

HIDDEN = 4096
# The family's defaults are the rest of the published shape.
CONFIG = {
    "model_type": "glm5_next",
    "vocab_size": 154880,
    "hidden_size": HIDDEN,
    "intermediate_size": 12288,
    "num_hidden_layers": 45,
    "num_attention_heads": 64,
    "num_experts_per_tok": 8,
    "n_shared_experts": 1,
    "index_kpool": 4,
}
# The seconds that any collective takes, and the bytes that a rank receives in a second.
LINKS = {"NVLink": (5e-6, 450e9), "200 Gb/s RoCE": (20e-6, 25e9)}
# The rows of a step, and those that get logits.
STEPS = {"8 tokens": (8, 8), "64 tokens": (64, 64), "256 of a prompt": (256, 16)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, choices=(2, 4, 8), default=4)
    ranks = parser.parse_args().ranks
    model = Decoder(parse_config("GLM-5.3-Flash", CONFIG))
    gathers = Shard.of(model, "target", 0, ranks).dry_run("target").gathers
    embedding, *layers, logits = gathers
    # A matmul's results are float32. Its inputs, the heads and the middles, have 16 bits.
    row_bytes = 4 * embedding + sum(n * (4 if n * ranks == HIDDEN else 2) for n in layers)
    lines = [["Step", "Collectives", "A rank receives", *LINKS]]
    for step, (rows, outputs) in STEPS.items():
        received = (ranks - 1) * (rows * row_bytes + outputs * 4 * logits)
        seconds = (len(gathers) * latency + received / speed for latency, speed in LINKS.values())
        times = (f"{each * 1e3:.1f} ms" for each in seconds)
        lines.append([step, str(len(gathers)), f"{received / 1e6:.0f} MB", *times])
    print(f"A PROJECTION for GLM-5.3-Flash's shape on {ranks} ranks, not a measurement")
    for name, (latency, speed) in LINKS.items():
        print(f"{name} is assumed to take {latency * 1e6:.0f} µs, and carry {speed / 1e9:.0f} GB/s")
    print(*table(lines), sep="\n")


if __name__ == "__main__":
    main()
