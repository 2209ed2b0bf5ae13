"""How well a site's labels agree with each of a model's structures. It is for the site's operator only."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from statistics import median

from pleura_node.datasets.cache import CachedFilm
from pleura_node.datasets.cohort import Cohort
from pleura_node.metrics import jaccard
from pleura_node.segmentation.predictor import Predictor, bundled_predictor
from pleura_node.training.example import Example
from pleura_shared.structures import KNOWN

_SAMPLE = 40  # films for each structure, so that the time does not grow with the site
_MIN_FILMS = 3
_MIN_FIT, _MIN_LEAD = 70, 5  # in Jaccard points: another structure must fit this well, and this much better

Fits = dict[str, list[float]]  # of each of a model's heads, on each film that has one structure's label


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


def fits_of(predictor: Predictor, labelled: Iterable[Example]) -> dict[str, Fits]:
    """Jaccard indices, from 0 to 1, for each labelled structure."""
    fits: dict[str, Fits] = defaultdict(lambda: defaultdict(list))
    for film in labelled:
        truths = {name: mask.numpy() > 0.5 for name, mask in film.masks.items()}
        for head, found in predictor(film.image[0].numpy()).items():
            for name, truth in truths.items():
                fits[name][head].append(jaccard(found.mask, truth))
    return fits


def agreements(cohort: Cohort, structures: Collection[str]) -> list[Agreement]:
    """With the bundled weights. A film that is in several structures' samples is segmented once."""
    films = [film for own in cohort.films.values() for film in own]
    samples = {name: _spread([film for film in films if name in film.structures]) for name in structures}

    def as_sampled(film: CachedFilm) -> Example:
        example = film.load()
        return Example(example.image, {name: example.masks[name] for name in samples if film in samples[name]})

    sampled = dict.fromkeys(film for sample in samples.values() for film in sample)
    fits = fits_of(bundled_predictor(), map(as_sampled, sampled))
    return [
        Agreement(name, len(sample), {head: 100 * median(own) for head, own in fits[name].items()})
        for name, sample in samples.items()
        if sample
    ]


def _spread(films: list[CachedFilm]) -> list[CachedFilm]:
    count = min(len(films), _SAMPLE)
    return [films[index * len(films) // count] for index in range(count)]
