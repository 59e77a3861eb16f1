"""Ways to run a model from a test."""

import contextlib
import re
import subprocess
import sys
import time
from dataclasses import dataclass, replace

import numpy as np

from outrider.backends.reference import ReferenceProgram
from outrider.core.batch import Segment
from outrider.core.config import Config
from outrider.jit.instruction_sets import runnable
from outrider.models.registry import build_architecture, parse_config
from outrider.service.loader import load
from outrider.service.service import Service
from outrider.speculation.drafters.interface import Draft
from outrider.weights.locate import open_checkpoint

INSTRUCTION_SETS = [isa.name for isa in runnable()]
OUTRIDER = [sys.executable, "-m", "outrider"]


@contextlib.contextmanager
def loaded(path, **settings):
    model = load(Config(model=str(path), **settings))
    try:
        yield model
    finally:
        model.backend.close()


@contextlib.contextmanager
def serving(path, drafters=None, **settings):
    with loaded(path, **settings) as model:
        service = Service(model if drafters is None else replace(model, drafters=drafters))
        with contextlib.closing(service):
            yield service


def random_tokens(count, seed=0):
    return np.random.default_rng(seed).integers(3, 290, count).tolist()


def run_in_chunks(program, tokens, chunk=256):
    chunks = [(start, tokens[start : start + chunk]) for start in range(0, len(tokens), chunk)]
    return np.vstack(
        [program.run([Segment(part, start, range(32), len(part))]).copy() for start, part in chunks]
    )


def cpu_logits(path, tokens, **settings):
    with loaded(path, **settings) as model:
        return run_in_chunks(model.program, tokens)


def reference_program(path):
    checkpoint = open_checkpoint(str(path), parse_config)
    return ReferenceProgram(build_architecture(checkpoint), checkpoint.tensors)


def relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def essence(completion):
    """All of a reply that speculation must leave alone, down to the logprobs' last bits."""
    return completion.text, completion.token_ids, completion.logprobs, completion.finish_reason


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)


class ScriptedDrafter:
    """Knows the right replies, and spoils the positions of each draft that `wrong` picks."""

    name = "scripted"

    def __init__(self, prompts, completions, wrong=lambda position: False):
        self._texts = [
            [*prompt, *completion.token_ids]
            for prompt, completion in zip(prompts, completions, strict=True)
        ]
        self._wrong = wrong

    def propose(self, asks):
        return [self._draft(ask) for ask in asks]

    def release(self, request_id):
        pass

    def _draft(self, ask):
        known = len(ask.tokens)
        text = next(text for text in self._texts if text[:known] == ask.tokens)
        draft = Draft()
        for position, token in enumerate(text[known : known + ask.limit]):
            draft.append(token ^ 1 if self._wrong(position) else token, 1.0)
        return draft


def run_cli(*arguments, **options):
    command = [*OUTRIDER, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=200, **options)


@dataclass
class ServerProcess:
    process: subprocess.Popen
    url: str


@contextlib.contextmanager
def server_process(*arguments):
    command = [*OUTRIDER, "serve", "--port", "0", *map(str, arguments)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            banner = ""
            while " -d '" not in banner:
                line = process.stderr.readline()
                assert line, f"the server ended early:\n{banner}"
                banner += line
            yield ServerProcess(process, re.search(r"http://\S+", banner)[0])
        finally:
            process.terminate()
