"""Every message between a coordinator and a site. A field that is not here cannot be sent."""

from enum import StrEnum
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, TypeAdapter

from pleura_shared.records import Name, Record, RunId

DELTA = 1e-5  # of one run, at every site
ROUNDS = 24  # unless the coordinator asks for another number
PROTOCOL, PROTOCOL_HEADER = 2, "pleura-protocol"  # both sides must have the same
HEADERS = {PROTOCOL_HEADER: str(PROTOCOL)}
MIN_PEERS = 3  # in a masked sum; with two, each could work out the other's part
MAX_BODY_BYTES = 16 * 2**20
Structures = Annotated[tuple[Name, ...], Field(max_length=64)]
Key = Annotated[bytes, Field(min_length=32, max_length=32)]


def _enough(peers: dict[str, bytes]) -> dict[str, bytes]:
    if peers and len(set(peers.values())) < max(MIN_PEERS, len(peers)):
        raise ValueError(f"masking takes {MIN_PEERS} sites or more, each with its own key")
    return peers


Peers = Annotated[dict[Name, Key], Field(max_length=1024), AfterValidator(_enough)]  # whose masks cancel together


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
    plan: Plan
    history: tuple[Charge, ...] = Field(default=(), max_length=10_000)  # the site's runs, as the coordinator recalls

    def with_history(self, history: tuple[Charge, ...]) -> Self:
        return self.model_copy(update={"history": history})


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
    peers: Peers = Field(default_factory=dict)  # none in a run without secure aggregation


class Unmask(_Instruction):
    """The coordinator holds every peer's upload, and asks for the seed that still hides their sum."""

    kind: Literal["unmask"] = "unmask"
    number: int
    peers: Peers
    box: bytes


class Delivery(_Instruction):
    kind: Literal["delivery"] = "delivery"
    model: bytes  # the run's signed model file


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
    mask_key: Key  # public, and for this run alone


class Refusal(Record):
    kind: Literal["refusal"] = "refusal"
    code: Code


class _Step(Record):
    run: RunId
    number: int
    noised_patients: int = Field(ge=1, le=10**7)  # drawn once a run
    weights: bytes


class Update(_Step):
    """The weights after one noised step."""

    kind: Literal["update"] = "update"


class Masked(_Step):
    """That step, times the site's vote, under masks."""

    kind: Literal["masked"] = "masked"
    boxes: dict[Name, Annotated[bytes, Field(max_length=64)]]


class Seed(Record):
    kind: Literal["seed"] = "seed"
    run: RunId
    number: int
    seed: Key


class Receipt(Record):
    kind: Literal["receipt"] = "receipt"
    run: RunId


Instruction = Offer | Round | Unmask | Delivery
Reply = Acceptance | Refusal | Update | Masked | Seed | Receipt
INSTRUCTION: TypeAdapter[Instruction] = TypeAdapter(Annotated[Instruction, Field(discriminator="kind")])
REPLY: TypeAdapter[Reply] = TypeAdapter(Annotated[Reply, Field(discriminator="kind")])


class Enrolment(Record):
    """Asks for a certificate. A site that is renewing its own needs no secret."""

    secret: bytes
    signing_request: bytes  # PEM
