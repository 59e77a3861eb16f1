"""Measures the host's time for a step of the torch back end, with the kernels taken out.

    python benchmarks/gpu/host.py

It needs no GPU. A device would be idle from each wait until the next launch, and busy otherwise.
Passes and sampling are replaced by stand-ins, so their launches and HTTP are not counted.
"""

import contextlib
import tempfile
import time
from collections import Counter
from functools import partial
from pathlib import Path
from statistics import median
from unittest import mock

import numpy as np
import torch
from random_model import SHAPES, write_model

from outrider.api.config import Config
from outrider.api.params import SamplingParams
from outrider.backends.torch import model_runner
from outrider.backends.torch.device import Device
from outrider.backends.torch.sampling import BatchSampler
from outrider.bench.layout import table
from outrider.engine.engine import Engine
from outrider.loading.loader import LoadedModel, load
from outrider.sequence.request import EngineRequest
from outrider.speculation.speculator import Speculator
from outrider.system.machine import processor_name

SHAPE, CONTEXT, REQUESTS = SHAPES["tiny"], 512, (1, 8)
BLOCKS, STEPS = 15, 20
KEPT_DRAFTS = 0.75


class Stopwatch:
    """Adds the thread's time to what the device would be doing meanwhile."""

    def __init__(self) -> None:
        self.seconds, self._state, self._since = Counter[str](), "idle", time.thread_time()

    def switch(self, state: str) -> None:
        self.seconds[self._state] += time.thread_time() - self._since
        self._state, self._since = state, time.thread_time()


def made_up_samples(sampler: BatchSampler, top_logprobs: int) -> torch.Tensor:
    """Draw by the noise key alone, so that a draft agrees with its target unless told not to."""
    samples = []
    for row in sampler._rows:
        is_wrong = row.from_drafter and (row.noise_key >> 32) % 100 >= 100 * KEPT_DRAFTS
        samples.append((row.noise_key % 256 + is_wrong, KEPT_DRAFTS, 0.0))
    return torch.from_numpy(np.array(samples))


@contextlib.contextmanager
def without_kernels(stopwatch: Stopwatch):
    results = model_runner._Results(torch.zeros(256, SHAPE.vocab), torch.zeros(()))

    def launch(*_: object) -> model_runner._Results:
        stopwatch.switch("busy")
        return results

    with (
        mock.patch.object(model_runner.TorchPass, "_compute", launch),
        mock.patch.object(Device, "wait", partial(stopwatch.switch, "idle")),
        mock.patch.object(Device, "current", contextlib.nullcontext),
        mock.patch.object(BatchSampler, "results", made_up_samples),
    ):
        yield


def microseconds(model: LoadedModel, requests: int, stopwatch: Stopwatch) -> list[str]:
    speculator = Speculator(model.speculation, model.worker.vocab_size)
    engine, blocks = Engine(model.worker, speculator, requests, model.tokenizer), []
    prompts = np.random.default_rng(requests).integers(0, 256, (requests, CONTEXT)).tolist()
    params = SamplingParams(temperature=0.8, ignore_eos=True, max_tokens=6 * BLOCKS * STEPS)
    submissions = [
        engine.make_sequences([EngineRequest(prompt, params)], [].append) for prompt in prompts
    ]
    engine.add(leader for each in submissions for leader in each)
    while not all(leader.generated for each in submissions for leader in each):
        engine.step()
    for _ in range(BLOCKS):
        stopwatch.switch("idle")
        stopwatch.seconds.clear()
        for _ in range(STEPS):
            engine.step()
        blocks.append(stopwatch.seconds.copy())
    for each in submissions:
        each.cancel()
    engine.step()
    return [f"{1e6 * median(b[state] for b in blocks) / STEPS:.0f}" for state in ("idle", "busy")]


def main() -> None:
    lines, stopwatch = [["Drafter", "Requests", "µs, device idle", "µs, device busy"]], Stopwatch()
    with tempfile.TemporaryDirectory() as folder, without_kernels(stopwatch):
        path = str(write_model(Path(folder, "model.gguf"), SHAPE, "BF16"))
        place = {"model": path, "backend": "torch", "device": "cpu", "max_model_len": 4096}
        for name, settings in {
            "none": {"speculation": "off"},
            "lookup, with no match": {"draft": "none"},
            "a model, 4 tokens": {"draft": path, "speculation": "fixed", "lookup": False},
        }.items():
            model = load(Config(**place, **settings))
            lines += [[name, str(n), *microseconds(model, n, stopwatch)] for n in REQUESTS]
    print(processor_name(), *table(lines), sep="\n")


if __name__ == "__main__":
    main()
