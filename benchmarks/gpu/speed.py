"""Times a random model of Qwen3-8B's shape on a GPU: its passes, and its replies over HTTP.

    python benchmarks/gpu/speed.py

It downloads nothing, needs 24 GB on the card and 17 GB in the temporary folder, and fails if
speculation changes a bit of a reply.
"""

import argparse
import contextlib
import itertools
import json
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import median

import numpy as np
import torch
from random_model import SHAPES, write_model

from outrider.api.config import Config
from outrider.api.params import SamplingParams
from outrider.bench.layout import table
from outrider.bench.steps import Stepper
from outrider.loading.loader import LoadedModel, load
from outrider.server.listener import HttpServer
from outrider.server.settings import ServerSettings
from outrider.service.service import Service
from outrider.speculation.drafters.interface import BatchDrafter, DraftQuery, Proposal

ROW_COUNTS = (1, 8, 16, 32, 64, 128, 256, 512)
SAMPLING = {
    "greedy": {"temperature": 0},
    "sampled": {"temperature": 0.7, "top_p": 0.8, "top_k": 20, "seed": 1},  # Qwen3's own settings
}
_seeds = itertools.count()


class Foreknowing(BatchDrafter):
    """Knows the text to come, and spoils every fifth token of it."""

    name, prior, typical_tokens, free = "foreknowing", (1.4,), 8, True
    text: Sequence[int] = ()

    def estimated_rows(self, query: DraftQuery) -> int:
        return 1

    def propose(self, queries: list[DraftQuery]) -> list[Proposal]:
        [query] = queries
        first = len(query.sequence.tokens) + query.depth
        ahead = enumerate(self.text[first : first + min(query.limit, self.typical_tokens)], first)
        tokens = [token ^ (position % 5 == 0) for position, token in ahead]
        return [Proposal(tokens, [(1.0,)] * len(tokens))]

    def release(self, sequence: object) -> None:
        pass


def new_prompt(length: int) -> list[int]:
    return np.random.default_rng(next(_seeds)).integers(0, 256, length).tolist()


def seconds_of(work: Callable[[], object], times: int = 8) -> float:
    """Return the device's time for work that is queued again and again."""
    wait = torch.cuda.synchronize if torch.cuda.is_initialized() else lambda: None
    work()
    wait()
    started = time.perf_counter()
    for _ in range(times):
        work()
    wait()
    return (time.perf_counter() - started) / times


def bandwidth(device: str) -> float:
    """Return the bytes a second that the card's memory is rated for, and print what a copy gets."""
    source = torch.randn(1 << (20 if device == "cpu" else 28), device=device)
    copy = torch.empty_like(source)
    rated = copied = 2 * source.nbytes / seconds_of(lambda: copy.copy_(source))
    if device != "cpu":
        card = torch.cuda.get_device_properties(device)
        rated = 2 * 1000 * card.memory_clock_rate * card.memory_bus_width / 8
    print(f"Memory is rated at {rated / 1e9:,.0f} GB/s, and a copy moves {copied / 1e9:,.0f}.")
    return rated


def pass_times(model: LoadedModel, context: int, arguments: argparse.Namespace) -> dict[int, float]:
    """Time passes in which every row gets logits, as when drafts are verified."""
    counts = [rows for rows in ROW_COUNTS if rows <= min(model.worker.capacity.rows, 4 * context)]
    with contextlib.closing(Stepper(model.worker, context, max(counts))) as stepper:
        rounds = [list(map(stepper.seconds, counts)) for _ in range(2 * arguments.rounds)]
    return dict(zip(counts, np.median(rounds, axis=0), strict=True))


def prefill_rate(model: LoadedModel, length: int) -> float:
    return length / seconds_of(lambda: Stepper(model.worker, length, 1).close(), times=2)


def device_time(model: LoadedModel, context: int) -> float:
    """Time a pass of one row with the host taken out, by queuing it many times over."""
    runner = model.runner
    with contextlib.closing(Stepper(model.worker, context, 1)) as stepper:
        shapes, run = [], runner._run
        runner._run = lambda shape: (shapes.append(shape), run(shape))[1]
        stepper.seconds(1)
        del runner._run
        return seconds_of(lambda: run(shapes[0]))


def token_time(url: str, prompt: list[int], count: int, settings: dict[str, object]) -> float:
    """Stream a reply, and return the seconds for each token after its first piece."""
    body = {"prompt": prompt, "max_tokens": count, "ignore_eos": True, "stream": True} | settings
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(f"{url}/v1/completions", json.dumps(body).encode(), headers)
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
        while not response.readline().startswith(b"data: "):
            pass
        started = time.perf_counter()
        if b'"error"' in response.read():
            sys.exit("error: a reply failed")
    return (time.perf_counter() - started) / (count - 1)


def speculative_gain(
    service: Service, drafter: Foreknowing, params: SamplingParams, context: int
) -> float:
    """Decode one prompt plainly and with drafts, which must agree down to the logprobs."""
    prompt, params = new_prompt(context), replace(params, logprobs=5, ignore_eos=True)
    [plain] = service.complete([prompt], replace(params, speculation="off"))
    drafter.text = [*prompt, *plain.token_ids]
    [fast] = service.complete([prompt], params)
    if (fast.token_ids, fast.logprobs) != (plain.token_ids, plain.logprobs):
        sys.exit("error: speculation changed a reply")
    if not 0 < fast.stats.accepted_tokens < fast.stats.drafted_tokens:
        sys.exit("error: the comparison needs both accepted and rejected drafts")
    return plain.stats.decode_seconds / fast.stats.decode_seconds


def reply_lines(model: LoadedModel, rated: float, arguments: argparse.Namespace) -> list[list[str]]:
    context, count, size = arguments.context, arguments.tokens, model.plan.weights.one_row.bytes
    on_device, drafter, lines = device_time(model, context + count // 2), Foreknowing(), []
    model = replace(model, speculation=replace(model.speculation, drafters=[drafter]))
    with (
        contextlib.closing(Service(model)) as service,
        contextlib.closing(HttpServer(ServerSettings(port=0))) as server,
    ):
        server.state.open(service)
        for name, settings in SAMPLING.items():
            plain = settings | {"speculation": "off"}
            rounds = range(1 + arguments.rounds)
            times = [token_time(server.url, new_prompt(context), count, plain) for _ in rounds]
            seconds, params = median(times[1:]), SamplingParams(max_tokens=count, **settings)
            gain = speculative_gain(service, drafter, params, context)
            shares = f"{size / seconds / rated:.1%}", f"{1 - on_device / seconds:.1%}"
            lines.append([name, f"{1 / seconds:.1f}", *shares, f"{gain:.2f}x"])
    return lines


def report(path: Path, rated: float, arguments: argparse.Namespace) -> None:
    length = max(arguments.context, arguments.long_context) + max(*ROW_COUNTS, arguments.tokens)
    memory = {"max_model_len": length, "kv_cache_tokens": length, "prefix_cache": False}
    started = time.perf_counter()
    model = load(Config(model=str(path), backend="torch", device=arguments.device, **memory))
    print(f"\n## {path.stem}\n\n{model.backend.summary}")
    size, seconds = model.plan.weights.one_row.bytes, time.perf_counter() - started
    print(f"It started in {seconds:.0f} s. A pass reads {size / 1e9:.2f} GB of weights.\n")
    for context in (arguments.context, arguments.long_context):
        times = pass_times(model, context, arguments)
        cells = [f"{1000 * each:.2f}" for each in times.values()]
        head = [f"Rows after {context} tokens", *map(str, times), "8 over 1"]
        print(*table([head, ["Milliseconds", *cells, f"{times[8] / times[1]:.3f}"]]), "", sep="\n")
    rate = prefill_rate(model, arguments.long_context)
    print(f"A prompt of {arguments.long_context} tokens is read at {rate:,.0f} a second.\n")
    head = ["Over HTTP", "Tokens/s", "Of bandwidth", "Outside the pass", "With scripted drafts"]
    print(*table([head, *reply_lines(model, rated, arguments)]), sep="\n")
    print("\nEvery speculative reply had the tokens and logprobs of its plain one.")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--device", default="cuda", help="default: %(default)s")
    add("--shape", choices=SHAPES, default="8b", help="default: %(default)s")
    add("--weights", nargs="+", default=["BF16", "Q4_K_M"], help="default: %(default)s")
    add("--context", type=int, default=512, help="default: %(default)s")
    add("--long-context", type=int, default=8192, help="default: %(default)s")
    add("--tokens", type=int, default=128, help="of each reply (default: %(default)s)")
    add("--rounds", type=int, default=3, help="default: %(default)s")
    arguments = parser.parse_args()
    rated = bandwidth(arguments.device)
    for mix in arguments.weights:
        with tempfile.TemporaryDirectory() as folder:
            path = write_model(Path(folder, f"{mix}.gguf"), SHAPES[arguments.shape], mix)
            report(path, rated, arguments)


if __name__ == "__main__":
    main()
