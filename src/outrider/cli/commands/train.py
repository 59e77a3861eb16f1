"""`outrider train`: has a model teach itself a draft head, and then measures what that gains."""

import statistics
import sys
import tempfile
import time
from argparse import Namespace
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

from outrider.api.config import Config
from outrider.api.errors import ConfigError, ModelError, check_number
from outrider.api.params import SamplingParams
from outrider.bench.cases import encode_all
from outrider.bench.figures import Figure
from outrider.bench.workloads import Prompt, Workload, read_prompts
from outrider.frontend.chat.format import chat_format_of
from outrider.frontend.prompts import PromptEncoder
from outrider.loading.head_store import find_head, is_immature, norm_digest, read_head_config
from outrider.loading.loader import load
from outrider.loading.resolve import ResolvedModel, resolve_target
from outrider.service.service import Service
from outrider.system.progress import stage

_MOST_MINUTES = 100_000
# Training needs no long context, and a short one leaves memory for a large batch.
_CONTEXT = 4096
_MEASURING_SHARE, _MOST_MEASURING_SECONDS = 0.05, 120
_MEASURED = SamplingParams(temperature=0, max_tokens=96)


def run(arguments: Namespace) -> None:
    check_number("--minutes", arguments.minutes, 0.01, _MOST_MINUTES)
    if not (find_spec("torch") and find_spec("safetensors")):
        raise ConfigError("training needs PyTorch: pip install 'outrider[train]'")
    from outrider.training.trainer import Trainer

    target, config = resolve_target(arguments.settings.config())
    if config.tensor_parallel_size > 1:
        raise ConfigError("training runs on one device; leave out --tensor-parallel-size")
    shared = _earlier_head_in(arguments.out, target) if arguments.out else None
    context = config.max_model_len or min(target.model.decoder.max_positions, _CONTEXT)
    config = replace(config, max_model_len=context, draft=None, draft_kind=None)
    chat_format = chat_format_of(target.tokenizer, config.chat_template)
    encoder = PromptEncoder(target.tokenizer, chat_format, target.vocab_size, context)
    own_prompts = _own_prompts(arguments.prompts or (), encoder)
    seconds = 60 * arguments.minutes
    measuring = min(_MEASURING_SHARE * seconds, _MOST_MEASURING_SECONDS)
    if target.plan.checkpoint.missing_bytes:  # Check the kernels before the download.
        target.platform.start().close()
    with ExitStack() as cleanup:
        trainer = Trainer(config, target.downloaded(), encoder, own_prompts, shared, cleanup)
        print("Ctrl-C stops, and the same command goes on from there.", file=sys.stderr)
        if arguments.out:  # Also after Ctrl-C.
            cleanup.callback(trainer.copy_head, arguments.out)
        trainer.run(seconds - measuring)
        folder, held_out = trainer.folder, [each.prompt.tolist() for each in trainer.held_out]
    print(f"The head is in {folder}, where `outrider serve` finds it.")
    if is_immature(folder):
        print("It has learned little so far, so any other known drafter comes first.")
    if arguments.out:
        print(f"To use the copy on another machine, add: --draft {arguments.out}")
    del trainer  # Its model and corpus make room for the next load.
    print(_gain(replace(config, draft=str(folder)), held_out, measuring))


def _earlier_head_in(folder: Path, target: ResolvedModel) -> Path | None:
    """Return the output folder if it has a head. Refuse it now if writing would fail or destroy."""
    folder.mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=folder).close()
    if all(path.suffix == ".partial" for path in folder.iterdir()):
        return None
    try:
        head = read_head_config(folder)
    except ModelError:
        head = None
    if not head or head.target.norm_digest != norm_digest(target):
        raise ConfigError(f"--out needs an empty folder, or this model's head, in {folder}")
    stored = find_head(target)
    if stored and read_head_config(stored).trained_tokens < head.trained_tokens:
        raise ConfigError(
            f"the head in {folder} has learned more than the one in {stored}; "
            "delete the second to go on from the first, or give --out another folder"
        )
    return folder


def _own_prompts(paths: Sequence[Path], encoder: PromptEncoder) -> list[list[int]]:
    encoded = []
    for path in paths:
        if not (prompts := list(map(_without_its_answer, read_prompts(path)))):
            raise ConfigError(f"{path} holds no prompts")
        if not (cases := encode_all(encoder, Workload(str(path), prompts), skips_long=True)):
            raise ConfigError(
                f"no prompt in {path} fits a context of {encoder.context} tokens; "
                "shorten them, or raise --max-model-len"
            )
        encoded += [case.tokens for case in cases]
    return encoded


def _without_its_answer(prompt: Prompt) -> Prompt:
    """Chat logs and fine-tuning files end with an answer, which the model is to write itself."""
    match prompt.content:
        case [_, *_, {"role": "assistant"}]:
            return replace(prompt, content=prompt.content[:-1])
    return prompt


def _gain(config: Config, prompts: Sequence[list[int]], seconds: float) -> str:
    """Time each held-out prompt with and without speculation, for as long as time allows."""
    deadline, speedups, tokens_per_step = time.monotonic() + seconds, [], []
    with closing(Service(load(config))) as service, stage("Measuring the gain"):
        for prompt in dict.fromkeys(map(tuple, prompts)):
            plain, fast = (
                service.complete([prompt], replace(_MEASURED, speculation=mode))[0].stats
                for mode in ("off", "auto")
            )
            if plain and fast and fast.decode_seconds:
                speedups.append(plain.decode_seconds / fast.decode_seconds)
                tokens_per_step.append(fast.speculation.tokens_per_step)
            if speedups and time.monotonic() > deadline:
                break
    if not speedups:
        return "The gain could not be measured, since no held-out prompt got a reply."
    gain, length = Figure.of(speedups), statistics.median(tokens_per_step)
    return (
        f"With the head, greedy decoding is {gain.median:.2f} times as fast as plain "
        f"({gain.low:.2f} to {gain.high:.2f}), at {length:.2f} tokens a step. "
        f"Held-out prompts measured: {len(speedups)}."
    )
