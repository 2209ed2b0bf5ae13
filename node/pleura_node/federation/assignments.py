"""What a round, or the scoring, asks a site to compute. One that could not be carried through is refused at once."""

from collections.abc import Callable
from functools import lru_cache
from pathlib import Path

from pleura_node.federation.consent import Refuse
from pleura_node.federation.home import NodeHome
from pleura_node.privacy.events import Account
from pleura_node.privacy.gains import Scorer
from pleura_node.training.objective import Objective
from pleura_node.training.teacher import Teacher
from pleura_shared.device import best_device
from pleura_shared.errors import PleuraError
from pleura_shared.files import private_folder, write_atomically
from pleura_shared.model import weights
from pleura_shared.model.dimensions import Dimensions
from pleura_shared.model.file import Model
from pleura_shared.model.networks import CoDAFew
from pleura_shared.protocol.messages import Code, OnNetwork, Round, Scoring
from pleura_shared.protocol.secure_aggregation import Pads


class Assignments:
    """Building the networks would be much of a round's overhead, so the last ones are kept."""

    def __init__(self, home: NodeHome) -> None:
        self._home = home
        self._student = lru_cache(1)(_build)  # it holds nothing but weights, and each round replaces them all
        self._teacher_in = lru_cache(1)(_read_teacher)

    def objective(self, asked: Round, account: Account, pads: Pads) -> Objective:
        """It is good until the next is asked for."""
        if not 1 <= asked.number <= asked.plan.rounds:
            raise Refuse(Code.OUTSIDE_PLAN)
        try:
            site = asked.sites.index(account.opened.site)
            if asked.peers:
                pads.check_peers(asked.peers)
        except ValueError:
            raise Refuse(Code.MALFORMED) from None
        return Objective(
            _network(asked, asked.weights, self._student),
            asked.structures,
            account.structures_in(asked.plan.run),
            self._teacher(asked),
            site,
            translating=asked.translating,
            kernels=asked.kernels,
        )

    def scorer(self, asked: Scoring, account: Account) -> Scorer:
        declared = set(account.structures_in(asked.plan.run)) & set(asked.structures)
        if not (bounds := {name: bound for name, bound in asked.bounds.items() if name in declared}):
            raise Refuse(Code.MALFORMED)
        candidates = [_network(asked, one, _build) for one in asked.candidates]
        return Scorer(self._teacher(asked), candidates, asked.structures, bounds)

    def _teacher(self, asked: OnNetwork) -> Teacher:
        """It comes once, and is kept until another run's does."""
        path = self._home.teacher_file(asked.plan.run)
        if asked.teacher:
            self._teacher_in.cache_clear()
            for earlier in private_folder(path.parent).iterdir():
                earlier.unlink()
            write_atomically(path, asked.teacher, private=True)
        elif not path.exists():
            raise Refuse(Code.NO_TEACHER)
        teacher, dimensions = self._teacher_in(path)
        if dimensions != asked.dimensions or not set(teacher.structures) <= set(asked.structures):
            raise Refuse(Code.MALFORMED)
        return teacher


def _network(asked: OnNetwork, encoded: bytes, build: Callable[[Dimensions, int, int], CoDAFew]) -> CoDAFew:
    network = build(asked.dimensions, len(asked.structures), len(asked.sites))
    try:
        weights.assign(network.parameters(), weights.decode(encoded))
    except (ValueError, RuntimeError):
        raise Refuse(Code.MALFORMED) from None
    return network


def _build(dimensions: Dimensions, structures: int, sites: int) -> CoDAFew:
    return CoDAFew(dimensions, structures, sites).to(best_device())


def _read_teacher(path: Path) -> tuple[Teacher, Dimensions]:
    try:
        model = Model.load(path)
        return Teacher(model), model.card.dimensions
    except PleuraError:
        raise Refuse(Code.MALFORMED) from None
