"""The default adaptation: tune the federated network, fuse it with TVGTANet, and distil the pair back into it."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from pleura_node.adaptation.decisions import branch_share, share_for, tuning_share
from pleura_node.adaptation.tuning import DISTILLING, TUNING, blend, train
from pleura_node.metrics import jaccard
from pleura_node.segmentation.predictor import Prediction, Predictor, tidy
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

MAX_DISTILLED = 32  # films that the fused model labels for the compact one


@dataclass(frozen=True)
class Teacher:
    """The tuned network fused with TVGTANet. It takes ResNet-50's time for each film, so it is not what is stored."""

    network: CoDAFew
    heads: dict[str, int]
    branch: Branch
    shares: list[float]

    @torch.no_grad()
    def __call__(self, image: Tensor) -> Tensor:
        film = image[None].to(best_device())
        shares = film.new_tensor(self.shares)[:, None, None]
        logits = resize(self.network(film, list(self.heads.values())), SIDE)[0]
        return logits.lerp(self.branch(film), shares).cpu()


@dataclass(frozen=True)
class Distilled:
    teacher: Teacher
    network: CoDAFew
    structures: tuple[str, ...]  # of the network
    decisions: list[str]


def distil(
    start: Model,
    labelled: list[Example],
    unlabelled: list[Example],
    candidates: dict[str, list[str]],
    crf: bool = False,
) -> Distilled:
    """`candidates` has the prompts of each structure that is to be adapted."""
    new = [name for name in candidates if name not in start.card.structures]
    structures, predictor = (*start.card.structures, *new), Predictor(start)
    heads = {name: structures.index(name) for name in candidates}
    fits = _fits(predictor, labelled)
    supports = labelled or _own_best_masks(predictor, unlabelled)
    branch, branch_fits = fit_tvgtanet(supports, unlabelled[::-1], candidates, DEFAULT, crf)
    shares = [branch_share(branch_fits[name].fit, is_new=name in new) for name in heads]

    network, moved = start.grown(structures, start.card.sites).to(best_device()), tuning_share(fits)
    if labelled:
        network = blend(network, train(network, labelled, heads, new, TUNING), moved)
    teacher, films = Teacher(network, heads, branch, shares), (labelled[:SUPPORTS] + unlabelled)[:MAX_DISTILLED]
    targets = [_labelled_by(teacher, film) for film in track(films, "Fusing", len(films))]
    network = blend(network, train(network, targets, heads, (), DISTILLING), share_for(len(targets)))

    decisions = [] if labelled else [f"No film is labelled, so the model's {len(supports)} surest masks stood in."]
    for name, share in zip(heads, shares, strict=True):
        decisions.append(f"{name}: {_before(fits.get(name))}" if labelled else f"{name}:")
        if branch_fits[name].fit:
            decisions.append(f"  {branch_fits[name].in_words()} It has {share:.0%} of the vote.")
    decisions.append(f"The network moved {moved:.0%} of the way to weights that were tuned on the labels.")
    decisions.append(f"It then learned from the fused masks of {len(targets)} films.")
    return Distilled(teacher, network, structures, decisions)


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
        found = predictor(film.image[0].numpy(), predictor.structures)
        if is_trustworthy(found):
            masks = {name: torch.from_numpy(one.mask).float() for name, one in found.items() if one.mask.any()}
            scored.append((sum(one.confidence for one in found.values()), Example(film.image, masks)))
    if not scored:
        raise PleuraError("No film is labelled, and the model is sure of none of its own masks. Label one or more.")
    return [example for _, example in sorted(scored, key=lambda pair: -pair[0])[:SUPPORTS]]


def _labelled_by(teacher: Teacher, film: Example) -> Example:
    """The teacher's masks, less stray parts and holes, so the network also learns not to make those."""
    masks = {}
    for name, logits in zip(teacher.heads, teacher(film.image).numpy(), strict=True):
        masks[name] = torch.from_numpy(Prediction(logits, tidy(name, logits)).tidied).sigmoid()
    return Example(film.image, masks)


def _before(fits: list[float] | None) -> str:
    if not fits:
        return "no film is labelled, so it is left as it was."
    return f"{len(fits)} labelled; " + (
        f"the model scored {100 * np.mean(fits):.1f} on them." if any(fits) else "it is new."
    )
