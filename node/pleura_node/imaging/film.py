"""A radiograph, read and turned upright."""

from dataclasses import dataclass, field

import cv2
import numpy as np
from numpy.typing import NDArray
from pydicom import Dataset

from pleura_shared.errors import PleuraError

Grey = NDArray[np.float32]
Mask = NDArray[np.bool_]
MIN_SIDE = 64
MAX_PIXELS = 100_000_000


class UnusableFile(PleuraError):
    """This file cannot serve as a frontal chest film. The text is the reason, and holds no patient detail."""


def check_size(rows: int, columns: int) -> None:
    if min(rows, columns) < MIN_SIDE:
        raise UnusableFile(f"too small: {columns} by {rows} pixels, and the least is {MIN_SIDE} a side")
    if rows * columns > MAX_PIXELS:
        raise UnusableFile(f"too large: {columns} by {rows} pixels, and the most is {MAX_PIXELS // 10**6} million")


def resample(plane: NDArray, rows: int, columns: int) -> NDArray:
    shrinking = rows <= plane.shape[0] and columns <= plane.shape[1]
    return cv2.resize(plane, (columns, rows), interpolation=cv2.INTER_AREA if shrinking else cv2.INTER_LINEAR)


@dataclass(frozen=True)
class Orientation:
    """How to get from the stored grid to the upright film, where the patient's left is on the right."""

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
class InputFormat:
    """The square that a network sees. In colour, any picture is accepted, radiograph or not."""

    side: int = 256
    colour: bool = False


GREY = InputFormat()


@dataclass(frozen=True)
class Film:
    grey: Grey  # upright and full size, from 0 (air) to 1 (bone)
    orientation: Orientation = field(default_factory=Orientation)
    header: Dataset | None = None  # without its pixels
    notes: tuple[str, ...] = ()
    rgb: Grey | None = None  # (3, rows, columns), of a picture that was read in colour
    doubts: tuple[str, ...] = ()  # reasons for a person to look, such as a tag that the image contradicts

    def small(self, input_format: InputFormat = GREY) -> Grey:
        """(side, side), or (3, side, side) in colour."""
        side = input_format.side
        if not input_format.colour:
            return resample(self.grey, side, side)
        channels = [self.grey] * 3 if self.rgb is None else self.rgb
        return np.stack([resample(channel, side, side) for channel in channels])

    def small_mask(self, stored: NDArray[np.bool_], input_format: InputFormat) -> NDArray[np.uint8]:
        """A mask on the same square, with 255 for a pixel that is wholly inside."""
        upright = self.orientation.upright(stored).view(np.uint8) * np.uint8(255)
        return resample(upright, input_format.side, input_format.side)

    @property
    def stored_shape(self) -> tuple[int, ...]:
        return self.grey.shape[::-1] if self.orientation.transpose else self.grey.shape
