"""Fills in a file of traces from the prompts that it holds: `python -m tests.replay.record NAME`.

A trace is a reply, and what SmolLM2-135M-Instruct guesses before each of its tokens. The prompts
are model-written.

- `traces` has SmolLM2-1.7B-Instruct's greedy replies. The drafters' priors were fitted on these.
- `held_out` has the small model's own sampled replies to other prompts. Fit nothing on these.
"""

import contextlib
import json
import sys
from pathlib import Path

from outrider import SamplingParams
from outrider.api.config import Config
from outrider.backends.host_sampling import relative_weights
from outrider.loading.loader import load
from outrider.service.service import Service

TRACES = Path(__file__).with_name("traces.jsonl")
HELD_OUT = TRACES.with_name("held_out.jsonl")
TARGET, DRAFT = "HuggingFaceTB/SmolLM2-1.7B-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"
RECIPES = {
    "traces": (TRACES, TARGET, SamplingParams(temperature=0, max_tokens=160)),
    "held_out": (HELD_OUT, DRAFT, SamplingParams(temperature=0.7, seed=0, max_tokens=128)),
}


def guesses_before(worker, tokens, first):
    """The model's likeliest token and its probability, before each token from `first` on."""
    state, guesses = worker.new_page_table(), []
    state.reserve(len(tokens))
    for start in range(0, len(tokens) - 1, worker.capacity.rows):
        part = tokens[:-1][start : start + worker.capacity.rows]
        [output] = worker.extend(state, part, len(part)).segments
        logits = output.logits.to_host()[:, : worker.vocab_size]
        guesses += [
            (int(row.argmax()), 1 / float(relative_weights(row, 1).sum())) for row in logits
        ]
    state.release()
    return guesses[first - 1 :]


def record(service, params, kind, prompt):
    tokens = service.prompts.encode_chat([{"role": "user", "content": prompt}])
    [reply] = service.complete([tokens], params)
    text = [*tokens, *reply.token_ids]
    guesses = guesses_before(service.model.speculation.drafters[-1].worker, text, len(tokens))
    pieces = service.model.tokenizer.pieces
    return {
        "kind": kind,
        "prompt": prompt,
        "prompt_tokens": tokens,
        "reply_tokens": reply.token_ids,
        "reply_pieces": [pieces[token].decode("latin-1") for token in reply.token_ids],
        "guesses": [token for token, _ in guesses],
        "probabilities": [round(probability, 4) for _, probability in guesses],
    }


if __name__ == "__main__":
    path, target, params = RECIPES[sys.argv[1]]
    entries = [json.loads(line) for line in path.read_text().splitlines()]
    with contextlib.closing(Service(load(Config(model=target, draft=DRAFT)))) as service:
        traces = [record(service, params, entry["kind"], entry["prompt"]) for entry in entries]
    path.write_text("".join(json.dumps(t, separators=(",", ":")) + "\n" for t in traces))
