"""Everything that can leave a hospital once it has enrolled.

`Boundary.answer` is given each instruction, and its result is all that is sent back: one of the replies whose fields
are listed in `pleura_shared.protocol.messages`. Each is in the ledger before it is returned.
"""

import logging
from collections.abc import Sequence
from contextlib import nullcontext

from cryptography.exceptions import InvalidTag

from pleura_node.federation.home import NodeHome
from pleura_node.privacy.events import Account, Charged, Recovered, Sent, Trained
from pleura_node.privacy.ledger import Book, Ledger
from pleura_node.privacy.mechanism import Patient, noised_count, private_step
from pleura_node.privacy.reply_timing import Schedule
from pleura_node.training.objective import Objective
from pleura_shared.device import best_device
from pleura_shared.errors import PleuraError
from pleura_shared.identity import digest, own_key
from pleura_shared.model import weights
from pleura_shared.model.dimensions import Dimensions
from pleura_shared.model.networks import CoDAFew
from pleura_shared.protocol import messages as wire
from pleura_shared.protocol import weighting as votes
from pleura_shared.protocol.accounting import epsilon_of
from pleura_shared.protocol.messages import Code, Plan, Reply, Round, Update
from pleura_shared.protocol.secure_aggregation import Masker

log = logging.getLogger(__name__)


class _Refuse(Exception):
    """Its one argument is a `Code`."""


class Boundary:
    def __init__(self, home: NodeHome, ledger: Ledger, patients: Sequence[Patient], schedule: Schedule | None) -> None:
        """Only a simulation, whose coordinator holds the films anyway, may go without a schedule."""
        self._home, self._ledger, self._patients, self._schedule = home, ledger, patients, schedule
        self._key = own_key(home.key)

    def answer(self, body: bytes) -> bytes:
        """Raises only if the ledger fails, and then nothing is sent."""
        try:
            return self._answer(body)
        except _Refuse as refusal:
            code = refusal.args[0]
        except PleuraError:
            raise
        except Exception as error:
            log.error("%s. The coordinator is told only of a fault.", error, exc_info=not isinstance(error, OSError))
            code = Code.FAILED
        log.info("Refused an instruction: %s.", code)
        with self._ledger.transaction() as book:
            return _record(book, wire.Refusal(code=code))

    def _answer(self, body: bytes) -> bytes:
        try:
            asked = wire.INSTRUCTION.validate_json(body)
        except ValueError:
            raise _Refuse(Code.MALFORMED) from None
        with self._ledger.transaction() as book:
            if forgotten := book.account.unknown(asked.history):
                book.add(Recovered(source="coordinator", charges=forgotten))
            opened = book.account.opened
        masker, run = Masker(opened.site, self._key, asked.plan.run), asked.plan.run
        if isinstance(asked, Round):
            return self._round(asked, masker)

        with self._ledger.transaction() as book:
            if isinstance(asked, wire.Delivery):
                if run not in book.account.runs or not self._home.accept_model(run, asked.model):
                    raise _Refuse(Code.MALFORMED)
                return _record(book, wire.Receipt(run=run))
            _check(book.account, asked.plan)
            if isinstance(asked, wire.Offer):
                return _record(book, wire.Acceptance(run=run, structures=opened.structures, mask_key=masker.public_key))
            try:
                seed = masker.open(asked.box, asked.number, asked.peers)
            except (InvalidTag, ValueError):
                raise _Refuse(Code.MALFORMED) from None
            return _record(book, wire.Seed(run=run, number=asked.number, seed=seed))

    def _round(self, asked: Round, masker: Masker) -> bytes:
        """Charge the run, take the round's one noised step, and release it, masked if the run is."""
        plan = asked.plan
        with self._ledger.transaction() as book:
            account = book.account
            _check(account, plan)
            objective = _objective(asked, account, masker)
            if plan.run not in account.runs:  # before the step, for even a refusal's timing would show the count
                count = noised_count(len(self._patients), plan)
                book.add(Charged(plan=plan, epsilon=epsilon_of(plan), noised_patients=count, masked=bool(asked.peers)))
            run = account.runs[plan.run]
            assert run.charge
            if run.charge.masked != bool(asked.peers):
                raise _Refuse(Code.OUTSIDE_PLAN)
            earlier = run.updates.get(asked.number)
            update = Update.model_validate_json(book.kept_update(earlier)) if earlier else None

        update = update or self._step(asked, objective, run.charge.noised_patients)
        reply = _masked(update, asked, objective, masker) if asked.peers else update

        with self._ledger.transaction() as book:
            _check(book.account, plan)  # the operator may have paused meanwhile
            if not earlier:
                book.add(Trained(run=plan.run, number=asked.number, sha256=book.keep_update(update)))
            log.info("Sending round %d of %d, in a run of ε = %.3f.", asked.number, plan.rounds, run.epsilon)
            return _record(book, reply)

    def _step(self, asked: Round, objective: Objective, count: int) -> Update:
        with self._schedule.slot(objective, asked.plan, count) if self._schedule else nullcontext():
            private_step(objective, self._patients, asked.plan, count)
        # Mended and not refused: a second try would be a second look at the patients.
        trained = weights.made_sane(weights.flatten(objective.network.parameters()))
        return Update(run=asked.plan.run, number=asked.number, noised_patients=count, weights=weights.encode(trained))


def _check(account: Account, plan: Plan) -> None:
    if account.state != "active":
        raise _Refuse(Code.PAUSED)
    if run := account.runs.get(plan.run):
        if run.closed or run.charge is None:
            raise _Refuse(Code.RUN_CLOSED)
        if run.charge.plan != plan:
            raise _Refuse(Code.OUTSIDE_PLAN)
    elif not (epsilon := epsilon_of(plan)) <= plan.epsilon * (1 + 1e-6):  # another processor may round differently
        raise _Refuse(Code.TOO_LITTLE_NOISE)
    elif epsilon > account.epsilon_left:
        raise _Refuse(Code.OVER_BUDGET)
    elif epsilon > account.limits.cap:
        raise _Refuse(Code.OVER_CAP)


def _objective(asked: Round, account: Account, masker: Masker) -> Objective:
    site = account.opened.site
    if not 1 <= asked.number <= asked.plan.rounds:
        raise _Refuse(Code.OUTSIDE_PLAN)
    if site not in asked.sites or (asked.peers and asked.peers.get(site) != masker.public_key):
        raise _Refuse(Code.MALFORMED)
    network = CoDAFew(Dimensions(), len(asked.structures), len(asked.sites))
    try:
        weights.assign(network.parameters(), weights.decode(asked.weights))
    except (ValueError, RuntimeError):
        raise _Refuse(Code.MALFORMED) from None
    # A mask is used only if the operator declared its structure; no film has one for the empty name.
    structures = tuple(name if name in account.opened.structures else "" for name in asked.structures)
    return Objective(network.to(best_device()), structures, asked.sites.index(site), translating=asked.translating)


def _masked(update: Update, asked: Round, objective: Objective, masker: Masker) -> wire.Masked:
    trained = votes.trained_by(objective.network, objective.site, asked.structures, objective.structures)
    before, after = weights.decode(asked.weights), weights.decode(update.weights)
    term = votes.contribution(before, after, update.noised_patients, trained)
    words, boxes = masker.mask(term.numpy(), asked.number, asked.peers)
    return wire.Masked(**update.model_dump(include={"run", "number", "noised_patients"}), weights=words, boxes=boxes)


def _record(book: Book, reply: Reply) -> bytes:
    body = reply.model_dump_json().encode()
    book.add(Sent(sha256=digest(body), size=len(body), **reply.model_dump(include={"kind", "run", "number", "code"})))
    return body
