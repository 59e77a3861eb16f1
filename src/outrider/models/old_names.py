"""The fields that `Decoder.spec` had, for as long as loading/ and cli/ read them."""

from typing import NamedTuple

from outrider.models.config import ModelConfig
from outrider.models.inventory import Inventory
from outrider.models.ops import Architecture


class OldConfig(NamedTuple):
    vocab_size: int
    max_positions: int
    hidden_size: int
    layers: int
    short_context: int
    heads: int
    kv_heads: int
    head_size: int
    window: int | None
    windowed_layers: list[int]

    @classmethod
    def of(cls, config: ModelConfig, decoder: Architecture) -> "OldConfig":
        caches = Inventory(decoder).kv_caches
        windowed = [each for each in caches if each.windowed]
        full = min(caches, key=lambda each: bool(each.window), default=None)
        heads = (full.heads, full.kv_heads, full.head_size) if full else (0, 0, 0)
        sizes = config.vocab_size, config.max_positions, config.hidden_size, len(config.layers)
        window, layers = windowed[0].window if windowed else None, [w.layer for w in windowed]
        return cls(*sizes, config.short_context, *heads, window, layers)
