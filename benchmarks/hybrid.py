"""Times a random-weight model of Qwen3.5-2B's shape at q8_0, and what undoing its drafts costs.

    python benchmarks/hybrid.py

It downloads nothing, and needs 2 GB for the model and as much in the cache. With --file the model
is kept, and llama.cpp can run it: `llama-bench -m FILE -t 2 -d 128 -p 4,256 -n 32`.

A recurrent layer replays the rows since its last checkpoint, so each round is the mean over a page.
"""

import argparse
import contextlib
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np
import tokenizers

from outrider.api.config import PAGE_TOKENS, Config
from outrider.api.errors import OutriderError
from outrider.backends.cpu.gauges import Gauges
from outrider.backends.trial_models import random_tensor
from outrider.bench.figures import Figure
from outrider.bench.layout import table
from outrider.loading.loader import LoadedModel, load
from outrider.weights.types import WeightType

CONTEXT, PREFILL_ROWS, DRAFT_ROWS = 128, 256, 4
FULL_ATTENTION_INTERVAL, HEAD_SIZE, KV_HEADS, STATE_SIDE, TAPS = 4, 256, 2, 128, 4
# Matrices repeat this many random rows, which takes a moment and is read no faster.
_DISTINCT_ROWS = 509


@dataclass(frozen=True, kw_only=True)
class Shape:
    vocab_size: int
    layers: int
    hidden: int
    inner: int
    heads: int
    recurrent_heads: int


SHAPES = {
    "2b": Shape(
        vocab_size=248_320, layers=24, hidden=2048, inner=6144, heads=8, recurrent_heads=16
    ),
    "tiny": Shape(vocab_size=320, layers=4, hidden=64, inner=64, heads=2, recurrent_heads=2),
}


def write_model(path: Path, shape: Shape) -> None:
    writer = gguf.GGUFWriter(path, "qwen35")
    describe(writer, shape)
    add_tokenizer(writer, shape.vocab_size)
    for name, (outputs, inputs) in matrices(shape):
        stored = random_tensor(name, (min(outputs, _DISTINCT_ROWS), inputs), WeightType.Q8_0)
        row_bytes = WeightType.Q8_0.bytes_of(inputs)
        rows = np.frombuffer(stored.read(0, stored.shape[0] * row_bytes), np.uint8)
        blocks = np.resize(rows, (outputs, row_bytes))
        writer.add_tensor(name, blocks, raw_dtype=gguf.GGMLQuantizationType.Q8_0)
    for name, values in small_tensors(shape):
        writer.add_tensor(name, values.astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def describe(writer: gguf.GGUFWriter, shape: Shape) -> None:
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)
    writer.add_block_count(shape.layers)
    writer.add_context_length(262_144)
    writer.add_embedding_length(shape.hidden)
    writer.add_feed_forward_length(shape.inner)
    writer.add_head_count(shape.heads)
    writer.add_head_count_kv(KV_HEADS)
    writer.add_key_length(HEAD_SIZE)
    writer.add_value_length(HEAD_SIZE)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_rope_freq_base(1e7)
    writer.add_rope_dimension_count(HEAD_SIZE // 4)
    writer.add_rope_dimension_sections([11, 11, 10, 0])
    writer.add_full_attention_interval(FULL_ATTENTION_INTERVAL)
    writer.add_ssm_conv_kernel(TAPS)
    writer.add_ssm_state_size(STATE_SIDE)
    writer.add_ssm_group_count(shape.recurrent_heads)
    writer.add_ssm_time_step_rank(shape.recurrent_heads)
    writer.add_ssm_inner_size(shape.recurrent_heads * STATE_SIDE)


def add_tokenizer(writer: gguf.GGUFWriter, size: int) -> None:
    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    made_up = [f"t{number}" for number in range(size - len(letters) - 1)]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("qwen2")
    writer.add_token_list([*letters, *made_up, "<|endoftext|>"])
    writer.add_token_types([gguf.TokenType.NORMAL] * (size - 1) + [gguf.TokenType.CONTROL])
    writer.add_token_merges(["t 0"])
    writer.add_bos_token_id(size - 1)
    writer.add_eos_token_id(size - 1)


def is_recurrent(layer: int) -> bool:
    return (layer + 1) % FULL_ATTENTION_INTERVAL > 0


def matrices(shape: Shape) -> Iterator[tuple[str, tuple[int, int]]]:
    """Yield each matrix's name and shape. The embedding is also the output head."""
    hidden, state, queries = (
        shape.hidden,
        shape.recurrent_heads * STATE_SIDE,
        shape.heads * HEAD_SIZE,
    )
    recurrent = {"attn_qkv": (3 * state, hidden), "attn_gate": (state, hidden)}
    recurrent |= dict.fromkeys(("ssm_alpha", "ssm_beta"), (shape.recurrent_heads, hidden))
    recurrent["ssm_out"] = hidden, state
    attention = {"attn_q": (2 * queries, hidden), "attn_output": (hidden, queries)}
    attention |= dict.fromkeys(("attn_k", "attn_v"), (KV_HEADS * HEAD_SIZE, hidden))
    feed_forward = dict.fromkeys(("ffn_gate", "ffn_up"), (shape.inner, hidden))
    feed_forward["ffn_down"] = hidden, shape.inner
    yield "token_embd.weight", (shape.vocab_size, hidden)
    for layer in range(shape.layers):
        for name, size in (
            (recurrent if is_recurrent(layer) else attention) | feed_forward
        ).items():
            yield f"blk.{layer}.{name}.weight", size


def small_tensors(shape: Shape) -> Iterator[tuple[str, np.ndarray]]:
    random, heads = np.random.default_rng(0), shape.recurrent_heads
    # With these gains, a matmul's results have a spread of about 1.
    gains = np.full(shape.hidden, 8 / shape.hidden**0.5)
    yield "output_norm.weight", gains
    for layer in range(shape.layers):
        tensors = dict.fromkeys(("attn_norm.weight", "post_attention_norm.weight"), gains)
        if is_recurrent(layer):
            tensors["ssm_conv1d.weight"] = random.normal(0, 0.5, (3 * heads * STATE_SIDE, TAPS))
            tensors["ssm_a"] = -np.geomspace(0.01, 16, heads)
            tensors["ssm_dt.bias"] = random.normal(-2, 1, heads)
            tensors["ssm_norm.weight"] = np.ones(STATE_SIDE)
        else:
            tensors["attn_q_norm.weight"] = tensors["attn_k_norm.weight"] = np.ones(HEAD_SIZE)
        yield from ((f"blk.{layer}.{name}", values) for name, values in tensors.items())


class Text:
    """Grows by one token a step, so every draft is rejected, which leaves the most to undo."""

    def __init__(self, model: LoadedModel, rows: int) -> None:
        self._worker, self._state, self._rows = model.worker, model.worker.new_page_table(), rows
        self._extend(CONTEXT, outputs=0, guesses=0)

    def step_seconds(self) -> float:
        started = time.perf_counter()
        self._extend(self._rows, outputs=self._rows, guesses=self._rows - 1)
        return time.perf_counter() - started

    def prefill_seconds(self) -> float:
        started = time.perf_counter()
        self._extend(PREFILL_ROWS, outputs=1, guesses=0)
        return time.perf_counter() - started

    def _extend(self, rows: int, outputs: int, guesses: int) -> None:
        worker, state = self._worker, self._state
        if not state.reserve(state.length + rows):
            sys.exit("error: not enough memory for the context")
        worker.extend(state, worker.made_up_tokens(rows), outputs, guesses)
        state.rewind(state.length - guesses)


def measure(model: LoadedModel, rounds: int) -> list[str]:
    gauges, plain, drafting = Gauges(model.runner), Text(model, 1), Text(model, DRAFT_ROWS)
    # In turns, so that a change in the machine's speed touches all alike.
    timers = gauges.read_seconds, plain.step_seconds, drafting.step_seconds
    pages = [[[timer() for timer in timers] for _ in range(PAGE_TOKENS)] for _ in range(rounds + 1)]
    means = [map(statistics.mean, zip(*page, strict=True)) for page in pages[1:]]
    read, one, several = map(list, zip(*means, strict=True))
    prefill = [plain.prefill_seconds() for _ in range(min(rounds, 3))]
    rate, share = (gauges.weight_bytes / 1e9 / s for s in read), Figure.of_ratios(read, one)
    return table(
        [
            ["Measure", "Figure"],
            ["Bare read, GB/s", f"{Figure.of(rate):.1f}"],
            ["Plain decoding, tokens/s", f"{Figure.of(1 / s for s in one):.2f}"],
            ["Share of the bare read rate", f"{share:.2f}"],
            ["1 row, ms", f"{Figure.of(1000 * s for s in one):.1f}"],
            [f"{DRAFT_ROWS} rows and rollback, ms", f"{Figure.of(1000 * s for s in several):.1f}"],
            ["In one-row steps", f"{Figure.of_ratios(several, one):.2f}"],
            ["Prefill, tokens/s", f"{Figure.of(PREFILL_ROWS / s for s in prefill):.0f}"],
        ]
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--shape", choices=SHAPES, default="2b", help="default: %(default)s")
    add("--file", type=Path, help="the model's GGUF file, which is written if it is not there")
    add("--threads", type=int, default=2, help="default: %(default)s")
    add("--rounds", type=int, default=5, help="of one page each (default: %(default)s)")
    arguments = parser.parse_args()
    if not 0 < arguments.rounds <= 100:
        parser.error("--rounds must be from 1 to 100")
    with tempfile.TemporaryDirectory() as folder:
        path = arguments.file or Path(folder, "hybrid.gguf")
        try:
            if not path.exists():
                write_model(path, SHAPES[arguments.shape])
            settings = {"threads": arguments.threads, "max_model_len": 4096}
            config = Config(model=str(path), speculation="off", backend="cpu", **settings)
            with contextlib.closing(load(config)) as model:
                print("\n".join(measure(model, arguments.rounds)))
        except (OutriderError, OSError) as error:
            sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
