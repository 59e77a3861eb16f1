import random
from itertools import pairwise

import pytest

from outrider import Chunk, EngineError, SamplingParams, TokenLogprob
from outrider.cluster.replay import ReplayFilter
from outrider.sequence.request import EngineOutput, EngineRequest, PrefillProgress

TOKENS = list(range(10, 22))
# As with half characters and held stop strings, some tokens bring no text and some bring much.
TEXTS = ["a", "", "", "béc", "d", "", "ef", "g", "", "", "h", "ij"]


def run(cuts, tokens=TOKENS, logprob=-1.0):
    for start, end in pairwise([0, *cuts, len(tokens)]):
        ids = tuple(tokens[start:end])
        logprobs = tuple(TokenLogprob(token_id=t, token_bytes=b"", logprob=logprob) for t in ids)
        chunk = Chunk(text="".join(TEXTS[start:end]), token_ids=ids, logprobs=logprobs)
        ending = "end" if end == len(tokens) else None
        yield EngineOutput(0, chunk, () if start else ["prompt"], ending, drafts=ids)


@pytest.mark.parametrize("seed", range(30))
def test_runs_that_are_cut_anywhere_join_into_one(seed):
    rng, replay, passed = (
        random.Random(seed),
        ReplayFilter([EngineRequest([1], SamplingParams())]),
        [],
    )
    for last in (False, False, True):
        outputs = list(run(sorted(rng.sample(range(1, 12), rng.randrange(1, 8)))))
        replay.rewind()
        passed += replay.unsent(outputs if last else outputs[: rng.randrange(len(outputs))])
    assert "".join(output.chunk.text for output in passed) == "".join(TEXTS)
    assert [token for output in passed for token in output.chunk.token_ids] == TOKENS
    assert [entry.token_id for output in passed for entry in output.chunk.logprobs] == TOKENS
    assert [entry for output in passed for entry in output.prompt_logprobs] == ["prompt"]
    assert [draft for output in passed for draft in output.drafts] == TOKENS
    assert replay.unfinished == 0


@pytest.mark.parametrize(
    "other",
    [{"tokens": [10, 11, 99, *TOKENS[3:]]}, {"tokens": TOKENS[:5]}, {"logprob": -1.0001}],
    ids=["another token", "an earlier end", "another logprob"],
)
def test_a_run_that_differs_from_what_was_sent_is_refused(other):
    replay = ReplayFilter([EngineRequest([1], SamplingParams())])
    replay.unsent([next(run([5]))])
    replay.rewind()
    with pytest.raises(EngineError, match="did not repeat"):
        replay.unsent(list(run([2], **other)))


def test_a_choice_that_had_ended_is_not_sent_again():
    replay = ReplayFilter([EngineRequest([1], SamplingParams())] * 2)
    replay.unsent(list(run([3])))
    replay.rewind()
    assert (replay.unsent(list(run([4]))), replay.unfinished) == ([], 1)


def test_prefill_progress_is_not_repeated_once_the_reply_has_begun():
    replay = ReplayFilter([EngineRequest([1], SamplingParams())])
    nothing = Chunk(text="", token_ids=(), logprobs=())
    progress = EngineOutput(0, nothing, progress=PrefillProgress(9, 0, 4, 0.1))
    first = next(run([5]))
    assert replay.unsent([progress, first]) == [progress, first]
    replay.rewind()
    assert replay.unsent([progress]) == []
