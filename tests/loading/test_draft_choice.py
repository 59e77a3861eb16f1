"""Which draft a model gets when none is named, and when that may be downloaded."""

import uuid

import pytest

from outrider import LLM, ConfigError, ModelError, SamplingParams
from outrider.api.config import Config
from outrider.loading import draft_choice, plan
from outrider.loading.plan import footprint_of, plan_load
from tests.support.fake_hub import REPOSITORY
from tests.support.running import essence

PROMPT = "the rider rides ahead of the herd and the rider rides"
GREEDY = SamplingParams(max_tokens=30, temperature=0, ignore_eos=True)


@pytest.fixture
def make_known(monkeypatch):
    def make(sibling=None, heads=(), general=None):
        monkeypatch.setattr(draft_choice, "known_draft_for", lambda *_: sibling and str(sibling))
        monkeypatch.setattr(draft_choice, "published_heads_for", lambda *_: list(map(str, heads)))
        if general:
            monkeypatch.setattr(draft_choice, "GENERAL_DRAFT", str(general))
            monkeypatch.setattr(draft_choice, "_LEAST_WEIGHTS_FOR_GENERAL", 1000)

    return make


def planned(model, **settings):
    return plan_load(Config(model=str(model), **settings))


def test_a_model_from_the_hub_gets_its_draft_unasked(hub, target, draft, make_known):
    hub.publish(target)
    make_known(draft)
    with LLM(REPOSITORY, speculation="fixed", lookup=False) as llm:
        assert llm.generate(PROMPT, GREEDY).stats.speculation.by_drafter[str(draft)].accepted
    assert planned(REPOSITORY, draft="none").draft is None
    assert planned(REPOSITORY, speculation="off").draft is None


def test_a_local_model_uses_what_is_on_disk_and_never_downloads(
    hub, target, draft, make_known, capsys
):
    hub.publish(draft)
    make_known(REPOSITORY)
    choice = planned(target).downloaded()
    assert (choice.draft, hub.requests) == (None, 0)
    assert f"run: outrider train {target}" in choice.draft_note
    assert f"--draft auto would download {REPOSITORY}" in choice.draft_note

    assert planned(target, draft="auto").downloaded().draft.name == REPOSITORY
    assert f"Downloading {REPOSITORY} (" in capsys.readouterr().err
    requests = hub.requests
    assert planned(target).downloaded().draft.name == REPOSITORY
    assert hub.requests == requests


def test_each_draft_that_fails_costs_one_line_and_the_next_is_tried(
    hub, target, draft, own_copy, make_known, caplog
):
    hub.publish(draft)
    hub.token = "another token"
    (own_copy / "model.safetensors").write_bytes(b"")
    make_known(own_copy, heads=["owner/missing", REPOSITORY], general=draft)
    assert planned(target, draft="auto").draft.name == str(draft)
    causes = ["not a file, a folder or a repository", "is gated", "not a safetensors file"]
    lines = [line for line in caplog.messages if line.startswith("Continuing without")]
    assert [cause in line for cause, line in zip(causes, lines, strict=True)] == [True] * 3


def test_a_draft_that_the_hub_lacks_is_not_sought_at_every_start(hub, target, make_known):
    hub.publish(target)
    make_known(f"owner/{uuid.uuid4().hex}")
    assert planned(REPOSITORY).downloaded().draft is None
    requests = hub.requests
    assert "--draft auto would download" in planned(REPOSITORY).downloaded().draft_note
    assert hub.requests == requests
    planned(REPOSITORY, draft="auto")
    assert hub.requests > requests


def test_a_start_that_fails_for_the_targets_sake_blames_no_draft(
    hub, target, draft, make_known, caplog
):
    hub.publish(draft)
    make_known(REPOSITORY)
    with pytest.raises(ConfigError):
        planned(target, draft="auto", max_model_len=10**6)
    assert "Continuing without" not in caplog.text


def test_a_draft_that_was_too_large_once_is_sought_again():
    for error in (ConfigError("too little memory"), ModelError("it is gated")):
        draft_choice.give_up_on(name := f"owner/{uuid.uuid4().hex}", error)
        assert draft_choice._failed_lately(name) == isinstance(error, ModelError)


def test_a_download_that_breaks_off_yields_to_the_next_draft(hub, target, draft, make_known):
    hub.publish(draft)
    make_known(draft, heads=[REPOSITORY])
    choice = planned(target, draft="auto")
    assert choice.draft.name == REPOSITORY
    hub.token = "another token"
    assert choice.downloaded().draft.name == str(draft)


def test_a_small_model_gets_no_general_draft(target):
    choice = planned(target, draft="auto")
    assert (choice.draft, "outrider train" in choice.draft_note) == (None, True)


def test_a_draft_that_nobody_asked_for_does_not_shorten_the_context(
    target, draft, make_known, monkeypatch, caplog
):
    make_known(draft)
    both = planned(target)
    needed = footprint_of(Config(model=""), both.target, both.draft).needed_bytes(400)
    monkeypatch.setattr(plan, "available_memory", lambda: int(needed))
    assert (planned(target).draft, planned(target).memory.context) == (None, 512)
    assert "a context of only" in caplog.text
    assert planned(target, draft="auto").memory.context < 512


def test_the_reply_is_the_same_when_the_draft_fails(target, own_copy, make_known):
    (own_copy / "model.safetensors").write_bytes(b"")
    make_known(own_copy)
    with LLM(target, speculation="fixed") as fast, LLM(target, speculation="off") as plain:
        assert essence(fast.generate(PROMPT, GREEDY)) == essence(plain.generate(PROMPT, GREEDY))
