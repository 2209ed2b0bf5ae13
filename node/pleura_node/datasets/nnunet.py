"""nnU-Net's raw layout: `imagesTr/`, one map of all labels for each film in `labelsTr/`, and `dataset.json`."""

import json
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from pleura_node.datasets.errors import BadLabel
from pleura_node.datasets.grid import Grid
from pleura_node.datasets.masks import MaskFile, mask_id, read_labels
from pleura_node.datasets.names import Part, part_named, structures_named
from pleura_node.imaging.discovery import without_suffix
from pleura_node.imaging.film import Mask
from pleura_shared.errors import PleuraError
from pleura_shared.records import fold

IMAGES, LABELS, DESCRIPTION = "imagesTr", "labelsTr", "dataset.json"
_NO_STRUCTURE = ("background", "foreground", "ignore")


@dataclass(frozen=True)
class LabelMap(MaskFile):
    """Some of the values in a map of several structures."""

    values: tuple[int, ...] = ()
    allowed: tuple[int, ...] = ()

    def read(self, structure: str, grid: Grid) -> Mask:
        source = f"its label map in {LABELS}/"
        labels = read_labels(self.path, grid, source, indices=True).layers[0]
        if labels.ndim != 2:
            raise BadLabel(f"{source} is in colour, and must hold the values that {DESCRIPTION} lists")
        if (stray := ~np.isin(labels, self.allowed)).any():
            raise BadLabel(f"{source} has the value {labels[stray][0]}, which {DESCRIPTION} gives no structure")
        return np.isin(labels, self.values)


class Legend:
    """The labels of `dataset.json`. Version 1 lists them by value; version 2 by name, with one value or several."""

    def __init__(self, path: Path) -> None:
        try:
            labels = json.loads(path.read_bytes())["labels"]
            pairs = [(name, [key]) if key.isdigit() else (key, np.ravel(name)) for key, name in labels.items()]
            self._values = {str(name): tuple(map(int, values)) for name, values in pairs}
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise PleuraError(f'{path} must be JSON that has "labels", as in nnU-Net\'s raw layout.') from error
        self.parts = {name: part_named(name) or Part(fold(name)) for name in self._values}

    def structures(self) -> set[str]:
        return structures_named({part.structure for part in self.parts.values()}) - set(_NO_STRUCTURE)

    def masks(self, path: Path, structure: str) -> list[MaskFile]:
        """A film that is only partly labelled, with `ignore`, is refused."""
        allowed = {0, *(value for name, values in self._values.items() if name != "ignore" for value in values)}
        return [
            LabelMap(path, part.side, self._values[name], tuple(sorted(allowed)))
            for name, part in self.parts.items()
            if part.structure == structure
        ]


def case_id(name: str) -> str | None:
    """None for a channel other than the first.

    >>> case_id("chest_007_0000.nii.gz"), case_id("chest_007_0001.png")
    ('chest_007', None)
    """
    match = re.fullmatch(r"(.+)_0000", mask_id(name) or without_suffix(name))
    return match[1] if match else None
