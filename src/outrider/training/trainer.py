"""Divides the time between writing text and learning from it, and keeps the best head so far."""

import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack
from itertools import accumulate
from pathlib import Path

import torch

from outrider.api.config import Config
from outrider.api.errors import ConfigError, ModelError
from outrider.frontend.prompts import PromptEncoder
from outrider.loading.head_store import find_head, folder_for, identity_of, read_head_config
from outrider.loading.resolve import ResolvedModel, resolve_draft
from outrider.models.heads.self_taught import SelfTaughtConfig, TrainedFor
from outrider.models.inventory import Inventory
from outrider.models.ops import FINAL_STATE
from outrider.system.arrays import round_up
from outrider.system.disk_cache import cache_folder
from outrider.system.machine import available_memory, usable_cores
from outrider.system.progress import stage_by_share
from outrider.training.corpus import Corpus, Transcript
from outrider.training.head_files import read_weights, write_head
from outrider.training.initial_weights import Weights, initial_weights
from outrider.training.learner import Learner
from outrider.training.writer import TextWriter

_CORPUS_VERSION = 1
_LARGEST_CORPUS_BYTES = 8 << 30
# A first run also saves heads at these shares of its time, so that a user can stop early.
_EARLY_ROUNDS, _SHORTEST_ROUND_SECONDS = (1 / 9, 1 / 3), 120
_EPOCHS, _EPOCHS_OF_KNOWN_TEXT = 8, 3
# Training a weight on a token takes about as long as this many of the target's multiply-adds.
_WORK_PER_WEIGHT = 12
_LEAST_WRITING_SHARE = 0.1
_NARROWEST, _WIDEST, _TOKENS_PER_FEATURE = 512, 1024, 32


class Trainer:
    """Trains the head in `folder`, and goes on from what is there and in the cached corpus.

    If no head is stored, it goes on from the `shared` one.
    """

    def __init__(
        self,
        config: Config,
        target: ResolvedModel,
        encoder: PromptEncoder,
        own_prompts: Sequence[list[int]],
        shared: Path | None,
        cleanup: ExitStack,
    ) -> None:
        self._config, self._target, identity = config, target, identity_of(target)
        self._new_config = _shape_for(identity, target.vocab_size)
        self.folder = folder_for(identity)
        self.folder.mkdir(parents=True, exist_ok=True)
        self._device = (config.device or "cuda").lower() if target.is_on_gpu else "cpu"
        torch.set_num_threads(config.threads or usable_cores())
        name = f"training/{identity.content_digest}-v{_CORPUS_VERSION}.bin"
        free = available_memory() - (not target.is_on_gpu) * target.weight_bytes
        room = min(max(free, 0) // 3, _LARGEST_CORPUS_BYTES)
        origin, distinct = target.plan.checkpoint.origin, len(set(map(tuple, own_prompts)))
        self._corpus = Corpus(cache_folder() / name, origin, room, distinct)
        cleanup.callback(self._corpus.close)
        self._best = self._adopted_head(find_head(target) or shared)
        aux_layers = tuple(self._new_config.aux_layers)
        self._writer = TextWriter(
            config, target, encoder, aux_layers, own_prompts, self._corpus, cleanup
        )
        self._started = time.monotonic()
        self._known = self._learned_earlier()

    @property
    def held_out(self) -> list[Transcript]:
        return self._corpus.split()[1]

    @property
    def _head_to_build_on(self) -> tuple[SelfTaughtConfig, Weights] | None:
        """A head's fixed weights come from its first corpus, so an immature one starts over."""
        return self._best if self._best and self._best[0].is_mature else None

    def run(self, seconds: float) -> None:
        shares = [share for share in _EARLY_ROUNDS if share * seconds >= _SHORTEST_ROUND_SECONDS]
        if tokens := self._corpus.tokens:
            print(f"Resuming with the {tokens:,} tokens written earlier", file=sys.stderr)
        for share in [1.0] if self._best else [*shares, 1.0]:
            deadline, is_full = self._started + share * seconds, True
            while is_full and time.monotonic() < deadline:
                is_full = self._write(deadline)
                self._learn(deadline)
        if not self._best:
            raise ConfigError("the model wrote too little to learn from; run this again to go on")

    def copy_head(self, folder: Path) -> None:
        if self._best:
            write_head(folder, *self._best)

    def _learned_earlier(self) -> set[Transcript]:
        """Return the text that the stored head knows. A run that was stopped has written more."""
        tokens = self._head_to_build_on[0].trained_tokens if self._head_to_build_on else 0
        taught, _ = self._corpus.split()
        totals = accumulate(len(each.reply) for each in taught)
        return {each for each, total in zip(taught, totals, strict=True) if total <= tokens}

    def _write(self, deadline: float) -> bool:
        """Write until learning needs the rest of the time. Say if the corpus filled up before."""
        corpus, writer, started = self._corpus, self._writer, time.monotonic()
        head = self._new_config.head(self._target.model.decoder)
        trained = {m for group in Inventory.of_head(head).groups for m in group} - {head.output}
        work = _WORK_PER_WEIGHT * sum(matrix.outputs * matrix.inputs for matrix in trained)
        # On small models learning would take longer than writing, and gets fewer epochs instead.
        tokens_per_example = min(work / self._target.plan.weights.one_row.products, 1 / _EPOCHS)
        tokens, size, length = writer.generated_tokens, corpus.added_bytes, deadline - started
        with stage_by_share("Writing text") as report:
            while not (is_full := corpus.added_bytes - size >= corpus.max_bytes):
                writer.step()
                spent = time.monotonic() - started
                pace = spent / max(writer.generated_tokens - tokens, 1)
                done = (spent + self._examples_due() * tokens_per_example * pace) / length
                done = min(done, spent / (_LEAST_WRITING_SHARE * length))
                if done >= 1 and (spent >= length or all(corpus.split())):
                    break
                report(min(done, 1))
            writer.cut_replies_short()
        return is_full

    def _examples_due(self) -> int:
        return sum(
            len(each.reply) * (_EPOCHS_OF_KNOWN_TEXT if each in self._known else _EPOCHS)
            for each in self._corpus
        )

    def _learn(self, deadline: float) -> None:
        model, (taught, held_out) = self._target.model, self._corpus.split()
        if not (taught and held_out):
            return

        def learner_of(config: SelfTaughtConfig, weights: Weights) -> Learner:
            copies = {name: each.clone() for name, each in weights.items()}
            return Learner(config.head(model.decoder), copies, model, taught, self._device)

        if earlier := self._head_to_build_on:
            config, learner = earlier[0], learner_of(*earlier)
            to_beat = learner.accuracy(held_out)
        else:
            to_beat = learner_of(*self._best).accuracy(held_out) if self._best else -1.0
            config = self._new_config
            learner = learner_of(config, initial_weights(config.head(model.decoder), model, taught))
        tokens = sum(len(each.reply) for each in taught)
        try:
            with stage_by_share(f"Learning from {tokens:,} tokens") as report:
                learner.train(self._examples_due(), deadline, report)
        finally:  # An interrupted round may still have the best head.
            accuracy = learner.accuracy(held_out)
            known = max(tokens, config.trained_tokens)
            figures = {"trained_tokens": known, "first_guess_accuracy": accuracy}
            self._keep(config := config.model_copy(update=figures), learner.weights, to_beat)
        if config.is_mature:
            self._known = set(self._corpus)

    def _keep(self, config: SelfTaughtConfig, weights: Weights, to_beat: float) -> None:
        accuracy, minutes = config.first_guess_accuracy, (time.monotonic() - self._started) / 60
        verdict = f"keeping the earlier head, which gets {to_beat:.1%}"
        if accuracy > to_beat:
            self._best = config, {name: each.detach().cpu() for name, each in weights.items()}
            write_head(self.folder, *self._best)
            verdict = "saved"
        result = f"{accuracy:.1%} of first guesses are right on held-out text"
        print(f"After {minutes:.1f} minutes: {result}; {verdict}", file=sys.stderr)

    def _adopted_head(self, folder: Path | None) -> tuple[SelfTaughtConfig, Weights] | None:
        """Read an earlier head. One from elsewhere, as of another quantization, is copied."""
        if not folder:
            return None
        try:
            resolve_draft(str(folder), self._config, self._target)
        except ModelError as error:
            raise ModelError(f"{error}; to train a new head, delete {folder}") from None
        config = read_head_config(folder).model_copy(update={"target": self._new_config.target})
        weights = read_weights(folder)
        if folder != self.folder:
            write_head(self.folder, config, weights)
        return config, weights


def _shape_for(target: TrainedFor, vocab_size: int) -> SelfTaughtConfig:
    """Size a head so that a guess reads under 2% of a 4-bit target of a billion weights or more."""
    width = min(
        max(round_up(target.hidden_size // 4, 128), _NARROWEST), _WIDEST, target.hidden_size
    )
    return SelfTaughtConfig(
        target=target,
        # A state from three quarters of the way up says more about later tokens than others do.
        aux_layers=[3 * target.num_hidden_layers // 4, FINAL_STATE],
        hidden_size=width,
        intermediate_size=3 * width,
        num_hidden_layers=2,
        draft_vocab_size=min(_TOKENS_PER_FEATURE * width, vocab_size),
    )
