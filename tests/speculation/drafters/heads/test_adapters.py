"""A head drafts from an adapted target's hidden states, and changes no reply."""

import pytest

from outrider import LoraAdapter, SamplingParams
from tests.support.adapters import write_adapter
from tests.support.heads.coaching import coaching, texts_of
from tests.support.running import TORCH, essence, random_tokens, serving

PARAMS = SamplingParams(max_tokens=20, temperature=0, logprobs=2, ignore_eos=True)
PROMPTS = [random_tokens(3), random_tokens(20, seed=1)]


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("eagle3", {}),
        ("dflash", {}),
        ("qwen3.5 mtp", {}),
        pytest.param("eagle3", TORCH, marks=pytest.mark.torch_backend),
    ],
)
def test_replies_equal_plain_decoding(head_named, tmp_path, name, settings):
    head = head_named(name)
    settings = settings | {"adapters": [LoraAdapter(write_adapter(tmp_path, head.target), scale=1)]}
    with serving(head.target, speculation="off", **settings) as service:
        plain = service.complete(PROMPTS, PARAMS)
    with coaching(head, texts_of(PROMPTS, plain), **settings) as service:
        fast = service.complete(PROMPTS, PARAMS)
    assert list(map(essence, fast)) == list(map(essence, plain))
    assert all(reply.stats.accepted_tokens for reply in fast)
