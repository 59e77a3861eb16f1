"""Checks that a draft head was made for its target, as far as their shapes can tell."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from outrider.api.errors import ModelError
from outrider.models.decoder import Decoder

# Tables are padded past their last token, by up to about this much.
_MOST_PADDING = 1024


class HeadTarget(NamedTuple):
    """A head's target. `tokens` is its tokenizer's size, and its tables may have more rows."""

    name: str
    decoder: Decoder
    tokens: int


class HeadRequirements(NamedTuple):
    """What a draft head expects of its target."""

    width: int
    borrowed_width: int | None  # The width of the tables that it borrows, if it borrows any.
    layers: int | None
    aux_layers: Sequence[int]
    vocab_size: int


def require_fit(
    name: str,
    needs: HeadRequirements,
    target: HeadTarget,
    made_for: str | None = None,
    more_differences: Iterable[str] = (),
) -> None:
    if differences := [*_differences(needs, target), *more_differences]:
        advice = f"it was made for {made_for}" if made_for else "a head fits only its own target"
        raise ModelError(
            f"the head {name} does not fit {target.name}: {'; '.join(differences)}; {advice}"
        )


def _differences(needs: HeadRequirements, target: HeadTarget) -> Iterator[str]:
    config, table = target.decoder.config, target.decoder.embedding
    layers = len(config.layers)
    if needs.width != config.hidden_size:
        yield f"it reads a hidden size of {needs.width}, and the target's is {config.hidden_size}"
    elif needs.borrowed_width not in (None, table.inputs):
        yield (
            f"it lacks an embedding or output head of width {needs.borrowed_width}, "
            f"and the target's are of {table.inputs}"
        )
    if needs.layers not in (None, layers):
        yield f"it expects {needs.layers} layers, and the target has {layers}"
    elif outside := [each for each in needs.aux_layers if not 0 <= each <= layers]:
        yield f"it reads the state after {outside[0]} layers, and the target has {layers}"
    padding = needs.vocab_size - target.tokens
    if needs.vocab_size != config.vocab_size and not 0 <= padding <= _MOST_PADDING:
        yield f"its vocabulary has {needs.vocab_size} tokens, and the target's {config.vocab_size}"
