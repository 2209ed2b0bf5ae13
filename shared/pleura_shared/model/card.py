"""What a model file says about itself. Reading it needs no torch."""

from collections.abc import Sequence
from datetime import UTC, datetime
from importlib.resources import files
from itertools import groupby
from math import hypot
from pathlib import Path
from statistics import fmean
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator
from safetensors import SafetensorError, safe_open

from pleura_shared import __version__
from pleura_shared.errors import PleuraError
from pleura_shared.model.dimensions import Dimensions
from pleura_shared.records import Name, Record, RunId, Stored
from pleura_shared.structures import DEFAULT, structure

STARTING_WEIGHTS = Path(str(files("pleura_shared") / "data" / "starting.safetensors"))
METADATA_KEY = "pleura"
DISCLAIMER = "Research software, not a medical device."


class Spend(Record):
    """One site's guarantee in one run, for adding or removing a patient."""

    run: RunId
    site: Name
    epsilon: float = Field(ge=0)
    delta: float = Field(ge=0)


class Gain(Record):
    """How much better than a run's start its model is at one site: a noised mean over patients, in Jaccard points."""

    run: RunId
    site: Name
    structure: Name
    gain: float
    margin: float = Field(ge=0)  # for the noise, with 95% confidence
    step: float = Field(ge=0, le=1)  # how much of the way to the trained network the model went for this structure

    def in_words(self) -> str:
        if not self.step:
            return f"{self.site}, {self.structure}: none, for it is drawn as at the start"
        return f"{self.site}, {self.structure}: {self.gain:+.1f} ± {self.margin:.1f}"


def gains_in_words(gains: Sequence[Gain]) -> list[str]:
    """Each site's, and then their mean for a structure that several label."""
    if not gains:
        return []
    lines = [gain.in_words() for gain in gains]
    for name in dict.fromkeys(gain.structure for gain in gains):
        own = [gain for gain in gains if gain.structure == name and gain.step]
        if len(own) > 1:
            mean, margin = fmean(one.gain for one in own), hypot(*(one.margin for one in own)) / len(own)
            lines.append(f"The mean of {len(own)} sites, {name}: {mean:+.1f} ± {margin:.1f}")
    if any(gain.step and abs(gain.gain) <= gain.margin for gain in gains):
        lines.append("A gain within its margin shows nothing either way.")
    heading = f"Gains of run {gains[0].run} over its start, in Jaccard points, with 95% margins for their noise:"
    return [heading, *(f"  {line}" for line in lines)]


class Recipe(Record):
    """How TVGTANet makes its masks. The tuples have an entry for each structure."""

    preset: Annotated[str, Field(pattern="^(default|paper)$")]
    prompts: tuple[str, ...]
    clip_shares: tuple[float, ...]
    crf: bool


class Card(Stored):
    """The defaults of the fields that version 1 lacks are true of every model of that version."""

    format_version: int = 2
    architecture: Literal["coda-few-compact", "tvgtanet"] = "coda-few-compact"
    dimensions: Dimensions = Dimensions()
    licence: str = "Apache-2.0"  # an SPDX expression; a model has that of the one that it started from
    kind: Literal["starting", "federated", "adapted"]
    structures: tuple[Name, ...] = Field(min_length=1, max_length=64)
    sites: tuple[Name, ...] = Field(max_length=1024)
    privacy: tuple[Spend, ...] = ()
    gains: tuple[Gain, ...] = ()
    origin: tuple[str, ...]  # one sentence for each stage of training
    labelled: tuple[Name, ...] = ()  # structures that a site labelled, at any stage
    unadapted: tuple[Name, ...] = ()  # structures that another network draws, such as an earlier stage's
    networks_back: dict[Name, Annotated[int, Field(ge=1, le=64)]] = Field(default_factory=dict)  # which; else 1
    recipe: Recipe | None = None  # of a model that is TVGTANet alone
    written_by: str = f"pleura {__version__}"
    created: datetime = Field(default_factory=lambda: datetime.now(UTC).replace(microsecond=0))

    @model_validator(mode="after")
    def _name_own_structures(self) -> Self:
        if not {*self.labelled, *self.unadapted, *self.networks_back} <= set(self.structures):
            raise ValueError("it refers to a structure that it lacks")
        return self

    @property
    def default_structures(self) -> tuple[str, ...]:
        """Those that are drawn unasked. Version 1 had no others."""
        if self.format_version == 1:
            return self.structures
        return tuple(name for name in self.structures if name in (*DEFAULT, *self.labelled))

    @property
    def ever_labelled(self) -> tuple[str, ...]:
        """Version 1 did not record them, so any of a trained model's may have been."""
        return self.structures if self.format_version == 1 and self.kind != "starting" else self.labelled

    def network_of(self, name: str) -> int:
        """0 if the model's own network draws the structure, and otherwise how many networks back its own is."""
        return self.networks_back.get(name, 1) if name in self.unadapted else 0

    def unmeasured(self) -> tuple[str, ...]:
        return tuple(name for name in self.structures if not structure(name).measured and name not in self.labelled)

    def totals(self) -> dict[str, tuple[float, float]]:
        """Each site's ε and δ, summed over every run that went into the model."""
        totals: dict[str, tuple[float, float]] = {}
        for spend in self.privacy:
            epsilon, delta = totals.get(spend.site, (0.0, 0.0))
            totals[spend.site] = (epsilon + spend.epsilon, delta + spend.delta)
        return totals

    def privacy_statement(self) -> list[str]:
        lines = [
            f"{site}: ε = {epsilon:.3f}, δ = {delta:g} a patient" for site, (epsilon, delta) in self.totals().items()
        ]
        if self.kind == "adapted":
            lines.append(
                "Adapted to local films: it holds patient-derived data outside any guarantee. Do not share it."
            )
        return lines or ["Trained on phantoms alone: no patient data."]

    def last_run_in_words(self) -> list[str]:
        run = self.privacy[-1].run
        return [*self.privacy_statement(), *gains_in_words([gain for gain in self.gains if gain.run == run])]

    def in_words(self, signer: str | None) -> list[str]:
        network = f"Network: widths {', '.join(map(str, self.dimensions.widths))}, on {self.dimensions.side} px"
        unmeasured = f"Unmeasured, for they have met no real labels: {', '.join(self.unmeasured())}"
        return [
            f"{self.kind.capitalize()} model ({self.architecture}, format {self.format_version}), "
            f"written by {self.written_by} on {self.created:%Y-%m-%d}.",
            f"Licence: {self.licence}",
            *([] if self.recipe else [network]),
            f"Structures: {', '.join(self.structures)}",
            f"Drawn by default: {', '.join(self.default_structures)}",
            *([unmeasured] if self.unmeasured() else []),
            f"Sites: {', '.join(self.sites) or 'none'}",
            "Origin:",
            *(f"  {stage}" for stage in self.origin),
            *(line for _, own in groupby(self.gains, lambda gain: gain.run) for line in gains_in_words(list(own))),
            "Privacy:",
            *(f"  {line}" for line in self.privacy_statement()),
            f"Signed by the coordinator {signer}, and unchanged since. Check that fingerprint with its operator."
            if signer
            else "The file is not signed: trust it as far as you trust where it came from.",
            DISCLAIMER,
        ]


def read_card(path: Path) -> Card:
    if not path.is_file():
        raise PleuraError(f"There is no model file at {path}.")
    try:
        with safe_open(path, "np") as file:
            return Card.parse((file.metadata() or {})[METADATA_KEY], path)
    except (SafetensorError, KeyError) as error:
        raise PleuraError(f"{path} is not a pleura model file, or it is cut off.") from error
