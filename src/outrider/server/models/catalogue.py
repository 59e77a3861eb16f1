"""The models on offer. A request's `model` is only ever compared with their names, never opened."""

import asyncio
import logging
import math
import time
from collections.abc import Callable, Sequence

from outrider.api.errors import ConfigError, OutriderError, printable
from outrider.server.dialects.model_names import matching_name, not_served, require_served
from outrider.server.models.offer import Offer

logger = logging.getLogger(__name__)

# However many requests ask for unknown models, the disk is searched at most this often.
RESCAN_SECONDS = 1.0
_NEVER = -math.inf


class Catalogue:
    """Lists the models that were named, or those that `scan` finds on disk at the time."""

    def __init__(
        self, named: Sequence[Offer] = (), scan: Callable[[], Sequence[Offer]] | None = None
    ) -> None:
        names = [name for offer in named for name in offer.names]
        if repeated := next((name for name in names if names.count(name) > 1), None):
            raise ConfigError(f"two models are called {repeated!r}; give one a served-model-name")
        self.named, self.offers, self._scan = named, list(named), scan
        self._scanned_at, self._scanning, self._trouble = _NEVER, asyncio.Lock(), ""

    @property
    def is_lone(self) -> bool:
        return len(self.named) == 1 and self._scan is None

    async def refresh(self) -> list[Offer]:
        async with self._scanning:
            if self._scan and time.monotonic() - self._scanned_at >= RESCAN_SECONDS:
                taken = {name for offer in self.named for name in offer.names}
                try:
                    found = await asyncio.to_thread(self._scan)
                except (OutriderError, OSError) as error:
                    if self._scanned_at == _NEVER:  # At the start, it is the operator's mistake.
                        raise
                    if str(error) != self._trouble:
                        logger.warning("%s", printable(str(error)))
                    found, self._trouble = self.offers, str(error)
                self.offers = [*self.named, *(each for each in found if each.name not in taken)]
                self._scanned_at = time.monotonic()
        return self.offers

    def find(self, requested: str) -> tuple[Offer, str]:
        """Return the model, and which of its names was meant. Raise the 404's error if none is."""
        # Where adapters have names, a slip in one must not get the base model's reply.
        if self.is_lone and (lone := self.named[0]).names == lone.own_names:
            require_served(requested, lone.config)
            return lone, lone.name
        by_name = {name: offer for offer in self.offers for name in offer.names}
        if (name := matching_name(requested, by_name)) is None:
            raise not_served(requested, [*by_name])
        return by_name[name], name
