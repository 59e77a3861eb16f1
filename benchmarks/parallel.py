"""Counts the collectives and bytes of a step of GLM-5.3-Flash, and projects their time on a link.

    python benchmarks/parallel.py --ranks 4

The counts come from the code that splits a model. The times are a projection from assumed links:
nothing is measured. Outrider lacks this family, so layers that gather the same rows stand in.
"""

import argparse

from outrider.backends.torch.parallel.shard import Shard
from outrider.bench.layout import table
from outrider.models.attention.delta import GatedDeltaNet
from outrider.models.attention.gqa import GroupedQueryAttention
from outrider.models.config import ModelConfig
from outrider.models.decoder import Decoder
from outrider.models.ffn.dense import Mlp
from outrider.models.ffn.moe import Moe
from outrider.models.layer import Layer, NormConfig
from outrider.models.ops import Routing

HIDDEN, POSITIONS = 4096, 1 << 20
# The seconds that any collective takes, and the bytes that a rank receives in a second.
LINKS = {"NVLink": (5e-6, 450e9), "200 Gb/s RoCE": (20e-6, 25e9)}
# The rows of a step, and those that get logits.
STEPS = {"8 tokens": (8, 8), "64 tokens": (64, 64), "256 of a prompt": (256, 16)}


def glm_flash() -> Decoder:
    """Latent attention would repeat its small projections, and so gathers only its heads too."""
    norm, routing = NormConfig(1e-5), Routing(experts=288, chosen=8)
    latent = GroupedQueryAttention(heads=64, kv_heads=64, head_size=256, rope=None)
    delta = GatedDeltaNet(key_heads=64, value_heads=64, key_size=128, value_size=128, conv_length=4)
    dense = Mlp(inner_size=12288, activation="silu")
    moe = Moe(routing=routing, inner_size=2048, activation="silu", shared_size=2048)
    common = {"hidden_size": HIDDEN, "max_positions": POSITIONS}
    layers = tuple(
        Layer(
            number=number,
            norm=norm,
            attention=latent if number % 4 == 3 else delta,
            ffn=dense if number < 3 else moe,
            **common,
        )
        for number in range(45)
    )
    config = ModelConfig(vocab_size=154880, layers=layers, final_norm=norm, tied=False, **common)
    return Decoder(config)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, choices=(2, 4, 8), default=4)
    ranks = parser.parse_args().ranks
    gathers = Shard.of(glm_flash(), "target", 0, ranks).dry_run("target").gathers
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
