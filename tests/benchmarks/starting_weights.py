"""The bundled weights through `pleura segment`: each structure's accuracy, and what quality control lets through."""

import csv
from pathlib import Path

import numpy as np
from common import arguments, film_scores, fresh, jaccard, pleura
from PIL import Image

from degrade import degraded

ROWS = [  # a set, the structure that is drawn, and the folder that labels it
    ("montgomery", "lungs", "lungs"),
    ("wingspan-f", "heart", "heart"),
    ("children-test", "whole_lungs", "whole_lungs"),
    ("hannover", "whole_lungs", "lungs"),
    ("covid-anatomy", "mediastinum", "mediastinum"),
    ("covid-anatomy", "airways", "airways"),
]
FRONTAL = ("montgomery", "wingspan", "nih", "children-test", "children-b", "hannover", "covid-anatomy")
MIRRORED = "may be mirrored"


def segmented(options, films, *more):
    out = fresh(options.work / "segmented")
    pleura("segment", films, "--out", out, *more, *(["--model", options.model] if options.model else []))
    return out


def rows(results):
    with (results / "results.csv").open(newline="", encoding="utf-8") as table:
        return list(csv.DictReader(table))


def tally(name, found):
    counts = {status: sum(row["status"] == status for row in found) for status in ("ok", "review", "skipped")}
    ratios, mirrored = sum(bool(row["ctr"]) for row in found), sum(MIRRORED in row["reason"] for row in found)
    print(f"{name}: {len(found)} films, {counts}, {ratios} with a CTR, {mirrored} called mirrored", flush=True)


def accuracy(options):
    for site, structure, folder in ROWS:
        labelled = options.data / "cxr" / site
        out = segmented(options, labelled / "images", "--structures", structure)
        print(f"{site} {structure}: {jaccard(out, labelled, structure, folder):.2f}", flush=True)


def screening(options):
    tally("not frontal", rows(segmented(options, options.data / "not-frontal")))
    for site in FRONTAL:
        found = rows(segmented(options, options.data / "cxr" / site / "images"))
        with (options.data / "cxr" / site / "patients.csv").open() as table:
            views = {row["id"]: row.get("view", "") for row in csv.DictReader(table)}
        for view in sorted(set(views.values())):
            tally(f"{site} {view}", [row for row in found if views[Path(row["file"]).stem] == view])


def degradation(options):
    """Every third film of three sets, each spoilt in one of eight ways."""
    labelled, cxr = fresh(options.work / "degraded"), options.data / "cxr"
    labels = [path for site in ("openist", "shenzhen", "wingspan") for path in sorted(cxr.glob(f"{site}/lungs/*"))]
    for name in ("images", "lungs"):
        (labelled / name).mkdir(parents=True)
    for seed, label in enumerate(labels[1::3], 1000):
        pixels = np.asarray(Image.open(label.parents[1] / "images" / f"{label.stem}.jpg"))
        for name, plane in zip(
            ("images", "lungs"), degraded(pixels, np.asarray(Image.open(label)) > 0, seed), strict=True
        ):
            Image.fromarray(plane).save(labelled / name / f"{seed}.png")
    scored = list(film_scores(segmented(options, labelled / "images"), labelled, "lungs"))
    drawn = [(row, score) for row, score in scored if row["status"] != "skipped"]
    tally("degraded", [row for row, _ in scored])
    tally("segmented, and under 75", [row for row, score in drawn if score < 0.75])
    tally("segmented, and over 90", [row for row, score in drawn if score > 0.9])
    expected, true = np.array([(float(row["expected_score"]), 100 * score) for row, score in drawn]).T
    print(f"expected score: r = {np.corrcoef(expected, true)[0, 1]:.2f}, off by {np.abs(expected - true).mean():.1f}")


def main():
    parts = {part.__name__: part for part in (accuracy, screening, degradation)}
    parser = arguments(__doc__)
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--model", type=Path, help="another model than the bundled one")
    options = parser.parse_args()
    for name in options.parts:
        parts[name](options)


if __name__ == "__main__":
    main()
