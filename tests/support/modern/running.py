"""Runs a text through a model whose state lies in more than the KV cache's pages."""

import numpy as np

from tests.support.checkpoints import END_TOKEN
from tests.support.running import random_tokens

TOKENS = random_tokens(70)
TOKENS[20] = TOKENS[45] = TOKENS[46] = END_TOKEN  # No hashed n-gram reaches across one.


def extended_in_chunks(worker, tokens, chunk=23):
    (state := worker.new_page_table()).reserve(len(tokens))
    parts = (tokens[start : start + chunk] for start in range(0, len(tokens), chunk))
    outputs = (worker.extend(state, part, len(part)).segments[0] for part in parts)
    return np.vstack([each.logits.to_host()[:, : worker.vocab_size].copy() for each in outputs])
