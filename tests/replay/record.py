"""Fills in traces from their prompts: `python -m tests.replay.record NAME MODEL [HEAD]`.

A trace is a greedy reply of SmolLM2-1.7B-Instruct, and what the 135M guesses before each of its
tokens. The prompts are model-written.

- `traces` is from the model at Q8_0. The drafters' priors were fitted on these.
- `held_out` is from the model at Q4_K_M. It also has a self-taught head's guesses, for each of the
  first few depths at which they could be made. Fit nothing on these.
"""

import contextlib
import json
import sys
from pathlib import Path

from outrider import SamplingParams
from outrider.api.config import Config
from outrider.backends.host_sampling import relative_weights
from outrider.loading.loader import load
from outrider.sequence.request import EngineRequest
from outrider.sequence.sequence import Sequence
from outrider.service.service import Service
from outrider.speculation.drafters.interface import DraftQuery

TRACES = Path(__file__).with_name("traces.jsonl")
HELD_OUT = TRACES.with_name("held_out.jsonl")
DRAFT = "HuggingFaceTB/SmolLM2-135M-Instruct"
GREEDY = SamplingParams(temperature=0, max_tokens=160)
HEAD_DEPTHS = 4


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


def head_guesses(model, trace):
    """For each depth, the guess at each token when the target has run up to that far before it."""
    text, first = trace["prompt_tokens"] + trace["reply_tokens"], len(trace["prompt_tokens"])
    sequence = Sequence(EngineRequest(text[:first], GREEDY), print, model.tokenizer, model.worker)
    table, found = sequence.page_table, [[[0, 0.0]] * (depth + 1) for depth in range(HEAD_DEPTHS)]
    table.reserve(len(text) + HEAD_DEPTHS)
    model.worker.extend(table, text[:-1])
    # Backwards, since the head overwrites the target's states from where it starts.
    for known in reversed(range(first + 1, len(text))):
        table.rewind(known - 1)
        sequence.tokens = text[:known]
        for depth in range(min(HEAD_DEPTHS, len(text) - known)):
            query = DraftQuery(sequence, text[known : known + depth], limit=1)
            [proposal] = model.draft.drafter.propose([query])
            found[depth].insert(depth + 1, [proposal.tokens[0], round(proposal.signals[0][1], 2)])
    table.release()
    return found


def record(service, kind, prompt, tokens, reply):
    text = [*tokens, *reply.token_ids]
    guesses = guesses_before(service.model.speculation.drafters[-1].worker, text, len(tokens))
    pieces = service.model.tokenizer.pieces
    return {
        "kind": kind,
        "prompt": prompt,
        "prompt_tokens": tokens,
        "reply_tokens": list(reply.token_ids),
        "reply_pieces": [pieces[token].decode("latin-1") for token in reply.token_ids],
        "guesses": [token for token, _ in guesses],
        "probabilities": [round(probability, 4) for _, probability in guesses],
    }


if __name__ == "__main__":
    name, target, *head = sys.argv[1:]
    path = TRACES.with_stem(name)
    entries = [json.loads(line) for line in path.read_text().splitlines()]
    with contextlib.closing(Service(load(Config(model=target, draft=DRAFT)))) as service:
        chats = ([{"role": "user", "content": entry["prompt"]}] for entry in entries)
        prompts = list(map(service.prompts.encode_chat, chats))
        traces = [
            record(service, entry["kind"], entry["prompt"], tokens, reply)
            for entry, tokens, reply in zip(
                entries, prompts, service.complete(prompts, GREEDY), strict=True
            )
        ]
    if head:
        with contextlib.closing(load(Config(model=target, draft=head[0]))) as model:
            traces = [trace | {"head_guesses": head_guesses(model, trace)} for trace in traces]
    path.write_text("".join(json.dumps(t, separators=(",", ":")) + "\n" for t in traces))
