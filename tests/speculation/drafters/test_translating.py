"""A draft model whose tokens or chat template are not the target's."""

import json
from dataclasses import replace

import numpy as np
import pytest
import safetensors.torch
import tokenizers
from hypothesis import example, given
from hypothesis import strategies as st

from outrider import SamplingParams
from outrider.frontend.chat.format import chat_format_of
from outrider.frontend.chat.turn_markers import turn_markers
from outrider.frontend.prompts import PromptEncoder
from outrider.speculation.drafters.interface import DraftQuery
from outrider.text import vocabulary_bridge
from outrider.text.tokenizer import Tokenizer
from outrider.text.vocabulary_bridge import TurnMarkers, VocabularyBridge
from tests.support.checkpoints import CORPUS, TEMPLATE, train_tokenizer, write_folder
from tests.support.running import bare_sequence, essence, random_tokens, serving

OTHER_CORPUS = "riders and herders wade overland together, whenever the waters allow"
OTHER_TEMPLATE = (
    "{% for m in messages %}[{{ m.role }}] {{ m.content }}<|endoftext|>{% endfor %}"
    "{% if add_generation_prompt %}[assistant] <think></think>{% endif %}"
)


def tokenizer_of(corpus, template=None):
    return Tokenizer(train_tokenizer(corpus), [2], {}, template)


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    folder = write_folder(tmp_path_factory.mktemp("other"), noise=0.01)
    train_tokenizer(OTHER_CORPUS).save(str(folder / "tokenizer.json"))
    return folder


@pytest.fixture(scope="module")
def service(target, other):
    with serving(target, draft=str(other), speculation="fixed", strict_drafters=True) as service:
        yield service


@pytest.mark.parametrize("roles", ["user", "system user", "system user assistant user"])
def test_the_draft_reads_a_chat_as_its_own_template_writes_it(roles):
    pair = tokenizer_of(CORPUS, TEMPLATE), tokenizer_of(OTHER_CORPUS, OTHER_TEMPLATE)
    messages = [{"role": role, "content": f"the {role} rides"} for role in roles.split()]
    theirs, ours = (
        PromptEncoder(each, chat_format_of(each), 300, 512).encode_chat(messages) for each in pair
    )
    bridge = VocabularyBridge(*pair, tuple(turn_markers(chat_format_of(each)) for each in pair))
    assert bridge.prompt(theirs) == ours
    assert pair[1].decode(bridge.prompt(pair[0].encode("the herd", False))) == "the herd"


def byte_pairs(*merges):
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    pieces = [*alphabet, *map("".join, merges)]
    backend = tokenizers.Tokenizer(
        tokenizers.models.BPE({piece: n for n, piece in enumerate(pieces)}, list(merges))
    )
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    return Tokenizer(backend, [], {}, None)


def test_a_word_that_the_target_has_begun_is_finished_from_the_drafts_longer_token():
    target = byte_pairs(("a", "b"), ("c", "d"), ("ab", "x"))
    draft = byte_pairs(("a", "b"), ("ab", "c"), ("abc", "d"), ("ab", "x"), ("c", "e"))
    bridge = VocabularyBridge(target, draft, (TurnMarkers(), TurnMarkers()))
    rows = np.full((2, len(draft.pieces)), -np.inf, np.float32)
    for row, chances in enumerate([{"ab": 0.2, "abcd": 0.3, "abx": 0.4, "z": 0.1}, {"ce": 1}]):
        rows[row, [draft.token_named(name) for name in chances]] = np.log([*chances.values()])
    found = bridge.next_tokens([draft.token_named("ab")], rows, target.token_named("ab"))
    # The text rules out "z", and the target would have written "abx" as one token.
    assert found == pytest.approx({target.token_named("cd"): 0.6, target.token_named("c"): 0.4})


@example(["\N{MYANMAR LETTER KA}" * 100])
@given(st.lists(st.text(max_size=9) | st.sampled_from(CORPUS.split()), min_size=1, max_size=12))
def test_the_draft_reads_the_very_text_however_it_arrives(service, parts):
    drafter, tokenizer = service.model.speculation.drafters[-1], service.model.tokenizer
    sequence, own = bare_sequence(tokenizer.encode("the", False)), drafter._bridge.draft
    for token in tokenizer.encode_verbatim(text := " ".join(parts)):
        sequence.tokens.append(token)
        drafter._translate(DraftQuery(sequence, [], 1))
    assert len(drafter._translate(DraftQuery(sequence, [], 1)).drafted) < 12
    query = drafter._translate(DraftQuery(sequence, tokenizer.encode(" herd", False), 1))
    assert (
        own.decode([*query.sequence.tokens, *query.drafted, *query.expected]) == f"the{text} herd"
    )


@pytest.mark.parametrize("settings", [{"temperature": 0}, {"top_p": 0.9, "presence_penalty": 1}])
def test_replies_are_those_of_plain_decoding_and_no_page_leaks(service, settings):
    params = SamplingParams(max_tokens=40, seed=3, logprobs=2, ignore_eos=True, **settings)
    prompts = [random_tokens(length, length) for length in (1, 30, 300, 470)]
    fast = service.complete(prompts, params)
    plain = service.complete(prompts, replace(params, speculation="off"))
    assert list(map(essence, fast)) == list(map(essence, plain))
    drafter = service.model.speculation.drafters[-1]
    assert all(reply.stats.speculation.by_drafter[drafter.name].drafted for reply in fast)
    assert drafter.worker.pages.usage == 0


def test_shared_tokens_get_the_targets_noise(target, own_copy, monkeypatch):
    """The draft is the target with its letters renumbered, so only equal noise makes it agree."""
    content = json.loads((own_copy / "tokenizer.json").read_text())
    vocabulary, order = content["model"]["vocab"], np.arange(320)
    order[3:259] = order[3:259][::-1]
    content["model"]["vocab"] = {piece: int(order[token]) for piece, token in vocabulary.items()}
    (own_copy / "tokenizer.json").write_text(json.dumps(content))
    weights = safetensors.torch.load_file(own_copy / "model.safetensors")
    for name in "model.embed_tokens.weight", "lm_head.weight":
        weights[name] = weights[name][order]
    safetensors.torch.save_file(weights, own_copy / "model.safetensors")
    monkeypatch.setattr(vocabulary_bridge, "_CANDIDATES", 300)  # A random model has no favourites.
    settings = {"speculation": "fixed", "max_draft_tokens": 1, "lookup": False}
    with serving(target, draft=str(own_copy), quantization="none", **settings) as service:
        # Digits never merge, so both models see the same tokens.
        digits = dict.fromkeys(map(service.model.tokenizer.token_named, "0123456789"), 30)
        params = SamplingParams(max_tokens=100, seed=0, logit_bias=digits)
        [reply] = service.complete([service.prompts.encode("12")], params)
    assert len(set(reply.text)) > 5
    assert reply.stats.speculation.tokens_per_step > 1.7
