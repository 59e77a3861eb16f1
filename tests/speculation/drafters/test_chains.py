"""Draft passes that are queued with no wait between them draft what passes in turn do."""

import math
from dataclasses import replace

import pytest
import torch

from outrider import SamplingParams
from outrider.backends.torch.device import Device
from outrider.backends.torch.model_runner import TorchPass
from outrider.sequence.request import EngineRequest
from tests.support.checkpoints import write_folder
from tests.support.heads.cases import CASES, TARGET_LAYERS
from tests.support.heads.coaching import draft_setting
from tests.support.modern.cases import MODERN_CASES
from tests.support.running import FREE_ROWS, TORCH, FakeDrafter, engine_of, loaded, random_tokens

pytestmark = pytest.mark.torch_backend

SAMPLED = SamplingParams(temperature=0.8, seed=1, max_tokens=12, ignore_eos=True)
# The drafts of the first cross a page's end, and those of the last meet the end of the context.
PROMPTS = [random_tokens(length, seed=length) for length in (11, 3, 41)]
SETTINGS = {"speculation": "fixed", "max_draft_tokens": 5, "controls": FREE_ROWS, "lookup": False}


@pytest.fixture(autouse=True)
def _as_on_a_gpu(monkeypatch):
    """A pass spoils the logits of the one before, and a download arrives only with a wait."""
    run, wait, latest, downloads = TorchPass._run, Device.wait, {}, []

    def overwriting(network, shape):
        if network in latest:
            latest[network].logits.fill_(math.nan)
        latest[network] = run(network, shape)
        return latest[network]

    def download(_, tensor):
        downloads.append((torch.full(tensor.shape, -7, dtype=tensor.dtype), tensor.clone()))
        return downloads[-1][0]

    def arriving(device):
        wait(device)
        while downloads:
            torch.Tensor.copy_(*downloads.pop())

    monkeypatch.setattr(TorchPass, "_run", overwriting)
    monkeypatch.setattr(Device, "download", download)
    monkeypatch.setattr(Device, "wait", arriving)


@pytest.fixture(scope="module", params=["model", "hybrid model", "eagle3", "qwen3.5 mtp"])
def model(request, target, draft, tmp_path_factory):
    folder, drafting = tmp_path_factory.mktemp("own"), {"draft": str(draft)}
    if request.param == "hybrid model":
        target = MODERN_CASES["qwen3.5"].write(folder)
        drafting = {"draft": str(target)}
    elif request.param != "model":
        deep = write_folder(tmp_path_factory.mktemp("deep"), num_hidden_layers=TARGET_LAYERS)
        head = CASES[request.param].write(folder, deep)
        target, drafting = head.target, draft_setting(head)
    with loaded(target, max_model_len=48, **drafting, **TORCH, **SETTINGS) as model:
        yield model


def run(model, params, chains, others=(), **capacity):
    """Return each step's drafts, the replies, and the most passes that a query was given."""
    drafter, drafts, passes = model.draft.drafter, [], [0]
    propose = drafter.propose

    def noting(queries):
        passes.extend(query.passes for query in queries)
        return propose(queries)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(drafter, "propose", noting)
        if not chains:
            patch.setattr(drafter, "chains", lambda _: False)
        engine = engine_of(model, capacity, drafters=[*others, drafter])
        engine.observer = lambda step: drafts.append([each.drafts for each in step.scheduled])
        requests = [EngineRequest(prompt, params) for prompt in PROMPTS]
        engine.add(submission := engine.make_sequences(requests, [].append))
        while not engine.scheduler.idle:
            engine.step()
    assert not engine.stats().speculation.drafter_failures
    return drafts, [sequence.tokens for sequence in submission], max(passes)


def tokens_of(drafts):
    return [[[draft.token for draft in own] for own in step] for step in drafts]


@pytest.mark.parametrize("params", [SAMPLED, replace(SAMPLED, temperature=0)], ids=["hot", "cold"])
def test_a_chain_drafts_the_same_tokens_with_the_same_chances(model, params):
    *chained, passes = run(model, params, chains=True)
    assert (*chained, 1) == run(model, params, chains=False)
    assert passes == 5


@pytest.mark.parametrize("log_odds", [5.0, 0.5], ids=["carried on from", "checked"])
def test_so_it_does_after_the_tokens_of_another_drafter(model, log_odds):
    _, texts, _ = run(model, SAMPLED, chains=False)

    def guess(query):
        """Guess 0 to 2 tokens at first, of which some are wrong."""
        known = query.sequence.tokens
        following = next(text for text in texts if text[: len(known)] == known)[len(known) :]
        tokens = [token ^ (token % 4 == 0) for token in following[: len(known) % 3]]
        return [] if query.drafted else tokens

    others = [FakeDrafter(guess, log_odds=log_odds)]
    drafts, replies, passes = run(model, SAMPLED, True, others)
    assert tokens_of(drafts) == tokens_of(run(model, SAMPLED, False, others)[0])
    assert (replies, passes) == (texts, 5)


def test_a_chain_stops_where_the_pages_run_out(model):
    _, texts, _ = run(model, SAMPLED, chains=False)
    assert run(model, SAMPLED, chains=True, pages=4)[1:] == (texts, 5)


def test_penalties_wait_for_each_token(model):
    assert run(model, replace(SAMPLED, max_tokens=4, presence_penalty=1), chains=True)[2] == 1


def test_failed_samples_are_not_fed_to_the_next_pass(model, monkeypatch):
    _, texts, _ = run(model, SAMPLED, chains=True)
    network, fed = model.draft.runner, []

    def overflowing(shape):
        fed.extend(network._tables.rows(shape).tokens.tolist())
        results = TorchPass._run(network, shape)
        results.logits.fill_(math.nan)
        return results

    monkeypatch.setattr(network, "_run", overflowing)
    drafts, replies, _ = run(model, SAMPLED, chains=True)
    assert replies == texts
    assert min(fed) == 0
    assert {token for step in tokens_of(drafts) for own in step for token in own} == {0}
