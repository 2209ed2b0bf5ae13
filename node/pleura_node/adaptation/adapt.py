"""`pleura adapt`: a federated model and a few labelled films, to a model for this hospital."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from pleura_node.adaptation.branch import Branch
from pleura_node.adaptation.decisions import Decision, tuning_share
from pleura_node.adaptation.fitting import Films, fit_adapters
from pleura_node.adaptation.inputs import QUERIES, read_labelled, read_unlabelled
from pleura_node.adaptation.pseudo_labels import PseudoLabeller
from pleura_node.adaptation.tuning import blend, fine_tune
from pleura_node.evaluation import jaccard
from pleura_node.labels.folder import LabelledFilm, LabelledFolder
from pleura_node.labels.patients import fold
from pleura_node.prediction import Predictor
from pleura_node.training.example import Example
from pleura_shared.card import Card
from pleura_shared.device import best_device
from pleura_shared.errors import PleuraError
from pleura_shared.files import prepare_output
from pleura_shared.model import Model
from pleura_shared.progress import say, track

SUPPORTS = 5  # films that TVGTANet is fitted to; the compact network is tuned on every labelled one
_PROMPTS = {"lungs": ["left lung", "lungs", "lung fields"], "heart": ["heart", "cardiac silhouette"]}


def adapt(
    labelled: Path,
    out: Path,
    model: Path | None = None,
    unlabelled: Path | None = None,
    prompts: dict[str, str] | None = None,
) -> list[str]:
    """Writes the adapted model, readable by its owner only. Returns what was decided, in words."""
    start = Model.load(model)
    if start.card.kind == "adapted":
        raise PleuraError(f"{model} is adapted already. Adapt the federated model, with all of your labelled films.")
    if model and out.exists() and out.samefile(model):
        raise PleuraError("--out would overwrite the model that is being adapted. Name another file.")
    prepare_output(out)
    films, spare = read_labelled(LabelledFolder(labelled))
    structures = tuple(
        dict.fromkeys([*start.card.structures, *sorted({name for film in films for name in film.masks})])
    )
    candidates = _candidate_prompts(structures, prompts or {})
    queries = (read_unlabelled(unlabelled) if unlabelled else []) + [film.example() for film in spare[:QUERIES]]

    torch.manual_seed(0)
    examples = [film.example() for film in films]
    fits = _fit_of(Predictor(start), films)
    branch, decisions = _fit_tvgtanet(_choose_supports(examples, structures), queries[:QUERIES], candidates, fits)

    network, share = start.grown(structures, start.card.sites).to(best_device()), tuning_share(decisions)
    network = blend(network, fine_tune(network, examples, structures, len(start.card.structures)), share)

    card = Card(
        kind="adapted",
        structures=structures,
        sites=start.card.sites,
        privacy=start.card.privacy,
        origin=(*start.card.origin, f"Adapted to {len(films)} labelled films by TVGTANet and fine-tuning."),
        fusion=tuple(decision.fusion for decision in decisions),
    )
    Model(card, network, branch.state_dict()).save(out)
    return [*map(Decision.in_words, decisions), f"The network moved {share:.0%} of the way to its fine-tuned weights."]


def _fit_tvgtanet(
    supports: list[Example], queries: list[Example], candidates: dict[str, list[str]], fits: dict[str, list[float]]
) -> tuple[Branch, list[Decision]]:
    structures, device = tuple(candidates), best_device()
    pseudo_labels = _pseudo_label(supports + queries, candidates)
    decisions = []
    for name, prompts in candidates.items():
        clip_fit, prompt = max((_agreement(name, supports, pseudo_labels[prompt]), prompt) for prompt in prompts)
        decisions.append(Decision(name, fits.get(name, []), prompt, clip_fit))

    planes = torch.stack([example.planes(structures) for example in supports + queries])
    labelled = torch.stack([example.labelled(structures) for example in supports + queries])
    words = torch.stack([pseudo_labels[decision.prompt] for decision in decisions], 1)
    sizes = [len(supports), *[1] * len(queries)]
    parts = (part.to(device).split(sizes) for part in (planes[:, :1], planes[:, 1:], labelled, words))
    support_films, *query_films = map(Films, *parts)

    trust = torch.tensor([decision.clip_trust for decision in decisions], device=device)
    adapters = fit_adapters(support_films, query_films, trust)
    branch = Branch.from_supports(adapters, support_films, tuple(decision.fusion for decision in decisions))
    with torch.no_grad():
        alone = torch.stack([branch(image) for image in support_films.images.split(1)], 1).cpu()
    return branch, [
        replace(decision, branch_fit=_agreement(decision.structure, supports, logits))
        for decision, logits in zip(decisions, alone, strict=True)
    ]


def _candidate_prompts(structures: tuple[str, ...], given: dict[str, str]) -> dict[str, list[str]]:
    given = {fold(name): prompt for name, prompt in given.items()}
    if unknown := set(given) - set(structures):
        raise PleuraError(
            f"--prompt names {', '.join(sorted(unknown))}, but the structures are {', '.join(structures)}."
        )
    return {
        name: [given[name]] if name in given else _PROMPTS.get(name, [name.replace("_", " ")]) for name in structures
    }


def _choose_supports(examples: list[Example], structures: tuple[str, ...]) -> list[Example]:
    """One for each structure, and then those with the most masks."""
    order = sorted(range(len(examples)), key=lambda index: -len(examples[index].masks))
    firsts = [[index for index in order if name in examples[index].masks][:1] for name in structures]
    needed = dict.fromkeys(index for first in firsts for index in first)
    return [examples[index] for index in list(dict.fromkeys([*needed, *order]))[: max(SUPPORTS, len(needed))]]


def _pseudo_label(examples: list[Example], candidates: dict[str, list[str]]) -> dict[str, Tensor]:
    """For each prompt, CLIP's mask of each film."""
    prompts = [prompt for own in candidates.values() for prompt in own]
    say("Loading CLIP.")
    labeller = PseudoLabeller(prompts)
    masks = [labeller(one.image[None].to(best_device())).cpu() for one in track(examples, "Asking CLIP", len(examples))]
    return dict(zip(prompts, torch.stack(masks, 1), strict=True))


def _agreement(structure: str, supports: list[Example], maps: Tensor) -> float:
    """The mean Jaccard index of where each film's map is positive, over the supports that have this label."""
    pairs = [
        (found > 0, one.masks[structure] > 0.5)
        for one, found in zip(supports, maps, strict=False)
        if structure in one.masks
    ]
    return float(np.mean([jaccard(found.numpy(), truth.numpy()) for found, truth in pairs] or [0]))


def _fit_of(predictor: Predictor, films: list[LabelledFilm]) -> dict[str, list[float]]:
    """The unadapted model's Jaccard index on each labelled film. It is 0 for a structure that the model lacks."""
    scores: dict[str, list[float]] = {}
    for film in films:
        found = predictor(film.image)
        for name, mask in film.masks.items():
            scores.setdefault(name, []).append(jaccard(found[name].mask, mask > 127) if name in found else 0)
    return scores
