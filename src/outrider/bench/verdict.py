"""Says in a few sentences whether speculation is faster here, as far as the rounds show it."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Literal

from outrider.bench.decoding import DecodingResult
from outrider.bench.figures import ENOUGH_SAMPLES, Figure
from outrider.bench.layout import listed
from outrider.speculation.advice import REASONS_IN_WORDS

Verdict = Literal["faster", "slower", "no clear difference", "too noisy"]

# Paired runs of the very same work differ by about this much on a quiet machine.
_NOISE = 0.05
# Plain decoding does nearly the same work for every prompt, so its rate should vary less than this.
_UNSTEADY = 1.25
_FEW_ROUNDS = (
    f"With fewer than {ENOUGH_SAMPLES} batches in a workload, this is only a hint: raise --count."
)


def answer(results: Sequence[DecodingResult]) -> list[str]:
    trusted = [result for result in results if verdict_on(result) != "too noisy"]
    prompts = sum(result.prompts for result in results)
    changed = prompts - sum(result.identical_replies for result in results)
    lines = [_summary(results)]
    if trusted:
        decoding = listed(f"{r.decode_gain.median:.2f}x on {r.workload}" for r in trusted)
        whole = listed(f"{r.whole_request_gain.median:.2f}x" for r in trusted)
        lines += [
            f"The decode speedup over plain decoding is {decoding}.",
            f"End to end, which includes prefill, it is {whole}.",
        ]
    lines += [_why_noisy(result) for result in results if result not in trusted]
    lines.append(
        f"{changed} of {prompts} replies CHANGED with speculation, which is a bug in Outrider."
        if changed
        else f"Speculation changed no reply ({prompts} compared)."
    )
    lines += [_FEW_ROUNDS] * any(map(_has_few_rounds, results))
    return lines + [line for result in results for line in _comparisons(result)]


def verdict_on(result: DecodingResult) -> Verdict:
    """Compare speculation with plain decoding, on one workload."""
    if _gains_more_than_its_drafts_explain(result):
        return "too noisy"
    whole, decoding = (
        _compared(Figure.of(ratio * _share_without_head(result) for ratio in gain.samples), result)
        for gain in (result.whole_request_gain, result.decode_gain)
    )
    if whole != "faster":
        return whole
    # Speculation saves only steps of decoding, so a gain that those do not show is chance.
    if result.gain_limit.median <= 1 + _NOISE or decoding == "slower":
        return "no clear difference"
    return decoding


def _compared(ratio: Figure, result: DecodingResult) -> Verdict:
    """Count a difference if the rounds agree on it. On an unsteady machine, they all must."""
    plain = result.plain_tokens_per_second
    unsteady = plain.high > _UNSTEADY * plain.low
    low, high = (ratio.low, ratio.high) if unsteady else ratio.interval()
    if low > 1 and ratio.median > 1 + _NOISE:
        return "faster"
    if high < 1 and ratio.median < 1 - _NOISE:
        return "slower"
    return "too noisy" if unsteady and high - low > 4 * _NOISE else "no clear difference"


def _gains_more_than_its_drafts_explain(result: DecodingResult) -> bool:
    gain = result.decode_gain.median * _share_without_head(result)
    return gain > result.gain_limit.median * (1 + _NOISE)


def _share_without_head(result: DecodingResult) -> float:
    """Discount the time in which plain runs keep a draft head's KV cache up to date."""
    if not (profile := result.profiles.get("plain")):
        return 1.0
    return 1 - profile.milliseconds["drafting"] / sum(profile.milliseconds.values())


def _has_few_rounds(result: DecodingResult) -> bool:
    return len(result.decode_gain.samples) < ENOUGH_SAMPLES


def _summary(results: Sequence[DecodingResult]) -> str:
    wins, losses, noisy = (
        listed(found) if (found := [r.workload for r in results if verdict_on(r) == kind]) else ""
        for kind in ("faster", "slower", "too noisy")
    )
    unsure = any(map(_has_few_rounds, results))
    faster, slower = ("seems faster", "seems slower") if unsure else ("is faster", "is slower")
    if not any(result.drafted_tokens for result in results):
        reasons = sum((Counter(result.stood_down) for result in results), Counter[str]())
        usual = max(reasons, key=reasons.__getitem__, default="")
        why = f" ({REASONS_IN_WORDS.get(usual, usual)})" if usual else ""
        return f"Speculation gains nothing here: nothing was drafted{why}."
    if losses:
        gains = f"{faster} on {wins}, but " if wins else ""
        return f"Speculation {gains}{slower} on {losses}: try other drafters, or none."
    if not any(result.accepted_tokens for result in results):
        return "Speculation gains nothing here: no draft token was accepted. Try --draft auto."
    if all(verdict_on(result) == "faster" for result in results):
        return f"Speculation {faster} here."
    if wins and noisy:
        return f"Speculation {faster} on {wins}, and the machine is too noisy to tell on {noisy}."
    if wins:
        return f"Speculation {faster} on {wins}, and makes no clear difference otherwise."
    if noisy:
        return "Speculation cannot be judged: the machine is too noisy. Try again when it is idle."
    return "Speculation makes no clear difference here: try --draft auto, or outrider train."


def _why_noisy(result: DecodingResult) -> str:
    lead, rate = f"The times on {result.workload} are too noisy", result.plain_tokens_per_second
    if _gains_more_than_its_drafts_explain(result):
        limit = result.gain_limit.median
        return f"{lead}: they show more than the {limit:.2f}x that accepted drafts can explain."
    return f"{lead}: plain decoding alone ran at {rate.low:.1f} to {rate.high:.1f} tokens/s."


def _comparisons(result: DecodingResult) -> Iterator[str]:
    pairs = [("Outrider", server.name, server.decode_lead) for server in result.against]
    if best := result.best_fixed:
        pairs.append(("auto", f"the best fixed length ({best.name})", best.decode_lead))
    for ours, theirs, lead in pairs:
        if not lead:
            continue
        verdict, where = _compared(lead, result), f"On {result.workload},"
        if verdict == "too noisy":
            yield f"{where} the machine is too noisy to compare {ours} with {theirs}."
        else:
            doubt = ", which is no clear difference" * (verdict == "no clear difference")
            yield f"{where} {ours} decodes at {lead.median:.2f}x the speed of {theirs}{doubt}."
