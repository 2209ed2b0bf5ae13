"""A run's folder: its state, its starting model, its checkpoint and, in the end, its result."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pleura_shared.files import write_atomically
from pleura_shared.records import Name, Stored
from pleura_shared.wire import Plan, Structures

Phase = Literal["waiting", "training", "finished", "failed", "cancelled"]


class RunState(Stored):
    plan: Plan
    epsilon: float  # by the accountant: a little under the plan's
    min_sites: int
    translator: bool = True
    phase: Phase = "waiting"
    note: str = ""  # what it is waiting for, or why it ended
    cohort: dict[Name, Structures] = {}  # noqa: RUF012 (pydantic copies defaults)
    noised_patients: dict[Name, int] = {}  # noqa: RUF012 (these sites have spent the run's ε)
    rounds_done: int = 0

    @property
    def is_over(self) -> bool:
        return self.phase not in ("waiting", "training")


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

    def read(self) -> RunState:
        return RunState.parse((self.path / "state.json").read_bytes(), self.path / "state.json")

    def write(self, state: RunState) -> None:
        write_atomically(self.path / "state.json", state.model_dump_json(indent=1).encode(), private=True)


def all_runs(home: Path) -> list[RunFolder]:
    """Oldest first."""
    return [RunFolder(state.parent) for state in sorted(home.glob("runs/*/state.json"))]


def latest_run(home: Path) -> RunFolder | None:
    return next(reversed(all_runs(home)), None)
