"""Adapters of rank 16 on SmolLM2-135M-Instruct. Run with -s to see the errors against peft."""

import pytest

from outrider import LLM, LoraAdapter, SamplingParams
from outrider.backends.step import Segment
from outrider.weights.locate import download, open_checkpoint
from tests.support.adapters import peft_logits, write_adapter
from tests.support.checkpoints import oracle_logits
from tests.support.running import FREE_ROWS, essence, loaded, relative_error

pytestmark = pytest.mark.real_model

TEXT = "A river begins as a spring in the hills, and gathers streams on its way to the sea. " * 3
GREEDY = SamplingParams(max_tokens=32, temperature=0, logprobs=5, ignore_eos=True)


@pytest.fixture(scope="module")
def folder():
    return download(open_checkpoint("HuggingFaceTB/SmolLM2-135M-Instruct", lambda *_: None)).path


@pytest.fixture(scope="module")
def adapters(folder, tmp_path_factory):
    settings = {"size": 0.05, "r": 16, "lora_alpha": 32}
    return [
        LoraAdapter(write_adapter(tmp_path_factory.mktemp(name), folder, seed, **settings), name)
        for seed, name in enumerate("abc")
    ]


@pytest.mark.parametrize(("quantization", "tolerance"), [("none", 1e-4), ("q8_0", 0.06)])
def test_logits_are_pefts(folder, adapters, quantization, tolerance):
    with loaded(
        folder, adapters=adapters[:1], quantization=quantization, speculation="off"
    ) as model:
        tokens = model.tokenizer.encode(TEXT, add_special_tokens=False)
        base, actual = (
            model.runner.all_logits([Segment(tokens, 0, range(8), len(tokens), adapters=mix)])
            for mix in ((), ((0, 1.0),))
        )
    expected = peft_logits(folder, {adapters[0].path: 1}, tokens)
    error, effect = relative_error(actual, expected), relative_error(base, expected)
    own = relative_error(base, oracle_logits(folder, tokens))
    print(f"{quantization}: error {error:.2g}, the base's own {own:.2g}, effect {effect:.2g}")
    assert error < tolerance < effect / 2


def test_three_adapters_and_the_base_in_one_batch(folder, adapters):
    alone = []
    for own in [*([LoraAdapter(each.path, scale=1)] for each in adapters), []]:
        with LLM(folder, adapters=own, quantization="q4_0", speculation="off") as llm:
            alone.append(essence(llm.generate(TEXT, GREEDY)))
    with LLM(folder, adapters=adapters, quantization="q4_0", controls=FREE_ROWS) as llm:
        together = llm.generate([TEXT] * 4, GREEDY, lora_request=[*"abc", None])
    assert list(map(essence, together)) == alone
    assert len({reply.cumulative_logprob for reply in together}) == 4
    assert any(reply.stats.accepted_tokens for reply in together)
