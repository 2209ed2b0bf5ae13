"""The layout of a labelled folder: `images/`, a folder of masks for each structure, and `patients.csv`."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray

from pleura_node.datasets.masks import BadLabel, mask_id, read_mask, read_seg, seg_index
from pleura_node.datasets.names import structure_name, structures_named
from pleura_node.datasets.patients import read_patients
from pleura_node.imaging import header
from pleura_node.imaging.discovery import find_files, without_suffix
from pleura_node.imaging.film import GREY, Film, Grey, InputFormat
from pleura_node.imaging.reader import read_film
from pleura_node.outputs import is_results_folder
from pleura_node.training.example import Example
from pleura_shared.errors import PleuraError
from pleura_shared.records import fold
from pleura_shared.structures import KNOWN


@dataclass(frozen=True)
class LabelledFilm:
    """A film and its masks, upright on the networks' square."""

    id: str
    image: Grey
    masks: dict[str, NDArray[np.uint8]]  # from 0 to 255
    header_patient: str | None

    @classmethod
    def of(cls, image_id: str, film: Film, masks: dict[str, NDArray[np.bool_]], input_format: InputFormat) -> Self:
        """`masks` are on the film's stored grid."""
        small = {structure: film.small_mask(mask, input_format) for structure, mask in masks.items()}
        return cls(image_id, film.small(input_format), small, header.patient(film.header) if film.header else None)

    def example(self) -> Example:
        return Example.of(self.image, self.masks)


class LabelledFolder:
    """`structures` is what the operator declares: the list given, or else the names of the mask folders.

    No patient's files can change it, so it may leave the site. `labelled_structures` may not.
    """

    def __init__(self, root: Path, structures: Iterable[str] | None = None) -> None:
        if not root.is_dir():
            raise PleuraError(f"{root} is not a folder.")
        self.root = root
        self.images: dict[str, Path] = {}
        self.masks: dict[str, dict[str, Path]] = defaultdict(dict)  # by image id, then structure
        self.segs: dict[str, list[Path]] = defaultdict(list)  # by the UID of the image that they label
        self.orphans: list[Path] = []  # masks without a film
        self._labelled: set[str] = set()
        self._by_folded_id: dict[str, list[str]] = defaultdict(list)

        children = [child for child in sorted(root.iterdir()) if not _is_litter(child)]
        images = next((child for child in children if fold(child.name) == "images" and child.is_dir()), None)
        if images is None:
            raise PleuraError(f"{root} has no images/ folder. Put the films there, and masks in lungs/ or heart/.")
        named = structures_named([child.name for child in children if child.is_dir()])
        self.structures = tuple(sorted(named if structures is None else set(map(structure_name, structures))))
        self._wanted = {*self.structures, *(KNOWN if structures is None else ())}  # a SEG needs no folder
        self._table = next((child for child in children if fold(child.name) == "patients.csv"), None)
        for path in find_files(images, skip=_is_litter):
            if not self._add_seg(path):
                self._add_image(without_suffix(path.relative_to(images).as_posix()), path)
        for child in children:
            if child != images:
                self._add_labels(child)
        if not self.images:
            raise PleuraError(f"{images} holds no films.")

    @property
    def labelled_structures(self) -> tuple[str, ...]:
        """Those for which some film has a label. If no list was given, SEGs may add some that were not declared."""
        return tuple(sorted(self._labelled))

    def read(self, image_id: str, input_format: InputFormat = GREY) -> LabelledFilm:
        """Raises `UnusableFile` if the film or one of its labels is bad."""
        film = read_film(self.images[image_id], input_format)
        masks = {name: mask for name, mask in self._seg_masks(film).items() if name in self._wanted}
        masks |= {name: read_mask(path, film.stored_shape) for name, path in self.masks[image_id].items()}
        return LabelledFilm.of(image_id, film, masks, input_format)

    def listed_patients(self) -> tuple[dict[str, str], list[str]]:
        """Each film's patient according to `patients.csv`, and the rows that name no film."""
        patients: dict[str, str] = {}
        strays = []
        for line, name, patient in read_patients(self._table) if self._table else ():
            image_id = self._find(name) or self._find(without_suffix(name.removeprefix("images/")))
            if image_id is None:
                strays.append(f"line {line}: {name}")
            elif fold(patients.setdefault(image_id, patient)) != fold(patient):
                raise PleuraError(f"{self._table}, line {line}: {name} is listed twice, with different patients.")
        return patients, strays

    def _add_image(self, image_id: str, path: Path) -> None:
        if (other := self.images.setdefault(image_id, path)) != path:
            raise PleuraError(f"{other} and {path} have the same id, so a mask could mean either. Rename one.")
        self._by_folded_id[fold(image_id)].append(image_id)

    def _add_seg(self, path: Path) -> bool:
        if not path.is_file() or not (index := seg_index(path)):
            return False
        for image_uid in index[0]:
            self.segs[image_uid].append(path)
        self._labelled |= index[1] & self._wanted
        return True

    def _add_labels(self, child: Path) -> None:
        for path in find_files(child, skip=_is_litter) if child.is_dir() else [child]:
            if self._add_seg(path) or path == child:
                continue
            if not (image_id := self._find(mask_id(path.relative_to(child).as_posix()))):
                self.orphans.append(path)
                continue
            if (structure := fold(child.name)) not in self.structures:
                continue
            if (other := self.masks[image_id].setdefault(structure, path)) != path:
                raise PleuraError(f"{other} and {path} label the same film. Keep one.")
            self._labelled.add(structure)

    def _find(self, name: str) -> str | None:
        alike = self._by_folded_id.get(fold(name), [])
        return name if name in alike else alike[0] if len(alike) == 1 else None

    def _seg_masks(self, film: Film) -> dict[str, NDArray[np.bool_]]:
        masks: dict[str, NDArray[np.bool_]] = {}
        image_uid = header.text(film.header, "SOPInstanceUID") if film.header else ""
        for path in self.segs.get(image_uid, ()):
            for structure, mask in read_seg(path, image_uid, film.stored_shape).items():
                if (masks.setdefault(structure, mask) != mask).any():
                    raise BadLabel(f"two SEG files give it different {structure}; keep one")
        return masks


def _is_litter(path: Path) -> bool:
    return (
        path.name.startswith(".")
        or path.name.lower() in ("thumbs.db", "desktop.ini", "__macosx")
        or is_results_folder(path)
    )
