"""How well a site's labels agree with each of the bundled weights' structures. It is for the site's operator only."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from statistics import median

from pleura_node.datasets.cache import CachedFilm
from pleura_node.datasets.cohort import Cohort
from pleura_node.metrics import jaccard
from pleura_node.parallel import in_parallel
from pleura_node.segmentation.predictor import bundled_predictor
from pleura_shared.structures import KNOWN

_SAMPLE = 40  # films for each structure, so that the time does not grow with the site
_MIN_FILMS = 3
_MIN_FIT, _MIN_LEAD = 70, 5  # in Jaccard points: another structure must fit this well, and this much better


@dataclass(frozen=True)
class Agreement:
    """Median Jaccard indices, from 0 to 100, of one folder's masks with each structure."""

    labelled: str
    films: int
    fits: dict[str, float]

    @property
    def nearest(self) -> str:
        return max(self.fits, key=self.fits.__getitem__)

    @property
    def is_misnamed(self) -> bool:
        """Training on such masks would pull the structure two ways, and suit neither."""
        if self.labelled not in KNOWN or self.films < _MIN_FILMS:
            return False
        return self.fits[self.nearest] >= max(_MIN_FIT, self.fits[self.labelled] + _MIN_LEAD)

    def in_words(self) -> str:
        ranked = sorted(self.fits.items(), key=lambda fit: -fit[1])
        shown = ", ".join(f"{name} {fit:.0f}" for name, fit in ranked if fit >= 1 or name == self.labelled)
        heading = f"The labels of {self.labelled} agree with the bundled weights' structures, on {self.films} films"
        return f"{heading}, by a median Jaccard index of: {shown or 'nearly 0'}."

    def cure(self) -> str:
        return (
            f"The masks of {self.labelled} are plainly {self.nearest}, and would harm the model's {self.labelled}. "
            f"Rename the folder {self.labelled}/ to {self.nearest}/ or, if its name is right, pass --keep-names."
        )


def agreements(cohort: Cohort, structures: Collection[str]) -> list[Agreement]:
    films = [film for own in cohort.films.values() for film in own]
    samples = {name: _spread([film for film in films if name in film.structures]) for name in structures}
    sampled = list(dict.fromkeys(film for sample in samples.values() for film in sample))
    fits = dict(zip(sampled, in_parallel(_fits, sampled), strict=True))
    found = []
    for name, sample in samples.items():
        by_structure = defaultdict(list)
        for film in sample:
            for other, fit in fits[film][name].items():
                by_structure[other].append(fit)
        if sample:
            found.append(Agreement(name, len(sample), {other: median(own) for other, own in by_structure.items()}))
    return found


def _spread(films: list[CachedFilm]) -> list[CachedFilm]:
    count = min(len(films), _SAMPLE)
    return [films[index * len(films) // count] for index in range(count)]


def _fits(film: CachedFilm) -> dict[str, dict[str, float]]:
    example = film.load()
    found = bundled_predictor()(example.image[0].numpy())
    truths = {name: mask.numpy() > 0.5 for name, mask in example.masks.items()}
    return {
        name: {other: 100 * jaccard(one.mask, truth) for other, one in found.items()} for name, truth in truths.items()
    }
