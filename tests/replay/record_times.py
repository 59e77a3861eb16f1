"""Records pass times on a noisy machine: `python -m tests.replay.record_times TARGET DRAFT`.

Each round times both models at several sizes, in shuffled order. Meanwhile a neighbour on the same
cores rests, streams memory or computes, for seconds at a time. The stored times are those of
SmolLM2-1.7B-Instruct and the 135M, both at Q4_K_M, on two threads of a shared AMD EPYC (Zen 3).
"""

import json
import multiprocessing
import random
import sys
import time
from pathlib import Path

import numpy as np

from outrider.api.config import Config
from outrider.loading.loader import load

TIMES = Path(__file__).with_name("pass_times.jsonl")
ROWS = {"target": (1, 2, 3, 4, 6, 8, 16), "draft": (1, 2, 4, 16)}
SECONDS, CONTEXT = 150, 128


def be_a_neighbour():
    memory = np.ones(64 << 20, np.uint8)
    while True:
        pause, work = random.choice([(1, int), (1, int), (0, memory.copy), (0.02, memory.sum)])
        until = time.monotonic() + random.uniform(3, 15)
        while time.monotonic() < until:
            time.sleep(pause)
            work()


def rounds(workers):
    tables = {name: worker.new_page_table() for name, worker in workers.items()}
    for name, worker in workers.items():
        tables[name].reserve(CONTEXT)
        worker.extend(tables[name], worker.made_up_tokens(CONTEXT))
    passes, until = (
        [(name, rows) for name in ROWS for rows in ROWS[name]],
        time.monotonic() + SECONDS,
    )
    while time.monotonic() < until:
        taken = {}
        for name, rows in random.sample(passes, len(passes)):
            started = time.perf_counter()
            workers[name].rehearse(tables[name], workers[name].made_up_tokens(rows))
            taken[name, rows] = round(1000 * (time.perf_counter() - started), 1)
        yield {name: [taken[name, rows] for rows in ROWS[name]] for name in ROWS}


if __name__ == "__main__":
    neighbour = multiprocessing.get_context("spawn").Process(target=be_a_neighbour, daemon=True)
    model = load(Config(model=sys.argv[1], draft=sys.argv[2]))
    neighbour.start()
    recorded = list(rounds({"target": model.worker, "draft": model.draft.worker}))
    TIMES.write_text("".join(json.dumps(each, separators=(",", ":")) + "\n" for each in recorded))
    model.close()
