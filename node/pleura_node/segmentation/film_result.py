"""One film, from its pixels to all that a model says of it."""

from functools import cached_property

from pleura_node.imaging.film import Film, Grey
from pleura_node.imaging.likeness import Likeness
from pleura_node.imaging.reader import Source, read_film
from pleura_node.segmentation.delineation import Delineation
from pleura_node.segmentation.overlay import LONGER_SIDE
from pleura_node.segmentation.predictor import Predictor
from pleura_node.segmentation.quality import judge
from pleura_node.segmentation.screening import screen


def read_for(predictor: Predictor, source: Source, *, in_full: bool = False) -> Film:
    return read_film(source, predictor.input_format, detail=None if in_full else LONGER_SIDE)


class Findings(Delineation):
    """A film's masks and measurements. Making one raises `UnusableFile` unless the film is a frontal chest."""

    def __init__(self, predictor: Predictor, source: Source, *, in_full: bool = False) -> None:
        """Only crops need a film to be decoded `in_full`."""
        film = read_for(predictor, source, in_full=in_full)
        verdict = judge(predictor, screen(film))
        super().__init__(
            verdict.film,
            verdict.predictions,
            predictor.digest,
            reasons=verdict.doubts,
            measurable=verdict.measurable,
            expected_score=verdict.expected_score,
            drawn=predictor.structures,
        )
        self._predictions = {name: verdict.predictions[name] for name in predictor.structures}
        self._input_format = predictor.input_format
        self.likeness = Likeness.of(film)

    @cached_property
    def probabilities(self) -> dict[str, Grey]:
        """By structure: from 0 to 1, on the same grid as `masks`, and before stray parts and holes are tidied."""
        film = self._film
        upright = {name: found.probabilities_at_size(*film.grey.shape) for name, found in self._predictions.items()}
        return {name: film.orientation.stored(plane) for name, plane in upright.items()}

    @cached_property
    def image(self) -> Grey:
        """What the network saw: (256, 256), from 0 to 1, upright, framed and bone bright."""
        return self._film.small(self._input_format)

    def _repr_jpeg_(self) -> bytes:
        return self.overlay()

    def __repr__(self) -> str:
        ratio = None if self.ctr is None else round(self.ctr, 3)
        return f"Findings(status={self.status!r}, ctr={ratio}, reasons={self.reasons})"
