"""A run's folder: its state, its starting model, its checkpoint and, in the end, its result."""

from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Literal

from pydantic import Field

from pleura_shared.protocol.messages import MIN_PEERS, Key, Peers, Plan, Structures
from pleura_shared.records import Name, Stored

Phase = Literal["waiting", "training", "finished", "failed", "cancelled"]


class RunState(Stored):
    plan: Plan
    epsilon: float  # by the accountant: a little under the plan's
    min_sites: int
    translator: bool = True
    secure_aggregation: bool = True  # if enough sites accept the plan
    launched: datetime | None = None
    phase: Phase = "waiting"
    note: str = ""  # what it is waiting for, or why it ended
    cohort: dict[Name, Structures] = Field(default_factory=dict)
    late: tuple[Name, ...] = ()  # those of the cohort that came after the start, in order
    masked: bool = False  # settled at the start, for the whole run
    mask_keys: dict[Name, Key] = Field(default_factory=dict)
    noised_patients: dict[Name, int] = Field(default_factory=dict)  # these sites have spent the run's ε
    excused: dict[Name, str] = Field(default_factory=dict)  # why a site's last answer was of no use
    rounds_done: int = 0
    rounds_by_site: dict[Name, int] = Field(default_factory=dict)
    round_seconds: tuple[float, ...] = ()

    @property
    def quorum(self) -> int:
        return max(self.min_sites, MIN_PEERS * self.masked)

    @property
    def is_over(self) -> bool:
        return self.phase not in ("waiting", "training")


class Sealed(Stored):
    """A round's sum of uploads, which the keeper's seed still hides."""

    peers: Peers
    boxes: dict[Name, bytes]
    total: bytes


class Delivered(Stored):
    sites: tuple[Name, ...] = ()


@dataclass(frozen=True)
class RunFolder:
    """Once it exists, only `serve` writes to it, but for the marker that asks it to cancel."""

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
        return RunState.load(self.path / "state.json")

    def write(self, state: RunState) -> None:
        state.store(self.path / "state.json")

    def read_sealed(self, number: int) -> Sealed | None:
        return Sealed.load_if_there(self.path / f"round-{number}.sealed")

    def write_sealed(self, number: int, sealed: Sealed) -> None:
        sealed.store(self.path / f"round-{number}.sealed")

    def delivered(self) -> tuple[str, ...]:
        return (Delivered.load_if_there(self.path / "delivered.json") or Delivered()).sites

    def mark_delivered(self, site: str) -> None:
        Delivered(sites=tuple(sorted({*self.delivered(), site}))).store(self.path / "delivered.json")


def all_runs(home: Path) -> list[RunFolder]:
    """Oldest first."""
    return [RunFolder(state.parent) for state in sorted(home.glob("runs/*/state.json"))]


def latest_run(home: Path) -> RunFolder | None:
    return next(reversed(all_runs(home)), None)


def reasons(heading: str, by_site: dict[str, str]) -> str:
    return "\n  ".join([heading, *(f"{site}: {why}" for site, why in sorted(by_site.items()))])
