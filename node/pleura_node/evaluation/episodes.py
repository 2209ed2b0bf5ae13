"""The paper's protocol: one fit for each structure, then a random query and new supports in each episode."""

import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from pleura_node.datasets.folder import LabelledFolder
from pleura_node.imaging.film import UnusableFile
from pleura_node.training.example import Example
from pleura_node.tvgtanet.adapter_training import Films
from pleura_node.tvgtanet.fit import SUPPORTS, candidate_prompts, fit_tvgtanet
from pleura_node.tvgtanet.presets import PAPER
from pleura_shared.device import best_device
from pleura_shared.errors import PleuraError
from pleura_shared.progress import track


def run_episodes(
    labelled: list[Path], episodes: int, shots: int, seed: int = 0, prompts: dict[str, str] | None = None
) -> dict[str, Any]:
    """IoU runs from 0 to 100. It is pooled over each structure's episodes at 400 px, with no tidying of masks."""
    folders = [LabelledFolder(path) for path in labelled]
    structures = tuple(sorted({name for folder in folders for name in folder.labelled_structures}))
    if not structures or not 1 <= shots <= SUPPORTS:
        raise PleuraError(f"Episodes need masks in the folders, and from 1 to {SUPPORTS} shots.")
    torch.manual_seed(seed)
    counts = {
        name: np.array(list(_episodes(folders, name, own, episodes, shots, random.Random(seed))))
        for name, own in candidate_prompts(structures, prompts or {}, PAPER).items()
    }
    draws = np.random.default_rng(seed).integers(episodes, size=(2000, episodes))
    resampled = np.mean([own[draws, 0, 0].sum(1) / own[draws, 0, 1].sum(1) for own in counts.values()], 0)
    by_structure = {name: 100 * float(own[:, 0, 0].sum() / own[:, 0, 1].sum()) for name, own in counts.items()}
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
    pool = [(folder, name) for folder in folders for name in folder.images if structure in folder.masks[name]]
    if len(pool) <= shots:
        raise PleuraError(
            f"{shots}-shot episodes need {shots + 1} mask files for {structure}, and there are {len(pool)}."
        )
    branch = None
    for _ in track(range(episodes), f"Episodes for {structure}", episodes):
        query, *supports = (_read(*drawn) for drawn in rng.sample(pool, shots + 1))
        branch = branch or fit_tvgtanet(supports, [Example(query.image, {})], {structure: prompts}, PAPER)[0]
        branch.take_supports(Films.of(supports, (structure,)))
        found, truth = branch(query.image[None].to(best_device()))[0].cpu() > 0, query.masks[structure] > 0.5
        yield [[int((a & b).sum()), int((a | b).sum())] for a, b in ((found, truth), (~found, ~truth))]


def _read(folder: LabelledFolder, image_id: str) -> Example:
    try:
        return folder.read(image_id, PAPER.input_format).example()
    except UnusableFile as reason:
        raise PleuraError(f"{folder.images[image_id]}: {reason}") from reason
