"""A new head's weights. Those that are never trained come from statistics of the corpus.

The output matrix is among them: it is the target's own, in the few directions in which the target's
final states move its logits most. So the head can predict tokens that the corpus seldom has.
"""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional

from outrider.models.heads.copying import FEATURES, MATCH_LENGTHS, PATTERNS
from outrider.models.heads.readout import Codebook
from outrider.models.heads.self_taught import SelfTaughtHead
from outrider.models.heads.self_taught_files import COPY_WEIGHTS, RARITY, SHORTLIST
from outrider.models.inventory import Inventory
from outrider.models.registry import Model
from outrider.models.specs import Matrix
from outrider.training.corpus import Transcript

Weights = dict[str, torch.Tensor]

_SAMPLED_STATES = 16384
# The states' covariance is mixed with this share of its diagonal, since samples are few.
_SHRINKAGE = 0.1
_TINY = 1e-6


def token_frequencies(transcripts: Sequence[Transcript], vocab_size: int) -> NDArray[np.float64]:
    """Add up the target's own probabilities. Of unseen tokens, lower ids count as commoner."""
    mass = 0.3 * np.exp(-3 * np.arange(vocab_size) / vocab_size)
    for each in transcripts:
        np.add.at(mass, each.top_tokens, np.exp(each.top_logprobs, dtype=float))
    return np.asarray(mass / mass.sum())


def target_output_rows(target: Model, tokens: NDArray[np.int64]) -> torch.Tensor:
    """Return the rows that turn the target's final state into these tokens' logits."""
    rows = torch.tensor(Codebook(target.tensors[target.decoder.output.name])[tokens])
    if projection := target.tensors.get("project_out.weight"):
        rows = rows @ torch.tensor(projection.floats())
    return rows * target.decoder.config.logit_scale


def initial_weights(
    head: SelfTaughtHead, target: Model, transcripts: Sequence[Transcript]
) -> Weights:
    weights: Weights = {}
    for name, weight in Inventory.of_head(head).weights().items():
        if isinstance(weight, Matrix):
            weights[name] = torch.randn(weight.outputs, weight.inputs) / (3 * weight.inputs) ** 0.5
        else:
            weights[name] = torch.full([weight.size], float(name.endswith(".weight")))
    weights["output_proj.weight"] *= 0.1

    stride = 1 + sum(len(each.reply) for each in transcripts) // _SAMPLED_STATES
    sampled = np.vstack([each.states[n % stride :: stride] for n, each in enumerate(transcripts)])
    states = torch.tensor(sampled).float().split(head.target_width, dim=1)
    tokens = np.concatenate([each.reply for each in transcripts])[::stride].astype(np.int64)
    embeddings = torch.tensor(Codebook(target.tensors[head.embedding.name])[tokens])
    for norm, x in zip(head.input_norms, [*states, embeddings], strict=True):
        assert norm.bias
        deviation, mean = torch.std_mean(functional.rms_norm(x, x.shape[1:], eps=norm.epsilon), 0)
        weights[norm.weight.name] = gain = 1 / (deviation + 0.01 * deviation.mean() + _TINY)
        weights[norm.bias.name] = -mean * gain

    frequencies = token_frequencies(transcripts, head.vocab_size)
    shortlist = np.sort(np.argsort(-frequencies)[: head.output.outputs])
    weights[SHORTLIST] = torch.tensor(shortlist)
    importance = torch.tensor(frequencies[shortlist]).float().sqrt()
    rows = target_output_rows(target, shortlist)
    table, bias = _reduced(rows, importance / importance.sum(), states[-1], head.hidden_size - 1)
    # The first feature moves all logits alike, which weighs them against copying.
    weights["head_output.weight"] = functional.pad(table, (1, 0), value=1.0)
    weights["head_output.bias"] = bias

    weights[RARITY] = torch.tensor(-np.log(frequencies) / 5 - 1.5).float()
    copying = torch.zeros(PATTERNS, FEATURES)
    copying[:, 0], copying[:, 4] = torch.tensor(1.5 * MATCH_LENGTHS - 7), -1
    weights[COPY_WEIGHTS] = copying.flatten()
    return weights


def _reduced(
    rows: torch.Tensor, importance: torch.Tensor, states: torch.Tensor, rank: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the table of this rank, and the bias, that best give `states @ rows.T`."""
    rows = rows - importance @ rows
    covariance = states.T.cov()
    variances, axes = torch.linalg.eigh(covariance.lerp(covariance.diag().diag(), _SHRINKAGE))
    root = axes * variances.clamp_min(_TINY).sqrt()
    effects, directions = torch.linalg.eigh(root.T @ (rows.T @ (rows * importance[:, None])) @ root)
    # Directions that matter more get larger features, and so more weight in the regression loss.
    sizes = effects.flip(0)[:rank].clamp_min(_TINY) ** 0.25
    sizes /= sizes.square().mean().sqrt()
    table = rows @ (root @ directions.flip(1)[:, :rank] / sizes)
    return table, (rows @ states.mean(0)).log_softmax(0)
