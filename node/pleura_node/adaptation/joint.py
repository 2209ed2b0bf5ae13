"""The default adaptation: tune the federated network, fuse it with TVGTANet, and let the pair teach it."""

import torch

from pleura_node.adaptation.held_out import cross_validate
from pleura_node.adaptation.inputs import PatientFilm
from pleura_node.adaptation.plan import plan
from pleura_node.adaptation.report import Adaptation
from pleura_node.adaptation.teaching import Teacher, teach, vote
from pleura_node.adaptation.tuning import tune
from pleura_node.segmentation.predictor import Predictor
from pleura_node.segmentation.quality import is_trustworthy
from pleura_node.training.example import Example
from pleura_node.tvgtanet.backbones import Federated
from pleura_node.tvgtanet.fit import SUPPORTS, candidate_prompts, fit_tvgtanet
from pleura_node.tvgtanet.presets import DEFAULT
from pleura_shared.errors import PleuraError
from pleura_shared.model.file import Model
from pleura_shared.progress import say


def adapt_jointly(
    start: Model, films: list[PatientFilm], unlabelled: list[Example], prompts: dict[str, str], crf: bool = False
) -> tuple[Model, Adaptation]:
    labelled: list[Example] = [*films]
    groups = plan(start, labelled)
    beginnings = {name: one for group in groups for name, one in group.beginnings.items()}
    for name, one in beginnings.items():
        if one.head not in (name, None):
            say(f"Your labels of the {name} are most like the model's {one.head}, so it begins from those.")
    candidates = candidate_prompts(tuple(beginnings), prompts, DEFAULT, start.card.structures)
    supports = labelled or own_best_masks(Predictor(start), unlabelled)
    branch, fits = fit_tvgtanet(Federated(start.network), supports, unlabelled[::-1], candidates, DEFAULT, crf)
    scores, of_folds = cross_validate(start, films)

    model = start
    decisions = [] if labelled else [f"No film is labelled, so the model's {len(supports)} surest masks stood in."]
    for group in groups:
        votes = {name: vote(fits[name].fit, one) for name, one in group.beginnings.items()}
        teacher = Teacher(tune(group, labelled).network(of_folds), group, branch, votes)
        model = group.succeeding(model, teach(teacher, labelled, unlabelled), len(labelled), len(unlabelled))
        for name, beginning in group.beginnings.items():
            decisions += [
                f"{name}: {beginning.in_words()} It moved {group.share:.0%} of the way to the tuned weights.",
                f"  {fits[name].in_words()} It has {votes[name]:.0%} of the vote.",
            ]
    wanted = sorted(beginnings) if labelled else start.card.default_structures
    return model, Adaptation(scores, tuple(name for name in wanted if name not in scores), decisions)


def own_best_masks(predictor: Predictor, films: list[Example]) -> list[Example]:
    scored = []
    for film in films:
        found = predictor(film.image[0].numpy())
        if is_trustworthy(found):
            masks = {name: torch.from_numpy(one.mask).float() for name, one in found.items() if one.mask.any()}
            scored.append((sum(one.confidence for one in found.values()), Example(film.image, masks)))
    if not scored:
        raise PleuraError("No film is labelled, and the model is sure of none of its own masks. Label one or more.")
    return [example for _, example in sorted(scored, key=lambda pair: -pair[0])[:SUPPORTS]]
