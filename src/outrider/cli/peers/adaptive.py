"""Translates the variables of the adaptive-length and draft-truncation overlays for vLLM."""

from outrider.cli.peers import rules
from outrider.cli.peers.rules import by_value, honoured, same_as, without_effect
from outrider.cli.peers.vllm_speculation import EXAMPLE, KEY, translate_method
from outrider.cli.settings.flag import NoEffect, Others, Outcome
from outrider.cli.settings.kinds import SWITCH, TABLE, TEXT

_ONLINE = "$VLLM_ADAPTIVE_K_ONLINE"
_METHOD = "$SPEC_METHOD"


def _cost_table(table: str, others: Others) -> Outcome:
    if others.get(_ONLINE) is False:
        return {"step-costs": table}
    return NoEffect(f"costs are learned unless {_ONLINE} is 0")


def _cost_model(costs: str, others: Others) -> Outcome:
    if others.get(_ONLINE) is False:
        return NoEffect(f"costs are not learned when {_ONLINE} is 0")
    return {"expert-costs": costs}


def _dflash_model(name: str, others: Others) -> Outcome:
    if others.get(_METHOD, "dflash").lower().startswith("dflash"):
        return {"draft": name}
    return NoEffect(f"{_METHOD} is not dflash")


FLAGS = [
    same_as("length-file", "$VLLM_ADAPTIVE_K_CONTROL"),
    by_value("draft-lengths", "$VLLM_ADAPTIVE_K_PER_REQUEST", {"0": "batch", "1": "request"}),
    by_value(
        "code-mode", "$VLLM_ADAPTIVE_K_CODE_MODE", {"0": "off", "1": "request", "gated": "gated"}
    ),
    honoured(_ONLINE, SWITCH, "1, the default, learns step costs", lambda _, __: {}),
    honoured(
        "$VLLM_ADAPTIVE_K_MODEL", TABLE, "`--expert-costs`, if costs are learned", _cost_model
    ),
    honoured("$VLLM_ADAPTIVE_K_COST_MS", TABLE, "`--step-costs`, if they are not", _cost_table),
    same_as("min-survival", "$VLLM_DRAFT_TRUNC_TAU"),
    same_as("explore-every", "$VLLM_DRAFT_TRUNC_EXPLORE"),
    same_as("cut-file", "$VLLM_DRAFT_TRUNC_CONTROL"),
    same_as("plan-log", "$VLLM_DRAFT_TRUNC_LOG"),
    *without_effect(rules.PLANNED, "$VLLM_ADAPTIVE_K_ALPHA X", "$VLLM_ADAPTIVE_K_MARGIN X"),
]

IMAGE_VARIABLES = [
    honoured(_METHOD, TEXT, f"As `{KEY}method`. `none` is `--speculation off`", translate_method),
    honoured("$DFLASH_MODEL", TEXT, "`--draft`, unless another method is named", _dflash_model),
    rules.draft_length("$SPEC_TOKENS"),
    rules.section("$SPEC_EXTRA", KEY, EXAMPLE),
]
