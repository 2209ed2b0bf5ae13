"""The grid of a film's stored pixels, which its masks must share."""

from dataclasses import dataclass, field
from typing import Self

import numpy as np
from numpy.typing import NDArray

from pleura_node.datasets.errors import BadLabel
from pleura_node.imaging import header
from pleura_node.imaging.film import Film, Orientation

ITK_AXES = np.eye(2, 3)  # what ITK gives a picture that does not say how it lies
_PARALLEL = 0.99  # a cosine


@dataclass(frozen=True)
class Grid:
    shape: tuple[int, ...]
    axes: tuple[NDArray, ...] = (ITK_AXES,)  # where a tool may take its rows and columns to run, in DICOM's LPS
    exif: Orientation = field(default_factory=Orientation)  # how a viewer turns it

    @classmethod
    def of(cls, film: Film) -> Self:
        if film.header is None:
            return cls(film.stored_shape, exif=film.orientation)
        cosines = header.numbers(film.header, "ImageOrientationPatient")
        if len(cosines) != ITK_AXES.size:  # few radiographs have the tag
            return cls(film.stored_shape)
        return cls(film.stored_shape, (np.reshape(cosines, ITK_AXES.shape), ITK_AXES))

    def check(self, shape: tuple[int, ...], source: str) -> None:
        if shape == self.shape:
            return
        found, wanted = (" by ".join(map(str, sizes[::-1])) for sizes in (shape, self.shape))
        hint = "; it may be turned or transposed" if shape == self.shape[::-1] else ""
        raise BadLabel(f"{source} is {found} pixels, and the film is {wanted}{hint}")


def turn_onto(directions: NDArray, film_axes: tuple[NDArray, ...]) -> Orientation:
    """The turn onto the film of a plane whose rows and columns run in `directions`. No turn if they tell nothing."""
    unit = directions / np.linalg.norm(directions, axis=1, keepdims=True).clip(min=np.finfo(float).tiny)
    for axes in film_axes:
        cosines = unit @ axes.T
        for transpose in (False, True):
            across, down = np.diag(cosines[::-1] if transpose else cosines)
            if min(abs(across), abs(down)) > _PARALLEL:
                return Orientation(transpose, flip_rows=bool(down < 0), flip_columns=bool(across < 0))
    return Orientation()
