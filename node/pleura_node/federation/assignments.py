"""What a round, or the scoring, asks a site to compute. One that could not be carried through is refused at once."""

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
from pleura_shared.model.file import Model
from pleura_shared.model.networks import CoDAFew
from pleura_shared.protocol.messages import Code, OnNetwork, Round, Scoring
from pleura_shared.protocol.secure_aggregation import Pads


def objective_of(asked: Round, account: Account, home: NodeHome, pads: Pads) -> Objective:
    if not 1 <= asked.number <= asked.plan.rounds:
        raise Refuse(Code.OUTSIDE_PLAN)
    try:
        site = asked.sites.index(account.opened.site)
        if asked.peers:
            pads.check_peers(asked.peers)
    except ValueError:
        raise Refuse(Code.MALFORMED) from None
    network, declared = _network(asked, asked.weights), account.structures_in(asked.plan.run)
    return Objective(
        network,
        asked.structures,
        declared,
        _teacher(asked, home),
        site,
        translating=asked.translating,
        kernels=asked.kernels,
    )


def scorer_of(asked: Scoring, account: Account, home: NodeHome) -> Scorer:
    declared = set(account.structures_in(asked.plan.run)) & set(asked.structures)
    if not (bounds := {name: bound for name, bound in asked.bounds.items() if name in declared}):
        raise Refuse(Code.MALFORMED)
    candidates = [_network(asked, one) for one in asked.candidates]
    return Scorer(_teacher(asked, home), candidates, asked.structures, bounds)


def _network(asked: OnNetwork, encoded: bytes) -> CoDAFew:
    network = CoDAFew(asked.dimensions, len(asked.structures), len(asked.sites))
    try:
        weights.assign(network.parameters(), weights.decode(encoded))
    except (ValueError, RuntimeError):
        raise Refuse(Code.MALFORMED) from None
    return network.to(best_device())


def _teacher(asked: OnNetwork, home: NodeHome) -> Teacher:
    """It comes once, and is kept until another run's does."""
    path = home.teacher_file(asked.plan.run)
    if asked.teacher:
        for earlier in private_folder(path.parent).iterdir():
            earlier.unlink()
        write_atomically(path, asked.teacher, private=True)
    elif not path.exists():
        raise Refuse(Code.NO_TEACHER)
    try:
        model = Model.load(path)
        if model.card.dimensions != asked.dimensions or not set(model.card.structures) <= set(asked.structures):
            raise Refuse(Code.MALFORMED)
        return Teacher(model)
    except PleuraError:
        raise Refuse(Code.MALFORMED) from None
