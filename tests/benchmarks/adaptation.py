"""Adaptation's accuracy, what each part adds, its advice on more labels, its speed, and the paper's episodes."""

import resource
from contextlib import ExitStack
from dataclasses import replace
from functools import cache
from pathlib import Path
from unittest.mock import patch

import numpy as np
from accuracy import NEW, site_folder
from common import arguments, fresh, linked, measured

from pleura_node.adaptation import joint
from pleura_node.adaptation.held_out import cross_validate
from pleura_node.adaptation.inputs import PatientFilm
from pleura_node.adaptation.plan import plan
from pleura_node.adaptation.teaching import MAX_UNLABELLED
from pleura_node.adaptation.tuning import tune
from pleura_node.datasets.folder import LabelledFolder
from pleura_node.datasets.grid import Grid
from pleura_node.evaluation.episodes import episodes_in_words, run_episodes
from pleura_node.imaging.film import GREY, Frame, UnusableFile
from pleura_node.segmentation.predictor import Predictor
from pleura_node.segmentation.screening import screen
from pleura_node.training.example import Example
from pleura_node.tvgtanet import adapter_training, fit
from pleura_node.tvgtanet.backbones import Federated, ResNet
from pleura_node.tvgtanet.presets import DEFAULT
from pleura_shared.device import seeded
from pleura_shared.model.file import Model

# Site, structure, labelled films, and whether the model is made to lack the structure
CASES = [
    ("hannover", "lungs", 1, False),
    ("hannover", "lungs", 5, False),
    ("children-test", "whole_lungs", 5, False),
    ("covid-anatomy", "airways", 5, False),
    ("wingspan-f", "heart", 5, False),
    ("montgomery", "lungs", 5, False),
    ("children-test", "whole_lungs", 0, False),
    ("covid-anatomy", "mediastinum", 1, True),
    ("covid-anatomy", "airways", 1, True),
    ("shenzhen", "lungs", 1, False),
    ("openist", "lungs", 1, False),
    ("wingspan-f", "heart", 1, False),
    ("wingspan-f", "heart", 0, False),
    ("covid-anatomy", "airways", 0, False),
    ("covid-anatomy", "airways", 5, True),
    ("shenzhen", "lungs", 5, False),
    ("openist", "lungs", 5, False),
    ("children-test:new", NEW, 5, False),
]
FILMS = 161  # of a site, at most


class Case:
    """A labelled film, screened once. One that is refused scores 0, as in `pleura evaluate`."""

    def __init__(self, folder, image_id, patient):
        film = folder.film(image_id)
        stored, self.patient = folder.stored_masks(image_id, Grid.of(film)), patient
        try:
            self.film = screen(film).chest()
        except UnusableFile:
            self.film = None
            return
        self.example = Example.of(self.film.small(), {n: self.film.small_mask(m, GREY) for n, m in stored.items()})
        self.truth = {n: replace(self.film, frame=Frame()).small_mask(m, GREY) > 127 for n, m in stored.items()}

    def labelled(self, name):
        return PatientFilm(self.example.image, {name: self.example.masks[name]}, self.patient)

    def score(self, name, predict):
        if self.film is None:
            return 0
        found, truth = replace(predict(self), frame=self.film.frame).at_size(256, 256), self.truth[name]
        return 100 * (found & truth).sum() / (found | truth).sum()


@cache
def read_site(path):
    folder = LabelledFolder(path)
    patients = folder.listed_patients()[0]
    chosen = np.random.default_rng(0).permutation(list(folder.images))[:FILMS]
    return [Case(folder, str(image_id), patients[image_id]) for image_id in chosen]


def without(model, name):
    """The model, less that structure's head."""
    del model.network.heads[model.card.structures.index(name)]
    return Model(
        model.card.model_copy(update={"structures": tuple(n for n in model.card.structures if n != name)}),
        model.network,
    )


class Draw:
    """Some labelled films. Those of all other patients are given unlabelled, and are scored."""

    def __init__(self, options, case, seed):
        site, self.name, count, lacking = case
        films = list(
            np.random.default_rng(seed).permutation(read_site(site_folder(options.data / "cxr", options.work, site)))
        )
        self.labelled = [film.labelled(self.name) for film in films if film.film][:count]
        self.rest = [film for film in films if film.patient not in {one.patient for one in self.labelled}]
        self.unlabelled = [Example(film.example.image, {}) for film in self.rest if film.film][:MAX_UNLABELLED]
        self.start = without(Model.load(options.model), self.name) if lacking else Model.load(options.model)

    def score(self, model):
        if self.name not in model.card.structures:
            return np.nan
        predictor = Predictor(model)
        return self.mean(lambda case: predictor.averaged(case.film, [self.name])[self.name])

    def mean(self, predict):
        return np.mean([film.score(self.name, predict) for film in self.rest])

    def tuned(self, labelled):
        """Fine-tuning alone, from the same head."""
        with seeded(0):
            (group,) = plan(self.start, labelled)
            return group.succeeding(self.start, tune(group, labelled).network(), len(labelled))

    def adapted(self, unlabelled):
        """The model, and its teacher."""
        with seeded(0), patch.object(joint, "teach", wraps=joint.teach) as teach:
            model = joint.adapt_jointly(self.start, self.labelled, unlabelled, {})[0]
        return model, teach.call_args.args[0]

    def by_teacher(self, teacher):
        return self.mean(lambda case: teacher(case.example.image)[self.name])


class WithResNet(Federated):
    """Also the last level of each of ResNet-50's three stages."""

    def levels(self, images):
        resnet = ResNet()
        levels = resnet.levels(resnet.standardise(images))
        return [*super().levels(images), levels[3], levels[9], levels[12]]


def table(options, columns, measure):
    print("case:", columns)
    for case in [CASES[number] for number in options.cases or range(len(CASES))]:
        draws = np.array([measure(Draw(options, case, options.seed + seed)) for seed in range(options.draws)])
        means, each = (" ".join(f"{one:.2f}" for one in row) for row in (draws.mean(0), draws[:, -1] - draws[:, 0]))
        print(*case, f": {means}; last less first, by draw: {each}", flush=True)


def accuracy(options):
    def measure(draw):
        model, teacher = draw.adapted(draw.unlabelled)
        averaged = teacher.group.succeeding(draw.start, teacher.tuned, len(draw.labelled))
        return [draw.score(one) for one in (draw.start, draw.tuned(draw.labelled), averaged, model)]

    table(options, "unadapted, tuned alone, averaged with the folds, final", measure)


def parts(options):
    """TVGTANet's parts are judged by the teacher's score, which spares the student's noise."""

    def teacher_with(draw, *patches):
        with ExitStack() as stack:
            stack.enter_context(patch.object(joint, "teach", lambda teacher, *_: teacher.tuned))
            stack.enter_context(patch.object(joint, "cross_validate", lambda *_: ({}, [])))
            for one in patches:
                stack.enter_context(one)
            return draw.adapted(draw.unlabelled)[1]

    def measure(draw):
        asked = []  # CLIP's answer is the same each time

        def once(*inputs, ask=fit._pseudo_label):
            asked[:] = asked or [ask(*inputs)]
            return asked[0]

        def fit_without_clip(backbone, supports, queries, trust, preset):
            return adapter_training.fit_adapters(backbone, supports, queries, 0 * trust, preset)

        with patch.object(fit, "_pseudo_label", once):
            whole = teacher_with(draw)
            unfitted = teacher_with(draw, patch.object(adapter_training, "STEPS", 0))
            no_clip = teacher_with(draw, patch.object(fit, "fit_adapters", fit_without_clip))
            with_resnet = teacher_with(draw, patch.object(joint, "Federated", WithResNet))
        scores = [draw.by_teacher(replace(whole, votes={draw.name: 0}))]
        scores += [draw.by_teacher(replace(whole, branch=one.branch)) for one in (with_resnet, unfitted, no_clip)]
        with patch.object(whole.branch, "preset", replace(DEFAULT, classifier_share=1.0)):
            scores.append(draw.by_teacher(whole))
        return [*scores, draw.by_teacher(replace(whole, votes={draw.name: 1})), draw.by_teacher(whole)]

    table(
        options,
        "tuned; fused with ResNet-50, with unfitted adapters, without CLIP, without attention; TVGTANet alone; fused",
        measure,
    )


def advice(options):
    def measure(draw):
        few = draw.labelled[:3]
        with seeded(0):
            score = cross_validate(draw.start, few)[0][draw.name]
        on_three, on_five = (draw.score(draw.tuned(films)) for films in (few, draw.labelled))
        print(f"  told to label more: {score.more_labels_would_pay}; two more gave {on_five - on_three:+.2f}")
        return [on_three, score.after, score.more_labels_would_pay, on_five]

    options.cases = options.cases or [number for number, case in enumerate(CASES) if case[2] == 5]
    table(options, "tuned on three, its cross-validation, the share told to label more, tuned on five", measure)


def speed(options):
    """One labelled film, start-up included."""
    source, task = options.data / "cxr" / "montgomery", fresh(options.work / "task")
    first, *others = sorted((source / "images").iterdir())
    linked([first], task / "images", 1)
    linked([source / "lungs" / f"{first.stem}.png"], task / "lungs", 1)
    unlabelled = "--unlabelled", linked(others, options.work / "unlabelled", 32)
    model = ["--model", options.model] if options.model else []
    runs = {"no other film": model, "32 unlabelled": [*model, *unlabelled]}
    if options.paper:
        runs["paper"] = ["--preset", "paper", *unlabelled]
    for name, extra in runs.items():
        before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        peak = measured("-m", "pleura", "adapt", task, "--out", options.work / "adapted.safetensors", *extra)[1]
        print(f"{name}: {sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before:.1f} CPU s, {peak:.2f} GB")


def episodes(options):
    folders = [options.data / "cxr" / site for site in ("shenzhen", "montgomery")]
    for shots in (1, 5):
        print(*episodes_in_words(run_episodes(folders, 100, shots)), sep="\n", flush=True)


def main():
    jobs = {job.__name__: job for job in (accuracy, parts, advice, speed, episodes)}
    parser = arguments(__doc__)
    parser.add_argument("part", choices=jobs)
    parser.add_argument("--model", type=Path, help="default: the bundled weights")
    parser.add_argument("--cases", type=int, nargs="+", help="their places in the list, from 0")
    parser.add_argument("--draws", type=int, default=3)
    parser.add_argument("--seed", type=int, default=0, help="of the first draw")
    parser.add_argument("--paper", action="store_true", help="also time that preset")
    options = parser.parse_args()
    jobs[options.part](options)


if __name__ == "__main__":
    main()
