import random
from itertools import pairwise

import pytest

from outrider import Chunk, EngineError, SamplingParams, TokenLogprob
from outrider.cluster.replay import Transcript
from outrider.engine.request import EngineOutput, EngineRequest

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
    rng, transcript, passed = (
        random.Random(seed),
        Transcript([EngineRequest([1], SamplingParams())]),
        [],
    )
    for last in (False, False, True):
        updates = list(run(sorted(rng.sample(range(1, 12), rng.randrange(1, 8)))))
        transcript.rewind()
        passed += transcript.news(updates if last else updates[: rng.randrange(len(updates))])
    assert "".join(update.chunk.text for update in passed) == "".join(TEXTS)
    assert [token for update in passed for token in update.chunk.token_ids] == TOKENS
    assert [entry.token_id for update in passed for entry in update.chunk.logprobs] == TOKENS
    assert [entry for update in passed for entry in update.prompt_logprobs] == ["prompt"]
    assert [draft for update in passed for draft in update.drafts] == TOKENS
    assert transcript.unfinished == 0


@pytest.mark.parametrize(
    "other",
    [{"tokens": [10, 11, 99, *TOKENS[3:]]}, {"tokens": TOKENS[:5]}, {"logprob": -1.0001}],
    ids=["another token", "an earlier end", "another logprob"],
)
def test_a_run_that_differs_from_what_was_sent_is_refused(other):
    transcript = Transcript([EngineRequest([1], SamplingParams())])
    transcript.news([next(run([5]))])
    transcript.rewind()
    with pytest.raises(EngineError, match="did not repeat"):
        transcript.news(list(run([2], **other)))


def test_a_choice_that_had_ended_is_not_sent_again():
    transcript = Transcript([EngineRequest([1], SamplingParams())] * 2)
    transcript.news(list(run([3])))
    transcript.rewind()
    assert (transcript.news(list(run([4]))), transcript.unfinished) == ([], 1)
