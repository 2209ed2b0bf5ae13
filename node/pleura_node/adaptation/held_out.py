"""Whether adapting helped: cross-validation on the labelled films."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from statistics import mean

from pleura_node.adaptation.inputs import PatientFilm
from pleura_node.adaptation.plan import plan
from pleura_node.adaptation.report import NOTICEABLE, Score
from pleura_node.adaptation.tuning import Tuning, tune
from pleura_node.metrics import jaccard
from pleura_node.segmentation.predictor import Predictor
from pleura_node.training.example import Example
from pleura_shared.model.file import Model
from pleura_shared.progress import say

FOLDS = 3
_GAP_CLOSED = 0.25  # after K films, two more close this / (K + 2) of the gap between fitted films and others


def cross_validate(start: Model, labelled: list[PatientFilm]) -> tuple[dict[str, Score], list[Tuning]]:
    """The score of each structure that two films have, and the folds' tunings. A fold is planned afresh."""
    tunings = []
    before: dict[str, list[float]] = defaultdict(list)
    after, seen = before.copy(), before.copy()
    for number, (used, held) in enumerate(_folds(labelled), 1):
        say(f"Checking on films that are left out, fold {number}.")
        model = start
        for group in plan(start, used):
            tunings.append(tuning := tune(group, used))
            model = group.succeeding(model, tuning.network(), len(used))
        for scores, scored, films in ((before, start, held), (after, model, held), (seen, model, used)):
            for name, score in _scores(scored, films):
                if any(name in film.masks for film in used):
                    scores[name].append(score)
    by_structure = {
        name: Score(
            len(own),
            mean(before[name]) if before[name] else None,
            mean(own),
            _GAP_CLOSED * (mean(seen[name]) - mean(own)) / (len(own) + 2) >= NOTICEABLE,
        )
        for name, own in sorted(after.items())
    }
    return by_structure, tunings


def _folds(films: list[PatientFilm]) -> Iterator[tuple[list[Example], list[Example]]]:
    """The films to fit, and those to score. A patient's stay together, unless there is but one patient."""
    if len({film.patient for film in films}) == 1:
        films = [replace(film, patient=str(place)) for place, film in enumerate(films)]
    alike_together = sorted(films, key=lambda film: sorted(film.masks))  # so that a rare structure meets several folds
    patients = list(dict.fromkeys(film.patient for film in alike_together))
    for fold in range(min(FOLDS, len(patients)) if len(patients) > 1 else 0):
        held = patients[fold::FOLDS]
        yield [film for film in films if film.patient not in held], [film for film in films if film.patient in held]


def _scores(model: Model, films: list[Example]) -> Iterator[tuple[str, float]]:
    predictor = Predictor(model)
    for film in films:
        if names := [name for name in film.masks if name in model.card.structures]:
            for name, found in predictor(film.image[0].numpy(), names).items():
                yield name, 100 * jaccard(found.mask, film.masks[name].numpy() > 0.5)
