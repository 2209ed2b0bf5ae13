"""Whether the films that `pleura review` suggests teach more than a random few.

Each draw splits a site's patients into a pool and a test set. The bundled weights are tuned on five films of the
pool, as in the first step of `pleura adapt`, and scored on the test set.
"""

import csv
import random

import numpy as np
import torch
from common import arguments

from pleura_node.adaptation.decisions import tuning_share
from pleura_node.adaptation.tuning import TUNING, blend, train
from pleura_node.datasets.folder import LabelledFolder
from pleura_node.imaging.film import UnusableFile
from pleura_node.metrics import jaccard
from pleura_node.review.session import SUGGESTED
from pleura_node.review.suggestions import Candidate, suggest
from pleura_node.segmentation.film_result import Findings
from pleura_node.segmentation.predictor import Predictor
from pleura_shared.model.file import Model

SITES = {"hannover": "lungs", "children-a": "whole_lungs"}


def read_site(folder, films, predictor):
    """One film of each patient: its example, and what `pleura review` knows of it."""
    labelled = LabelledFolder(folder)
    with (folder / "patients.csv").open() as table:
        by_patient = {row["patient"]: row["id"] for row in csv.DictReader(table)}
    for image_id in random.Random(0).sample(sorted(by_patient.values()), min(films, len(by_patient))):
        try:
            found, example = Findings(predictor, labelled.images[image_id]), labelled.read(image_id).example()
        except UnusableFile:
            continue
        yield example, Candidate(found.likeness, found.expected_score)


def fits(model, structure, examples):
    predictor = Predictor(model)
    found = (predictor(one.image[0].numpy(), [structure])[structure].mask for one in examples)
    return [jaccard(mask, one.masks[structure].numpy() > 0.5) for mask, one in zip(found, examples, strict=True)]


def tuned(model, structure, examples, seed):
    torch.manual_seed(seed)
    trained = train(model.network, examples, {structure: model.card.structures.index(structure)}, (), TUNING)
    share = tuning_share({structure: fits(model, structure, examples)})
    return Model(model.card, blend(model.network, trained, share))


def main():
    parser = arguments(__doc__)
    parser.add_argument("--films", type=int, default=80, help="of each site, at most")
    parser.add_argument("--draws", type=int, default=5)
    options, model = parser.parse_args(), Model.load()
    for site, structure in SITES.items():
        films, scores = list(read_site(options.data / "cxr" / site, options.films, Predictor(model))), []
        for draw in range(options.draws):
            random.Random(draw).shuffle(films)
            pool, test = films[: len(films) // 2], [example for example, _ in films[len(films) // 2 :]]
            choices = range(SUGGESTED), suggest([candidate for _, candidate in pool], [], SUGGESTED)
            models = [model, *(tuned(model, structure, [pool[n][0] for n in chosen], draw) for chosen in choices)]
            scores.append([100 * np.mean(fits(one, structure, test)) for one in models])
            print(site, draw, np.round(scores[-1], 1), flush=True)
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
