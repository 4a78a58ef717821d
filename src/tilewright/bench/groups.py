"""How a grouped case's rows fall into its groups."""

import random
from collections import Counter
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple


class Groups(NamedTuple):
    total: int
    cut_k: bool
    is_skewed: bool
    """Whether the r-th most popular group is 1/r as likely as the first, as in Zipf's law. Otherwise all are alike."""
    seed: int = 0

    def ends(self, rows: int) -> list[int]:
        """Each row chooses its group at random."""
        return _ends(self, rows)


@lru_cache(4)
def _ends(groups: Groups, rows: int) -> list[int]:
    rng, numbers = random.Random(groups.seed), range(groups.total)
    weights = [1 / (1 + rank) if groups.is_skewed else 1 for rank in rng.sample(numbers, groups.total)]
    sizes = Counter(rng.choices(numbers, weights, k=rows))
    return list(accumulate(sizes[group] for group in numbers))
