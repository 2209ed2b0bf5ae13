"""How `node check` grows with a site, and how many near copies it finds with and without comparing all pairs."""

from types import SimpleNamespace
from unittest import mock

import cv2
import numpy as np
from common import arguments, labelled, measured

from pleura_node.datasets import duplicates
from pleura_node.datasets.labelled_film import THUMBNAIL_SIDE
from pleura_node.imaging.film import resample


def growth(options):
    sizes = 1, options.films // 10, options.films
    folders = [labelled(options.work, size) for size in sizes]
    runs = [measured("-m", "pleura", "node", "check", folder) for folder in folders]
    for size, (seconds, peak) in zip(sizes, runs, strict=True):
        print(f"{size} phantoms: {seconds:.1f} s, {peak:.2f} GB")
    start_up, small, large = (seconds for seconds, _ in runs)
    print(f"less start-up, {(large - start_up) / (small - start_up):.1f} times as long")


def exported(pixels, rng):
    """With another window, gamma and size, as a JPEG, and perhaps less a few pixels at its edges."""
    low, high = np.percentile(pixels, (rng.uniform(0, 20), rng.uniform(80, 100)))
    grey = 255 * ((pixels - low) / max(high - low, 1)).clip(0, 1) ** rng.uniform(0.5, 2)
    top, bottom, left, right = rng.integers(0, 4, 4) * rng.integers(2)
    grey = grey[top : grey.shape[0] - bottom, left : grey.shape[1] - right]
    grey = resample(grey, *np.round(rng.uniform(0.4, 1.5) * np.array(grey.shape)).astype(int)).astype(np.uint8)
    return cv2.imdecode(cv2.imencode(".jpg", grey, [cv2.IMWRITE_JPEG_QUALITY, int(rng.integers(30, 95))])[1], 0)


def copies(options):
    films, rng = [], np.random.default_rng(1)
    for path in sorted(options.data.glob("cxr/*/images/*")):
        original = cv2.imread(path, cv2.IMREAD_GRAYSCALE)
        for pixels in (original, exported(original, rng)):
            small = resample(pixels / np.float32(255), THUMBNAIL_SIDE, THUMBNAIL_SIDE)
            films.append(SimpleNamespace(id=len(films), image_uid="", pixel_digest="", thumbnail=small.view))
    made = {f"{number + 1} and {number} look like one exposure" for number in range(0, len(films), 2)}
    for name, limit in (("all pairs", len(films)), ("groups", 0)):
        with mock.patch.object(duplicates, "_ALL_PAIRS", limit):
            found = set(duplicates.find_copies(films, range(len(films))))
        print(f"{name}: {len(found & made)} of {len(made)} copies, and {len(found - made)} other pairs")


def main():
    parts = {part.__name__: part for part in (growth, copies)}
    parser = arguments(__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--films", type=int, default=20_000)
    options = parser.parse_args()
    parts[options.part](options)


if __name__ == "__main__":
    main()
