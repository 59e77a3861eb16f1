"""Computes `system_fingerprint`, which changes whenever a request might get another reply."""

from collections.abc import Sequence
from importlib.metadata import version

import xxhash

from outrider.api.config import Config
from outrider.api.sampling_settings import Settings
from outrider.backends.interface import RunnerWithHead
from outrider.frontend.chat.format import ChatFormat
from outrider.frontend.defaults import ModelRules
from outrider.loading.resolve import ResolvedModel
from outrider.models.inventory import Inventory

# These tokenize, render templates, mask grammars, compile kernels and sample.
_LIBRARIES = ("tokenizers", "jinja2", "llguidance", "llvmlite", "numpy")


def fingerprint_of(
    config: Config,
    target: ResolvedModel,
    runner: RunnerWithHead,
    chat: ChatFormat | None,
    defaults: Settings,
    rules: ModelRules,
    adapter_digests: Sequence[str] = (),
) -> str:
    """Hash all that decides a reply. Drafts, threads and memory change none, so are left out."""
    inputs = (
        runner.matrices_digest,
        target.plan.architecture,
        target.tokenizer.digest(),
        chat and chat.template.source,
        target.tokenizer.tool_template if config.chat_template is None else None,
        (config.chat_template_kwargs, config.reasoning_budget, config.system_prompt),
        config.example_messages,
        sorted(defaults.items()),
        (sorted(rules.biases.biases.items()), rules.biases.never_first),
        (rules.stop, rules.max_tokens_limit, rules.max_tokens_if_unlimited),
        [version(library) for library in _LIBRARIES],
        (adapter_digests, [(each.name, float(each.scale)) for each in config.adapters]),
    )
    digest = xxhash.xxh3_64(ascii(inputs).encode())
    for name in sorted({vector.name for vector in Inventory(target.plan.architecture).vectors}):
        digest.update(target.model.tensors[name].floats().tobytes())
    return f"outrider-{version('outrider')}-{target.plan.arithmetic}-{digest.hexdigest()}"
