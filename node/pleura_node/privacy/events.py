"""What a site's log records, and the account that follows from it. The log is the only record of both."""

import math
from dataclasses import dataclass, field
from datetime import datetime
from typing import Annotated, Literal

from pydantic import Field

from pleura_shared.protocol.messages import (
    ALIASED,
    DEFAULT_BUDGET,
    DEFAULT_CAP,
    DELTA,
    Charge,
    Code,
    Offer,
    Plan,
    Scores,
    Structures,
)
from pleura_shared.records import Name, Record, RunId

MIN_LIFETIME_RUNS = 10  # each costs δ, however small its ε
_BUDGET_A_RUN = DEFAULT_BUDGET / MIN_LIFETIME_RUNS
ROUNDING = 1e-6  # by which another processor's ε for the same plan may differ
State = Literal["active", "paused", "left"]


class Limits(Record):
    event: Literal["limits"] = "limits"
    budget: float = Field(default=DEFAULT_BUDGET, ge=0)  # ε over the site's lifetime
    cap: float = Field(default=DEFAULT_CAP, ge=0)  # ε of one run

    def changed(self, budget: float | None, cap: float | None) -> "Limits":
        return Limits(budget=self.budget if budget is None else budget, cap=self.cap if cap is None else cap)

    @property
    def max_runs(self) -> int:
        """The lifetime limit on δ, in runs. It grows with a budget above the default."""
        return max(MIN_LIFETIME_RUNS, math.floor(self.budget / _BUDGET_A_RUN))


class Opened(Record):
    event: Literal["opened"] = "opened"
    ledger: RunId
    site: Name
    structures: Structures
    limits: Limits


class Enrolled(Record):
    """The site sent this coordinator its public key."""

    event: Literal["enrolled"] = "enrolled"
    coordinator: str


class Switched(Record):
    event: Literal["switched"] = "switched"
    state: State


class Declared(Record):
    """The operator changed what the site says that it labels. A run that has begun keeps the earlier list."""

    event: Literal["declared"] = "declared"
    structures: Structures


class Required(Record):
    """The operator's conditions for any new run."""

    event: Literal["required"] = "required"
    secure_aggregation: bool = False
    approval: bool = False


class Asked(Record):
    """A plan came that needs the operator's approval."""

    event: Literal["asked"] = "asked"
    offer: Offer


class Approved(Record):
    """The operator agreed to the ε of a plan that was asked for."""

    event: Literal["approved"] = "approved"
    run: RunId


class Counted(Record):
    """A run's census. Its ε is all that the run costs unless it goes on to train."""

    event: Literal["counted"] = "counted"
    run: RunId
    epsilon: float
    noised_patients: int


class Charged(Record):
    """A run's whole ε, that of its census included, taken before its first step."""

    model_config = ALIASED

    event: Literal["charged"] = "charged"
    plan: Plan
    epsilon: float
    epsilon_at_small_delta: float | None = None  # format 1 lacks it
    noised_patients: int
    secure_aggregation: Annotated[bool, Field(alias="masked")] = False  # the run's first round settles it


class Sampled(Record):
    """A round's step is about to draw its patients. It never draws them again, even if this step is lost."""

    event: Literal["sampled"] = "sampled"
    run: RunId
    number: int


class Trained(Record):
    """A round's one noised step was taken. The ledger keeps its update, which leaves as it is or under pads."""

    event: Literal["trained"] = "trained"
    run: RunId
    number: int
    sha256: str


class Scored(Record):
    """The run's one noised release of the site's gains."""

    event: Literal["scored"] = "scored"
    scores: Scores


class Sent(Record):
    event: Literal["sent"] = "sent"
    kind: Literal["acceptance", "refusal", "count", "update", "masked", "keys", "seed", "scores", "receipt"]
    sha256: str
    size: int
    run: RunId | None = None
    number: int | None = None
    code: Code | None = None


class Recovered(Record):
    """The log had lost its end, as in a home restored from a backup. No run from before may go on."""

    event: Literal["recovered"] = "recovered"
    source: Literal["witness", "coordinator", "operator"]
    charges: tuple[Charge, ...]


Decision = Opened | Enrolled | Limits | Switched | Declared | Required | Approved
Event = Decision | Asked | Counted | Charged | Sampled | Trained | Scored | Sent | Recovered


class Entry(Record):
    time: datetime
    what: Annotated[Event, Field(discriminator="event")]


@dataclass
class Run:
    epsilon: float
    started: datetime
    census: Counted | None = None
    charge: Charged | None = None  # None before training, or if the run is known only through a recovery
    structures: tuple[str, ...] = ()  # as declared when it was charged
    scores: Scores | None = None
    closed: bool = False
    sampled: set[int] = field(default_factory=set)  # the numbers of rounds
    updates: dict[int, str] = field(default_factory=dict)  # each round's digest
    sent: set[int] = field(default_factory=set)

    @property
    def delta(self) -> float:
        return 0.0 if self.census and not self.charge else DELTA


@dataclass
class Account:
    opened: Opened
    limits: Limits
    structures: tuple[str, ...]
    state: State = "active"
    required: Required = field(default_factory=Required)
    asked: dict[str, Offer] = field(default_factory=dict)  # by run, as the operator was shown them
    approved: set[str] = field(default_factory=set)
    runs: dict[str, Run] = field(default_factory=dict)

    @property
    def epsilon_spent(self) -> float:
        return sum((run.epsilon for run in self.runs.values()), 0.0)

    @property
    def delta_spent(self) -> float:
        return DELTA * self._runs_with_delta

    @property
    def epsilon_left(self) -> float:
        return max(0.0, self.limits.budget - self.epsilon_spent)

    @property
    def has_delta_left(self) -> bool:
        return self._runs_with_delta < self.limits.max_runs

    @property
    def _runs_with_delta(self) -> int:
        return sum(run.delta > 0 for run in self.runs.values())

    def structures_in(self, name: str) -> tuple[str, ...]:
        run = self.runs.get(name)
        return run.structures if run and run.charge else self.structures

    def unknown(self, charges: tuple[Charge, ...]) -> tuple[Charge, ...]:
        """Those that the log lacks, or of which it has only the census."""

        def is_known(charge: Charge) -> bool:
            run = self.runs.get(charge.run)
            return run is not None and (run.charge is not None or charge.epsilon <= run.epsilon * (1 + ROUNDING))

        return tuple(charge for charge in charges if not is_known(charge))

    def apply(self, entry: Entry) -> None:
        match event := entry.what:
            case Limits():
                self.limits = event
            case Switched():
                self.state = event.state
            case Declared():
                self.structures = event.structures
            case Required():
                self.required = event
            case Asked():
                self.asked[event.offer.plan.run] = event.offer
            case Approved():
                self.approved.add(event.run)
            case Counted():
                self.runs[event.run] = Run(event.epsilon, entry.time, census=event)
            case Charged():
                run = self.runs.setdefault(event.plan.run, Run(event.epsilon, entry.time))
                run.epsilon, run.charge, run.structures = event.epsilon, event, self.structures
            case Scored():
                self.runs[event.scores.run].scores = event.scores
            case Sampled():
                self.runs[event.run].sampled.add(event.number)
            case Trained():
                self.runs[event.run].updates[event.number] = event.sha256
            case Sent(kind="update" | "masked", run=str(run), number=int(number)):
                self.runs[run].sent.add(number)
            case Recovered():
                self.runs |= {charge.run: Run(charge.epsilon, entry.time) for charge in event.charges}
                for earlier in self.runs.values():
                    earlier.closed = True
