"""Every message between a coordinator and a site. A field that is not here cannot be sent."""

from enum import StrEnum
from typing import Annotated, Literal

from pydantic import Field, TypeAdapter

from pleura_shared.records import Name, Record, RunId

DELTA = 1e-5  # of one run, at every site
ROUNDS = 24  # unless the coordinator asks for another number
MAX_BODY_BYTES = 16 * 2**20
Structures = Annotated[tuple[Name, ...], Field(max_length=64)]


class Plan(Record):
    """All that decides a run's privacy. It is fixed before the first round."""

    run: RunId
    epsilon: float = Field(gt=0, le=50)  # the coordinator's claim; each site works the true figure out again
    rounds: int = Field(ge=1, le=2000)  # each is one step of DP-SGD at every site
    sample_rate: float = Field(ge=1e-4, le=1)
    noise_multiplier: float = Field(ge=0, le=1e5)
    count_noise: float = Field(ge=0, le=1e5)  # standard deviation, in patients


class Charge(Record):
    run: RunId
    epsilon: float = Field(ge=0, le=1e4)


class _Instruction(Record):
    protocol: Literal[1] = 1
    plan: Plan
    history: tuple[Charge, ...] = Field((), max_length=10_000)  # the site's runs, as the coordinator recalls them


class Offer(_Instruction):
    """Would the site take part? Answering costs nothing."""

    kind: Literal["offer"] = "offer"


class Round(_Instruction):
    kind: Literal["round"] = "round"
    number: int
    sites: tuple[Name, ...] = Field(min_length=1, max_length=1024)
    structures: Structures = Field(min_length=1)
    translating: bool  # whether the translator learns too; the privacy cost is the same
    weights: bytes  # little-endian float32


class Code(StrEnum):
    """The only reasons that a site ever gives."""

    MALFORMED = "malformed"
    TOO_LITTLE_NOISE = "too_little_noise"
    OVER_CAP = "over_cap"
    OVER_BUDGET = "over_budget"
    OUTSIDE_PLAN = "outside_plan"
    RUN_CLOSED = "run_closed"
    PAUSED = "paused"
    FAILED = "failed"


REASONS = {
    Code.MALFORMED: "it could not read the message; check that both sides run the same pleura",
    Code.TOO_LITTLE_NOISE: "the plan has too little noise for the ε that it claims",
    Code.OVER_CAP: "the plan's ε is over its cap for one run; lower --epsilon",
    Code.OVER_BUDGET: "the plan's ε is more than is left of its privacy budget",
    Code.OUTSIDE_PLAN: "the round is not part of the plan that it agreed to",
    Code.RUN_CLOSED: "it was restored from a backup, and will not go on with earlier runs",
    Code.PAUSED: "its operator has paused it",
    Code.FAILED: "it had a fault; its operator can see the details",
}


class Acceptance(Record):
    kind: Literal["acceptance"] = "acceptance"
    run: RunId
    structures: Structures  # declared by the operator, not read from the data


class Refusal(Record):
    kind: Literal["refusal"] = "refusal"
    code: Code


class Update(Record):
    kind: Literal["update"] = "update"
    run: RunId
    number: int
    noised_patients: int = Field(ge=1, le=10**7)  # drawn once a run
    weights: bytes  # after one noised step


Instruction = Offer | Round
Reply = Acceptance | Refusal | Update
INSTRUCTION: TypeAdapter[Instruction] = TypeAdapter(Annotated[Instruction, Field(discriminator="kind")])
REPLY: TypeAdapter[Reply] = TypeAdapter(Annotated[Reply, Field(discriminator="kind")])


class Enrolment(Record):
    """Sent once, by a site that has no certificate yet."""

    secret: bytes
    signing_request: bytes  # PEM
