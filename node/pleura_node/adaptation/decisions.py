"""How far to trust each part of an adapted model, judged on the labelled films."""

from dataclasses import dataclass

import numpy as np

from pleura_shared.card import Fusion

_BRANCH_SHARE, _BRANCH_SHARE_IF_NEW = 0.15, 0.3
_BRANCH_USELESS_AND_GOOD = (0.4, 0.8)  # Jaccard on its own supports; its share rises between them
_CLIP_GOOD_ENOUGH = 0.7  # Jaccard; a worse mask would spoil the fused one
_CLIP_SHARE = 1 / 14  # one more map beside the 13 levels
_USUAL_FIT = {"lungs": 0.9, "heart": 0.82}  # Jaccard of a federated model where the labelling convention is its own


@dataclass(frozen=True)
class Decision:
    """All figures are Jaccard indices, from 0 to 1, against this structure's labels."""

    structure: str
    fit: list[float]  # of the unadapted model, on each labelled film
    prompt: str
    clip_fit: float
    branch_fit: float = 0.0  # of TVGTANet alone, once it is fitted

    @property
    def clip_trust(self) -> float:
        """The weight of the pseudo-label loss. CLIP's masks of radiographs are often poor, and then count little."""
        return self.clip_fit**4

    @property
    def fusion(self) -> Fusion:
        most = _BRANCH_SHARE if any(self.fit) else _BRANCH_SHARE_IF_NEW
        branch = float(np.interp(self.branch_fit, _BRANCH_USELESS_AND_GOOD, (0, most)))
        return Fusion(prompt=self.prompt, branch=branch, clip=_CLIP_SHARE * (self.clip_fit >= _CLIP_GOOD_ENOUGH))

    def in_words(self) -> str:
        if not self.fit:
            return f"{self.structure}: no film is labelled, so the model is held to its own answers."
        before = f"the model scored {100 * np.mean(self.fit):.1f} before adapting" if any(self.fit) else "it is new"
        return (
            f"{self.structure}: {len(self.fit)} labelled, and {before}. CLIP's best prompt, {self.prompt!r}, "
            f"scores {100 * self.clip_fit:.0f} and is weighed {self.clip_trust:.2f}. TVGTANet alone scores "
            f"{100 * self.branch_fit:.0f}, and has {self.fusion.branch:.0%} of the vote."
        )


def tuning_share(decisions: list[Decision]) -> float:
    """How far to move towards the fine-tuned weights: all the way if the labels follow another convention.

    Where the model fits them already, a few films teach mostly their own quirks, so it moves by their number.
    """

    def share(decision: Decision) -> float:
        shortfall = _USUAL_FIT.get(decision.structure, 0.8) - float(np.median(decision.fit))
        return min(1.0, len(decision.fit) / (len(decision.fit) + 4) + max(0, shortfall) / 0.12)

    return max(share(decision) for decision in decisions if decision.fit)
