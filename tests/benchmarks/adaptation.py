"""Adaptation's accuracy and what each part adds; its speed against `--preset paper`; and the paper's episodes."""

import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import torch
from common import arguments

from pleura_node.adaptation.distillation import MAX_DISTILLED, distil
from pleura_node.datasets.folder import LabelledFolder
from pleura_node.evaluation.episodes import episodes_in_words, run_episodes
from pleura_node.segmentation.predictor import Predictor, tidy
from pleura_node.training.example import Example
from pleura_node.tvgtanet.fit import candidate_prompts
from pleura_node.tvgtanet.presets import DEFAULT
from pleura_shared.device import best_device
from pleura_shared.model.file import Model
from pleura_shared.model.networks import resize

# Site, structure, labelled films, and whether other films are given unlabelled
CASES = [
    ("hannover", "lungs", 1, False),
    ("hannover", "lungs", 5, False),
    ("montgomery", "lungs", 5, False),
    ("wingspan-f", "heart", 5, False),
    ("montgomery", "lungs", 1, False),
    ("wingspan-f", "heart", 1, False),
    ("hannover", "lungs", 1, True),
    ("montgomery", "lungs", 0, True),
]
SLOW_FILMS = 20  # the stages that run ResNet-50 are scored on so many films


def jaccard(logits, films, structure):
    masks = [
        (tidy(structure, one.cpu().numpy()), film.masks[structure].numpy() > 0.5)
        for one, film in zip(logits, films, strict=False)
    ]
    return 100 * np.mean([(found & truth).sum() / (found | truth).sum() for found, truth in masks])


def one_draw(model, folder, structure, count, with_unlabelled, seed):
    """Scores on the patients whose films were not drawn, with or without labels."""
    patients = folder.listed_patients()[0]
    order = [str(name) for name in np.random.default_rng(seed).permutation(list(folder.images))]
    given = order[: count + with_unlabelled * MAX_DISTILLED // 2]
    rest = [folder.read(name).example() for name in order if patients[name] not in {patients[one] for one in given}]
    films = [folder.read(name).example() for name in given]
    torch.manual_seed(0)
    candidates = candidate_prompts(model.card.default_structures, {}, DEFAULT)
    distilled = distil(model, films[:count], [Example(film.image, {}) for film in films[count:]], candidates)

    index, teacher = model.card.structures.index(structure), distilled.teacher
    images = [film.image[None].to(best_device()) for film in rest]
    with torch.no_grad():
        networks = model.network, teacher.network, distilled.network
        before, tuned, final = ([resize(network(image), 256)[0, index] for image in images] for network in networks)
    alone = [teacher.branch(image)[index] for image in images[:SLOW_FILMS]]
    fused = [a.lerp(b, teacher.shares[index]) for a, b in zip(tuned, alone, strict=False)]
    gain = jaccard(fused, rest, structure) - jaccard(tuned[:SLOW_FILMS], rest, structure)
    return [*(jaccard(logits, rest, structure) for logits in (before, tuned, final, alone)), gain]


def accuracy(options):
    model = Model.load(options.model)
    np.set_printoptions(suppress=True)
    print("case: unadapted, tuned, final, TVGTANet alone, fusion's gain; then each draw's gain")
    for site, structure, count, with_unlabelled in CASES[options.first : options.last]:
        folder = LabelledFolder(options.data / "cxr" / site)
        draws = np.array([one_draw(model, folder, structure, count, with_unlabelled, seed) for seed in range(3)])
        case = f"{site} {structure}, {count} labelled{', others unlabelled' * with_unlabelled}:"
        print(case, draws.mean(0).round(2), (draws[:, 2] - draws[:, 0]).round(2), flush=True)


def speed(options):
    """One labelled film and one query, as in the paper's 1-shot task."""
    source, task = options.data / "cxr" / "montgomery", options.work / "task"
    films = sorted((source / "images").iterdir())
    for path in (*films[:2], source / "lungs" / f"{films[0].stem}.png"):
        (task / path.parent.name).mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, task / path.parent.name / path.name)
    for preset, extra in (("default", ["--model", options.model]), ("paper", [])):
        out, start = options.work / f"{preset}.safetensors", time.monotonic()
        command = [sys.executable, "-m", "pleura", "adapt", task, "--out", out, "--preset", preset, *extra]
        _, status, usage = os.wait4(subprocess.Popen(command, stderr=subprocess.DEVNULL).pid, 0)
        assert status == 0
        seconds, predictor, folder = time.monotonic() - start, Predictor.load(out), LabelledFolder(source)
        images = [folder.read(name, predictor.input_format).image for name in list(folder.images)[:20]]
        start = time.monotonic()
        for image in images:
            predictor(image)
        print(
            f"{preset}: adapts in {seconds:.0f} s ({usage.ru_utime + usage.ru_stime:.0f} CPU s, "
            f"{usage.ru_maxrss / 2**20:.2f} GB), then {(time.monotonic() - start) / len(images):.3f} s a film"
        )


def episodes(options):
    folders = [options.data / "cxr" / site for site in ("shenzhen", "montgomery")]
    for shots in (1, 5):
        print(*episodes_in_words(run_episodes(folders, 100, shots)), sep="\n", flush=True)


def main():
    parser = arguments(__doc__)
    parser.add_argument("part", choices=["accuracy", "speed", "episodes"])
    parser.add_argument("--model", type=Path, help="the three-site model at ε = 1")
    parser.add_argument("--first", type=int, help="with --last, a slice of the accuracy cases")
    parser.add_argument("--last", type=int)
    options = parser.parse_args()
    {"accuracy": accuracy, "speed": speed, "episodes": episodes}[options.part](options)


if __name__ == "__main__":
    main()
