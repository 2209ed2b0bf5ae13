"""A run's folder: its state, its starting model, its checkpoint and, in the end, its result."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Annotated, Literal

from pydantic import ConfigDict, Field

from pleura_shared.files import private_folder
from pleura_shared.model.card import Gain
from pleura_shared.protocol.messages import ALIASED, MIN_PEERS, Acceptance, Boxes, Key, Peers, Plan, Scores, Structures
from pleura_shared.records import Name, Stored

FORMAT_VERSION = 2  # it adds fields to version 1, whose defaults hold for that version's runs, but for `asked_rounds`
_FIRST_DEFAULT_ROUNDS = 24
Phase = Literal["waiting", "training", "finished", "failed", "cancelled"]


class RunState(Stored):
    model_config = ALIASED | ConfigDict(frozen=False, validate_assignment=True)

    format_version: int = FORMAT_VERSION
    plan: Plan
    epsilon: float  # by the accountant: a little under the plan's
    epsilon_at_small_delta: float | None = None
    min_sites: int
    translator: bool = True
    secure_aggregation: bool = True  # asked for; it takes enough sites that accept the plan
    simulated: bool = False
    launched: datetime | None = None
    asked_rounds: int | None = None  # otherwise they are chosen from the sites' sizes
    declared_patients: tuple[int, ...] = ()  # those sizes, if the operator gave them
    anyway: bool = True  # whether to train even if the plan can teach next to nothing
    planned: bool = True  # until then the plan is a draft, but for its ε
    outlook: tuple[str, ...] = ()  # the settled plan, in words

    phase: Phase = "waiting"
    stalled: bool = False  # the round in progress waits for sites
    note: str = ""  # what it is waiting for, or why it ended
    participants: Annotated[dict[Name, Structures], Field(alias="cohort")] = Field(default_factory=dict)
    late: tuple[Name, ...] = ()  # the participants that came after the start, in order
    secure: Annotated[bool, Field(alias="masked")] = False  # settled at the start, for the whole run
    exchange_keys: Annotated[dict[Name, Key], Field(alias="mask_keys")] = Field(default_factory=dict)
    census: dict[Name, int] = Field(default_factory=dict)  # these sites have spent the plan's `census_epsilon`
    noised_patients: dict[Name, int] = Field(default_factory=dict)  # these sites have spent the run's ε
    faults: Annotated[dict[Name, str], Field(alias="excused")] = Field(default_factory=dict)  # of their last answers
    rounds_done: int = 0
    rounds_by_site: dict[Name, int] = Field(default_factory=dict)
    round_seconds: tuple[float, ...] = ()
    bounds: dict[Name, float] = Field(default_factory=dict)  # on one patient's gains, by structure
    scores: dict[Name, Scores] = Field(default_factory=dict)  # by site
    gains: tuple[Gain, ...] = ()  # of the model that was delivered

    @property
    def quorum(self) -> int:
        return max(self.min_sites, MIN_PEERS) if self.secure else self.min_sites

    @property
    def is_over(self) -> bool:
        return self.phase not in ("waiting", "training")

    @property
    def spent(self) -> dict[str, float]:
        """The ε of each site that has paid anything."""
        return dict.fromkeys(self.census, self.plan.census_epsilon) | dict.fromkeys(self.noised_patients, self.epsilon)

    def declared_by(self, sites: Iterable[str]) -> set[str]:
        return {structure for site in sites for structure in self.participants[site]}

    def admit(self, willing: dict[str, Acceptance]) -> None:
        for site, acceptance in willing.items():
            self.participants[site] = acceptance.structures
            self.exchange_keys[site] = acceptance.exchange_key

    def finish_round(self, sites: Collection[str], seconds: float) -> None:
        self.rounds_done += 1
        self.round_seconds = (*self.round_seconds, round(seconds, 3))
        for site in sites:
            self.rounds_by_site[site] = self.rounds_by_site.get(site, 0) + 1
        self.stalled, self.note = False, ""


class PaddedSum(Stored):
    """A round's sum of uploads, which their sites' own pads still hide."""

    format_version: int = 2
    peers: Peers  # all that were asked
    nonce: bytes = b""
    boxes: dict[Name, Boxes | bytes]  # for each site in the sum
    total: bytes

    def boxes_for(self, site: str) -> Boxes:
        """By their senders. In version 1, only the first peer had a pad of its own."""
        boxes = self.boxes[site]
        return {min(self.peers): boxes} if isinstance(boxes, bytes) else boxes


class Delivered(Stored):
    sites: tuple[Name, ...] = ()


@dataclass(frozen=True)
class RunFolder:
    """Once it exists, only `serve` writes to it, but for the two markers."""

    path: Path

    @property
    def start_model(self) -> Path:
        return self.path / "start.safetensors"

    @property
    def result(self) -> Path:
        return self.path / "model.safetensors"

    @property
    def cancel_marker(self) -> Path:
        return self.path / "cancel"

    @property
    def uncollected_marker(self) -> Path:
        """There until a `run` command has written the model out, so that repeating a stopped one starts no new run."""
        return self.path / "uncollected"

    @property
    def launcher_lock(self) -> Path:
        """Held by the `run` command that is watching. Nobody's budget is spent on a run that was abandoned."""
        return self.path / "launcher.lock"

    def checkpoint(self, rounds_done: int) -> Path:
        return self.path / f"round-{rounds_done}.safetensors"

    def keep_only_checkpoint(self, rounds_done: int) -> None:
        for path in (*self.path.glob("round-*"), *self.path.glob(".*.partial")):
            if path != self.checkpoint(rounds_done):
                path.unlink()

    def read(self) -> RunState:
        state = RunState.load(self.path / "state.json")
        if state.format_version == 1 and state.plan.rounds != _FIRST_DEFAULT_ROUNDS:
            state.asked_rounds = state.plan.rounds
        state.format_version = FORMAT_VERSION
        return state

    def write(self, state: RunState) -> None:
        state.store(self.path / "state.json")

    def read_padded_sum(self, number: int) -> PaddedSum | None:
        return PaddedSum.load_if_there(self.path / f"round-{number}.sealed")

    def write_padded_sum(self, number: int, sealed: PaddedSum) -> None:
        sealed.store(self.path / f"round-{number}.sealed")

    def delivered(self) -> tuple[str, ...]:
        return (Delivered.load_if_there(self.path / "delivered.json") or Delivered()).sites

    def mark_delivered(self, site: str) -> None:
        Delivered(sites=tuple(sorted({*self.delivered(), site}))).store(self.path / "delivered.json")


def all_runs(home: Path) -> list[RunFolder]:
    """Oldest first."""
    return [RunFolder(path) for path in _numbered_folders(home) if (path / "state.json").exists()]


def new_run_folder(home: Path) -> RunFolder:
    """Its number follows the highest there, for the operator may have moved older runs away."""
    highest = max((int(path.name) for path in _numbered_folders(home)), default=0)
    return RunFolder(private_folder(home / "runs" / f"{highest + 1:06}"))


def latest_run(home: Path) -> RunFolder | None:
    return next(reversed(all_runs(home)), None)


def _numbered_folders(home: Path) -> list[Path]:
    return sorted((path for path in home.glob("runs/*") if path.name.isdecimal()), key=lambda path: int(path.name))


def reasons(heading: str, by_site: dict[str, str]) -> str:
    return "\n  ".join([heading, *(f"{site}: {why}" for site, why in sorted(by_site.items()))])
