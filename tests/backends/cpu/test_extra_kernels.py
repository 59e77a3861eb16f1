"""KDA, hyper-connections, MLA, indexers and n-grams: right, and the same bits however run."""

import contextlib
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import pytest

from outrider.api.config import PAGE_TOKENS
from outrider.backends.cpu.backend import CpuBackend
from outrider.backends.cpu.kernels.catalogue import all_kernels
from outrider.backends.cpu.library import load_library, main_code
from outrider.backends.cpu.self_check import trial_runner
from outrider.backends.extra_trial_models import (
    ChannelDecay,
    DenseLatents,
    EarlierRows,
    SparseLatents,
    Streams,
)
from outrider.backends.step import Segment
from outrider.backends.trial_models import Recurrent, Trial
from outrider.jit.compiler import Library
from outrider.jit.instruction_sets import choose
from outrider.models.specs import Indexer, LatentAttention, Matrix, Vector
from outrider.weights.types import WeightType
from tests.backends.cpu.test_state import spoil


@dataclass(frozen=True)
class Sparse:
    """Its indexer sees only the tokens, which repeat, so that scores tie or lie far apart."""

    heads: int
    size: int
    pool_size: int
    chosen_pools: int
    max_positions: int
    vocab_size = 48

    def forward(self, ops):
        def embedded(name, width):
            return ops.scale(ops.embed(Matrix(name, self.vocab_size, width)), 8.0)

        heads, size = self.heads, self.size
        indexer = Indexer(
            layer=0,
            heads=heads,
            head_size=size,
            pool_size=self.pool_size,
            chosen_pools=self.chosen_pools,
            gate_bias=Vector("bias", self.pool_size * size),
        )
        widths = {"iq": heads * size, "w": heads, "k": size, "g": size}
        selection = ops.select_positions(*(embedded(*each) for each in widths.items()), indexer)
        latents = ops.scale(ops.embed_positions(Matrix("p", self.max_positions, size), 0), 8.0)
        layer = LatentAttention(layer=0, heads=heads, latent_size=size, scale=2 / size**0.5)
        mixed = ops.attend_latent(embedded("q", heads * size), latents, selection, layer)
        return ops.linear_heads(ops.output_rows(mixed), Matrix("v", 5, size, experts=heads))


MODELS = {
    "kda": ChannelDecay(),
    "streams": Streams(),
    "latents": SparseLatents(),
    "dense": DenseLatents(),
    "earlier": EarlierRows(),
    # More heads than a tile has, pools for two parts, and chunks for a split to have two.
    "long": Sparse(heads=35, size=10, pool_size=1, chosen_pools=290, max_positions=340),
    # With one head, half of all scores are 0.0 or -0.0. Most splits have no chunk.
    "ties": Sparse(heads=1, size=70, pool_size=16, chosen_pools=2, max_positions=210),
}
each_model = pytest.mark.parametrize("name", MODELS)


@cache
def trial_of(name):
    return Trial.of(MODELS[name], WeightType.F32)


@pytest.fixture(scope="module")
def threaded(library):
    with contextlib.closing(CpuBackend(library, threads=3)) as backend:
        yield backend


@each_model
def test_it_matches_the_reference(alone, name):
    spoil(runner := trial_runner(alone, trial := trial_of(name), "none"))
    assert trial.error_of(runner.all_logits(trial.batch)) < 2e-5


@each_model
@pytest.mark.parametrize("quantization", ["none", None])
def test_chunks_neighbours_threads_and_rejected_rows_change_no_bit(
    alone, threaded, name, quantization
):
    [whole] = (trial := trial_of(name)).batch
    expected = trial_runner(alone, trial, quantization).all_logits(trial.batch)
    spare = trial.capacity.pages + 1
    roomy = replace(trial.capacity, rows=40, pages=spare + 1, window_pages=spare + 1)
    spoil(runner := trial_runner(threaded, replace(trial, capacity=roomy), quantization))
    random, start = np.random.default_rng(0), 0
    while start < len(whole.tokens):
        tokens = whole.tokens[start : start + random.integers(1, 20)]
        kept, stop = random.integers(len(tokens) + 1), start + len(tokens)
        done = start // PAGE_TOKENS
        drafted = replace(
            whole,
            tokens=[*tokens[:kept], *[7] * (len(tokens) - kept)],
            start=start,
            outputs=len(tokens),
            resumes=whole.saves[done - 1] if whole.saves and done else None,
            saves=[save for save in whole.saves[done:] if save.position <= stop],
        )
        neighbour = Segment([3] * random.integers(1, PAGE_TOKENS), 0, [spare], outputs=0)
        actual = runner.all_logits([neighbour, drafted])
        assert np.isfinite(actual).all()
        np.testing.assert_array_equal(actual[:kept], expected[start : start + kept])
        start += kept


def test_a_pass_without_outputs_still_fills_the_cache(alone):
    [whole] = (trial := trial_of("ties")).batch
    expected = trial_runner(alone, trial, None).all_logits(trial.batch)
    spoil(runner := trial_runner(alone, trial, None))
    runner.all_logits([replace(whole, tokens=whole.tokens[:-1], outputs=0)])
    last = replace(whole, tokens=whole.tokens[-1:], start=len(whole.tokens) - 1, outputs=1)
    np.testing.assert_array_equal(runner.all_logits([last]), expected[-1:])


def test_latents_stay_in_floats_beside_an_int8_kv_cache():
    trial = trial_of("latents")
    backends = (CpuBackend(load_library(choose(None), int8), threads=1) for int8 in (False, True))
    runners = [trial_runner(backend, trial, None) for backend in backends]
    np.testing.assert_array_equal(*(runner.all_logits(trial.batch) for runner in runners))


def test_other_models_do_not_wait_for_the_extra_kernels():
    isa, trial = choose(None), Trial.of(Recurrent(), WeightType.F32)
    library = Library(all_kernels(isa), isa, main_code(isa, False), pytest.fail)
    trial_runner(CpuBackend(library, threads=1), trial, None)
