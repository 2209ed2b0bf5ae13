"""Draws the README's picture: phantoms from four scanners, as the bundled weights segment them. Usage: FILE.jpg"""

import io
import sys

import numpy as np
from PIL import Image

import pleura
from pleura.demo import RECIPIENT, SOURCES
from pleura_shared.phantom import draw_chest, pose

segmenter, row = pleura.Segmenter(), []
for seed, site in zip((1, 4, 2, 6), [*SOURCES.values(), RECIPIENT], strict=True):
    rng = np.random.default_rng(seed)
    findings = segmenter.segment(site.scanner.expose(pose(draw_chest(rng), rng, 512).attenuation, rng))
    row.append(Image.open(io.BytesIO(findings.overlay())).resize((320, 320), Image.LANCZOS))
Image.fromarray(np.hstack(row)).save(sys.argv[1], quality=88)
