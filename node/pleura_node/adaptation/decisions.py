"""How far to trust each part of an adapted model, judged on the labelled films. Fits are Jaccard indices, 0 to 1."""

import numpy as np

from pleura_shared.structures import structure

_BRANCH_SHARE, _BRANCH_SHARE_IF_NEW = 0.15, 0.3
_BRANCH_USELESS_AND_GOOD = (0.4, 0.8)  # its share rises between these fits
_OTHER_CONVENTION = 0.12  # a shortfall this large is no accident
_MAX_SHARE_OF_ONE, _MORE_A_FILM = 0.7, 0.15


def branch_share(fit: float, *, is_new: bool) -> float:
    """TVGTANet's share of the fused logits, from its fit to its own supports."""
    return float(np.interp(fit, _BRANCH_USELESS_AND_GOOD, (0, _BRANCH_SHARE_IF_NEW if is_new else _BRANCH_SHARE)))


def share_for(films: int) -> float:
    """How far to move towards weights that were tuned on so many films. A few teach mostly their own quirks."""
    return films / (films + 4)


def tuning_share(fits: dict[str, list[float]]) -> float:
    """Further where the unadapted model disagrees with the labels, for they follow another convention.

    One odd film can look like that too, so only three or more move it all the way, and the median decides.
    """

    def share(name: str, own: list[float]) -> float:
        if not any(own):  # a new structure has nothing to lose
            return 1.0
        shortfall = max(0, structure(name).usual_fit - float(np.median(own)))
        return min(
            1.0, _MAX_SHARE_OF_ONE + _MORE_A_FILM * (len(own) - 1), share_for(len(own)) + shortfall / _OTHER_CONVENTION
        )

    return max((share(*item) for item in fits.items()), default=0)
