"""Over gloo, replies have the same tokens and logprobs on 1, 2 and 4 ranks."""

import re
import runpy
import threading
from collections import Counter
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Type

from outrider.backends.step import Segment, StepInput
from outrider.backends.torch.backend import TorchBackend
from outrider.backends.torch.device import Device
from outrider.backends.torch.pages import state_bytes
from outrider.backends.torch.parallel.collectives import Collectives
from outrider.backends.torch.parallel.gathering import GatheringOps
from outrider.backends.torch.parallel.ops import Sharded, ShardOps
from outrider.backends.torch.parallel.shard import Shard
from outrider.backends.torch.parallel.split import Split
from outrider.backends.torch.tables import TorchBatchTables
from outrider.loading import start
from outrider.models.heads.copying import FEATURES, PATTERNS
from outrider.models.heads.self_taught import SelfTaughtConfig, TrainedFor
from outrider.models.heads.self_taught_files import COPY_WEIGHTS, RARITY, SHORTLIST
from outrider.models.inventory import Inventory
from outrider.models.registry import build_model
from outrider.models.specs import Vector
from outrider.sequence.request import EngineRequest
from outrider.speculation.estimates.costs import Costs
from outrider.training.head_files import write_head
from outrider.weights.weight_file import WeightFile
from tests.backends.torch.parallel.rig import (
    PROMPTS,
    SAMPLED,
    completions_of,
    group_of,
    replies_of,
)
from tests.deploy.manifests import ROOT
from tests.support import families
from tests.support.checkpoints import SHAPE, write_folder
from tests.support.gguf_files import write_gguf
from tests.support.heads import cases as heads
from tests.support.heads.coaching import draft_setting
from tests.support.modern.cases import MODERN_CASES
from tests.support.modern.gemma_assistant import CLUSTERS, write_assistant
from tests.support.running import FREE_ROWS, HedgingDrafter, engine_of, essence
from tests.support.weight_files import opened

pytestmark = pytest.mark.torch_backend

FOUR_KV_HEADS = {"num_attention_heads": 8, "num_key_value_heads": 4}
DRAFTING = {"speculation": "fixed", "controls": FREE_ROWS, "max_draft_tokens": 3, "lookup": False}


@pytest.fixture(autouse=True)
def untimed_drafts(monkeypatch):
    """Timing a draft at its start would take most of each test."""
    monkeypatch.setattr(start, "timed_costs", lambda *_: Costs({1: 1.0, 2: 2.0}))


def write_case(name, folder):
    if name in MODERN_CASES:
        return MODERN_CASES[name].write(folder)
    family, fields = families.CASES[name]
    return write_folder(folder, family=family, **fields)


def write_as_gguf(name, kind, folder):
    writer = MODERN_CASES[name].write_gguf if name in MODERN_CASES else write_gguf
    return writer(folder / "model.gguf", write_case(name, folder), lambda _: kind)


MODELS = {
    name: partial(write_case, name)
    for name in (
        *("gpt2", "opt-350m", "granitemoe", "gpt_oss_mxfp4"),
        *("gemma4_text with experts", "qwen3.5 moe", "glm5_next, in odd sizes"),
        *("deepseek_v2, lite", "qwen4_exp"),
    )
} | {
    "llama in q4_0, with permuted heads": partial(write_as_gguf, "llama", Type.Q4_0),
    "qwen3.5 in q8_0, with tiled heads": partial(write_as_gguf, "qwen3.5", Type.Q8_0),
}


@pytest.mark.parametrize("model", MODELS)
def test_every_kind_of_layer(model, tmp_path):
    path = MODELS[model](tmp_path)
    assert replies_of(path, 1) == replies_of(path, 2) == replies_of(path, 4)


def test_second_choices(target):
    params = replace(SAMPLED, max_tokens=12)
    with group_of(target, 1, speculation="off") as service:
        plain = service.complete(PROMPTS, params)
    drafters = [HedgingDrafter(PROMPTS, plain, lambda at: True)]
    with group_of(target, 2, drafters=drafters, controls=FREE_ROWS) as service:
        replies = service.complete(PROMPTS, params)
    assert list(map(essence, replies)) == list(map(essence, plain))
    assert all(reply.stats.accepted_tokens for reply in replies)


def drafts_and_replies(path, ranks, **settings):
    """A head's fault would only lower acceptance, so its logits are compared too."""
    with group_of(path, ranks, **DRAFTING | settings) as service:
        completions = completions_of(service)
        counts = service.stats().speculation
        assert counts.by_drafter[service.model.draft.name].drafted
        assert not counts.drafter_failures
        model, pages = service.model, range(2)
        model.runner.all_logits([Segment(PROMPTS[1], 0, pages, 1)])
        seen = len(PROMPTS[1]) if model.runner.head else 0
        logits = model.draft.runner.all_logits([Segment([5], seen, pages, 1, anchor=seen)])
        return list(map(essence, completions)), logits.tobytes()


def assert_drafts_alike(path, counts=(4,), **settings):
    alone = drafts_and_replies(path, 1, **settings)
    assert alone[0] == replies_of(path, 1)
    for ranks in counts:
        assert drafts_and_replies(path, ranks, **settings) == alone


@pytest.fixture(scope="module")
def deep_target(tmp_path_factory):
    shape = FOUR_KV_HEADS | {"num_hidden_layers": 3}
    return write_folder(tmp_path_factory.mktemp("deep"), **shape)


HEADS = {
    "dflash2": {"settings": {"block_size": 4, "target_layer_ids": [0, 1]} | heads.SELECTOR},
    "dspark": {"aux_hidden_state_layer_ids": [1, 2]},
    "speculators eagle3": {"eagle_aux_hidden_state_layer_ids": [0, 1, 2]},
    "qwen3.5 moe mtp": {},
}


@pytest.mark.parametrize("name", HEADS)
def test_draft_heads(name, deep_target, tmp_path):
    head = heads.CASES[name].write(tmp_path, deep_target, **HEADS[name])
    assert_drafts_alike(head.target, (2, 4), **draft_setting(head))


def test_an_assistant_over_shared_kv(tmp_path):
    case = MODERN_CASES["gemma4 with shared layers"]
    target = case.write(tmp_path / "target")
    head = write_assistant(tmp_path / "head", case, target, **CLUSTERS)
    assert_drafts_alike(target, draft=str(head.path))


def test_a_self_taught_head(target, tmp_path):
    teacher = TrainedFor(name="", norm_digest="", content_digest="", **SHAPE)
    sizes = {"hidden_size": 64, "intermediate_size": 96, "draft_vocab_size": 201}
    config = SelfTaughtConfig(target=teacher, aux_layers=[1, -1], num_hidden_layers=1, **sizes)
    head = config.head(build_model(opened(target)).decoder)
    weights = {
        name: 0.1 * torch.randn((w.size,) if isinstance(w, Vector) else (w.outputs, w.inputs))
        for name, w in Inventory.of_head(head).weights().items()
    }
    weights[SHORTLIST], weights[RARITY] = torch.arange(201), torch.ones(SHAPE["vocab_size"])
    write_head(tmp_path, config, weights | {COPY_WEIGHTS: torch.zeros(PATTERNS * FEATURES)})
    assert_drafts_alike(target, draft=str(tmp_path))


def test_a_draft_model(target, draft):
    assert_drafts_alike(target, (2, 4), draft=str(draft))


def test_a_speculative_step_waits_twice_and_feeds_the_followers(target, draft, monkeypatch):
    def steps_on(ranks):
        with group_of(target, ranks, draft=str(draft), **DRAFTING) as service:
            engine, seen = engine_of(service.model), []
            params = replace(SAMPLED, max_tokens=40)
            requests = [EngineRequest(prompt, params) for prompt in PROMPTS]
            engine.add(engine.make_sequences(requests, [].append))
            engine.step()
            waits.clear()
            engine.observer = lambda step: seen.extend(each.verified for each in step.scheduled)
            fed.clear()
            engine.step()
            assert (seen, waits.count(threading.get_ident())) == ([3, 3], 2)
        return sorted(fed)

    def noting(self, rows, tokens):
        fed.append(tokens.tolist())
        replace_tokens(self, rows, tokens)

    waits, fed, replace_tokens = [], [], TorchBatchTables.replace_tokens
    monkeypatch.setattr(Device, "wait", lambda _: waits.append(threading.get_ident()))
    monkeypatch.setattr(TorchBatchTables, "replace_tokens", noting)
    alone = steps_on(1)
    assert len(alone) == 2
    assert steps_on(2) == sorted(alone * 2)


def test_samples_are_planned_once_the_pass_is_under_way(target, monkeypatch):
    def planning():
        planned_after.append(len(gathers))
        yield from ()

    gathers, planned_after, gather = [], [], Collectives.all_gather
    monkeypatch.setattr(Collectives, "all_gather", lambda *a: gathers.append(a) or gather(*a))
    with group_of(target, 2, speculation="off") as service:
        gathers.clear()
        service.model.runner.queue(StepInput([Segment([1], 0, [0], 1, sampling=planning())]))
        service.model.runner.wait()
    assert planned_after == [len(gathers)]


def test_a_plain_all_reduce_gives_other_bits(target, monkeypatch):
    """The usual way: split the attention's output matrix by its inputs, and add up the parts."""
    split_of, linear = ShardOps._split_of, GatheringOps.linear

    def whole_if_reduced(self, matrix):
        is_reduced = "attn_output" in matrix.name
        return Split.whole(matrix.outputs, self.ranks) if is_reduced else split_of(self, matrix)

    def reducing(self, x, matrix, residual=None):
        if "attn_output" not in matrix.name:
            return linear(self, x, matrix, residual)
        [own], inputs = x.split.ranges[self.rank], torch.zeros(len(x.data), matrix.inputs)
        inputs[:, own.start : own.stop] = x.data
        partial_sums = self.ops.linear(inputs, matrix)
        self.all_gather.__self__._group.allreduce([partial_sums]).wait()
        return Sharded(partial_sums + self.whole(residual))

    def logprobs(replies):
        return [each.logprob for _, _, logprobs, _ in replies for each in logprobs]

    monkeypatch.setattr(ShardOps, "_split_of", whole_if_reduced)
    monkeypatch.setattr(GatheringOps, "linear", reducing)
    alone, reduced = logprobs(replies_of(target, 1)), logprobs(replies_of(target, 2))
    np.testing.assert_allclose(reduced, alone, atol=1e-3)
    assert reduced != alone


def test_each_of_four_ranks_reads_and_holds_a_quarter(tmp_path, monkeypatch):
    path = write_folder(tmp_path, family="glm4_moe", **families.GLM | FOUR_KV_HEADS)
    read, uploaded, held, bytes_read = WeightFile.read, TorchBackend._uploaded, [], Counter()

    def counting(self, offset, count):
        bytes_read[threading.get_ident()] += count
        return read(self, offset, count)

    def measuring(self, *arguments):
        before, weights = bytes_read[threading.get_ident()], uploaded(self, *arguments)
        size = sum(part.numbers.nbytes for parts in weights.groups.values() for part in parts)
        held.append((size, bytes_read[threading.get_ident()] - before))
        return weights

    monkeypatch.setattr(WeightFile, "read", counting)
    monkeypatch.setattr(TorchBackend, "_uploaded", measuring)
    plans = []
    for ranks in (1, 4):
        with group_of(path, ranks, speculation="off") as service:
            plans.append(service.model.plan)
    shares = np.array(held[1:]) / held[0]
    assert shares.shape == (4, 2)
    assert ((shares >= 0.25) & (shares < 0.26)).all()
    assert [plan.weights.size for plan in plans] == [held[0][0], held[1][0]]
    assert plans[0].state_bytes.page == 4 * plans[1].state_bytes.page


@pytest.mark.parametrize("model", ["qwen3", "mixtral", "qwen3.5"])
def test_a_layer_takes_four_gathers(model, tmp_path):
    decoder = build_model(opened(write_case(model, tmp_path))).decoder
    gathers = Shard.of(decoder, "target", 0, 4).dry_run("target").gathers
    assert len(gathers) == 4 * len(decoder.config.layers) + 2  # with the embedding's and logits'


def test_mla_the_indexer_and_the_streams_add_no_gather_and_only_kda_splits_its_state(tmp_path):
    shape = {"hidden_size": 128, "index_n_heads": 4}  # so that the query's latent is of low rank
    decoder = build_model(opened(MODERN_CASES["glm5_next"].write(tmp_path, **shape))).decoder
    shard = Shard.of(decoder, "target", 0, 4)
    assert len(shard.dry_run("target").gathers) == 4 + 3 * 5 + 2  # Three have a shared expert.
    whole, own = (state_bytes(Inventory(each).state, torch.float32) for each in (decoder, shard))
    assert whole == (own.page, 4 * own.window_page, 4 * own.checkpoint)


def test_the_docs_give_the_projection_that_the_script_prints(capsys, monkeypatch):
    monkeypatch.setattr("sys.argv", ["parallel.py"])
    runpy.run_path(str(ROOT / "benchmarks/parallel.py"), run_name="__main__")
    rows = [re.split(r"  +", line)[1:] for line in capsys.readouterr().out.splitlines()[-3:]]
    page = (ROOT / "docs/parallel.md").read_text()
    assert [len(row) for row in rows if f"| {' | '.join(row)} |" in page] == [4, 4, 4]
