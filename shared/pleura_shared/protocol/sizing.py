"""How large a run may be, and what its sites' sizes count for. It needs no torch, so that planning is quick."""

import math
from collections.abc import Collection

from pleura_shared.errors import PleuraError
from pleura_shared.protocol.messages import MAX_EPSILON, MAX_ROUNDS

MIN_EPSILON = 0.01
_FULL_WEIGHT, _MAX_WEIGHT = 200, 5000


def check_settings(rounds: int | None, epsilon: float) -> None:
    if not (MIN_EPSILON <= epsilon <= MAX_EPSILON and (rounds is None or 1 <= rounds <= MAX_ROUNDS)):
        raise PleuraError(f"epsilon must be from {MIN_EPSILON} to {MAX_EPSILON}, and rounds from 1 to {MAX_ROUNDS}.")


def aggregation_weight(patients: int) -> int:
    """Small sites are noisy, so they count by their size. Large ones count by its root, or one's labels would dominate.

    >>> [aggregation_weight(patients) for patients in (50, 200, 800, 20_000)]
    [50, 200, 400, 2000]
    """
    return min(patients, round(math.sqrt(_FULL_WEIGHT * patients)), _MAX_WEIGHT)


def effective_patients(patients: Collection[int]) -> float:
    """The size of the one site whose step would be as noisy as the weighted mean of these sites' steps."""
    total_weight = sum(map(aggregation_weight, patients))
    return 1 / math.hypot(*(aggregation_weight(count) / total_weight / count for count in patients))
