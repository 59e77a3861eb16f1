"""Ways to run a model from a test."""

import asyncio
import contextlib
import json
import os
import re
import subprocess
import sys
import time
from dataclasses import dataclass, replace
from itertools import groupby
from types import SimpleNamespace
from typing import ClassVar
from unittest import mock

import httpx
import numpy as np

from outrider import PlannerControls, SamplingParams
from outrider.api.config import Config
from outrider.backends.reference import ReferenceRunner
from outrider.backends.step import Segment
from outrider.engine.engine import Engine
from outrider.jit.instruction_sets import runnable
from outrider.loading.loader import load
from outrider.models.registry import build_model, parse_config
from outrider.sequence.request import EngineRequest
from outrider.sequence.sequence import Sequence
from outrider.server.listener import HttpServer
from outrider.server.settings import ServerSettings
from outrider.service.service import Service
from outrider.speculation.drafters.interface import BatchDrafter, Proposal
from outrider.speculation.estimates.costs import Costs
from outrider.speculation.speculator import Speculator
from outrider.weights.locate import open_checkpoint
from outrider.worker.model_worker import ModelWorker

# A set on trial is left to `make test-absent`, unless it could be the default here.
INSTRUCTION_SETS = [isa.name for isa in runnable() if not isa.on_trial or isa is runnable()[0]]
# `make gpu-check` sets it to "cuda".
TORCH_DEVICE = os.environ.get("TEST_DEVICE", "cpu")
TORCH = {"backend": "torch", "device": TORCH_DEVICE, "quantization": "none"}
ON_GPU = TORCH_DEVICE != "cpu"
ON_TORCH = TORCH | ({"dtype": "bfloat16"} if ON_GPU else {})
# Settings for every model that a test loads, for fixtures to patch.
BACKEND = {}
OUTRIDER = [sys.executable, "-m", "outrider"]
# For tests that need drafts whatever the clock says: the planner is told that rows are free.
FREE_ROWS = PlannerControls(step_costs="1:1000,256:1001")


@contextlib.contextmanager
def loaded(path, **settings):
    model = load(Config(model=str(path), **BACKEND | settings))
    try:
        yield model
    finally:
        model.close()


@contextlib.contextmanager
def serving(path, drafters=None, **settings):
    with loaded(path, **settings) as model:
        if drafters is not None:
            model = replace(model, speculation=replace(model.speculation, drafters=drafters))
        with contextlib.closing(Service(model)) as service:
            yield service


def empty_worker(worker, runner, capacity=()):
    return ModelWorker(runner, replace(worker.capacity, **dict(capacity)), worker.vocab_size)


def with_empty_cache(model, capacity=(), **speculation):
    """The same loaded weights, with a new KV cache and other `Speculation` fields.

    It writes to the same memory, so only one such model may be in use at a time.
    """
    worker = empty_worker(model.worker, model.runner, capacity)
    speculation = replace(model.speculation, **speculation)
    return replace(model, worker=worker, speculation=speculation, close=lambda: None)


def service_of(model, capacity=(), **speculation):
    """A service that starts empty, on a model that is already loaded."""
    return contextlib.closing(Service(with_empty_cache(model, capacity, **speculation)))


def engine_of(model, capacity=(), max_running=64, clock=time.perf_counter, **speculation):
    """An engine to step by hand, on a model that is already loaded."""
    model = with_empty_cache(model, capacity, **speculation)
    speculator = Speculator(model.speculation, model.worker.vocab_size, clock)
    return Engine(model.worker, speculator, max_running, model.tokenizer)


@contextlib.contextmanager
def listening(service, **settings):
    with contextlib.closing(HttpServer(ServerSettings(port=0, **settings))) as server:
        if service:
            server.state.open(service)
        yield server


@contextlib.contextmanager
def client_of(path, drafters=None, **settings):
    """An HTTP client of a server in this process. `client.service` is what it serves."""
    with (
        serving(path, drafters, **settings) as service,
        listening(service) as server,
        httpx.Client(base_url=server.url, timeout=60) as client,
    ):
        client.service = service
        yield client


def run_requests(service, *jobs):
    """Each choice's updates."""

    async def collect():
        return [update async for updates in service.run(jobs) for update in updates]

    ordered = sorted(asyncio.run(collect()), key=lambda update: update.index)
    return [list(own) for _, own in groupby(ordered, key=lambda update: update.index)]


@contextlib.contextmanager
def rows_counted(worker):
    """Gives a list that gains the rows of each pass."""
    rows, forward = [], worker.forward

    def counting(segments):
        rows.append(sum(len(segment.tokens) for segment in segments.values()))
        return forward(segments)

    with mock.patch.object(worker, "forward", counting):
        yield rows


def events_of(response, terminator="data: [DONE]\n\n"):
    assert response.headers["content-type"] == "text/event-stream"
    assert response.text.endswith(f"\n\n{terminator}")
    lines = response.text.removesuffix(terminator).split("\n")
    return [json.loads(line.removeprefix("data: ")) for line in lines if line.startswith("data: ")]


def random_tokens(count, seed=0):
    return np.random.default_rng(seed).integers(3, 290, count).tolist()


def run_in_chunks(runner, tokens, chunk=256):
    chunks = [(start, tokens[start : start + chunk]) for start in range(0, len(tokens), chunk)]
    return np.vstack(
        [runner.all_logits([Segment(part, start, range(32), len(part))]) for start, part in chunks]
    )


def cpu_logits(path, tokens, **settings):
    with loaded(path, **settings) as model:
        return run_in_chunks(model.runner, tokens)


def reference_runner(path):
    model = build_model(open_checkpoint(str(path), parse_config))
    return ReferenceRunner(model.decoder, model.tensors)


def relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def essence(completion):
    """All of a reply that speculation must leave alone, down to the logprobs' last bits."""
    return completion.text, completion.token_ids, completion.logprobs, completion.finish_reason


def assert_same(replies, expected):
    assert list(map(essence, replies)) == list(map(essence, expected))


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)


def bare_sequence(prompt, reply=(), prediction=(), **attributes):
    """A greedy sequence with no model behind it, for asking a drafter directly."""
    request = EngineRequest(prompt, SamplingParams(temperature=0), prediction=prediction)
    tokenizer = SimpleNamespace(pieces=[], end_tokens=(), special=(), special_tokens_among=list)
    worker = SimpleNamespace(
        new_page_table=lambda *_: SimpleNamespace(mark_branch_point=int),
        capacity=SimpleNamespace(positions=10**6),
        vocab_size=300,
    )
    sequence = Sequence(request, print, tokenizer, worker)
    sequence.tokens += reply
    assert attributes.keys() <= vars(sequence).keys()
    vars(sequence).update(attributes)
    return sequence


class FakeDrafter(BatchDrafter):
    """Answers each query with the tokens that `guess` gives, and is as sure as `log_odds` says."""

    typical_tokens = 8

    def __init__(self, guess, name="fake", log_odds=5.0, free=True):
        self.name, self.prior, self.free, self.guess = name, (log_odds,), free, guess

    def estimated_rows(self, query):
        return 1

    def propose(self, queries):
        return [Proposal(tokens, [(1.0,)] * len(tokens)) for tokens in map(self.guess, queries)]

    def release(self, sequence):
        pass


class ScriptedDrafter(FakeDrafter):
    """Knows the right replies, and spoils the positions of each draft that `wrong` picks."""

    def __init__(self, prompts, completions, wrong=lambda position: False):
        super().__init__(self._continuation, "scripted")
        self._texts = [
            [*prompt, *completion.token_ids]
            for prompt, completion in zip(prompts, completions, strict=True)
        ]
        self._wrong = wrong

    def _continuation(self, query):
        known = query.sequence.tokens
        text = next(text for text in self._texts if text[: len(known)] == known)
        following = text[len(known) : len(known) + query.limit]
        return [token ^ self._wrong(position) for position, token in enumerate(following)]


class HedgingDrafter(ScriptedDrafter):
    """Names two runners-up for each token. Where that is wrong, one of them is right."""

    # The settings under which the planner verifies them.
    PLANNED: ClassVar = {
        "fixed": False,
        "max_draft_tokens": 15,
        "target_costs": Costs({1: 1, 256: 1.001}),
    }

    def __init__(self, prompts, completions, wrong):
        super().__init__(prompts, completions, wrong)
        self.prior = (0.5,)

    def propose(self, queries):
        proposals = super().propose(queries)
        for query, proposal in zip(queries, proposals, strict=True):
            order = (1, 2) if len(query.sequence.tokens) % 3 else (2, 1)
            del proposal.tokens[4:], proposal.signals[4:]
            proposal.runners_up = [[(token ^ n, 0.5) for n in order] for token in proposal.tokens]
        return proposals


def run_cli(*arguments, **options):
    command = [*OUTRIDER, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=200, **options)


@dataclass
class ServerProcess:
    process: subprocess.Popen
    url: str
    banner: str


@contextlib.contextmanager
def server_process(*arguments, command=(*OUTRIDER, "serve"), **options):
    command = [*command, "--port", "0", *map(str, arguments)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, **options) as process:
        try:
            banner = ""
            while " -d '" not in banner:
                line = process.stderr.readline()
                assert line, f"the server ended early:\n{banner}"
                banner += line
            yield ServerProcess(process, re.search(r"https?://[\d.:]+", banner)[0], banner)
        finally:
            process.terminate()
