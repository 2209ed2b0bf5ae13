"""`pleura adapt`: a few labelled films, to a model for this hospital."""

from collections.abc import Iterable
from pathlib import Path

from pleura_node.adaptation.inputs import read_inputs
from pleura_node.adaptation.joint import adapt_jointly
from pleura_node.adaptation.report import Adaptation
from pleura_node.adaptation.teaching import MAX_UNLABELLED
from pleura_node.datasets.pairs import Pair
from pleura_node.imaging.reader import Source
from pleura_node.training.example import Example
from pleura_node.tvgtanet.backbones import ResNet
from pleura_node.tvgtanet.fit import SUPPORTS, candidate_prompts, fit_tvgtanet
from pleura_node.tvgtanet.presets import DEFAULT, PAPER, Preset
from pleura_shared.device import seeded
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
) -> Adaptation:
    """Writes the adapted model, readable by its owner only."""
    if model and out.exists() and out.samefile(model):
        raise PleuraError("--out would overwrite the model that is being adapted. Name another file.")
    if model and preset == PAPER:
        raise PleuraError("--preset paper runs TVGTANet alone, so it takes no --model.")
    prepare_output(out)
    start = None if preset == PAPER else Model.load(model)
    if start and start.card.kind == "adapted":
        raise PleuraError(f"{model} is adapted already. Adapt the federated model, with all of your labelled films.")

    films, others = read_inputs(
        labelled, unlabelled, preset.input_format, MAX_UNLABELLED if start else 1, prompts or ()
    )
    with seeded(0):
        if start:
            adapted, report = adapt_jointly(start, films, others, prompts or {}, crf)
        else:
            adapted, report = _tvgtanet_alone([*films], others, prompts or {}, crf)
    adapted.save(out)
    return report


def _tvgtanet_alone(
    films: list[Example], others: list[Example], prompts: dict[str, str], crf: bool
) -> tuple[Model, Adaptation]:
    if not films:
        raise PleuraError("--preset paper needs a labelled image. The mask of images/a.png is STRUCTURE/a.png.")
    structures = tuple(sorted({name for film in films for name in film.masks}))
    candidates = candidate_prompts(structures, prompts, PAPER)
    branch, fits = fit_tvgtanet(ResNet(), films, others, candidates, PAPER, crf)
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
    decisions = [origin, *(f"{name}: {one.in_words()}" for name, one in fits.items())]
    return Model(card, None, branch.state_dict()), Adaptation({}, (), decisions)
