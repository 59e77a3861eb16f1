"""Defines a request's settings in the engine's terms, beside the public `SamplingParams`."""

from collections.abc import Sequence
from dataclasses import dataclass

from outrider.api.adapters import AdapterScales


@dataclass(frozen=True, kw_only=True)
class Options:
    """Holds a request's settings that are derived from `SamplingParams`, or not in them.

    Attributes:
        choices: OpenAI's `n`: how many replies to sample after one prefill.
        prompt_logprobs: Report the prompt's log-probabilities, with this many alternatives.
        prompt_only: Prefill the prompt, and generate no token.
        reuse_prefix: Whether the prompt may come from the prefix cache.
        private_prompt: Other users may share the cache salt, and must not learn the prompt.
        private_reply: They must not learn the reply either, even if they know the whole prompt.
        settings_digest: Stands for all that decides the reply to a private prompt, beside that
            prompt. None if chance has a part in it.
        samplers: The order of the samplers, whether they are on or not.
        chain: Those that are on, each with its setting, unless they are all a back end's own.
        post_sampling_probs: Logprobs are those that the samplers leave, not the model's own.
        temperature_last: Apply top-k, top-p and min-p before the temperature, as in llama.cpp.
        penalty_window: Penalties count this many of the last tokens, of prompt and reply alike.
        max_length: Prompt and reply end at this many tokens, unless the prompt alone has them.
        report_drafts: Each output says which draft tokens were verified for it.
        report_progress: Outputs without tokens say how far the prefill has come.
        adapters: The LoRA adapters to apply. None leaves that to the front end's defaults.
    """

    choices: int = 1
    prompt_logprobs: int | None = None
    prompt_only: bool = False
    reuse_prefix: bool = True
    private_prompt: bool = False
    private_reply: bool = False
    settings_digest: str | None = None
    samplers: Sequence[str] = ()
    chain: Sequence[tuple[str, float]] = ()
    post_sampling_probs: bool = False
    temperature_last: bool = False
    penalty_window: int | None = None
    max_length: int | None = None
    keep_stop_string: bool = False
    keep_special_tokens: bool = False
    report_drafts: bool = False
    report_progress: bool = False
    adapters: AdapterScales | None = None


NO_OPTIONS = Options()
