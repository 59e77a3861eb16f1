"""Settings from a command line and an environment, without running anything."""

import shlex

from outrider.cli.parsing import parse

ADAPTIVE_ENVIRONMENT = {
    "SPEC_METHOD": "dflash",
    "SPEC_TOKENS": "7",
    "EXTRA_ARGS": "--scheduler-cls vllm.v1.core.sched.adaptive_k.AdaptiveKScheduler",
    "SPEC_EXTRA": '{"disable_eagle_block_drop":true,"attention_backend":"TRITON_ATTN",'
    '"num_speculative_tokens_per_batch_size":[[1,1,7],[2,2,5],[3,3,4],[4,4,3],[5,5,2],[6,32,7]]}',
    "VLLM_ADAPTIVE_K_PER_REQUEST": "0",
    "VLLM_ADAPTIVE_K_CODE_MODE": "gated",
    "VLLM_ADAPTIVE_K_ONLINE": "1",
    "VLLM_ADAPTIVE_K_MODEL": "",
    "VLLM_ADAPTIVE_K_COST_MS": "2:29.7,3:33.1,4:36.5,5:39.8,6:43.1,7:46.0,8:48.9",
    "VLLM_DRAFT_TRUNC_TAU": "0.3",
    "VLLM_DRAFT_TRUNC_EXPLORE": "4",
    "VLLM_DRAFT_TRUNC_LOG": "",
}


def settings_of(line, in_image=False, command="serve", **environment):
    """Parse the settings, and check them as a start would."""
    settings = parse(
        [command, *shlex.split(line)], environment, 8000 if in_image else None
    ).settings
    settings.check()
    return settings


def values_of(line, **options):
    """Return the values given, without the defaults of llama.cpp's flags or of the image."""
    chosen = settings_of(line, **options).chosen
    chosen.pop("sampling-fallbacks", None)
    return {name: each.value for name, each in chosen.items() if each.origin != "the image"}
