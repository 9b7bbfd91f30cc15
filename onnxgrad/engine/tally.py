"""Adding up the sums and counts of many runs, and dividing them once."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from ..graph.types import Array
from ..objectives.means import Term
from ..rows.parts import Part

SUMS, COUNTS, SUMMED = range(3)  # the rows of a tally. The last is not 0 for a plain sum


class Tally:
    """A term without a count is a mean over its rows, unless a part says that it is their sum."""

    def __init__(self, figures: Mapping[str, Sequence[Term]]) -> None:
        self.names = [name for name, terms in figures.items() for _ in terms]
        terms = [term for each in figures.values() for term in each]
        self.has_no_count = np.array([term.count_of is None for term in terms])
        self._least, self._extra = np.array([(term.least, term.extra) for term in terms]).T

    def zeros(self) -> Array:
        return np.zeros((3, len(self.names)))

    def of(self, part: Part, sums_and_counts: Array) -> Array:
        """What one run adds."""
        own = self.zeros()
        own[SUMMED, np.flatnonzero(part.summed[: len(self.names)])] = 1
        by_rows = self.has_no_count & (own[SUMMED] == 0)
        own[:SUMMED] = sums_and_counts * np.where(by_rows, part.rows, 1 / part.copies)
        return own

    def divisors(self, counts: Array) -> Array:
        """What the first terms are divided by, if they have these counts."""
        least, extra = self._least[: len(counts)], self._extra[: len(counts)]
        return np.asarray(np.where(least > 0, np.maximum(counts, least), counts) + extra)

    def values(self, found: Array) -> Array:
        """Of each term."""
        divisors = np.where(found[SUMMED] != 0, 1, self.divisors(found[COUNTS]))
        return np.asarray(
            np.divide(found[SUMS], divisors, out=found[SUMS] * 0, where=divisors != 0)
        )

    def means(self, found: Array) -> dict[str, float]:
        means = dict.fromkeys(self.names, 0.0)
        for name, value in zip(self.names, self.values(found).tolist(), strict=True):
            means[name] += value
        return means
