"""Measures what a LoRA adapter on all linear layers costs in speed, over HTTP.

    python benchmarks/lora.py --model MODEL --rank 16 --threads 2

It makes up an adapter for the model. One server then answers with and without it in turn, with
speculation off so that the text does not matter.
"""

import argparse
import statistics
import sys
import tempfile
from pathlib import Path

import gguf
import numpy as np
from child_server import child_server

from outrider.api.errors import OutriderError
from outrider.models.adapters import adaptable_matrices
from outrider.models.registry import build_model, parse_config, read_family
from outrider.weights.locate import open_checkpoint

PROMPT = "A river begins as a spring in the hills, and gathers streams on its way to the sea. " * 4
RATES = {"decoding": "predicted_per_second", "prefill": "prompt_per_second"}


def write_adapter(path: Path, model: str, rank: int) -> None:
    checkpoint, random = open_checkpoint(model, parse_config), np.random.default_rng(0)
    writer = gguf.GGUFWriter(path, read_family(checkpoint)[1].gguf_architecture or "llama")
    writer.add_type(gguf.GGUFType.ADAPTER)
    writer.add_string(gguf.Keys.Adapter.TYPE, "lora")
    for matrix in adaptable_matrices(build_model(checkpoint).decoder):
        if matrix.name.startswith("blk."):
            for half, shape in {"a": (rank, matrix.inputs), "b": (matrix.outputs, rank)}.items():
                numbers = random.normal(0, 0.01, shape).astype(np.float16)
                writer.add_tensor(f"{matrix.name}.lora_{half}", numbers)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True, help="of a family without fused matrices")
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=21)
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--max-model-len", type=int, default=2048)
    arguments = parser.parse_args()
    flags = "--threads", arguments.threads, "--max-model-len", arguments.max_model_len
    body = {"prompt": PROMPT, "n_predict": arguments.tokens, "temperature": 0, "ignore_eos": True}
    body |= {"speculation": "off", "cache_prompt": False}
    with tempfile.TemporaryDirectory() as folder:
        write_adapter(adapter := Path(folder, "adapter.gguf"), arguments.model, arguments.rank)
        with child_server(arguments.model, "--lora", adapter, *flags) as server:
            pair = [body | {"lora": [{"id": 0, "scale": scale}]} for scale in (0, 1)]
            _warm_up, *rounds = (
                [server.answer("/completion", each)["timings"] for each in pair]
                for _ in range(1 + arguments.rounds)
            )
    for name, field in RATES.items():
        base, adapted = (statistics.median(each[n][field] for each in rounds) for n in (0, 1))
        costs = sorted(1 - tuned[field] / plain[field] for plain, tuned in rounds)
        print(
            f"{name}: {base:.1f} tokens/s without and {adapted:.1f} with the adapter; it costs "
            f"{statistics.median(costs):.1%} (rounds from {costs[0]:.1%} to {costs[-1]:.1%})"
        )


if __name__ == "__main__":
    try:
        main()
    except OutriderError as error:
        sys.exit(f"error: {error}")
