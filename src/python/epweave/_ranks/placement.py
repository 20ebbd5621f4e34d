"""Which rank of an expert group holds which expert. Nothing here assumes an even or ordered map."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property


@dataclass(frozen=True)
class Placement:
    """`owners[e]` is the rank, within a group of `size`, that holds expert `e`."""

    owners: tuple[int, ...]
    size: int

    @classmethod
    def even(cls, runs: Sequence[int], size: int) -> Placement:
        """Spreads each run of like experts over the ranks, keeping neighbours together."""
        return cls(tuple(e * size // count for count in runs for e in range(count)), size)

    @cached_property
    def held(self) -> tuple[tuple[int, ...], ...]:
        """Each rank's experts, ascending. A rank may have none."""
        return tuple(
            tuple(e for e, owner in enumerate(self.owners) if owner == rank)
            for rank in range(self.size)
        )

    @cached_property
    def local_numbers(self) -> tuple[int, ...]:
        """Each expert's position among those of its owner."""
        return tuple(self.held[owner].index(e) for e, owner in enumerate(self.owners))
