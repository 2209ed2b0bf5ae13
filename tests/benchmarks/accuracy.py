"""Accuracy at sites that took no part. Finished runs in --work are reused, so it can be stopped and resumed."""

import itertools
import shutil
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
from common import arguments, jaccard, pleura, square

THREE = ("wingspan", "openist", "shenzhen")
USUAL = (("montgomery", "lungs"), ("wingspan-f", "heart"))
PAIRS = {
    ("openist", "shenzhen"): "montgomery",
    ("openist", "montgomery"): "shenzhen",
    ("shenzhen", "montgomery"): "openist",
}
EPSILONS = (0.5, 1, 4, 8)


class Setting(NamedTuple):
    sources: tuple = THREE  # none: the starting weights alone
    targets: tuple = USUAL
    epsilon: float = 1
    translator: bool = True
    runs: int = 1

    @property
    def name(self):
        return f"{'+'.join(self.sources) or 'start'}-{self.epsilon:g}{'' if self.translator else '-no-translator'}"


MAIN, START = Setting(runs=3), Setting(sources=())
SWEEP = [MAIN if epsilon == 1 else Setting(epsilon=epsilon) for epsilon in EPSILONS]
SETTINGS = [
    START,
    MAIN,
    *(Setting(sources, ((target, "lungs"),), runs=3) for sources, target in PAIRS.items()),
    *(setting for setting in SWEEP if setting != MAIN),
    *(Setting((site,)) for site in THREE),
    Setting(translator=False, runs=2),
]


def run_once(cxr, work, setting, number):
    model = work / f"{setting.name}-{number}.safetensors"
    if setting.sources and not model.exists():
        options = ["--epsilon", setting.epsilon, *["--no-translator"] * (not setting.translator)]
        pleura("simulate", *(cxr / site for site in setting.sources), *options, "--out", model)
    scores = []
    for site, structure in setting.targets:
        results = work / f"{model.stem}-{site}"
        if not (results / "report.html").exists():
            pleura("segment", cxr / site / "images", "--out", results, *["--model", model] * bool(setting.sources))
        scores.append(jaccard(results, cxr / site, structure))
    return scores


def translation(cxr, work, films=40):
    """Over each ordered pair of sources: the gap between mean grey-level quantiles, and how well the masks fit."""

    def quantiles(folder):
        return np.mean([np.sort(square(path), None) for path in folder.iterdir() if path.name[0] != "."], 0)

    model, samples = work / f"{MAIN.name}-0.safetensors", work / "samples"
    for site in THREE:
        (samples / site).mkdir(parents=True, exist_ok=True)
        paths = sorted((cxr / site / "images").iterdir())
        for path in paths[:: len(paths) // films][:films]:
            shutil.copyfile(path, samples / site / path.name)
    gaps, fits = [], []
    for source, target in itertools.permutations(THREE, 2):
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


def plot(scores, path):
    from matplotlib.figure import Figure

    figure = Figure((7, 2.6), layout="constrained")
    for index, (axes, (site, structure)) in enumerate(zip(figure.subplots(1, 2), USUAL, strict=True)):
        axes.plot(EPSILONS, [scores[setting].mean(0)[index] for setting in SWEEP], "o-", label="federated")
        axes.axhline(scores[START][0, index], color="grey", linestyle="--", label="starting weights")
        axes.set(xscale="log", xlabel="ε", ylabel="Jaccard", title=f"{site}, {structure}")
        axes.set_xticks(EPSILONS, map(str, EPSILONS))
        axes.minorticks_off()
        axes.margins(y=0.4)
    axes.legend(frameon=False)
    figure.savefig(path, dpi=120)


def main():
    parser = arguments(__doc__)
    parser.add_argument("--jobs", type=int, default=1, help="runs at once")
    options = parser.parse_args()
    cxr, work = options.data / "cxr", options.work
    work.mkdir(parents=True, exist_ok=True)
    scores = {}
    with ThreadPoolExecutor(options.jobs) as pool:
        runs = {one: [pool.submit(run_once, cxr, work, one, number) for number in range(one.runs)] for one in SETTINGS}
        for setting, futures in runs.items():
            scores[setting] = np.array([future.result() for future in futures])
            for target, values in zip(setting.targets, scores[setting].T, strict=True):
                print(setting.name, *target, f"{values.mean():.2f}", values.round(2), flush=True)
    plot(scores, work / "epsilon.png")
    translation(cxr, work)


if __name__ == "__main__":
    main()
