"""TVGTANet from start to end: CLIP's pseudo-labels, then the adapters, then the predictor."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from pleura_node.metrics import jaccard
from pleura_node.training.example import Example
from pleura_node.tvgtanet.adapter_training import Films, fit_adapters
from pleura_node.tvgtanet.backbones import Backbone
from pleura_node.tvgtanet.network import Branch
from pleura_node.tvgtanet.presets import Preset
from pleura_node.tvgtanet.pseudo_labels import PseudoLabeller
from pleura_shared.device import best_device
from pleura_shared.errors import PleuraError
from pleura_shared.model.card import Recipe
from pleura_shared.progress import say, track
from pleura_shared.records import fold
from pleura_shared.structures import structure

SUPPORTS, QUERIES = 5, 2
_CLIP_GOOD_ENOUGH = 0.7  # Jaccard; a worse mask would spoil the fused one


@dataclass(frozen=True)
class Fit:
    """For one structure. The fits are mean Jaccard indices on the supports, from 0 to 1."""

    prompt: str
    clip_fit: float
    clip_trust: float  # the weight of the pseudo-label loss
    fit: float

    def in_words(self) -> str:
        return (
            f"CLIP, asked for {self.prompt!r}, scores {100 * self.clip_fit:.0f} and is weighed {self.clip_trust:.2f}. "
            f"TVGTANet alone scores {100 * self.fit:.0f}."
        )


def candidate_prompts(
    structures: tuple[str, ...], given: dict[str, str], preset: Preset, others: tuple[str, ...] = ()
) -> dict[str, list[str]]:
    """A prompt may also name one of the `others`, which need none."""
    given = {fold(name): prompt for name, prompt in given.items()}
    if unknown := ", ".join(sorted(set(given) - {*structures, *others})):
        raise PleuraError(f"A prompt names {unknown}, but the structures are {', '.join(structures)}.")
    candidates = {}
    for name in structures:
        usual = structure(name).prompts if preset.doubts_clip else structure(name).prompts[:1]
        candidates[name] = [given[name]] if name in given else list(usual)
    return candidates


def fit_tvgtanet(
    backbone: Backbone,
    labelled: list[Example],
    unlabelled: list[Example],
    candidates: dict[str, list[str]],
    preset: Preset,
    crf: bool = False,
) -> tuple[Branch, dict[str, Fit]]:
    """`candidates` has each structure's prompts. Only the first few films of each kind are used."""
    structures = tuple(candidates)
    supports, queries = _choose_supports(labelled, structures), unlabelled[:QUERIES]
    pseudo_labels = _pseudo_label(backbone, supports + queries, candidates, preset)
    best = [max((_agreement(name, supports, pseudo_labels[p]), p) for p in candidates[name]) for name in structures]
    clip_fits, prompts = zip(*best, strict=True)
    trust = [fit**4 if preset.doubts_clip else 1.0 for fit in clip_fits]

    words = torch.stack([pseudo_labels[prompt] for prompt in prompts], 1).to(best_device())
    support_words, *query_words = words.split([len(supports), *[1] * len(queries)])
    adapters = fit_adapters(
        backbone,
        (Films.of(supports, structures), support_words),
        [(Films.of([query], structures), own) for query, own in zip(queries, query_words, strict=True)],
        torch.tensor(trust, device=best_device()),
        preset,
    )

    shares = tuple(preset.clip_share if fit >= _CLIP_GOOD_ENOUGH else 0.0 for fit in clip_fits)
    recipe = Recipe(preset=preset.name, prompts=prompts, clip_shares=shares, crf=crf)
    branch = Branch(backbone, adapters, structures, recipe, preset)
    branch.take_supports(Films.of(supports, structures))
    alone = torch.stack([branch(one.image[None].to(best_device())) for one in supports], 1).cpu()
    fits = [_agreement(name, supports, logits) for name, logits in zip(structures, alone, strict=True)]
    return branch, dict(zip(structures, map(Fit, prompts, clip_fits, trust, fits), strict=True))


def _choose_supports(examples: list[Example], structures: tuple[str, ...]) -> list[Example]:
    """One for each structure, and then those with the most masks."""
    order = sorted(range(len(examples)), key=lambda index: -len(examples[index].masks))
    needed: list[int] = []
    for name in structures:
        first = next((index for index in order if name in examples[index].masks), None)
        if first is not None and first not in needed:
            needed.append(first)
    chosen = needed + [index for index in order if index not in needed]
    return [examples[index] for index in chosen[: max(SUPPORTS, len(needed))]]


def _pseudo_label(
    backbone: Backbone, examples: list[Example], candidates: dict[str, list[str]], preset: Preset
) -> dict[str, Tensor]:
    """For each prompt, CLIP's mask of each film."""
    prompts = [prompt for own in candidates.values() for prompt in own]
    say("Loading CLIP.")
    labeller = PseudoLabeller(prompts, tuple(candidates), preset.clip_side)
    masks = []
    for one in track(examples, "Asking CLIP", len(examples)):
        image = one.image[None].to(best_device())
        masks.append(labeller(image, backbone.subject(image)).cpu())
    return dict(zip(prompts, torch.stack(masks, 1), strict=True))


def _agreement(structure: str, supports: list[Example], maps: Tensor) -> float:
    """The mean Jaccard index of where each film's map is positive, over the supports that have this label."""
    scores = [
        jaccard(found.numpy() > 0, one.masks[structure].numpy() > 0.5)
        for one, found in zip(supports, maps, strict=False)
        if structure in one.masks
    ]
    return float(np.mean(scores or [0]))
