"""Everything that can leave a hospital once it has enrolled.

`Boundary.answer` is given each instruction, and its result is all that is sent back: one of the replies whose fields
are listed in `pleura_shared.protocol.messages`. Each is in the ledger before it is returned.
"""

import logging
from collections.abc import Callable, Sequence
from contextlib import nullcontext

from cryptography.exceptions import InvalidTag

from pleura_node.federation.home import NodeHome
from pleura_node.privacy.events import Account, Charged, Opened, Recovered, Sampled, Sent, Trained
from pleura_node.privacy.ledger import Ledger, Transaction
from pleura_node.privacy.mechanism import Patient, noised_count, private_step
from pleura_node.privacy.reply_timing import Schedule
from pleura_node.training.example import Example
from pleura_node.training.objective import Objective
from pleura_shared.device import best_device
from pleura_shared.errors import PleuraError
from pleura_shared.identity import digest, own_key
from pleura_shared.model import weights
from pleura_shared.model.networks import CoDAFew
from pleura_shared.protocol import messages, weighting, wire
from pleura_shared.protocol.accounting import epsilon_of
from pleura_shared.protocol.messages import SMALL_DELTA, Code, Plan, Reply, Round, Update
from pleura_shared.protocol.secure_aggregation import Pads

_ROUNDING = 1e-6  # by which another processor's ε for the same plan may differ
log = logging.getLogger(__name__)


class _Refuse(Exception):
    def __init__(self, code: Code) -> None:
        self.code = code


class Boundary:
    def __init__(
        self,
        home: NodeHome,
        ledger: Ledger,
        patients: Sequence[Patient],
        schedule: Schedule | None,
        check_films: Callable[[], None] = lambda: None,
    ) -> None:
        """Only a simulation, whose coordinator holds the films anyway, may go without a schedule.

        `check_films` raises OSError if the films can no longer be read. It must look at no patient's.
        """
        self._home, self._ledger, self._patients, self._schedule = home, ledger, patients, schedule
        self._check_films = check_films
        self._key = own_key(home.key)

    def answer(self, body: bytes) -> bytes:
        """Raises only if the ledger fails, and then nothing is sent."""
        try:
            return self._answer(body)
        except _Refuse as refusal:
            code = refusal.code
        except PleuraError:
            raise
        except Exception as error:
            log.error("%s. The coordinator is told only of a fault.", error, exc_info=not isinstance(error, OSError))
            code = Code.FAILED
        log.info("Refused an instruction: %s.", code)
        with self._ledger.transaction() as tx:
            return _record(tx, messages.Refusal(code=code))

    def _answer(self, body: bytes) -> bytes:
        try:
            asked = wire.decode(messages.INSTRUCTION, body)
        except ValueError:
            raise _Refuse(Code.MALFORMED) from None
        with self._ledger.transaction() as tx:
            if forgotten := tx.account.unknown(asked.history):
                tx.add(Recovered(source="coordinator", charges=forgotten))
            policy = tx.account.opened
        pads = Pads(policy.site, self._key, asked.plan.run)
        match asked:
            case messages.Offer():
                return self._offer(asked.plan, policy, pads)
            case Round():
                return self._round(asked, policy, pads)
            case messages.KeyRequest() | messages.SeedRequest():
                return self._unpadding(asked, pads)
            case messages.Delivery():
                return self._delivery(asked)

    def _offer(self, plan: Plan, policy: Opened, pads: Pads) -> bytes:
        self._check_films()
        acceptance = messages.Acceptance(run=plan.run, structures=policy.structures, exchange_key=pads.public_key)
        with self._ledger.transaction() as tx:
            _check(tx.account, plan)
            return _record(tx, acceptance)

    def _round(self, asked: Round, policy: Opened, pads: Pads) -> bytes:
        """Charge the run, take and store the round's one noised step, and release it, padded if the run is secure."""
        with self._ledger.transaction() as tx:
            _check(tx.account, asked.plan)
            objective = _objective(asked, policy, pads)
            count = self._charge(tx, asked, objective).noised_patients
            stored = tx.account.runs[asked.plan.run].updates.get(asked.number)
            update = tx.kept_update(stored) if stored else None

        if update is None:
            update = self._step(asked, objective, count)
        reply = _padded(update, asked, objective, pads) if asked.peers else update

        with self._ledger.transaction() as tx:
            _check(tx.account, asked.plan)  # the operator may have paused meanwhile
            epsilon = tx.account.runs[asked.plan.run].epsilon
            log.info("Sending round %d of %d, in a run of ε = %.3f.", asked.number, asked.plan.rounds, epsilon)
            return _record(tx, reply)

    def _charge(self, tx: Transaction, asked: Round, objective: Objective) -> Charged:
        """The first round pays for the whole run, before its step: even a refusal's timing would show the count."""
        plan = asked.plan
        if (run := tx.account.runs.get(plan.run)) and run.charge:
            if run.charge.secure_aggregation != bool(asked.peers):
                raise _Refuse(Code.OUTSIDE_PLAN)
            return run.charge
        self._check_films()
        objective.gradient(Example.phantom(0), seed=0)  # a machine that cannot train raises here, and pays nothing
        charge = Charged(
            plan=plan,
            epsilon=epsilon_of(plan),
            epsilon_at_small_delta=epsilon_of(plan, SMALL_DELTA),
            noised_patients=noised_count(len(self._patients), plan),
            secure_aggregation=bool(asked.peers),
        )
        tx.add(charge)
        return charge

    def _step(self, asked: Round, objective: Objective, count: int) -> Update:
        """A round draws patients once. If that step was lost, however it was, the round gets noise alone."""
        run, number = asked.plan.run, asked.number
        self._check_films()
        with self._ledger.transaction() as tx:
            if number in tx.account.runs[run].sampled:
                log.warning("The step of round %d was lost, so this round is answered without the patients.", number)
                patients: Sequence[Patient] = ()
            else:
                tx.add(Sampled(run=run, number=number))
                patients = self._patients

        with self._schedule.slot(objective, asked.plan, count) if self._schedule else nullcontext():
            private_step(objective, patients, asked.plan, count)
        trained = weights.made_sane(weights.flatten(objective.network.parameters()))
        update = Update(run=run, number=number, noised_patients=count, weights=weights.encode(trained))

        with self._ledger.transaction() as tx:
            tx.add(Trained(run=run, number=number, sha256=tx.keep_update(update)))
        return update

    def _unpadding(self, asked: messages.KeyRequest | messages.SeedRequest, pads: Pads) -> bytes:
        with self._ledger.transaction() as tx:
            _check(tx.account, asked.plan)
            try:
                reply = _pad_secrets(asked, pads)
            except (InvalidTag, ValueError):
                raise _Refuse(Code.MALFORMED) from None
            return _record(tx, reply)

    def _delivery(self, asked: messages.Delivery) -> bytes:
        run = asked.plan.run
        with self._ledger.transaction() as tx:
            if run not in tx.account.runs or not self._home.accept_model(run, asked.model):
                raise _Refuse(Code.MALFORMED)
            return _record(tx, messages.Receipt(run=run))


def _check(account: Account, plan: Plan) -> None:
    """Refuses a plan that the site has not paid for, and may not."""
    if account.state != "active":
        raise _Refuse(Code.PAUSED)
    if run := account.runs.get(plan.run):
        if run.closed or run.charge is None:
            raise _Refuse(Code.RUN_CLOSED)
        if run.charge.plan != plan:
            raise _Refuse(Code.OUTSIDE_PLAN)
        return
    epsilon = epsilon_of(plan)
    if not epsilon <= plan.epsilon * (1 + _ROUNDING):
        raise _Refuse(Code.TOO_LITTLE_NOISE)
    if epsilon > account.epsilon_left or not account.has_delta_left:
        raise _Refuse(Code.OVER_BUDGET)
    if epsilon > account.limits.cap:
        raise _Refuse(Code.OVER_CAP)


def _objective(asked: Round, policy: Opened, pads: Pads) -> Objective:
    """Refuses a round that could not be carried through, before anything is spent on it."""
    if not 1 <= asked.number <= asked.plan.rounds:
        raise _Refuse(Code.OUTSIDE_PLAN)
    network = CoDAFew(asked.dimensions, len(asked.structures), len(asked.sites))
    try:
        site = asked.sites.index(policy.site)
        weights.assign(network.parameters(), weights.decode(asked.weights))
        if asked.peers:
            pads.check_peers(asked.peers)
    except (ValueError, RuntimeError):
        raise _Refuse(Code.MALFORMED) from None
    # A mask is used only if the operator declared its structure; no film has one for the empty name.
    structures = tuple(name if name in policy.structures else "" for name in asked.structures)
    return Objective(network.to(best_device()), structures, site, translating=asked.translating)


def _padded(update: Update, asked: Round, objective: Objective, pads: Pads) -> messages.PaddedUpdate:
    trained = weighting.trained_by(objective.network, objective.site, asked.structures, objective.structures)
    before, after = weights.decode(asked.weights), weights.decode(update.weights)
    term = weighting.contribution(before, after, update.noised_patients, trained)
    words, boxes = pads.pad(term.numpy(), asked)
    return messages.PaddedUpdate(
        run=update.run, number=update.number, noised_patients=update.noised_patients, weights=words, boxes=boxes
    )


def _pad_secrets(asked: messages.KeyRequest | messages.SeedRequest, pads: Pads) -> Reply:
    if isinstance(asked, messages.KeyRequest):
        return messages.PadKeys(run=asked.plan.run, number=asked.number, keys=pads.reveal(asked, asked.dropped))
    return messages.Seeds(run=asked.plan.run, number=asked.number, seeds=pads.open(asked, asked.boxes))


def _record(tx: Transaction, reply: Reply) -> bytes:
    body = wire.encode(reply)
    tx.add(Sent(sha256=digest(body), size=len(body), **reply.model_dump(include={"kind", "run", "number", "code"})))
    return body
