"""Adapters share a batch and speculation, and no bit of a reply depends on either."""

from dataclasses import replace
from unittest import mock

import pytest

from outrider import LLM, LoraAdapter, LoRARequest, ModelError, RequestError, SamplingParams
from outrider.backends.step import Segment
from outrider.service.batch import complete
from tests.support.adapters import peft_logits, write_adapter
from tests.support.checkpoints import write_folder
from tests.support.running import (
    FREE_ROWS,
    INSTRUCTION_SETS,
    TORCH,
    HedgingDrafter,
    ScriptedDrafter,
    essence,
    loaded,
    random_tokens,
    relative_error,
    service_of,
    serving,
)

PARAMS = SamplingParams(max_tokens=16, logprobs=3, ignore_eos=True, seed=11, temperature=0.8)
# Three adapters, the base between them, and a mixture.
MIXES = [((0, 1.0),), (), ((1, 1.0),), ((2, 1.0),), ((0, 0.5), (2, -1.5))]
PROMPTS = [random_tokens(length, seed=length) for length in (1, 5, 9, 40, 14)]
SETUPS = [{"quantization": kind} for kind in ("q8_0", "none")]
SETUPS += [{"instruction_set": isa} for isa in INSTRUCTION_SETS[1:] if isa != "portable"]


@pytest.fixture(scope="module")
def folders(target, tmp_path_factory):
    configs = [
        {},
        {"r": 16, "target_modules": ["v_proj", "lm_head"]},
        {"r": 37, "use_rslora": True},
    ]
    return [
        write_adapter(tmp_path_factory.mktemp("adapter"), target, seed, **config)
        for seed, config in enumerate(configs)
    ]


@pytest.fixture(scope="module")
def adapters(folders):
    return [LoraAdapter(folder, f"tuned-{n}") for n, folder in enumerate(folders)]


@pytest.fixture(
    scope="module", params=[*SETUPS, pytest.param(TORCH, marks=pytest.mark.torch_backend)], ids=str
)
def settings(request):
    return request.param


def replies(service, cases):
    requests = [service.request([prompt], PARAMS, adapters=mix) for prompt, mix in cases]
    return complete(service, service.loop, requests)


def alone(target, adapters, **settings):
    """Each case on one thread without speculation, in a model that has only its own adapters."""
    found = []
    for prompt, mix in zip(PROMPTS, MIXES, strict=True):
        own = [replace(adapters[id_], scale=scale) for id_, scale in mix]
        with serving(target, speculation="off", threads=1, adapters=own, **settings) as service:
            found += service.complete([prompt], PARAMS)
    return found


@pytest.fixture(scope="module")
def plain(target, adapters, settings):
    return alone(target, adapters, **settings)


@pytest.fixture(scope="module")
def model(target, draft, adapters, settings):
    more = {"draft": str(draft), "threads": 2, "controls": FREE_ROWS, "adapters": adapters}
    with loaded(target, **more, **settings) as model:
        yield model


def drafted_in_a_batch(model, plain, **speculation):
    """Check one batch of all the cases, and return how many tokens were drafted and accepted."""
    with service_of(model, **{"fixed": True, "max_draft_tokens": 4} | speculation) as service:
        worker = service.model.worker
        with mock.patch.object(worker, "forward", wraps=worker.forward) as forward:
            together = replies(service, zip(PROMPTS, MIXES, strict=True))
        assert not service.stats().speculation.drafter_failures
    batches = [call.args[0].values() for call in forward.call_args_list]
    assert set(MIXES) in [{segment.adapters for segment in batch} for batch in batches]
    assert list(map(essence, together)) == list(map(essence, plain))
    stats = [reply.stats for reply in together]
    return sum(s.drafted_tokens for s in stats), sum(s.accepted_tokens for s in stats)


@pytest.mark.parametrize("mix", [*filter(None, MIXES)], ids=str)
def test_logits_are_pefts(model, target, folders, settings, mix):
    tokens = random_tokens(20)
    expected = peft_logits(target, {folders[id_]: scale for id_, scale in mix}, tokens)
    actual = model.runner.all_logits([Segment(tokens, 0, range(2), 20, adapters=mix)])
    base = model.runner.all_logits([Segment(tokens, 0, range(2), 20)])
    tolerance = 1e-4 if settings.get("quantization") == "none" else 0.05
    assert relative_error(actual, expected) < tolerance < relative_error(base, expected) / 2


def test_a_batch_without_drafts(model, plain):
    assert drafted_in_a_batch(model, plain, drafters=[]) == (0, 0)


@pytest.mark.parametrize("first_wrong", [0, 2, 9])
def test_scripted_drafts(model, plain, first_wrong):
    drafter = ScriptedDrafter(PROMPTS, plain, lambda position: position == first_wrong)
    drafted, accepted = drafted_in_a_batch(model, plain, drafters=[drafter])
    assert drafted
    assert (accepted > 0, accepted == drafted) == (first_wrong > 0, first_wrong > 3)


def test_leaves(model, plain):
    drafter = HedgingDrafter(PROMPTS, plain, lambda position: position == 0)
    assert drafted_in_a_batch(model, plain, drafters=[drafter], **HedgingDrafter.PLANNED)[1]


def test_a_draft_model_without_the_adapters(model, plain):
    drafted, accepted = drafted_in_a_batch(model, plain)
    assert drafted > accepted > 0


def test_the_prefix_cache_is_keyed_by_adapters_and_scales(model):
    prompt, mixes = random_tokens(40), [*MIXES, ((0, 0.5),)]
    with service_of(model, drafters=[]) as service:
        cold, warm = ([replies(service, [(prompt, mix)])[0] for mix in mixes] for _ in range(2))
        [respelled] = replies(service, [(prompt, ((2, -1.5), (1, 0), (0, 0.5)))])
    assert {reply.stats.cached_tokens for reply in cold} == {0}
    assert {reply.stats.cached_tokens for reply in [*warm, respelled]} == {39}
    assert list(map(essence, warm)) == list(map(essence, cold))
    assert len({reply.logprobs[0].logprob for reply in cold}) == len(mixes)


def test_an_adapter_at_scale_zero_is_not_run(model):
    with service_of(model) as service:
        [prepared], _ = service.prepare(service.request(["the"], PARAMS, adapters=((0, 0.0),)))
    assert (prepared.options.adapters, prepared.params.cache_salt) == ((), None)


def test_widths_that_end_inside_a_block_and_numbers_too_small_for_halves(tmp_path):
    base = write_folder(tmp_path / "base", hidden_size=72, intermediate_size=100, head_dim=10)
    folder, tokens = (
        write_adapter(tmp_path / "a", base, size=1e-8, lora_alpha=4e7),
        random_tokens(7),
    )
    with loaded(base, adapters=[LoraAdapter(folder)], speculation="off") as model:
        actual = model.runner.all_logits([Segment(tokens, 0, [0], 7, adapters=((0, 1.0),))])
    assert relative_error(actual, peft_logits(base, {folder: 1}, tokens)) < 0.05


def test_the_python_api_loads_adapters_on_request(target, folders, adapters):
    plain, prompts = alone(target, adapters)[:4], PROMPTS[:4]
    first, second, third = (LoRARequest("any", n, path) for n, path in enumerate(folders))
    with LLM(target, enable_lora=True, adapters=adapters[2:]) as llm:
        under_way = llm.stream(prompts[3], PARAMS, lora_request="tuned-2")
        tokens = list(next(under_way).token_ids)
        done = llm.generate(prompts, PARAMS, lora_request=[first, None, second, third])
        tokens += (token for chunk in under_way for token in chunk.token_ids)
        assert list(map(essence, done)) == list(map(essence, plain))
        assert tokens == list(plain[3].token_ids)
        messages = [{"role": "user", "content": "the river"}]
        tuned, base = llm.chat([messages] * 2, PARAMS, lora_request=[first, None])
        assert tuned.token_ids != base.token_ids
        assert len(llm._service.adapters.all) == 3
        with pytest.raises(ModelError, match="not found"):
            llm.generate("a", lora_request=LoRARequest("gone", 9, "/no/such/adapter"))
        with pytest.raises(RequestError, match=r"no adapter is called 'x' \(tuned-2\)"):
            llm.generate("a", lora_request="x")
        with pytest.raises(RequestError, match="lora_request has 1 entries, for 2 prompts"):
            llm.generate(["a", "b"], lora_request=[first])
    with LLM(target) as llm, pytest.raises(RequestError, match="enable_lora=True"):
        llm.generate("a", lora_request=first)
