"""The paper's protocol: one fit for each structure, then a random query and new supports in each episode."""

import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pleura_node.datasets.errors import BadLabel
from pleura_node.datasets.folder import LabelledFolder
from pleura_node.evaluation.evaluate import RESAMPLES
from pleura_node.imaging.film import UnusableFile
from pleura_node.training.example import Example
from pleura_node.tvgtanet.adapter_training import Films
from pleura_node.tvgtanet.backbones import ResNet
from pleura_node.tvgtanet.fit import SUPPORTS, candidate_prompts, fit_tvgtanet
from pleura_node.tvgtanet.presets import PAPER
from pleura_shared.device import best_device, seeded
from pleura_shared.errors import PleuraError
from pleura_shared.progress import say, track


def run_episodes(
    labelled: list[Path], episodes: int, shots: int, seed: int = 0, prompts: dict[str, str] | None = None
) -> dict[str, Any]:
    """IoU runs from 0 to 100. It is pooled over each structure's episodes at 400 px, with no tidying of masks."""
    folders = [LabelledFolder(path, also=prompts or ()) for path in labelled]
    for folder in folders:
        for note in (*folder.notes(), *folder.problems):
            say(note)
    structures = tuple(sorted({name for folder in folders for name in folder.labelled_structures}))
    if not structures or not 1 <= shots <= SUPPORTS:
        raise PleuraError(f"Episodes need masks in the folders, and from 1 to {SUPPORTS} shots.")
    with seeded(seed):
        counts = {
            name: np.array(list(_episodes(folders, name, own, episodes, shots, random.Random(seed))))
            for name, own in candidate_prompts(structures, prompts or {}, PAPER).items()
        }
    foreground = {name: own[:, 0] for name, own in counts.items()}
    draws = np.random.default_rng(seed).integers(episodes, size=(RESAMPLES, episodes))
    resampled = np.mean([_pooled_iou(own[draws]) for own in foreground.values()], 0)
    by_structure = {name: 100 * float(_pooled_iou(own)) for name, own in foreground.items()}
    shared, either = np.concatenate(list(counts.values())).sum(0).T
    return {
        "episodes": episodes,
        "shots": shots,
        "miou": float(np.mean(list(by_structure.values()))),
        "interval": np.percentile(100 * resampled, (2.5, 97.5)).tolist(),
        "fb_iou": 100 * float((shared / either).mean()),
        "structures": by_structure,
    }


def episodes_in_words(scores: dict[str, Any]) -> list[str]:
    low, high = scores["interval"]
    return [
        f"TVGTANet alone, {scores['shots']}-shot, {scores['episodes']} episodes a structure.",
        f"Pooled IoU {scores['miou']:.2f} (95%: {low:.1f} to {high:.1f}), FB-IoU {scores['fb_iou']:.2f}",
        *(f"  {name}: {iou:.2f}" for name, iou in scores["structures"].items()),
    ]


def _episodes(
    folders: list[LabelledFolder], structure: str, prompts: list[str], episodes: int, shots: int, rng: random.Random
) -> Iterator[list[list[int]]]:
    """Pixels of intersection and union, for the foreground and then the background."""
    pool = [(folder, name) for folder in folders for name in folder.images if structure in folder.structures_of(name)]
    branch = None
    for _ in track(range(episodes), f"Episodes for {structure}", episodes):
        query, *supports = _draw(pool, structure, shots + 1, rng)
        branch = branch or fit_tvgtanet(ResNet(), supports, [Example(query.image, {})], {structure: prompts}, PAPER)[0]
        branch.take_supports(Films.of(supports, (structure,)))
        found, truth = branch(query.image[None].to(best_device()))[0].cpu() > 0, query.masks[structure] > 0.5
        yield [[int((a & b).sum()), int((a | b).sum())] for a, b in ((found, truth), (~found, ~truth))]


def _draw(pool: list[tuple[LabelledFolder, str]], structure: str, count: int, rng: random.Random) -> list[Example]:
    """A film that cannot be used is named, and leaves the pool."""
    while len(pool) >= count:
        examples = []
        for folder, image_id in rng.sample(pool, count):
            try:
                examples.append(_read(folder, image_id, structure))
            except UnusableFile as reason:
                say(f"{folder.images[image_id]} is left out: {reason}")
                pool.remove((folder, image_id))
        if len(examples) == count:
            return examples
    raise PleuraError(f"{count - 1}-shot episodes need {count} masks of the {structure}, and there are {len(pool)}.")


def _read(folder: LabelledFolder, image_id: str, structure: str) -> Example:
    film = folder.read(image_id, PAPER.input_format)
    if structure not in film.masks:
        raise BadLabel(f"its mask of the {structure} is empty")
    return film.example()


def _pooled_iou(counts: NDArray) -> NDArray:
    """From (..., episodes, 2) pixels of intersection and union."""
    return counts[..., 0].sum(-1) / counts[..., 1].sum(-1)
