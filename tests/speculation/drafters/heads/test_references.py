"""Draft logits against the reference packages. A fault here lowers acceptance and nothing else."""

import json
import shutil
from dataclasses import replace
from functools import cache

import pytest

from outrider import SamplingParams
from tests.support.checkpoints import edit_json
from tests.support.heads import gguf_twins
from tests.support.heads.cases import CASES, CONVERTIBLE
from tests.support.heads.coaching import TOLERANCE, coaching, texts_of, worst_error
from tests.support.running import INSTRUCTION_SETS, TORCH, random_tokens, serving

PARAMS = SamplingParams(max_tokens=32, temperature=0, ignore_eos=True)
# The second crosses a page and a chunk of attention while it drafts.
PROMPTS = [random_tokens(2), random_tokens(55, seed=1)]


@cache
def plain_texts(target, **settings):
    with serving(target, speculation="off", **settings) as service:
        return texts_of(PROMPTS, service.complete(PROMPTS, PARAMS))


def logits_seen(head, **settings):
    settings |= {"quantization": "none"}
    with coaching(head, plain_texts(head.target, **settings), **settings) as service:
        for reply in service.complete(PROMPTS, PARAMS):
            assert 0 < reply.stats.accepted_tokens < reply.stats.drafted_tokens
        seen = service.coach.seen
    assert len({tokens for tokens, _ in seen}) >= 8
    assert max(len(guesses) for _, guesses in seen) >= min(head.most_drafts, 12) - 1
    return seen


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize(
    "backend_settings", [{}, pytest.param(TORCH, marks=pytest.mark.torch_backend)]
)
def test_draft_logits_match_over_steps_with_partial_acceptance(head_named, name, backend_settings):
    head = head_named(name)
    seen = logits_seen(head, max_step_rows=40, threads=2, **backend_settings)
    assert worst_error(head, seen) < TOLERANCE


@pytest.mark.parametrize("name", ["dspark", "speculators dspark, reduced, with a shortlist"])
def test_each_draft_is_biased_by_the_draft_before(head_named, name):
    """The head is not coached here, so it has to feed its own choices back."""
    head, blocks = head_named(name), []
    with coaching(head, [], quantization="none") as service:

        def uncoached(queries):
            [query], [proposal] = queries, service.coach.head.propose(queries)
            blocks.append((list(query.sequence.tokens), list(proposal.tokens)))
            return [proposal]

        service.coach.propose = uncoached
        service.complete(PROMPTS[1:], replace(PARAMS, max_tokens=12))
    assert len(blocks[0][1]) == head.most_drafts
    for tokens, drafts in blocks:
        assert head.logits(tokens, drafts).argmax(axis=1).tolist() == drafts


@pytest.mark.parametrize("isa", INSTRUCTION_SETS[1:])
@pytest.mark.parametrize("name", ["speculators dflash2 with a two-way window", "eagle3"])
def test_on_the_slower_instruction_sets(head_named, name, isa):
    head = head_named(name)
    assert worst_error(head, logits_seen(head, instruction_set=isa)) < TOLERANCE


@pytest.mark.parametrize("name", CONVERTIBLE)
def test_from_gguf(head_named, name, tmp_path):
    head = head_named(name)
    path = gguf_twins.write_twin(tmp_path / "head.gguf", head)
    twin = replace(head, path=path, target=path if head.path == head.target else head.target)
    assert worst_error(head, logits_seen(twin)) < TOLERANCE


@pytest.mark.parametrize("name", ["mtp", "qwen3.5 moe mtp", "glm5_next mtp"])
def test_an_mtp_layer_in_a_file_of_its_own(head_named, name, tmp_path):
    head = head_named(name)
    alone = replace(head, path=gguf_twins.write_mtp_alone(tmp_path / "mtp.gguf", head))
    assert worst_error(head, logits_seen(alone)) < TOLERANCE


@pytest.mark.parametrize("name", ["dflash", "dflash2", "speculators eagle3, norm before fc"])
def test_the_comparison_notices_one_wrong_auxiliary_layer(head_named, name, tmp_path):
    head = head_named(name)
    path = shutil.copytree(head.path, tmp_path / "head")
    config = json.loads((path / "config.json").read_text())
    aux_layers = (
        config.get("eagle_aux_hidden_state_layer_ids")
        or config["dflash_config"]["target_layer_ids"]
    )
    aux_layers[1] += 1
    edit_json(path / "config.json", **config)
    assert worst_error(head, logits_seen(replace(head, path=path))) > 100 * TOLERANCE


@pytest.mark.parametrize(
    "name", ["dflash2", "speculators dflash2, from the anchor", "eagle3", "mtp"]
)
def test_it_carries_on_from_other_drafters_guesses_as_they_change(head_named, name):
    """The reply is one token over and over, so only its position tells a step from the last."""
    head, prompt = head_named(name), random_tokens(14)
    params = replace(PARAMS, max_tokens=22, logit_bias={7: 100})
    others = [(11, 12), (11, 13, 14), (15,)]
    with coaching(head, [[*prompt, *[7] * 22]], quantization="none") as service:
        coach, propose = service.coach, service.coach.propose

        def after_the_others(queries):
            starting = [query for query in queries if not query.drafted]
            for guesses in others:
                limit = head.most_drafts - len(guesses)
                detours = [replace(query, drafted=guesses, limit=limit) for query in starting]
                is_a_block = (
                    coach.typical_tokens > 1
                )  # which declines to run twice in a step, but can
                propose([query for query in detours if is_a_block or coach.estimated_rows(query)])
            return propose(queries)

        coach.propose = after_the_others
        service.complete([prompt], params)
    seen = {key: logits for key, logits in coach.seen.items() if key[1] in others}
    assert len({tokens for tokens, _ in seen}) >= 2
    assert {guesses for _, guesses in seen} == set(others)
    assert max(worst_error(head, {key: logits}) for key, logits in seen.items()) < TOLERANCE
