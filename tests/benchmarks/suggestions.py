"""Whether the films that `pleura review` suggests teach more than a random few.

Each draw splits a site's patients into a pool and a test set. The bundled weights are tuned on five films of the
pool by a plain loop, which takes seconds where `pleura adapt` takes a minute, and are scored on the test set.
"""

import random

import numpy as np
import torch
from common import arguments

from pleura import Segmenter, UnusableFile
from pleura_node.datasets.folder import LabelledFolder
from pleura_node.metrics import jaccard
from pleura_node.review.session import SUGGESTED
from pleura_node.review.suggestions import Candidate, suggest
from pleura_node.training.augmentation import augment
from pleura_shared.model.losses import supervised_loss

SITES = {"hannover": "lungs", "children-a": "whole_lungs"}
STEPS, LEARNING_RATE = 50, 1e-3


def read_site(folder, structure, films):
    """One film of each patient: its image and mask, and what `pleura review` knows of it."""
    labelled, segmenter = LabelledFolder(folder), Segmenter()
    by_patient = {patient: image_id for image_id, patient in labelled.listed_patients()[0].items()}
    for image_id in random.Random(0).sample(sorted(by_patient.values()), min(films, len(by_patient))):
        try:
            found, example = segmenter.segment(labelled.images[image_id]), labelled.read(image_id).example()
        except UnusableFile:
            continue
        yield example.planes((structure,)), Candidate(found.likeness, found.expected_score)


def tune(module, examples):
    optimizer = torch.optim.Adam(module.parameters(), LEARNING_RATE)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, STEPS)
    for step in range(STEPS):
        batch = torch.stack([augment(planes, step * len(examples) + n) for n, planes in enumerate(examples)])
        optimizer.zero_grad()
        supervised_loss(module(batch[:, :1]), batch[:, 1:]).backward()
        optimizer.step()
        schedule.step()


@torch.no_grad()
def score(module, examples):
    pairs = ((module(planes[None, :1])[0, 0] > 0, planes[1] > 0.5) for planes in examples)
    return 100 * np.mean([jaccard(found.numpy(), truth.numpy()) for found, truth in pairs])


def main():
    parser = arguments(__doc__)
    parser.add_argument("--films", type=int, default=80, help="of each site, at most")
    parser.add_argument("--draws", type=int, default=8)
    options = parser.parse_args()
    for site, structure in SITES.items():
        films, scores = list(read_site(options.data / "cxr" / site, structure, options.films)), []
        for draw in range(options.draws):
            random.Random(draw).shuffle(films)
            pool, test = films[: len(films) // 2], [planes for planes, _ in films[len(films) // 2 :]]
            modules = [Segmenter(structures=structure).module for _ in range(3)]
            choices = range(SUGGESTED), suggest([candidate for _, candidate in pool], [], SUGGESTED)
            for module, chosen in zip(modules[1:], choices, strict=True):
                tune(module, [pool[place][0] for place in chosen])
            scores.append([score(module, test) for module in modules])
        untuned, by_chance, suggested = np.transpose(scores)
        gain = suggested - by_chance
        print(
            f"{site}, {len(films)} patients: untuned {untuned.mean():.1f}, random {by_chance.mean():.1f}, "
            f"suggested {suggested.mean():.1f}; difference {gain.mean():+.1f}, from {gain.min():+.1f} to "
            f"{gain.max():+.1f}, better in {np.sum(gain > 0)} of {len(gain)}",
            flush=True,
        )


if __name__ == "__main__":
    main()
