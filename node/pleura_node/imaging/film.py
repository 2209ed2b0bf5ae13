"""A radiograph, read and turned upright."""

from dataclasses import dataclass, field
from functools import cached_property

import cv2
import numpy as np
from numpy.typing import NDArray
from pydicom import Dataset

from pleura_shared.errors import PleuraError

Grey = NDArray[np.float32]
Mask = NDArray[np.bool_]
MIN_SIDE = 64
MAX_PIXELS = 100_000_000
_LARGE = 2**20  # pixels


class UnusableFile(PleuraError):
    """This file cannot serve as a frontal chest film. The text is the reason, and holds no patient detail."""


def check_size(rows: int, columns: int) -> None:
    if min(rows, columns) < MIN_SIDE:
        raise UnusableFile(f"too small: {columns} by {rows} pixels, and the least is {MIN_SIDE} a side")
    if rows * columns > MAX_PIXELS:
        raise UnusableFile(f"too large: {columns} by {rows} pixels, and the most is {MAX_PIXELS // 10**6} million")


def resample(plane: NDArray, rows: int, columns: int) -> NDArray:
    down, across = rows / plane.shape[0], columns / plane.shape[1]
    if plane.size > _LARGE and max(down, across) < 1 / 3:  # OpenCV halves far faster than it shrinks by other factors
        half = cv2.resize(plane, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
        return cv2.resize(half, None, fx=2 * across, fy=2 * down, interpolation=cv2.INTER_AREA)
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

    def inverse(self) -> "Orientation":
        return Orientation(True, self.flip_columns, self.flip_rows) if self.transpose else self

    @property
    def mirrors(self) -> bool:
        """Whether it is a reflection, and not a rotation."""
        return self.transpose ^ self.flip_rows ^ self.flip_columns

    def _flip(self, plane: NDArray) -> NDArray:
        return plane[:: -1 if self.flip_rows else 1, :: -1 if self.flip_columns else 1]


@dataclass(frozen=True)
class Frame:
    """The part of a film that the networks see, in shares of its width and height."""

    left: float = 0.0
    top: float = 0.0
    right: float = 1.0
    bottom: float = 1.0
    mirrored: bool = False  # they see its mirror image, for they know only hearts on the left

    @property
    def edges(self) -> tuple[float, float, float, float]:
        return self.left, self.top, self.right, self.bottom

    @property
    def width(self) -> float:
        return self.right - self.left

    @property
    def height(self) -> float:
        return self.bottom - self.top

    def part(self, inner: "Frame") -> "Frame":
        """`inner` is in shares of this frame."""
        left, right = (self.left + share * self.width for share in (inner.left, inner.right))
        top, bottom = (self.top + share * self.height for share in (inner.top, inner.bottom))
        return Frame(left, top, right, bottom)

    def turned(self, turn: Orientation) -> "Frame":
        left, top, right, bottom = (self.top, self.left, self.bottom, self.right) if turn.transpose else self.edges
        if turn.flip_rows:
            top, bottom = 1 - bottom, 1 - top
        if turn.flip_columns:
            left, right = 1 - right, 1 - left
        return Frame(left, top, right, bottom)

    def cut(self, plane: NDArray) -> NDArray:
        """It shares its memory with `plane`, and is at least one pixel."""
        rows, columns = plane.shape
        top, left = min(round(self.top * rows), rows - 1), min(round(self.left * columns), columns - 1)
        bottom, right = max(round(self.bottom * rows), top + 1), max(round(self.right * columns), left + 1)
        part = plane[top:bottom, left:right]
        return part[:, ::-1] if self.mirrored else part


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
    frame: Frame = field(default_factory=Frame)

    def small(self, input_format: InputFormat = GREY) -> Grey:
        """What is in the frame: (side, side), or (3, side, side) in colour."""
        side = input_format.side
        if not input_format.colour:
            return self._square.copy() if side == GREY.side else resample(self.frame.cut(self.grey), side, side)
        channels = [self.grey] * 3 if self.rgb is None else self.rgb
        return np.stack([resample(self.frame.cut(channel), side, side) for channel in channels])

    def small_mask(self, stored: NDArray[np.bool_], input_format: InputFormat) -> NDArray[np.uint8]:
        """A mask on the same square, with 255 for a pixel that is wholly inside."""
        upright = self.frame.cut(self.orientation.upright(stored)).view(np.uint8) * np.uint8(255)
        return resample(upright, input_format.side, input_format.side)

    @cached_property
    def _square(self) -> Grey:
        return resample(self.frame.cut(self.grey), GREY.side, GREY.side)

    @property
    def stored_shape(self) -> tuple[int, ...]:
        return self.grey.shape[::-1] if self.orientation.transpose else self.grey.shape
