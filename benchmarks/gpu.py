"""Times a random-weight model of Mistral 7B's shape on a GPU, beside transformers' `generate`.

    python benchmarks/gpu.py

It downloads nothing, needs 40 GB on the card and 15 GB in the temporary folder, and fails if
speculation changes a bit of a reply.
"""

import argparse
import contextlib
import itertools
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import tokenizers
import torch
import transformers

from outrider.api.config import Config
from outrider.api.params import SamplingParams
from outrider.backends.torch.weights import TorchWeightPlan
from outrider.backends.trial_models import random_tensor
from outrider.bench.figures import Figure
from outrider.bench.layout import table
from outrider.bench.steps import Stepper
from outrider.loading.loader import LoadedModel, load
from outrider.models.inventory import Inventory
from outrider.service.service import Service
from outrider.speculation.drafters.interface import BatchDrafter, DraftQuery, Proposal
from outrider.weights.types import WeightType
from outrider.worker.model_worker import ModelWorker

SHAPES = {
    "7b": {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32},
    "tiny": {"hidden_size": 256, "intermediate_size": 64, "num_hidden_layers": 1},
}
VOCAB_SIZE = 32000
LARGEST_ERROR = 0.25
ROW_COUNTS = (1, 2, 4, 8, 16, 32, 64, 128, 256)
GREEDY = SamplingParams(temperature=0, ignore_eos=True)
SAMPLED = SamplingParams(temperature=0.8, top_p=0.95, seed=1, ignore_eos=True)
_seeds = itertools.count()


class Foreknowing(BatchDrafter):
    """Knows the text to come, and spoils every fifth token of it."""

    name, prior, reach, free = "foreknowing", (1.4,), 8, True
    text: Sequence[int] = ()

    def work(self, query: DraftQuery) -> int:
        return 1

    def propose(self, queries: list[DraftQuery]) -> list[Proposal]:
        [query] = queries
        first = len(query.sequence.tokens) + len(query.drafted)
        ahead = enumerate(self.text[first : first + min(query.limit, self.reach)], first)
        tokens = [token ^ (position % 5 == 0) for position, token in ahead]
        return [Proposal(tokens, [(1.0,)] * len(tokens))]

    def release(self, sequence: object) -> None:
        pass


def write_model(folder: Path, shape: str, device: str) -> transformers.PreTrainedModel:
    torch.manual_seed(0)
    config = transformers.MistralConfig(**SHAPES[shape], vocab_size=VOCAB_SIZE, sliding_window=None)
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder, max_shard_size="2GB")
    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    merges = list(itertools.product(letters, repeat=2))[: VOCAB_SIZE - len(letters)]
    pieces = [*letters, *map("".join, merges)]
    vocabulary = {piece: number for number, piece in enumerate(pieces)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel()
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    return model.eval()


def new_prompt(length: int) -> list[int]:
    return np.random.default_rng(next(_seeds)).integers(3, VOCAB_SIZE, length).tolist()


def seconds_of(work: Callable[[], object]) -> float:
    wait = torch.cuda.synchronize if torch.cuda.is_initialized() else lambda: None
    wait()
    started = time.perf_counter()
    work()
    wait()
    return time.perf_counter() - started


def bandwidth(device: str, size: int) -> float:
    """Bytes a second: the best of plain reads, and of copies counted both ways."""
    source = torch.randn(size // 4, device=device)
    copy = torch.empty_like(source)
    reads = min(seconds_of(lambda: [source.sum() for _ in range(8)]) for _ in range(3))
    copies = min(seconds_of(lambda: [copy.copy_(source) for _ in range(8)]) for _ in range(3))
    return 8 * source.nbytes / min(reads, copies / 2)


def quantized(model: LoadedModel, kind: WeightType) -> tuple[ModelWorker, int]:
    """A model of the same shape from random blocks, and the bytes that its pass reads."""
    plan, made_up = model.plan, cache(lambda shape: random_tensor("blocks", shape, kind))
    tensors = {
        name: made_up(tensor.shape) if len(tensor.shape) == 2 else tensor
        for name, tensor in plan.weights.tensors.items()
    }
    weights = TorchWeightPlan(Inventory(plan.architecture), tensors, WeightType.BF16, None)
    runner = model.backend.load(replace(plan, weights=weights), model.worker.capacity)
    return ModelWorker(runner, model.worker.capacity, VOCAB_SIZE), weights.one_row.bytes


def step_times(
    worker: ModelWorker, context: int, row_counts: Sequence[int], rounds: int
) -> list[float]:
    with contextlib.closing(Stepper(worker, context, max(row_counts))) as stepper:
        samples = [[stepper.seconds(rows) for rows in row_counts] for _ in range(rounds)]
    return np.median(samples, axis=0).tolist()


def report_steps(model: LoadedModel, rate: float, arguments: argparse.Namespace) -> None:
    row_counts = [rows for rows in ROW_COUNTS if rows <= arguments.context]
    lines = [["Weights", "Context", *(f"ms for {n}" for n in row_counts), "8 over 1", "Bandwidth"]]
    floats = model.worker, model.plan.weights.one_row.bytes
    cases = [(WeightType.BF16, arguments.context), (WeightType.BF16, arguments.long_context)]
    for kind, context in (
        *cases,
        (WeightType.Q8_0, arguments.context),
        (WeightType.Q4_0, arguments.context),
    ):
        worker, size = floats if kind == WeightType.BF16 else quantized(model, kind)
        times = step_times(worker, context, row_counts, 3 * arguments.rounds)
        ratios = f"{times[row_counts.index(8)] / times[0]:.3f}", f"{size / times[0] / rate:.0%}"
        cells = (f"{1000 * each:.2f}" for each in times)
        lines.append([kind.name.lower(), str(context), *cells, *ratios])
        print(*lines[-1], file=sys.stderr)
        del worker  # so that the card holds one quantized model at a time
    print("\n".join(table(lines)), "\nBandwidth counts the weights alone, in a step of one row.\n")


def report_agreement(model: LoadedModel, peer: transformers.PreTrainedModel) -> None:
    tokens, state = new_prompt(16), model.worker.new_page_table()
    state.reserve(len(tokens))
    ours = model.worker.extend(state, tokens, len(tokens)).segments[0].logits.to_host()
    state.release()
    with torch.no_grad():
        theirs = peer(torch.tensor([tokens], device=peer.device)).logits[0].float().cpu().numpy()
    error = np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)
    print(f"Logits differ from transformers' by {error:.1%}, both in bfloat16.")
    if not error < LARGEST_ERROR:
        sys.exit("error: rounding cannot explain that")


def peer_rate(peer: transformers.PreTrainedModel, prompt: list[int], count: int) -> float:
    def seconds(new: int) -> float:
        inputs = torch.tensor([prompt], device=peer.device)
        settings = {"min_new_tokens": new, "max_new_tokens": new, "pad_token_id": 0}
        return seconds_of(lambda: peer.generate(inputs, do_sample=False, **settings))

    first = seconds(1)
    return (count - 1) / (seconds(count) - first)


def own_rates(
    service: Service, drafter: Foreknowing, params: SamplingParams, context: int
) -> tuple[float, float]:
    """Plain and speculative decoding of one prompt, which must agree down to the logprobs."""
    prompt, params = new_prompt(context), replace(params, logprobs=None)
    [plain] = service.complete([prompt], replace(params, speculation="off"))
    drafter.text = [*prompt, *plain.token_ids]
    [fast] = service.complete([prompt], params)
    scored = [
        service.complete([prompt], replace(params, logprobs=5, speculation=mode))[0].logprobs
        for mode in ("off", "auto")
    ]
    if fast.token_ids != plain.token_ids or scored[0] != scored[1]:
        sys.exit("error: speculation changed a reply")
    if not 0 < fast.stats.accepted_tokens < fast.stats.drafted_tokens:
        sys.exit("error: the comparison needs both accepted and rejected drafts")
    return tuple((len(each.token_ids) - 1) / each.stats.decode_seconds for each in (plain, fast))


def report_decoding(
    model: LoadedModel,
    peer: transformers.PreTrainedModel,
    rate: float,
    arguments: argparse.Namespace,
) -> None:
    drafter, rounds = Foreknowing(), []
    model = replace(model, speculation=replace(model.speculation, drafters=[drafter]))
    with contextlib.closing(Service(model)) as service:
        for _ in range(1 + arguments.rounds):
            rates = [peer_rate(peer, new_prompt(arguments.context), arguments.tokens)]
            for params in (GREEDY, SAMPLED):
                params = replace(params, max_tokens=arguments.tokens)
                rates += own_rates(service, drafter, params, arguments.context)
            rounds.append(rates)
    names = ["transformers, greedy"]
    names += [f"Outrider, {a}{b}" for a in ("greedy", "sampled") for b in ("", ", scripted drafts")]
    lines, size = [["Decoding", "Tokens/s", "Bandwidth"]], model.plan.weights.one_row.bytes
    for name, samples in zip(names, zip(*rounds[1:], strict=True), strict=True):
        speed = Figure.of(samples)
        share = "" if "drafts" in name else f"{speed.median * size / rate:.0%}"
        lines.append([name, f"{speed:.1f}", share])
    print("\n".join(table(lines)), "\nEvery speculative reply was bit-identical to its plain one.")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--device", default="cuda", help="default: %(default)s")
    add("--shape", choices=SHAPES, default="7b", help="default: %(default)s")
    add("--context", type=int, default=512, help="at least 8 (default: %(default)s)")
    add("--long-context", type=int, default=8192, help="default: %(default)s")
    add("--tokens", type=int, default=128, help="of each reply (default: %(default)s)")
    add("--rounds", type=int, default=3, help="default: %(default)s")
    arguments = parser.parse_args()
    rate = bandwidth(arguments.device, 2 << (20 if arguments.shape == "tiny" else 30))
    with tempfile.TemporaryDirectory() as folder:
        peer = write_model(Path(folder), arguments.shape, arguments.device)
        length = max(arguments.context, arguments.long_context) + max(*ROW_COUNTS, arguments.tokens)
        place = {"backend": "torch", "device": arguments.device, "dtype": "bfloat16"}
        memory = {"max_model_len": length, "kv_cache_tokens": length, "prefix_cache": False}
        model = load(Config(model=folder, **place, **memory))
        print(f"{model.backend.summary}; {rate / 1e9:,.0f} GB/s measured")
        print(f"torch {torch.__version__}, transformers {transformers.__version__}")
        report_agreement(model, peer)
        report_steps(model, rate, arguments)
        report_decoding(model, peer, rate, arguments)


if __name__ == "__main__":
    main()
