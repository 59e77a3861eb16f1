"""Measures how far each engine's quantized model is from transformers in float32.

    python -m race.quality TYPE --peers FOLDER --models FOLDER --text FILE

Every engine reads the same chunks of text, and the second half of each is scored. llama.cpp writes
no logit that is more than 16 below the top one, so that floor is applied to all.
"""

import argparse
import json
import subprocess
import tempfile
import urllib.request
from contextlib import closing
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from race import results
from race.peers import ENTRANTS, absolute, command_of, parser_of, peer_server
from scipy.special import log_softmax
from transformers import AutoModelForCausalLM

from outrider.api.config import PAGE_TOKENS, Config
from outrider.backends.step import Segment
from outrider.loading.loader import load

Array = NDArray[np.generic]
_REFERENCE = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
_CHUNKS, _TOKENS, _DEPTH = 4, 256, 16
_SCORED = slice(_TOKENS // 2, _TOKENS - 1)


def floored(logits: Array) -> Array:
    """Turn a chunk's logits into log-probabilities, as `llama-perplexity` stores them."""
    logprobs = log_softmax(logits[_SCORED], axis=1)
    return np.maximum(logprobs, logprobs.max(axis=1, keepdims=True) - _DEPTH)


def of_llama_cpp(peer: str, given: argparse.Namespace) -> tuple[Array, Array]:
    """Return the tokens of each chunk, and the log-probabilities."""
    server, _, model, *_ = command_of(peer, "plain", given)
    with tempfile.TemporaryDirectory() as home:
        command = [Path(server).with_name("llama-perplexity"), "-m", model, "-f", given.text]
        command += ["-t", results.THREADS, "-c", _TOKENS, "--chunks", _CHUNKS]
        command += ["--kl-divergence-base", "logits", *["-rtr"] * peer.startswith("ik")]
        words = list(map(str, command))
        subprocess.run(words, env={"HOME": home}, cwd=home, capture_output=True, check=True)
        numbers = np.fromfile(Path(home, "logits"), np.int32, offset=len("_logits_"))
    (_, vocab_size, _), tokens, rows = np.split(numbers, [3, 3 + _CHUNKS * _TOKENS])
    rows = rows.view(np.uint16).reshape(-1, 4 + vocab_size)
    scale, least = rows[:, :4].copy().view(np.float32).T[:, :, None]
    return tokens.reshape(_CHUNKS, _TOKENS), least + scale * rows[:, 4:]


def of_library(peer: str, chunks: Array, given: argparse.Namespace) -> Array:
    opener, parts = urllib.request.build_opener(urllib.request.ProxyHandler({})), []
    with peer_server(peer, "plain", given) as url:
        for chunk in chunks.tolist():
            with opener.open(f"{url}/logits", json.dumps(chunk).encode()) as response:
                parts.append(
                    floored(np.frombuffer(response.read(), np.float32).reshape(_TOKENS, -1))
                )
    return np.vstack(parts)


def of_outrider(chunks: Array, given: argparse.Namespace) -> Array:
    config = Config(model=str(given.models / f"1.7B-{given.type}.gguf"), backend="cpu")
    segments = (
        Segment(each, 0, range(_TOKENS // PAGE_TOKENS), _TOKENS) for each in chunks.tolist()
    )
    with closing(load(config)) as model:
        return np.vstack([floored(model.runner.all_logits([each])) for each in segments])


@torch.no_grad()
def of_transformers(chunks: Array) -> Array:
    model = AutoModelForCausalLM.from_pretrained(_REFERENCE, dtype=torch.float32)
    return np.vstack([floored(model(torch.tensor([c])).logits[0].numpy()) for c in chunks.tolist()])


def main() -> None:
    parser = parser_of(__doc__)
    parser.add_argument("--text", type=absolute, required=True)
    given = parser.parse_args()
    chunks, first = of_llama_cpp("llama.cpp", given)
    same_chunks, second = of_llama_cpp("ik_llama.cpp", given)
    assert np.array_equal(chunks, same_chunks)
    found = {"Outrider": of_outrider(chunks, given), "llama.cpp": first, "ik_llama.cpp": second}
    found |= {peer: of_library(peer, chunks, given) for peer in ENTRANTS if peer not in found}
    true = of_transformers(chunks)
    weights = np.exp(true) * (true > true.min(axis=1, keepdims=True))  # The floor is no real mass.
    figures = {
        engine: {
            "divergence": float((weights * (true - own)).sum(axis=1).mean()),
            "same top token": float((true.argmax(axis=1) == own.argmax(axis=1)).mean()),
        }
        for engine, own in found.items()
    }
    results.save("quality", given.type, figures)


if __name__ == "__main__":
    main()
