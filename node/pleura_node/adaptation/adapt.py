"""`pleura adapt`: a federated model and a few labelled films, to a model for this hospital."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from pleura_node.adaptation.branch import Branch
from pleura_node.adaptation.decisions import Decision, decide, tuning_share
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
    supports, queries = _choose_supports(examples, structures), queries[:QUERIES]
    pseudo_labels = _pseudo_label(supports + queries, candidates)
    before = _fit_of(Predictor(start), films)
    decisions = [
        decide(name, before.get(name, []), _clip_scores(name, supports, candidates[name], pseudo_labels))
        for name in structures
    ]

    def as_films(group: list[Example], first: int) -> Films:
        planes = torch.stack([example.planes(structures) for example in group])
        words = torch.stack([pseudo_labels[one.fusion.prompt][first : first + len(group)] for one in decisions], 1)
        parts = planes[:, :1], planes[:, 1:], torch.stack([example.labelled(structures) for example in group]), words
        return Films(*(part.to(best_device()) for part in parts))

    support_films, fusion = as_films(supports, 0), tuple(decision.fusion for decision in decisions)
    query_films = [as_films([query], len(supports) + i) for i, query in enumerate(queries)]
    trust = torch.tensor([decision.clip_trust for decision in decisions], device=best_device())
    branch = Branch.from_supports(fit_adapters(support_films, query_films, trust), support_films, fusion)

    network = start.grown(structures, start.card.sites).to(best_device())
    share = tuning_share(decisions)
    network = blend(network, fine_tune(network, examples, structures, len(start.card.structures)), share)

    origin = (*start.card.origin, f"Adapted to {len(films)} labelled films by TVGTANet and fine-tuning.")
    card = Card(
        kind="adapted",
        structures=structures,
        sites=start.card.sites,
        privacy=start.card.privacy,
        origin=origin,
        fusion=fusion,
    )
    Model(card, network, branch.state_dict()).save(out)
    return [*map(Decision.in_words, decisions), f"The network moved {share:.0%} of the way to its fine-tuned weights."]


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


def _clip_scores(
    name: str, supports: list[Example], prompts: list[str], pseudo_labels: dict[str, Tensor]
) -> dict[str, float]:
    truths = {index: one.masks[name].numpy() > 0.5 for index, one in enumerate(supports) if name in one.masks}
    return {
        prompt: float(
            np.mean([jaccard(pseudo_labels[prompt][i].numpy() > 0, truth) for i, truth in truths.items()] or [0])
        )
        for prompt in prompts
    }


def _fit_of(predictor: Predictor, films: list[LabelledFilm]) -> dict[str, list[float]]:
    """The unadapted model's Jaccard index on each labelled film. It is 0 for a structure that the model lacks."""
    scores: dict[str, list[float]] = {}
    for film in films:
        found = predictor(film.image)
        for name, mask in film.masks.items():
            scores.setdefault(name, []).append(jaccard(found[name].mask, mask > 127) if name in found else 0)
    return scores
