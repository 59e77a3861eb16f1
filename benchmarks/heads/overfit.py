"""Teaches two heads a model's replies by heart, and then has Outrider serve them those prompts.

    .venv/bin/python benchmarks/heads/overfit.py --out heads

This proves the wiring and not a speed-up: the heads know nothing but these replies. The exit status
is 1 if a reply changed, or if a head gains under 3 tokens a step or is 5% off the reference.
"""

import argparse
import random
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from pupils import DRAFTS, DFlash2Pupil, Eagle3Pupil, Text

from outrider import LLM, SamplingParams
from outrider.bench.layout import table

Pupil = DFlash2Pupil | Eagle3Pupil

TOPICS = (
    *("tides", "sourdough", "chess openings", "volcanoes", "compound interest", "beekeeping"),
    *("binary search", "the violin", "glaciers", "vaccines", "sailing upwind", "the moon"),
    *("tea", "recursion", "earthworms", "suspension bridges", "sleep", "map projections"),
    *("solar panels", "the printing press"),
)
LEAST_TOKENS_PER_STEP, TOLERANCE = 3, 0.05
# Training ends well short of perfection, where a small fault would no longer show.
ENOUGH_LOSS = 1.0
LEARNING_RATE, WARM_UP_STEPS = 1e-3, 20


def as_text(target: Any, prompt: list[int], reply: Sequence[int]) -> Text:
    tokens = torch.tensor([*prompt, *reply])
    states = target(tokens[None], output_hidden_states=True).hidden_states
    return Text(tokens, torch.arange(len(prompt), len(tokens) - 1), states)


@torch.no_grad()
def reference_tokens_per_step(pupil: Pupil, texts: Sequence[Text]) -> float:
    """As in Outrider's figure, a reply's first token is left out and the target's own count."""
    steps = 0
    for text in texts:
        first = anchor = int(text.anchors[0])
        drafts_after = pupil.drafter(text)
        while anchor <= text.anchors[-1]:
            right = drafts_after(anchor) == text.following()[anchor - first]
            anchor += 1 + int(right.cumprod(dim=0).sum())
            steps += 1
    return sum(len(text.anchors) for text in texts) / steps


def train(pupil: Pupil, texts: Sequence[Text], seconds: float) -> None:
    weights = [each for each in pupil.head.parameters() if each.requires_grad]
    optimizer = torch.optim.AdamW(weights, LEARNING_RATE, (0.9, 0.98), weight_decay=0, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 0.05, total_iters=WARM_UP_STEPS)
    started, shuffler = time.monotonic(), random.Random(0)
    while time.monotonic() - started < seconds:
        mean_loss = 0.0
        for text in shuffler.sample(texts, len(texts)):
            optimizer.zero_grad()
            (loss := pupil.loss(text)).backward()
            torch.nn.utils.clip_grad_norm_(weights, 1.0)
            optimizer.step()
            schedule.step()
            mean_loss += loss.item() / len(texts)
        print(f"{pupil.kind}: loss {mean_loss:.2f}", file=sys.stderr)
        if mean_loss < ENOUGH_LOSS:
            return


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--out", type=Path, required=True, help="the folder that the heads are saved in")
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="default: %(default)s")
    add("--replies", type=int, default=len(TOPICS), help="default, and at most: %(default)s")
    add("--max-tokens", type=int, default=48, help="default: %(default)s")
    add("--seconds", type=float, default=540, help="when to stop training (default: %(default)s)")
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    chats = [[{"role": "user", "content": f"Tell me about {topic}."}] for topic in TOPICS]
    prompts = tokenizer.apply_chat_template(
        chats[: arguments.replies], add_generation_prompt=True, return_dict=False
    )
    params = SamplingParams(max_tokens=arguments.max_tokens, temperature=0)
    with LLM(arguments.model, speculation="off") as llm:
        replies = [reply.token_ids for reply in llm.generate(prompts, params)]
    target = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    target.requires_grad_(False)
    texts = [as_text(target, *pair) for pair in zip(prompts, replies, strict=True)]

    lines, passed = [["Head", "Trained, s", "Reference", "Outrider", "Ratio", "Same replies"]], True
    for pupil in (DFlash2Pupil(target, texts), Eagle3Pupil(target, texts)):
        started = time.monotonic()
        train(pupil, texts, arguments.seconds)
        seconds, expected = time.monotonic() - started, reference_tokens_per_step(pupil, texts)
        pupil.save(folder := arguments.out / pupil.kind.lower())
        alone = {"speculation": "fixed", "max_draft_tokens": DRAFTS, "lookup": False}
        with LLM(arguments.model, draft=folder, **alone) as llm:
            served = llm.generate(prompts, params)
        steps = sum(reply.stats.speculation.steps for reply in served)
        rate = sum(len(reply.token_ids) - 1 for reply in served) / steps
        same = [reply.token_ids for reply in served] == replies
        passed &= same and rate >= LEAST_TOKENS_PER_STEP and abs(rate / expected - 1) <= TOLERANCE
        figures = (f"{each:.2f}" for each in (expected, rate, rate / expected))
        lines.append([pupil.kind, f"{seconds:.0f}", *figures, "yes" if same else "NO"])
    print("Tokens per step on memorised replies, which proves the wiring and not a speed-up:")
    print("\n".join(table(lines)))
    sys.exit(not passed)


if __name__ == "__main__":
    main()
