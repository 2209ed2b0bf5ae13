"""What adapting tells its user."""

from collections.abc import Iterator
from dataclasses import dataclass

NOTICEABLE = 0.5  # Jaccard points
_ITS_OWN = 97.5  # no two people agree so well


@dataclass(frozen=True)
class Score:
    """One structure's mean Jaccard index, from 0 to 100, on labelled films that the fit did not see."""

    films: int
    before: float | None  # None if the model lacked the structure
    after: float
    more_labels_would_pay: bool  # whether two more should add a noticeable gain

    def in_words(self) -> str:
        before = "new" if self.before is None else f"{self.before:.1f} before"
        advice = "Another label or two would pay." if self.more_labels_would_pay else "More labels would add little."
        if self.before is not None and self.after < self.before - NOTICEABLE:
            advice = f"That is worse: check that the labels are drawn alike. {advice}"
        if self.before is not None and self.before > _ITS_OWN:
            advice = "The labels are nearly the model's own masks, so that is no accuracy. Correct some where it errs."
        return f"{before}, {self.after:.1f} after, on {self.films} films. {advice}"


@dataclass(frozen=True)
class Adaptation:
    scores: dict[str, Score]  # by structure
    unscored: tuple[str, ...]  # structures that were adapted, with too few labels to leave one out
    decisions: list[str]  # the inner weights, in words

    def in_words(self) -> Iterator[str]:
        if self.scores:
            yield "Mean Jaccard on labelled films that the fit did not see:"
            yield from (f"  {name}: {score.in_words()}" for name, score in self.scores.items())
        if self.unscored:
            yield f"To learn whether adapting helped, label two patients or more for: {', '.join(self.unscored)}."
