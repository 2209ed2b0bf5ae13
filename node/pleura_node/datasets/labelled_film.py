"""Where a film and its masks become the networks' square."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from pleura_node.datasets.fit import check_masks
from pleura_node.imaging.film import Film, Grey, InputFormat, Mask, resample
from pleura_node.segmentation.screening import screen
from pleura_node.training.example import Example

THUMBNAIL_SIDE = 64


@dataclass(frozen=True)
class LabelledFilm:
    """A film and its masks, upright and framed on the networks' square."""

    id: str
    image: Grey
    masks: dict[str, NDArray[np.uint8]]  # from 0 to 255
    empty: tuple[str, ...]  # structures whose masks are empty, so that the film is unlabelled for them
    thumbnail: Grey  # of the whole film, since another window can give one exposure another frame

    @classmethod
    def of(cls, image_id: str, film: Film, masks: dict[str, Mask], input_format: InputFormat) -> Self:
        """`masks` are on the film's stored grid. Raises `UnusableFile` for a bad one, or a film that is no chest."""
        drawn = {structure: mask for structure, mask in masks.items() if mask.any()}
        screening = screen(film)
        check_masks(screening, drawn)
        seen = film if input_format.colour else screening.chest()
        return cls(
            image_id,
            seen.small(input_format),
            {structure: seen.small_mask(mask, input_format) for structure, mask in drawn.items()},
            empty=tuple(sorted(masks.keys() - drawn.keys())),
            thumbnail=resample(seen.grey, THUMBNAIL_SIDE, THUMBNAIL_SIDE),
        )

    def example(self) -> Example:
        return Example.of(self.image, self.masks)


def empty_masks_in_words(image_id: str, structures: Iterable[str]) -> list[str]:
    return [f"{image_id}: its mask of the {name} is empty, so it counts as not labelled" for name in structures]
