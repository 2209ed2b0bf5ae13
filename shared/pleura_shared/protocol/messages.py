"""Every message between a coordinator and a site. A field that is not here cannot be sent."""

import math
from enum import StrEnum
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, ConfigDict, Field, TypeAdapter

from pleura_shared.model.dimensions import Dimensions
from pleura_shared.records import Name, Record, RunId

DELTA = 1e-5  # of one run, at every site
DEFAULT_BUDGET, DEFAULT_CAP = 4.0, 2.0  # a site's ε over its lifetime, and in one run
SMALL_DELTA = 1e-7  # ε is stated at this δ too, since δ should be far below one over a site's number of patients
MAX_EPSILON, MAX_ROUNDS, MAX_PATIENTS = 50, 2000, 10**7
PROTOCOL, PROTOCOL_HEADER = 3, "pleura-protocol"  # both sides must have the same
HEADERS = {PROTOCOL_HEADER: str(PROTOCOL)}
MIN_CENSUS_EPSILON = 1e-4
MIN_PEERS = 3  # in a secure sum; with two, each could work out the other's part
NONCE_BYTES = 16
STEPS = (0.5, 1.0)  # how far a candidate lies along the way from the start to the trained network
LABELLED_SCALE = 0.44  # of one part of a patient's scores: whether they have a label
GAINS_SCALE = math.sqrt(1 - LABELLED_SCALE**2)  # of the other, so that the whole has norm 1 at most
MAX_BODY_BYTES = 32 * 2**20  # room for a padded update of the largest network
MAX_INSTRUCTION_BYTES = 64 * 2**20  # room for a model with several earlier networks of that size
MAX_ENROLMENT_BYTES = 8192  # each way
ALIASED = ConfigDict(validate_by_name=True, serialize_by_alias=True)  # for fields that have another name in JSON


def _distinct(names: tuple[str, ...]) -> tuple[str, ...]:
    if len(set(names)) < len(names):
        raise ValueError("a name is repeated")
    return names


def _enough(peers: dict[str, bytes]) -> dict[str, bytes]:
    if peers and len(set(peers.values())) < max(MIN_PEERS, len(peers)):
        raise ValueError(f"secure aggregation takes {MIN_PEERS} sites or more, each with its own key")
    return peers


Structures = Annotated[tuple[Name, ...], Field(max_length=64), AfterValidator(_distinct)]
SiteNames = Annotated[tuple[Name, ...], Field(min_length=1, max_length=1024), AfterValidator(_distinct)]
Points = Annotated[float, Field(ge=-1e12, le=1e12)]  # of the Jaccard index, which runs to 100
Key = Annotated[bytes, Field(min_length=32, max_length=32)]
Boxes = Annotated[dict[Name, Annotated[bytes, Field(max_length=64)]], Field(max_length=1024)]  # of sealed seeds
Peers = Annotated[dict[Name, Key], Field(max_length=1024), AfterValidator(_enough)]  # whose pads cancel together


class Plan(Record):
    """All that decides a run's privacy. It is fixed before the first round, and its ε before the census."""

    run: RunId
    epsilon: float = Field(gt=0, le=MAX_EPSILON)  # the coordinator's claim; each site works it out again
    rounds: int = Field(ge=1, le=MAX_ROUNDS)  # each is one step of DP-SGD at every site
    sample_rate: float = Field(ge=1e-4, le=1)
    noise_multiplier: float = Field(ge=0, le=1e5)
    count_noise: float = Field(ge=0, le=1e5)  # standard deviation, in patients
    gain_noise: float | None = Field(default=None, ge=0, le=1e5)  # in units of what one patient can add; None, no gains
    census_epsilon: float = Field(default=0, ge=0, le=1)  # the part of ε that counts patients before the rest is fixed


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
    invited: tuple[Name, ...] = Field(default=(), max_length=1024)  # the sites that are offered the plan
    secure_aggregation: bool = True  # whether the run has it, or will if enough sites accept


class Attempt(_Instruction):
    """What a round's pads follow from."""

    number: int
    peers: Peers = Field(default_factory=dict)  # none in a run without secure aggregation
    nonce: bytes = Field(default=b"", max_length=NONCE_BYTES)


class Census(_Instruction):
    """About how many patients has the site? The answer costs the plan's `census_epsilon`."""

    kind: Literal["census"] = "census"


class OnNetwork(_Instruction):
    dimensions: Dimensions = Dimensions()  # a site builds no network outside the limits of that type
    sites: SiteNames
    structures: Structures = Field(min_length=1)
    teacher: bytes = b""  # the file of the run's starting model, unless the site should have it already


class Round(Attempt, OnNetwork):
    kind: Literal["round"] = "round"
    translating: bool  # whether the translator learns too; the privacy cost is the same
    kernels: bool = False  # whether the segmenter's convolution kernels do; nor does this change it
    weights: bytes  # little-endian float32


class KeyRequest(Attempt):
    """Some peers have dropped out, and the coordinator asks for the keys of the pads that were shared with them."""

    kind: Literal["recover"] = "recover"
    dropped: SiteNames


class SeedRequest(Attempt):
    """The coordinator has stored a sum, and asks for the seeds that still hide it."""

    kind: Literal["unmask"] = "unmask"
    boxes: Boxes  # from each site in the sum


class Scoring(OnNetwork):
    """How much better than the teacher is each candidate, on the site's labels?"""

    kind: Literal["scoring"] = "scoring"
    candidates: tuple[bytes, bytes]  # weights, for each of `STEPS`
    bounds: dict[Name, Annotated[float, Field(ge=0.01, le=1000)]] = Field(max_length=64)  # on one patient's gains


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
    NEEDS_SECURE_AGGREGATION = "needs_secure_aggregation"
    AWAITING_APPROVAL = "awaiting_approval"
    NO_TEACHER = "no_teacher"
    FAILED = "failed"


REASONS = {
    Code.MALFORMED: "it could not read the message; check that both sides run the same pleura",
    Code.TOO_LITTLE_NOISE: "the plan has too little noise for the ε that it claims",
    Code.OVER_CAP: "the plan's ε is over its cap for one run; lower --epsilon, or have the cap raised",
    Code.OVER_BUDGET: "the plan's ε is more than is left of its privacy budget, or its δ is",
    Code.OUTSIDE_PLAN: "the round is not part of the plan that it agreed to",
    Code.RUN_CLOSED: "it was restored from a backup, and will not go on with earlier runs",
    Code.PAUSED: "its operator has paused it",
    Code.NEEDS_SECURE_AGGREGATION: f"it requires secure aggregation, which takes {MIN_PEERS} sites",
    Code.AWAITING_APPROVAL: "its operator has yet to approve the plan",
    Code.NO_TEACHER: "it lacked the run's starting model",
    Code.FAILED: "it had a fault; its operator can see the details",
}


class Acceptance(Record):
    model_config = ALIASED

    kind: Literal["acceptance"] = "acceptance"
    run: RunId
    structures: Structures  # declared by the operator, not read from the data
    exchange_key: Annotated[Key, Field(alias="mask_key")]  # public, and for this run alone
    needs_secure_aggregation: bool = False  # the operator's policy


class Count(Record):
    kind: Literal["count"] = "count"
    run: RunId
    noised_patients: int = Field(ge=1, le=MAX_PATIENTS)


class Refusal(Record):
    kind: Literal["refusal"] = "refusal"
    code: Code


class Step(Record):
    run: RunId
    number: int
    noised_patients: int = Field(ge=1, le=MAX_PATIENTS)  # drawn once a run
    weights: bytes


class Update(Step):
    """The weights after one noised step."""

    kind: Literal["update"] = "update"


class PaddedUpdate(Step):
    """That step, times the site's aggregation weight, under pads."""

    kind: Literal["masked"] = "masked"
    boxes: Boxes  # for each peer


class PadKeys(Record):
    kind: Literal["keys"] = "keys"
    run: RunId
    number: int
    keys: dict[Name, Key]  # by the site that dropped out


class Seeds(Record):
    kind: Literal["seed"] = "seed"
    run: RunId
    number: int
    seeds: dict[Name, Key]


class Sums(Record):
    """For one structure, noised sums over the site's patients."""

    labelled: float = Field(ge=-1e9, le=1e9)  # how many have a label
    gains: tuple[Points, Points]  # for each candidate


class Scores(Record):
    kind: Literal["scores"] = "scores"
    run: RunId
    sums: dict[Name, Sums] = Field(max_length=64)  # for the structures that the operator declared


class Receipt(Record):
    kind: Literal["receipt"] = "receipt"
    run: RunId


Instruction = Offer | Census | Round | KeyRequest | SeedRequest | Scoring | Delivery
Reply = Acceptance | Refusal | Count | Update | PaddedUpdate | PadKeys | Seeds | Scores | Receipt
INSTRUCTION: TypeAdapter[Instruction] = TypeAdapter(Annotated[Instruction, Field(discriminator="kind")])
REPLY: TypeAdapter[Reply] = TypeAdapter(Annotated[Reply, Field(discriminator="kind")])


class Enrolment(Record):
    """Asks for a certificate. A site that is renewing its own needs no secret."""

    secret: bytes
    signing_request: bytes  # PEM
