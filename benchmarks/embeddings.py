"""Texts a second of running servers and of sentence-transformers, and how well they agree.

    python benchmarks/embeddings.py --model sentence-transformers/all-MiniLM-L6-v2 \\
        --url http://127.0.0.1:8000 --url http://127.0.0.1:8080 --library-threads 2

The texts are paragraphs of the language reference that comes with Python, in their natural mix of
lengths, less those that a model would have to cut. The entrants take turns in each round, and every
round has other texts. Agreement is with the first entrant, which is the library if that takes part.
"""

import argparse
import json
import random
import statistics
import time
import urllib.request
from collections.abc import Callable
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import tokenizers

from outrider.bench.layout import table

# It takes a query, or None to embed, and texts. It returns a vector or a score for each text.
Entrant = Callable[[str | None, list[str]], Any]
Request = tuple[str | None, list[str]]

LEAST_WORDS, QUERY_WORDS, MOST_TOKENS, REQUEST_TEXTS = 12, 8, 224, 64


def over_http(url: str, name: str, query: str | None, texts: list[str]) -> Any:
    route = "rerank" if query else "embeddings"
    fields = {"query": query, "documents": texts} if query else {"input": texts}
    body = json.dumps(fields | {"model": name}).encode()
    request = urllib.request.Request(
        f"{url}/v1/{route}", body, {"content-type": "application/json"}
    )
    with urllib.request.urlopen(request) as response:
        reply = json.load(response)
    results = sorted(reply["results" if query else "data"], key=lambda each: each["index"])
    return [each["relevance_score" if query else "embedding"] for each in results]


def in_the_library(model: str, rerank: bool, threads: int, sizes: list[int]) -> dict[str, Entrant]:
    import sentence_transformers as library
    import torch

    torch.set_num_threads(threads)
    loaded = (library.CrossEncoder if rerank else library.SentenceTransformer)(model, device="cpu")

    def run(size: int, query: str | None, texts: list[str]) -> Any:
        if query:
            return loaded.predict([(query, text) for text in texts], batch_size=size)
        return loaded.encode(texts, batch_size=size)

    return {f"sentence-transformers, batches of {size}": partial(run, size) for size in sizes}


def paragraphs(tokenizer: tokenizers.Tokenizer) -> list[str]:
    every = {" ".join(each.split()) for topic in topics.values() for each in topic.split("\n\n")}
    prose = sorted(each for each in every if len(each.split()) >= LEAST_WORDS)
    random.Random(0).shuffle(prose)
    return [each for each in prose if len(tokenizer.encode(each)) <= MOST_TOKENS]


def workloads(texts: list[str], rerank: bool) -> dict[str, list[Request]]:
    batches = [texts[at : at + REQUEST_TEXTS] for at in range(0, len(texts), REQUEST_TEXTS)]
    queries = [" ".join(text.split()[:QUERY_WORDS]) for text in texts]
    if rerank:
        return {"documents": list(zip(queries[::REQUEST_TEXTS], batches, strict=True))}
    return {
        "passages": [(None, batch) for batch in batches],
        "single queries": [(None, [query]) for query in queries],
    }


def agreement(ours: list[Any], theirs: list[Any]) -> str:
    if np.ndim(ours[0]) == 1:
        same = np.concatenate(
            [np.argsort(a) == np.argsort(b) for a, b in zip(ours, theirs, strict=True)]
        )
        return f"{same.sum()} of {len(same)} ranks"
    a, b = np.vstack(ours), np.vstack(theirs)
    cosines = (a * b).sum(axis=1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)
    return f"cosine {cosines.min():.6f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", required=True, help="a folder or hub id, as the servers name it")
    parser.add_argument("--url", action="append", default=[], help="a server; may be repeated")
    parser.add_argument("--rerank", action="store_true", help="the model is a cross-encoder")
    parser.add_argument("--library-threads", type=int, help="also run sentence-transformers")
    parser.add_argument("--library-batches", type=int, nargs="+", default=[32, 8], metavar="SIZE")
    parser.add_argument("--texts", type=int, default=128, help="in each round")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()

    if (path := Path(options.model, "tokenizer.json")).is_file():
        tokenizer = tokenizers.Tokenizer.from_file(str(path))
    else:
        tokenizer = tokenizers.Tokenizer.from_pretrained(options.model)
    tokenizer.no_padding()
    tokenizer.no_truncation()
    texts, count = paragraphs(tokenizer), options.texts
    if len(texts) < count * options.rounds:
        parser.error(f"there are only {len(texts)} texts for all rounds")
    entrants: dict[str, Entrant] = {}
    if threads := options.library_threads:
        entrants |= in_the_library(options.model, options.rerank, threads, options.library_batches)
    entrants |= {url: partial(over_http, url.rstrip("/"), options.model) for url in options.url}
    for run in entrants.values():
        run("warm up" if options.rerank else None, texts[-8:])

    rates: dict[tuple[str, str], list[float]] = {}
    results: dict[tuple[str, str], list[Any]] = {}
    for first in range(0, count * options.rounds, count):
        for workload, requests in workloads(texts[first : first + count], options.rerank).items():
            for name, run in entrants.items():
                time.sleep(0.1)  # for the last entrant's threads to stop spinning
                started = time.perf_counter()
                results.setdefault((workload, name), []).extend(run(*each) for each in requests)
                rates.setdefault((workload, name), []).append(
                    count / (time.perf_counter() - started)
                )

    lengths = [len(each) for each in tokenizer.encode_batch(texts[: count * options.rounds])]
    print(f"Tokens a text: {min(lengths)} to {max(lengths)}, mean {statistics.mean(lengths):.0f}")
    rows = [["workload", "entrant", "texts/s", "range", "agreement"]]
    for (workload, name), own in rates.items():
        agrees = agreement(results[workload, name], results[workload, next(iter(entrants))])
        spread = f"{min(own):.0f}-{max(own):.0f}"
        rows.append([workload, name, f"{statistics.median(own):.0f}", spread, agrees])
    print(*table(rows), sep="\n")


if __name__ == "__main__":
    main()
