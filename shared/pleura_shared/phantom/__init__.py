"""Procedural frontal chest radiographs with exact masks. No patient data goes into them.

`draw_chest` makes a body, which is slow; `pose` and `Scanner.expose` make a film of it, which is quick.

>>> import numpy as np
>>> rng = np.random.default_rng(0)
>>> chest = pose(draw_chest(rng), rng)
>>> Scanner.random(rng).expose(chest.attenuation, rng).shape, chest.masks.shape
((256, 256), (7, 256, 256))
"""

from pleura_shared.phantom.chest import STRUCTURES, Body, draw_chest
from pleura_shared.phantom.scanner import Scanner, pose

__all__ = ["STRUCTURES", "Body", "Scanner", "draw_chest", "pose"]
