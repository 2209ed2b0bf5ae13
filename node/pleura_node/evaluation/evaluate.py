"""`pleura evaluate`: a model's masks against a labelled folder's, film by film, at 256 px."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from pleura_node.datasets.errors import BadLabel
from pleura_node.datasets.fit import check_masks
from pleura_node.datasets.folder import LabelledFolder
from pleura_node.datasets.grid import Grid
from pleura_node.datasets.labelled_film import empty_masks_in_words
from pleura_node.datasets.pairs import Labelled, LabelledPairs, Pair
from pleura_node.imaging.film import GREY, Frame, InputFormat, Mask, UnusableFile
from pleura_node.metrics import dice, hd95, jaccard
from pleura_node.parallel import in_parallel
from pleura_node.segmentation.measurement import measure
from pleura_node.segmentation.predictor import Predictor
from pleura_node.segmentation.quality import Verdict, judge
from pleura_node.segmentation.screening import Screening, screen
from pleura_shared.errors import PleuraError, listing
from pleura_shared.model.card import STARTING_WEIGHTS, read_card
from pleura_shared.model.dimensions import SIDE
from pleura_shared.progress import track

_WORST = 5
RESAMPLES = 2000  # of a bootstrap
_MISS = {"jaccard": 0.0, "dice": 0.0}


@dataclass
class _Outcome:
    id: str
    scores: dict[str, dict[str, float]] = field(default_factory=dict)  # by structure, then measure
    ctr_error: float | None = None
    problems: list[str] = field(default_factory=list)


def evaluate(
    labelled: Path | Iterable[Pair], model: Path | None = None, baseline: Path | None = None
) -> dict[str, Any]:
    """Jaccard and Dice run from 0 to 100. A labelled film that gets no mask is a miss, and scores 0.

    With a `baseline` model, each structure also has its gain over that one on the same films.
    """
    drawn = read_card(model or STARTING_WEIGHTS).structures
    folder = LabelledFolder(labelled, drawn) if isinstance(labelled, Path) else LabelledPairs(labelled)
    ambiguous = folder.problems if isinstance(folder, LabelledFolder) else []
    structures = [name for name in drawn if name in folder.labelled_structures]
    if not structures:
        missing = f"There are no masks for the model's structures: {', '.join(drawn)}."
        raise PleuraError("\n".join([missing, *folder.notes(), *ambiguous]))
    predictors = [_predictor(path, structures) for path in ((model, baseline) if baseline else (model,))]
    work = in_parallel(lambda image_id: _score_film(folder, predictors, image_id), folder.images)
    by_film = list(track(work, "Evaluating", len(folder.images)))
    outcomes = [own[0] for own in by_film]
    earlier = [own[1] for own in by_film] if baseline else None
    return {
        "films": len(outcomes),
        "structures": {name: _summarise(name, outcomes) | _compared(name, outcomes, earlier) for name in structures},
        "ctr_error": _mean([outcome.ctr_error for outcome in outcomes if outcome.ctr_error is not None]),
        "problems": [*ambiguous, *(problem for outcome in outcomes for problem in outcome.problems)],
        "automatic_segs": folder.automatic_segs if isinstance(folder, LabelledFolder) else 0,
        "notes": folder.notes(),
    }


def scores_in_words(scores: dict[str, Any]) -> Iterator[str]:
    def figure(mean: dict[str, Any] | None, digits: int = 1) -> str:
        if mean is None:
            return "not measurable"
        if not mean["interval"]:
            return f"{mean['mean']:.{digits}f}"
        low, high = mean["interval"]
        return f"{mean['mean']:.{digits}f} ({low:.{digits}f} to {high:.{digits}f})"

    yield "Means over films at 256 px, with 95% confidence intervals."
    for name, one in scores["structures"].items():
        yield f"{name}: {one['films']} films, {one['misses']} missed"
        yield f"  Jaccard {figure(one['jaccard'])}, Dice {figure(one['dice'])}, HD95 {figure(one['hd95_px'])} px"
        if one.get("by_film"):
            yield f"  Baseline's Jaccard {figure(one['baseline'])}, paired difference {figure(one['difference'], 2)}"
            yield "  Baseline   Model  Difference  Film"
            for row in one["by_film"]:
                yield f"  {row['baseline']:8.1f}{row['jaccard']:8.1f}{row['difference']:+12.1f}  {row['id']}"
        yield "  Worst: " + ", ".join(f"{film['id']} ({film['jaccard']:.1f})" for film in one["worst"])
    if scores["ctr_error"]:
        yield f"Absolute error of the cardiothoracic ratio: {figure(scores['ctr_error'], 3)}"
    yield from listing("Problems", scores["problems"])
    yield from scores["notes"]


def _predictor(model: Path | None, structures: list[str]) -> Predictor:
    known = read_card(model or STARTING_WEIGHTS).structures
    return Predictor.load(model, [name for name in structures if name in known] or None)


def _score_film(folder: Labelled, predictors: list[Predictor], image_id: str) -> list[_Outcome]:
    """By each predictor. Those that take one format share the work of reading and screening the film."""
    labelled = list(folder.structures_of(image_id))

    @cache
    def read(input_format: InputFormat) -> tuple[Screening, dict[str, Mask]]:
        film = folder.film(image_id, input_format)
        stored = folder.stored_masks(image_id, Grid.of(film))
        labelled[:] = [name for name, mask in stored.items() if mask.any()]
        screening = screen(film)
        check_masks(screening, {name: stored[name] for name in labelled})
        return screening, stored

    def outcome(predictor: Predictor) -> _Outcome:
        try:
            screening, stored = read(predictor.input_format)
            return _scored(image_id, judge(predictor, screening), stored)
        except BadLabel as reason:
            return _Outcome(image_id, problems=[f"{image_id}: {reason} (not scored)"])
        except UnusableFile as reason:
            return _Outcome(image_id, dict.fromkeys(labelled, _MISS), problems=[f"{image_id}: {reason}"])

    return [outcome(predictor) for predictor in predictors]


def _scored(image_id: str, verdict: Verdict, stored: dict[str, Mask]) -> _Outcome:
    labelled = [name for name, mask in stored.items() if mask.any()]
    whole = replace(verdict.film, frame=Frame())  # a label outside the frame counts too
    found = {name: prediction.at_size(SIDE, SIDE) for name, prediction in verdict.predictions.items()}
    truth = {name: whole.small_mask(stored[name], GREY) > 127 for name in labelled if name in found}
    truth = {name: mask for name, mask in truth.items() if mask.any()}
    widths = measure(found) if verdict.measurable else None
    true_widths = measure(truth)
    ctr_error = abs(widths.ratio - true_widths.ratio) if widths and true_widths else None
    scores = {name: _compare(found[name], mask) for name, mask in truth.items()}
    return _Outcome(image_id, scores, ctr_error, empty_masks_in_words(image_id, sorted(stored.keys() - labelled)))


def _compare(found: Mask, truth: Mask) -> dict[str, float]:
    if not found.any():
        return _MISS
    return {"jaccard": 100 * jaccard(found, truth), "dice": 100 * dice(found, truth), "hd95_px": hd95(found, truth)}


def _summarise(structure: str, outcomes: list[_Outcome]) -> dict[str, Any]:
    scored = {outcome.id: outcome.scores[structure] for outcome in outcomes if structure in outcome.scores}
    measures = defaultdict(list)
    for scores in scored.values():
        for name, value in scores.items():
            measures[name].append(value)
    worst = sorted(scored, key=lambda image_id: scored[image_id]["jaccard"])[:_WORST]
    return {
        "films": len(scored),
        "misses": sum(scores is _MISS for scores in scored.values()),
        **{name: _mean(measures[name]) for name in ("jaccard", "dice", "hd95_px")},
        "worst": [{"id": image_id, "jaccard": scored[image_id]["jaccard"]} for image_id in worst],
    }


def _compared(structure: str, outcomes: list[_Outcome], earlier: list[_Outcome] | None) -> dict[str, Any]:
    """Film by film, which cancels how hard each is. A baseline that lacks the structure scores 0."""
    if earlier is None:
        return {}
    rows: list[dict[str, Any]] = []
    for outcome, before in zip(outcomes, earlier, strict=True):
        if structure in outcome.scores:
            now, then = outcome.scores[structure]["jaccard"], before.scores.get(structure, _MISS)["jaccard"]
            rows.append({"id": outcome.id, "jaccard": now, "baseline": then, "difference": now - then})
    return {
        "baseline": _mean([row["baseline"] for row in rows]),
        "difference": _mean([row["difference"] for row in rows]),
        "by_film": rows,
    }


def _mean(values: list[float]) -> dict[str, Any] | None:
    """With a percentile bootstrap over films."""
    if not values:
        return None
    rng, array = np.random.default_rng(0), np.array(values)
    means = [rng.choice(array, len(array)).mean() for _ in range(RESAMPLES)]
    interval = np.percentile(means, (2.5, 97.5)).tolist() if len(values) > 1 else None
    return {"mean": float(array.mean()), "interval": interval, "films": len(values)}
