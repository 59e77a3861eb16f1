"""Styles each token by the drafter that proposed it."""

from collections.abc import Mapping
from itertools import cycle

from rich.style import Style

from outrider.api.errors import printable
from outrider.cli.terminal.screen import Phrase
from outrider.frontend.origins import DrafterKind

# These are the web UI's hues, legible on light and dark. No two styles differ in colour alone.
_LOOKUP, _DRAFT = Style.parse("underline dodger_blue1"), Style.parse("bold dark_orange3")
_CUSTOM = [
    Style.parse(f"{shape} medium_purple2") for shape in ("italic", "reverse", "italic underline")
]
_SAMPLES: Mapping[DrafterKind, Phrase] = {
    "lookup": Phrase("lookup", _LOOKUP),
    "model": Phrase("draft model", _DRAFT),
    "head": Phrase("draft head", _DRAFT),
}


class Legend:
    """Gives each drafter a style, but for predictions and grammars, which no command sends."""

    def __init__(self, kinds: Mapping[str, DrafterKind]) -> None:
        styles = cycle(_CUSTOM)
        self._samples = {
            name: _SAMPLES.get(kind) or Phrase(printable(name), next(styles))
            for name, kind in kinds.items()
            if kind not in ("prediction", "grammar")
        }

    def sample(self, drafter: str | None) -> Phrase:
        """Return a drafter's label in the style of its tokens. None stands for the target."""
        return self._samples.get(drafter or "") or Phrase(drafter or "target")

    def line(self) -> list[Phrase]:
        """Return the line that explains the styles, which is empty if nothing drafts."""
        if not self._samples:
            return []
        samples = (each for sample in self._samples.values() for each in (sample, Phrase(", ")))
        return [Phrase("Tokens    from "), *samples, Phrase("or the model itself")]
