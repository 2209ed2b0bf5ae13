"""Where a film and its masks become the networks' square."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from pleura_node.datasets.fit import check_masks
from pleura_node.imaging.film import Film, Grey, InputFormat, Mask
from pleura_node.training.example import Example


@dataclass(frozen=True)
class LabelledFilm:
    """A film and its masks, upright on the networks' square."""

    id: str
    image: Grey
    masks: dict[str, NDArray[np.uint8]]  # from 0 to 255
    empty: tuple[str, ...] = ()  # structures whose masks are empty, so that the film is unlabelled for them

    @classmethod
    def of(cls, image_id: str, film: Film, masks: dict[str, Mask], input_format: InputFormat) -> Self:
        """`masks` are on the film's stored grid. Raises `BadLabel` if one plainly does not lie as the film does."""
        drawn = {structure: mask for structure, mask in masks.items() if mask.any()}
        check_masks(film, drawn)
        small = {structure: film.small_mask(mask, input_format) for structure, mask in drawn.items()}
        return cls(image_id, film.small(input_format), small, tuple(sorted(masks.keys() - drawn.keys())))

    def example(self) -> Example:
        return Example.of(self.image, self.masks)


def empty_masks_in_words(image_id: str, structures: tuple[str, ...]) -> list[str]:
    return [f"{image_id}: its mask of the {name} is empty, so it counts as not labelled" for name in structures]
