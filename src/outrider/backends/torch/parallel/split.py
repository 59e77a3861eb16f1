"""Which of a row's features, or of a matrix's outputs, each rank holds."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate

from outrider.system.arrays import ceil_div


@dataclass(frozen=True)
class Split:
    """Rank r holds `ranges[r]` of `width` features, side by side.

    A gather needs shards of one size, so the last ranks overlap where the width does not divide.
    """

    width: int
    ranges: tuple[tuple[range, ...], ...]

    @classmethod
    def even(cls, width: int, ranks: int) -> "Split":
        share = ceil_div(width, ranks)
        starts = (min(rank * share, width - share) for rank in range(ranks))
        return cls(width, tuple((range(start, start + share),) for start in starts))

    @classmethod
    def whole(cls, width: int, ranks: int) -> "Split":
        return cls.even(1, ranks).times(width)

    @classmethod
    def side_by_side(cls, *splits: "Split") -> "Split":
        *offsets, width = accumulate((split.width for split in splits), initial=0)
        ranges = (
            tuple(
                range(offset + each.start, offset + each.stop)
                for offset, own in zip(offsets, of_rank, strict=True)
                for each in own
            )
            for of_rank in zip(*(split.ranges for split in splits), strict=True)
        )
        return cls(width, tuple(ranges))

    @property
    def share(self) -> int:
        """The number of features that one rank holds."""
        return sum(map(len, self.ranges[0]))

    @property
    def is_whole(self) -> bool:
        return self.share == self.width

    def times(self, size: int) -> "Split":
        """Turn a split of heads into one of their features, of which each head has `size`."""
        ranges = (tuple(range(r.start * size, r.stop * size) for r in own) for own in self.ranges)
        return Split(self.width * size, tuple(ranges))

    def keeps_together(self, size: int) -> bool:
        """Say whether every run of `size` features lies on one rank."""
        return not any(r.start % size or r.stop % size for own in self.ranges for r in own)

    def pieces(self) -> Iterator[tuple[int, slice]]:
        """Yield the ranks, and the slices of their shards, that make up a whole row in order."""
        held = sorted(
            (each.start, each.stop, rank, end)
            for rank, own in enumerate(self.ranges)
            for each, end in zip(own, accumulate(map(len, own)), strict=True)
        )
        covered = 0
        for _, stop, rank, end in held:
            if stop > covered:
                yield rank, slice(end - (stop - covered), end)
                covered = stop
