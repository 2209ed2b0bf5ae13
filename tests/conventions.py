"""A way of drawing lungs that no bundled weights know, so that only training can score well on it."""

from PIL import Image

from pleura.phantom_sites import drawn_tightly
from support import read_mask


def draw_lungs_tightly(folder):
    for path in (folder / "lungs").iterdir():
        Image.fromarray(drawn_tightly(read_mask(path))).save(path)
    return folder


def lung_jaccard(scores):
    return scores["structures"]["lungs"]["jaccard"]["mean"]
