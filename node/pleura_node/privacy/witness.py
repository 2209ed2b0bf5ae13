"""A note of a ledger's end, kept outside the home, so that restoring the home cannot bring budget back."""

import os
from pathlib import Path
from typing import Self

from platformdirs import user_state_path

from pleura_node.privacy.events import Account, Event, Limits, Recovered, Required, State, Switched
from pleura_shared.files import private_folder
from pleura_shared.protocol.messages import Charge
from pleura_shared.records import Stored

FOLDER_VARIABLE = "PLEURA_WITNESS_DIR"


def witness_path(ledger: str) -> Path:
    folder = os.environ.get(FOLDER_VARIABLE) or user_state_path("pleura-witness")
    return private_folder(Path(folder)) / f"{ledger}.json"


class Witness(Stored):
    format_version: int = 2  # version 1 lacks `required`
    entries: int
    last_hash: str
    limits: Limits
    state: State
    required: Required = Required()
    charges: tuple[Charge, ...]

    @classmethod
    def of(cls, account: Account, hashes: list[str]) -> Self:
        charges = tuple(Charge(run=name, epsilon=run.epsilon) for name, run in account.runs.items())
        return cls(
            entries=len(hashes),
            last_hash=hashes[-1],
            limits=account.limits,
            state=account.state,
            required=account.required,
            charges=charges,
        )

    def repairs(self, account: Account, hashes: list[str]) -> list[Event]:
        """What to add to a log that no longer holds all that this witness saw."""
        if hashes[self.entries - 1 : self.entries] == [self.last_hash]:
            return []
        events: list[Event] = [Recovered(source="witness", charges=account.unknown(self.charges))]
        if self.limits != account.limits:
            events.append(self.limits)
        if self.state != account.state:
            events.append(Switched(state=self.state))
        if self.required != account.required:
            events.append(self.required)
        return events
