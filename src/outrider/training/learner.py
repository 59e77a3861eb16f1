"""Fits a head to the corpus, by distilling the target's likeliest tokens and final states."""

import time
from collections.abc import Callable, Sequence
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional

from outrider.models.heads.copying import FEATURES, PADDING, describe_positions
from outrider.models.heads.readout import Codebook
from outrider.models.heads.self_taught import SelfTaughtHead
from outrider.models.heads.self_taught_files import COPY_WEIGHTS, RARITY, SHORTLIST
from outrider.models.ops import Ops
from outrider.models.registry import Model
from outrider.training.autograd_ops import AutogradOps
from outrider.training.corpus import Transcript
from outrider.training.examples import Example, Guesses, endless_batches, examples_in
from outrider.training.initial_weights import Weights, target_output_rows, token_frequencies

_BATCH = 128
# Each further guess starts from the head's own state, as in serving, for this share of the batch.
_SHARES_BY_GUESS = (1.0, 0.375, 0.125)
_LEARNING_RATE, _COPY_LEARNING_RATE, _WARM_UP = 1.5e-3, 0.03, 0.04
_DROPOUT, _WEIGHT_DECAY = 0.2, 0.3
# With little text, a state's hundreds of features teach more than a few probabilities do.
_REGRESSION_WEIGHT = 8.0
# The softmax takes this many of the commonest tokens, and a sample of about as many others.
_COMMON_TOKENS = 512
_MOST_TESTED_TOKENS = 8192


class Learner:
    """Trains `weights` in place, apart from the norms and the output matrix."""

    def __init__(
        self,
        head: SelfTaughtHead,
        weights: Weights,
        target: Model,
        transcripts: Sequence[Transcript],
        device: str,
    ) -> None:
        self.weights = {name: each.to(device) for name, each in weights.items()}
        self._head, self._transcripts, self._device = head, transcripts, device
        self._dice = np.random.default_rng()
        self._embeddings = Codebook(target.tensors[head.embedding.name])
        self._rarity, self._shortlist = weights[RARITY].numpy(), weights[SHORTLIST].numpy()
        self._output_row = np.full(len(self._rarity), -1)
        self._output_row[self._shortlist] = np.arange(len(self._shortlist))

        frequencies = token_frequencies(transcripts, len(self._rarity)) * (self._output_row >= 0)
        importance = np.sqrt(frequencies) / np.sqrt(frequencies).sum()
        self._inclusion = np.minimum(_COMMON_TOKENS * importance, 1)
        self._inclusion[np.argsort(-frequencies)[:_COMMON_TOKENS]] = 1
        # The least-squares map from a final state to the features that give the same logits.
        root = torch.tensor(importance[self._shortlist, None]).float().sqrt()
        table = root * weights["head_output.weight"]
        projection = torch.linalg.pinv(table.T @ table, hermitian=True) @ (root * table).T
        self._to_features = (projection @ target_output_rows(target, self._shortlist)).to(device)
        means = [each.states[:, -head.target_width :].mean(0, np.float32) for each in transcripts]
        lengths = np.array([len(each.reply) for each in transcripts], np.float32)
        self._mean_state = self._tensor(np.average(means, axis=0, weights=lengths))

    def train(self, examples: float, deadline: float, report: Callable[[float], None]) -> None:
        """Train until either the examples or the time run out, and `report` the share done."""
        trained = {
            n: w for n, w in self.weights.items() if any(p in n for p in ("proj", "fc.", "ffn"))
        }
        groups: list[dict[str, Any]] = [
            {
                "params": [w for w in trained.values() if w.dim() == 2],
                "weight_decay": _WEIGHT_DECAY,
            },
            {"params": [w for w in trained.values() if w.dim() == 1]},
            {"params": [self.weights[COPY_WEIGHTS]], "lr": _COPY_LEARNING_RATE},
        ]
        for group in groups:
            group["peak"] = group.setdefault("lr", _LEARNING_RATE)
            for weight in group["params"]:
                weight.requires_grad_()
        optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.98), weight_decay=0, fused=True)
        started, seen = time.monotonic(), 0
        for batch in endless_batches(self._transcripts, _BATCH, len(_SHARES_BY_GUESS), self._dice):
            seen += len(batch)
            done = max(
                seen / examples, (time.monotonic() - started) / max(deadline - started, 1e-9)
            )
            if done >= 1:
                return
            report(done)
            for group in optimizer.param_groups:
                group["lr"] = group["peak"] * min(done / _WARM_UP, 1) * (1 - done)
            optimizer.zero_grad()
            self._loss(batch).backward()
            optimizer.step()

    def accuracy(self, transcripts: Sequence[Transcript]) -> float:
        """Return how often the first guess is the target's likeliest token."""
        examples = [e for each in transcripts for e in examples_in(each, 1)][:_MOST_TESTED_TOKENS]
        right = 0
        for start in range(0, len(examples), _BATCH):
            with torch.no_grad():
                guesses = Guesses.of(batch := examples[start : start + _BATCH])
                features = self._features(self._started(batch, dropout=0), guesses)
                tokens = np.union1d(self._shortlist, guesses.texts[guesses.texts != PADDING])
                best = self._token_weights(features, guesses, tokens).argmax(1).cpu().numpy()
            right += int((tokens[best] == guesses.top_tokens[:, 0]).sum())
        return right / len(examples)

    def _loss(self, batch: Sequence[Example]) -> torch.Tensor:
        ops, total = self._started(batch, _DROPOUT), 0.0
        for depth, share in enumerate(_SHARES_BY_GUESS):
            count = max(int(share * len(batch)), 1)
            guesses = Guesses.of([(each, at + depth) for each, at in batch[:count]])
            ops.hidden = ops.hidden[:count]
            features = self._features(ops, guesses)
            state = self._tensor(guesses.states[:, -self._head.target_width :]).float()
            errors = features - (state - self._mean_state) @ self._to_features.T
            total += self._cross_entropy(features, guesses)
            total += _REGRESSION_WEIGHT * errors[:, 1:].square().mean(1).sum()
        return total / len(batch)

    def _cross_entropy(self, features: torch.Tensor, guesses: Guesses) -> torch.Tensor:
        """Use a sampled softmax, in which a token weighs one over its chance of being included."""
        inclusion = self._inclusion.copy()
        inclusion[guesses.texts[guesses.texts != PADDING]] = inclusion[guesses.top_tokens] = 1
        tokens = np.flatnonzero(self._dice.random(len(inclusion)) < inclusion)
        weights = self._token_weights(features, guesses, tokens)
        totals = weights @ self._tensor(1 / inclusion[tokens]).float()
        found = weights.gather(1, self._tensor(tokens.searchsorted(guesses.top_tokens)))
        wanted = self._tensor(guesses.top_logprobs).float().softmax(1) * (found > 0)
        return (wanted * (totals.log()[:, None] - (found + 1e-30).log())).sum()

    def _started(self, batch: Sequence[Example], dropout: float) -> AutogradOps:
        """Give the head the target's states, as the end of the target's forward pass does."""
        ops = AutogradOps(self.weights, dropout)
        states = self._tensor(np.stack([each.states[at] for each, at in batch])).float()
        self._head.draft_extend(cast(Ops[Any], ops), states.split(self._head.target_width, dim=1))
        return ops

    def _features(self, ops: AutogradOps, guesses: Guesses) -> torch.Tensor:
        ops.embeddings = self._tensor(self._embeddings[guesses.texts[:, -1]])
        return self._head.features(cast(Ops[Any], ops))

    def _token_weights(
        self, features: torch.Tensor, guesses: Guesses, tokens: NDArray[np.int64]
    ) -> torch.Tensor:
        """Return unnormalized probabilities of the sorted `tokens`, which include the texts'."""
        rows, texts = self._tensor(self._output_row[tokens]), guesses.texts
        bias = self.weights["head_output.bias"][rows].where(rows >= 0, -torch.inf)
        logits = functional.linear(features, self.weights["head_output.weight"][rows], bias)
        positions = describe_positions(texts, self._rarity)
        patterns, described = self._tensor(positions.patterns), self._tensor(positions.features)
        by_pattern = self.weights[COPY_WEIGHTS].view(-1, FEATURES)
        scores = (functional.embedding(patterns, by_pattern) * described).sum(2)
        scores = scores.where(self._tensor(texts != PADDING), -torch.inf)
        largest = logits.amax(1, keepdim=True).maximum(scores.amax(1, keepdim=True)).detach()
        place_of = np.zeros(len(self._rarity), np.int64)
        place_of[tokens] = np.arange(len(tokens))
        copied = self._tensor(place_of[texts]), (scores - largest).exp()
        return (logits - largest).exp().scatter_add(1, *copied)

    def _tensor(self, array: NDArray[Any]) -> torch.Tensor:
        return torch.as_tensor(array, device=self._device)
