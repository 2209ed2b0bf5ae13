"""`pleura adapt`: a few labelled films, to a model for this hospital."""

from collections.abc import Iterable
from pathlib import Path

import torch

from pleura_node.adaptation.distillation import MAX_PUPILS, join_with
from pleura_node.adaptation.inputs import read_inputs
from pleura_node.datasets.pairs import Pair
from pleura_node.imaging.reader import Source
from pleura_node.training.example import Example
from pleura_node.tvgtanet.fit import SUPPORTS, candidate_prompts, fit_tvgtanet
from pleura_node.tvgtanet.presets import DEFAULT, PAPER, Preset
from pleura_shared.errors import PleuraError
from pleura_shared.files import prepare_output
from pleura_shared.model.card import Card
from pleura_shared.model.file import Model


def adapt(
    labelled: Path | Iterable[Pair] | None,
    out: Path,
    model: Path | None = None,
    unlabelled: Path | Iterable[Source] | None = None,
    *,
    prompts: dict[str, str] | None = None,
    preset: Preset = DEFAULT,
    crf: bool = False,
) -> list[str]:
    """Writes the adapted model, readable by its owner only. Returns what was decided, in words."""
    if model and out.exists() and out.samefile(model):
        raise PleuraError("--out would overwrite the model that is being adapted. Name another file.")
    if model and preset == PAPER:
        raise PleuraError("--preset paper runs TVGTANet alone, so it takes no --model.")
    prepare_output(out)
    start = None if preset == PAPER else Model.load(model)
    if start and start.card.kind == "adapted":
        raise PleuraError(f"{model} is adapted already. Adapt the federated model, with all of your labelled films.")

    films, others = read_inputs(labelled, unlabelled, preset.input_format, MAX_PUPILS if start else 1)
    own = sorted({name for film in films for name in film.masks})
    structures = tuple(dict.fromkeys([*(start.card.structures if start else ()), *own]))
    candidates = candidate_prompts(structures, prompts or {}, preset)
    torch.manual_seed(0)
    if start is None:
        adapted, decisions = _tvgtanet_alone(films, others, candidates, crf)
    else:
        joined = join_with(start, films, others, candidates, crf)
        origin = f"Adapted to {len(films)} labelled and {len(others)} other films, with TVGTANet."
        taught = () if films else structures
        adapted = start.succeeded_by(
            joined.network,
            "adapted",
            origin,
            structures=structures,
            sites=start.card.sites,
            labelled=own,
            taught=taught,
        )
        decisions = joined.decisions
    adapted.save(out)
    return decisions


def _tvgtanet_alone(
    films: list[Example], others: list[Example], candidates: dict[str, list[str]], crf: bool
) -> tuple[Model, list[str]]:
    if not films:
        raise PleuraError("--preset paper needs a labelled image. The mask of images/a.png is STRUCTURE/a.png.")
    branch, findings = fit_tvgtanet(films, others, candidates, PAPER, crf)
    origin = f"TVGTANet alone, fitted to {min(SUPPORTS, len(films))} of {len(films)} labelled images."
    card = Card(
        architecture="tvgtanet",
        kind="adapted",
        structures=tuple(candidates),
        labelled=tuple(candidates),
        sites=(),
        origin=(origin,),
        recipe=branch.recipe,
    )
    return Model(card, None, branch.state_dict()), [
        origin,
        *(f"{name}: {one.in_words()}" for name, one in findings.items()),
    ]
