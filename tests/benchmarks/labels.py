"""How many sound masks the check of masks refuses, and how many spoilt ones it catches."""

import argparse
import os
from collections import Counter, defaultdict
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from pleura_node.datasets.errors import BadLabel
from pleura_node.datasets.fit import check_masks
from pleura_node.imaging.film import Film, resample
from pleura_node.imaging.reader import read_film
from pleura_node.segmentation.screening import screen
from pleura_shared.model.dimensions import SIDE

SPOILT = {
    "left-right": np.fliplr,
    "upside down": np.flipud,
    "180": partial(np.rot90, k=2),
    "90": np.rot90,
    "transposed": np.transpose,
    "inverted": np.logical_not,
}
ODD_FILMS = {  # each with its sound mask
    "film turned": lambda grey, mask: (np.rot90(grey), np.rot90(mask)),
    "film mirrored": lambda grey, mask: (np.fliplr(grey), np.fliplr(mask)),
    "film negative": lambda grey, mask: (1 - grey, mask),
}


def is_refused(structure, screening, mask):
    try:
        check_masks(screening, {structure: np.ascontiguousarray(mask)})
    except BadLabel:
        return True
    return False


def trials(structure, grey, mask, thorough):
    screening = screen(Film(grey))
    yield "sound", is_refused(structure, screening, mask)
    if thorough:
        for name, change in ODD_FILMS.items():
            odd, its_mask = change(grey, mask)
            yield name, is_refused(structure, screen(Film(np.ascontiguousarray(odd))), its_mask)
        for name, spoil in SPOILT.items():
            yield name, is_refused(structure, screening, spoil(mask))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=os.environ.get("PLEURA_TEST_DATA"), help="holds cxr/")
    parser.add_argument("--spoil", type=int, default=25, help="films of each set whose masks are spoilt too")
    parser.add_argument("--half", type=int, choices=(0, 1), help="only every other film; the check was set on half 0")
    options = parser.parse_args()

    tried, refused = defaultdict(Counter), defaultdict(Counter)
    for site in sorted(path.parent for path in (options.data / "cxr").glob("*/images")):
        films = sorted((site / "images").iterdir())
        for place, path in enumerate(films if options.half is None else films[options.half :: 2]):
            grey = read_film(path).small()
            for file in site.glob(f"*/{path.stem}.png"):
                structure = file.parent.name
                mask = resample(np.asarray(Image.open(file).convert("L")), SIDE, SIDE) > 127
                for trial, verdict in trials(structure, grey, mask, place < options.spoil):
                    for row in (f"{site.name} {structure}", "all"):
                        tried[row][trial] += 1
                        refused[row][trial] += verdict

    columns = ["sound", *ODD_FILMS, *SPOILT]
    print("| Refused |", " | ".join(columns), "|")
    print("|---" * (1 + len(columns)) + "|")
    for row in sorted(tried, key=lambda row: (row == "all", row)):
        print(f"| {row} |", " | ".join(f"{refused[row][name]}/{tried[row][name]}" for name in columns), "|")


if __name__ == "__main__":
    main()
