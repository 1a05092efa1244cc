"""How many batches share the current step of a loop, which says so only by its backward passes."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import median_low

_REMEMBERED = 3  # steps, so that a single long or short one is outvoted


@dataclass
class Accumulation:
    # Of each of the latest steps: its backward passes, and whether each loss was divided by their count.
    recent: list[tuple[int, bool]] = field(default_factory=list)

    @property
    def usual(self) -> int:
        return median_low([count for count, _ in self.recent] or [1])

    def of(self, divisor: float) -> int:
        """For a loss that ends in a division by this. That is exact, in a loop that divides by the count."""
        divides = bool(self.recent) and all(divided for _, divided in self.recent)
        return int(divisor) if divides and divisor >= 1 and divisor % 1 == 0 else self.usual

    def note(self, divisors: Sequence[float]) -> None:
        """After a step, with the divisor of each of its losses."""
        if divisors:
            step = len(divisors), all(it == len(divisors) for it in divisors)
            self.recent = [*self.recent, step][-_REMEMBERED:]
