"""How to sample one row of logits, as plain data, and the sample that results."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from outrider.system.arrays import FloatArray

TokenArray = NDArray[np.int64]

# These stand in a sample's `token` where none could be drawn.
NOT_FINITE, NOTHING_ALLOWED = -1, -2
# Below this, one over the temperature would overflow a float32.
COLDEST = 1e-20


class Bias(NamedTuple):
    """Amounts to add to the logits of some tokens. Minus infinity bans a token."""

    tokens: TokenArray
    values: FloatArray | float = -np.inf


class Penalties(NamedTuple):
    """The repetition penalty applies to all `seen` tokens, the others to those `counted` too."""

    seen: TokenArray
    counted: TokenArray
    repetition: float
    frequency: float
    presence: float


class Cutoffs(NamedTuple):
    """Top-k, top-p and min-p, which judge the logits at `temperature`.

    Each keeps the likeliest tokens, so together they set one floor. Ties with the floor are kept.
    """

    top_k: int
    top_p: float
    min_p: float
    temperature: float


class SamplerChain(NamedTuple):
    """Samplers that run in any order, each `step` a name and its setting for this row."""

    steps: Sequence[tuple[str, float]]
    penalties: Penalties | None = None
    dry: Bias | None = None


@dataclass(slots=True, kw_only=True)
class RowSampling:
    """Everything that decides the token of one row. The rules apply in the order of the fields.

    The token is the one with the largest `logit + temperature * gumbel(noise_key, token)`. The
    noise depends on nothing else, so a drafter that uses the target's key gets the target's noise.

    Attributes:
        vocab_size: The row is cut to this many logits, or padded with minus infinity.
        mixed_in: Second logits for some tokens, whose exponentials add to those of the row's own.
        allowed_tokens: All other tokens are banned.
        grammar_mask: A bit for each token that the grammar allows, the lowest bit first. If the
            rules before it ban all of those, those rules are set aside.
        chain: Takes the place of the penalties, cutoffs and temperature, and the sample reports its
            probability. A device passes a target's row to the host, and ignores a drafter's chain.
        forced_token: Nothing is drawn, and the sample is this token.
        logprobs: Report the sample's logprob, and this many of the likeliest tokens with theirs.
            They come from the model's own logits, before any of the rules.
        post_sampling: They come instead from the distribution that the token is drawn from.
        draft_token: The next row of the run follows this token, so it counts only if that is drawn.
        from_drafter: Report the sample's probability, and do not insist on finite logits.
        runners_up: For a drafter, also report this many tokens that come next in the same draw.
            The cutoffs do not apply to them.
        previous_token: The token before the one to draw, for a readout with a selector.
    """

    row: int
    vocab_size: int
    mixed_in: Bias | None = None
    biases: Sequence[Bias] = ()
    allowed_tokens: TokenArray | None = None
    penalties: Penalties | None = None
    grammar_mask: bytes | None = None
    cutoffs: Cutoffs | None = None
    temperature: float = 0.0
    noise_key: int = 0
    chain: SamplerChain | None = None
    forced_token: int | None = None
    logprobs: int | None = None
    post_sampling: bool = False
    draft_token: int | None = None
    from_drafter: bool = False
    runners_up: int = 0
    previous_token: int = 0


# The rows that one sequence samples, in order.
SamplingRun = Sequence[RowSampling]


class Sample(NamedTuple):
    """A token, with the figures that its `RowSampling` asked for.

    Each of the `runners_up` comes with its share of the probability that those before it leave.
    """

    token: int
    probability: float = 0.0
    logprob: float = 0.0
    top_logprobs: Sequence[tuple[int, float]] = ()
    runners_up: Sequence[tuple[int, float]] = ()
