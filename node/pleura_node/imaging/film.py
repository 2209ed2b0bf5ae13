"""A radiograph, read and turned upright."""

from dataclasses import dataclass, field

import cv2
import numpy as np
from numpy.typing import NDArray
from pydicom import Dataset

from pleura_shared.errors import PleuraError

Grey = NDArray[np.float32]
Mask = NDArray[np.bool_]
SMALLEST_SIDE = 64
MOST_PIXELS = 100_000_000


class UnusableFile(PleuraError):
    """This file cannot serve as a frontal chest film. The text is the reason, and holds no patient detail."""


def check_size(rows: int, columns: int) -> None:
    if min(rows, columns) < SMALLEST_SIDE:
        raise UnusableFile(f"too small: {columns} by {rows} pixels, and the least is {SMALLEST_SIDE} a side")
    if rows * columns > MOST_PIXELS:
        raise UnusableFile(f"too large: {columns} by {rows} pixels, and the most is {MOST_PIXELS // 10**6} million")


def resample(plane: NDArray, rows: int, columns: int) -> NDArray:
    shrinking = rows <= plane.shape[0] and columns <= plane.shape[1]
    return cv2.resize(plane, (columns, rows), interpolation=cv2.INTER_AREA if shrinking else cv2.INTER_LINEAR)


@dataclass(frozen=True)
class Orientation:
    """How to get from the stored grid to the upright view, where the patient's left is on the right."""

    transpose: bool = False
    flip_rows: bool = False
    flip_columns: bool = False

    def upright(self, stored: NDArray) -> NDArray:
        return np.ascontiguousarray(self._flip(stored.T if self.transpose else stored))

    def stored(self, upright: NDArray) -> NDArray:
        flipped = self._flip(upright)
        return np.ascontiguousarray(flipped.T if self.transpose else flipped)

    def then(self, turn: "Orientation") -> "Orientation":
        """This one followed by `turn`, as one."""
        rows, columns = (self.flip_columns, self.flip_rows) if turn.transpose else (self.flip_rows, self.flip_columns)
        return Orientation(self.transpose != turn.transpose, rows != turn.flip_rows, columns != turn.flip_columns)

    def _flip(self, plane: NDArray) -> NDArray:
        return plane[:: -1 if self.flip_rows else 1, :: -1 if self.flip_columns else 1]


@dataclass(frozen=True)
class View:
    """The square that a network sees. In colour, any picture is accepted, radiograph or not."""

    side: int = 256
    colour: bool = False


GREY = View()


@dataclass(frozen=True)
class Film:
    grey: Grey  # upright and full size, from 0 (air) to 1 (bone)
    orientation: Orientation = field(default_factory=Orientation)
    header: Dataset | None = None  # without its pixels
    notes: tuple[str, ...] = ()
    rgb: Grey | None = None  # (3, rows, columns), of a picture that was read in colour

    def small(self, view: View = GREY) -> Grey:
        """(side, side), or (3, side, side) in colour."""
        if not view.colour:
            return resample(self.grey, view.side, view.side)
        return np.stack(
            [resample(plane, view.side, view.side) for plane in ([self.grey] * 3 if self.rgb is None else self.rgb)]
        )

    def small_mask(self, stored: NDArray[np.bool_], view: View) -> NDArray[np.uint8]:
        """A mask on the same square, with 255 for a pixel that is wholly inside."""
        return resample(self.orientation.upright(stored).view(np.uint8) * np.uint8(255), view.side, view.side)

    @property
    def stored_shape(self) -> tuple[int, ...]:
        return self.grey.shape[::-1] if self.orientation.transpose else self.grey.shape
