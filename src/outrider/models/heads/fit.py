"""Whether a head was made for a target, as far as their shapes can tell."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from outrider.api.errors import ModelError
from outrider.models.decoder import Decoder
from outrider.models.ops import Attention

# Tables are padded past their last token, by up to about this much.
_MOST_PADDING = 1024


class Host(NamedTuple):
    """A target. Its tokenizer has `tokens`, and its tables may have more rows."""

    name: str
    decoder: Decoder
    tokens: int

    def kv_source_for(self, borrower: Attention) -> Attention | None:
        """The keys and values that its last layer of the same kind, windowed or full, sees."""
        for number in reversed(range(self.decoder.spec.layers)):
            layer = self.decoder.layer(number)
            if bool(layer.attention.window) == bool(borrower.window):
                return layer.shared_kv.kv_source if layer.shared_kv else layer.attention
        return None


class HeadRequirements(NamedTuple):
    """What a head expects of its target. It borrows tables of `borrowed_width`, if any.

    It attends over the target's keys and values with each of the `borrowers`.
    """

    width: int
    borrowed_width: int | None
    layers: int | None
    aux_layers: Sequence[int]
    vocab_size: int
    borrowers: Sequence[Attention] = ()


def require_fit(
    name: str, needs: HeadRequirements, host: Host, made_for: str | None = None
) -> None:
    if differences := list(_differences(needs, host)):
        advice = f"it was made for {made_for}" if made_for else "a head fits only its own target"
        raise ModelError(
            f"the head {name} does not fit {host.name}: {'; '.join(differences)}; {advice}"
        )


def _differences(needs: HeadRequirements, host: Host) -> Iterator[str]:
    spec, table = host.decoder.spec, host.decoder.embedding
    if needs.width != spec.hidden_size:
        yield f"it reads a hidden size of {needs.width}, and the target's is {spec.hidden_size}"
    elif needs.borrowed_width not in (None, table.inputs):
        yield (
            f"it lacks an embedding or output head of width {needs.borrowed_width}, "
            f"and the target's are of {table.inputs}"
        )
    if needs.layers not in (None, spec.layers):
        yield f"it expects {needs.layers} layers, and the target has {spec.layers}"
    elif outside := [tap for tap in needs.aux_layers if not 0 <= tap <= spec.layers]:
        yield f"it reads the state after {outside[0]} layers, and the target has {spec.layers}"
    padding = needs.vocab_size - host.tokens
    if needs.vocab_size != spec.vocab_size and not 0 <= padding <= _MOST_PADDING:
        yield f"its vocabulary has {needs.vocab_size} tokens, and the target's {spec.vocab_size}"
    if needs.borrowers and not spec.value_norm:
        yield "it reads the keys and values of a Gemma 4 model, and the target is of another family"
    else:
        yield from dict.fromkeys(filter(None, (_unlike(each, host) for each in needs.borrowers)))


def _unlike(borrower: Attention, host: Host) -> str | None:
    kind, kv_source = "windowed" if borrower.window else "full", host.kv_source_for(borrower)
    if kv_source is None:
        return f"it reads the keys and values of a {kind} layer, and the target has none"
    wanted, found = (
        f"{each.kv_heads} KV heads of {each.head_size}" for each in (borrower, kv_source)
    )
    return None if wanted == found else f"its {kind} layers read {wanted}, and the target's {found}"
