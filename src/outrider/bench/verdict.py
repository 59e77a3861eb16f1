"""The answer to "what will I gain here?", in a few sentences."""

from collections import Counter
from collections.abc import Sequence

from outrider.bench.decoding import DecodingResult
from outrider.bench.layout import listed

# Paired runs of the very same work differ by about this much.
_NOISE = 0.05
_ENOUGH_PROMPTS = 4
_FEW_PROMPTS = f"With fewer than {_ENOUGH_PROMPTS} prompts in a workload, these figures are rough."


def answer(results: Sequence[DecodingResult]) -> list[str]:
    decoding = listed(f"{r.decode_gain.median:.2f}x on {r.workload}" for r in results)
    whole = listed(f"{r.whole_request_gain.median:.2f}x" for r in results)
    prompts = sum(result.prompts for result in results)
    changed = prompts - sum(result.identical_replies for result in results)
    return [
        _verdict(results),
        f"Against plain decoding, it decodes at {decoding}.",
        f"Over the whole request, which includes reading the prompt, that is {whole}.",
        f"{changed} of {prompts} replies CHANGED with speculation, which is a bug in Outrider."
        if changed
        else f"Speculation changed no reply ({prompts} compared).",
        *([_FEW_PROMPTS] if min(result.prompts for result in results) < _ENOUGH_PROMPTS else []),
        *filter(None, map(_against_best_fixed, results)),
    ]


def _verdict(results: Sequence[DecodingResult]) -> str:
    # Speculation cannot speed up the prompt, so a gain that decoding does not show is noise.
    wins = [
        r.workload
        for r in results
        if min(r.whole_request_gain.median, r.decode_gain.median) > 1 + _NOISE
    ]
    losses = [r.workload for r in results if r.whole_request_gain.median < 1 - _NOISE]
    if not any(result.drafted_tokens for result in results):
        reasons = sum((Counter(result.stood_down) for result in results), Counter[str]())
        why = f" ({reasons.most_common(1)[0][0]})" if reasons else ""
        return f"Speculation gains nothing here: no draft was verified{why}."
    if losses:
        gains = f"pays on {listed(wins)}, but " if wins else ""
        return f"Speculation {gains}loses on {listed(losses)}: try other drafters, or none."
    if not wins:
        return "Speculation makes no clear difference here: try a small --draft, or --draft auto."
    if len(wins) < len(results):
        return f"Speculation pays on {listed(wins)}, and makes no clear difference otherwise."
    return "Speculation pays here."


def _against_best_fixed(result: DecodingResult) -> str | None:
    if not ((best := result.best_fixed) and best.decode_lead):
        return None
    return (
        f"On {result.workload}, auto decodes at {best.decode_lead.median:.2f}x the speed of "
        f"the best fixed length ({best.name})."
    )
