"""What a federation gains over its start, at sites that took no part.

Finished runs in --work are reused, so it can be stopped and resumed.
"""

import itertools
import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
from common import arguments, fresh, jaccard, pleura, square
from PIL import Image
from starting_weights import ROWS

from pleura_shared.model.card import read_card

ADULTS, CHILDREN = ("wingspan", "openist", "shenzhen"), ("children-a", "children-b", "children-c")
NEW = "lung_bases"


class Setting(NamedTuple):
    sources: tuple  # a set's name, perhaps with a way to change it after a colon
    epsilon: float = 1
    runs: int = 3
    options: tuple = ()
    rows: tuple = tuple(ROWS)


def changed(sites, way):
    return tuple(f"{site}:{way}" for site in sites)


SETTINGS = {
    "start": Setting((), runs=1),
    "children": Setting(CHILDREN),
    "unlabelled": Setting(("nih", *changed(CHILDREN[:2], "bare"))),
    "adults": Setting(ADULTS),
    "mixed": Setting((*ADULTS[:2], *CHILDREN[:2])),
    "children-8": Setting(CHILDREN, epsilon=8),
    "new": Setting(changed(CHILDREN, "new"), runs=1, rows=(*ROWS, ("children-test:new", NEW, NEW))),
    "forty": Setting(changed(CHILDREN, "40"), runs=2),
    "hundred": Setting(changed(CHILDREN, "100"), runs=2),
    "two-ways": Setting((*ADULTS[:2], *changed(CHILDREN[:2], "misnamed")), runs=1, options=("--keep-names",)),
    "one-site": Setting(ADULTS[:1], runs=1),
    "no-translator": Setting(CHILDREN, runs=1, options=("--no-translator",)),
}


def site_folder(cxr, work, source):
    """A public set as it is, or a copy that is changed in one way."""
    site, _, way = source.partition(":")
    if not way or (folder := work / way / site).exists():
        return folder if way else cxr / site
    shutil.copytree(cxr / site, folder)
    masks = folder / "whole_lungs"
    if way == "bare":
        shutil.rmtree(masks)
    elif way == "misnamed":
        masks.rename(folder / "lungs")
    elif way == "new":  # the lowest two fifths of the lungs
        (folder / NEW).mkdir()
        for path in masks.iterdir():
            mask = np.asarray(Image.open(path).convert("L")) > 127
            top, bottom = np.flatnonzero(mask.any(1))[[0, -1]]
            mask[: round(top + 0.6 * (bottom - top))] = False
            Image.fromarray(mask).save(folder / NEW / path.name)
    else:
        heading, *rows = (folder / "patients.csv").read_text().splitlines()
        patients = list(dict.fromkeys(row.split(",")[1] for row in rows))[: int(way)]
        kept = [row for row in rows if row.split(",")[1] in patients]
        (folder / "patients.csv").write_text("\n".join([heading, *kept]))
        for path in list(folder.glob("*/*")):
            if path.stem not in {row.split(",")[0] for row in kept}:
                path.unlink()
    return folder


def run_once(cxr, work, name, number):
    """Each row's Jaccard index, and the sites' mean noised gain for each structure."""
    setting, model = SETTINGS[name], work / f"{name}-{number}.safetensors"
    if not (stored := model.with_suffix(".json")).exists():
        if setting.sources and not model.exists():
            sources = [site_folder(cxr, work, source) for source in setting.sources]
            pleura("simulate", *sources, "--epsilon", setting.epsilon, *setting.options, "--out", model)
        results, structures = fresh(work / model.stem), ",".join({row[1] for row in setting.rows})
        options = "--out", results, "--structures", structures, *["--model", model] * bool(setting.sources)
        pleura("segment", work / "unseen", *options)
        scores = [
            jaccard(results, site_folder(cxr, work, site), structure, folder, under=site.partition(":")[0] + "/")
            for site, structure, folder in setting.rows
        ]
        stored.write_text(json.dumps(scores))
        shutil.rmtree(results)
    scores, gains = json.loads(stored.read_text()), read_card(model).gains if setting.sources else ()
    shown = {one.structure: np.mean([g.gain for g in gains if g.structure == one.structure]).round(2) for one in gains}
    print(
        name, number, np.round(scores, 2), *(f"{structure} {gain:+}" for structure, gain in shown.items()), flush=True
    )
    return scores


def translation(cxr, work, films=40):
    """Over each ordered pair of sources: the gap between mean grey-level quantiles, and how well the masks fit."""

    def quantiles(folder):
        return np.mean([np.sort(square(path), None) for path in folder.iterdir() if path.name[0] != "."], 0)

    model, samples = work / "adults-0.safetensors", work / "samples"
    for site in ADULTS:
        (samples / site).mkdir(parents=True, exist_ok=True)
        paths = sorted((cxr / site / "images").iterdir())
        for path in paths[:: len(paths) // films][:films]:
            shutil.copyfile(path, samples / site / path.name)
    gaps, fits = [], []
    for source, target in itertools.permutations(ADULTS, 2):
        moved = work / f"{source}-as-{target}"
        pleura("translate", samples / source, "--model", model, "--to", target, "--out", moved)
        wanted = quantiles(cxr / target / "images")
        gaps.append([np.abs(quantiles(folder) - wanted).mean() for folder in (samples / source, moved)])
        (moved / ".pleura-translations").unlink()
        fits.append([])
        for folder in (samples / source, moved):
            if not (results := work / f"fit-{folder.name}").exists():
                pleura("segment", folder, "--model", model, "--out", results)
            fits[-1].append(jaccard(results, cxr / source, "lungs"))
        shutil.rmtree(moved)
    print("Quantile gap before and after translating: {:.3f}, {:.3f}".format(*np.mean(gaps, 0)))
    print("Lung Jaccard against the source's masks, before and after: {:.1f}, {:.1f}".format(*np.mean(fits, 0)))


def main():
    parser = arguments(__doc__)
    parser.add_argument("settings", nargs="*", default=[*SETTINGS, "translation"], help=", ".join(SETTINGS))
    parser.add_argument("--jobs", type=int, default=1, help="runs at once")
    options = parser.parse_args()
    cxr, work = options.data / "cxr", options.work
    names = [name for name in SETTINGS if name in ("start", *options.settings)]
    for site, _, _ in ROWS:
        shutil.copytree(cxr / site / "images", work / "unseen" / site, dirs_exist_ok=True)
    for name in names:
        for source in (*SETTINGS[name].sources, *(row[0] for row in SETTINGS[name].rows)):
            site_folder(cxr, work, source)

    runs = sorted((number, names.index(name)) for name in names for number in range(SETTINGS[name].runs))
    with ThreadPoolExecutor(options.jobs) as pool:
        futures = [(names[index], pool.submit(run_once, cxr, work, names[index], number)) for number, index in runs]
    scores = {name: np.array([one.result() for own, one in futures if own == name]) for name in names}
    print("Rows:", *(f"{site} {structure};" for site, structure, _ in ROWS))
    for name, found in scores.items():
        gains = found[:, : len(ROWS)] - scores["start"]
        print(f"{name}: {found.mean(0).round(2)}; mean gain {gains.mean():+.2f}; worst of any run {gains.min():+.2f}")
    if "translation" in options.settings:
        translation(cxr, work)


if __name__ == "__main__":
    main()
