"""The default adaptation: tune the federated network, fuse it with TVGTANet, and distil the pair back into it."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from pleura_node.adaptation.decisions import branch_share, share_for, tuning_share
from pleura_node.adaptation.tuning import DISTILLING, TUNING, blend, train
from pleura_node.metrics import jaccard
from pleura_node.segmentation.predictor import Predictor, tidy
from pleura_node.segmentation.quality import is_trustworthy
from pleura_node.training.example import Example
from pleura_node.tvgtanet.fit import SUPPORTS, fit_tvgtanet
from pleura_node.tvgtanet.network import Branch
from pleura_node.tvgtanet.presets import DEFAULT
from pleura_shared.device import best_device
from pleura_shared.errors import PleuraError
from pleura_shared.model.dimensions import SIDE
from pleura_shared.model.file import Model
from pleura_shared.model.networks import CoDAFew, resize
from pleura_shared.progress import track

MAX_PUPILS = 32  # films that the fused model labels for the compact one


@dataclass(frozen=True)
class Teacher:
    """The tuned network fused with TVGTANet. It takes ResNet-50's time for each film, so it is not what is stored."""

    network: CoDAFew
    branch: Branch
    shares: list[float]

    @torch.no_grad()
    def __call__(self, image: Tensor) -> Tensor:
        film = image[None].to(best_device())
        shares = film.new_tensor(self.shares)[:, None, None]
        return resize(self.network(film), SIDE)[0].lerp(self.branch(film), shares).cpu()


@dataclass(frozen=True)
class Joined:
    teacher: Teacher
    network: CoDAFew
    decisions: list[str]


def join_with(
    start: Model,
    labelled: list[Example],
    unlabelled: list[Example],
    candidates: dict[str, list[str]],
    crf: bool = False,
) -> Joined:
    structures, known, predictor = tuple(candidates), len(start.card.structures), Predictor(start)
    fits = _fits(predictor, labelled)
    supports = labelled or _own_best_masks(predictor, unlabelled)
    branch, findings = fit_tvgtanet(supports, unlabelled[::-1], candidates, DEFAULT, crf)
    shares = [branch_share(findings[name].fit, is_new=index >= known) for index, name in enumerate(structures)]

    network, moved = start.grown(structures, start.card.sites).to(best_device()), tuning_share(fits)
    if labelled:
        network = blend(network, train(network, labelled, structures, known, TUNING), moved)
    teacher, pupils = Teacher(network, branch, shares), (labelled[:SUPPORTS] + unlabelled)[:MAX_PUPILS]
    lessons = [_lesson(teacher, film, structures) for film in track(pupils, "Fusing", len(pupils))]
    network = blend(network, train(network, lessons, structures, len(structures), DISTILLING), share_for(len(lessons)))

    decisions = [] if labelled else [f"No film is labelled, so the model's {len(supports)} surest masks stood in."]
    for name, share in zip(structures, shares, strict=True):
        decisions += [f"{name}: {_before(fits.get(name))}" if labelled else f"{name}:"]
        decisions += [f"  {findings[name].in_words()} It has {share:.0%} of the vote."] if findings[name].fit else []
    decisions += [f"The network moved {moved:.0%} of the way to weights that were tuned on the labels."]
    return Joined(teacher, network, [*decisions, f"It then learned from the fused masks of {len(lessons)} films."])


def _fits(predictor: Predictor, labelled: list[Example]) -> dict[str, list[float]]:
    """The unadapted model's Jaccard index on each labelled film. It is 0 for a structure that the model lacks."""
    fits: dict[str, list[float]] = {}
    for film in labelled:
        found = predictor(film.image[0].numpy())
        for name, mask in film.masks.items():
            fits.setdefault(name, []).append(jaccard(found[name].mask, mask.numpy() > 0.5) if name in found else 0)
    return fits


def _own_best_masks(predictor: Predictor, films: list[Example]) -> list[Example]:
    scored = []
    for film in films:
        if is_trustworthy(image := film.image[0].numpy(), found := predictor(image)):
            masks = {name: torch.from_numpy(one.mask).float() for name, one in found.items() if one.mask.any()}
            scored.append((sum(one.confidence for one in found.values()), Example(film.image, masks)))
    if not scored:
        raise PleuraError("No film is labelled, and the model is sure of none of its own masks. Label one or more.")
    return [example for _, example in sorted(scored, key=lambda pair: -pair[0])[:SUPPORTS]]


def _lesson(teacher: Teacher, film: Example, structures: tuple[str, ...]) -> Example:
    """The teacher's masks, less stray parts and holes, so the network also learns not to make those."""
    planes = zip(structures, teacher(film.image).numpy(), strict=True)
    return Example(film.image, {name: torch.from_numpy(tidy(name, plane).tidied).sigmoid() for name, plane in planes})


def _before(fits: list[float] | None) -> str:
    if not fits:
        return "no film is labelled, so it is left as it was."
    return f"{len(fits)} labelled; " + (
        f"the model scored {100 * np.mean(fits):.1f} on them." if any(fits) else "it is new."
    )
