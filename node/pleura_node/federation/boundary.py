"""Everything that can leave a hospital once it has enrolled.

`Boundary.answer` is given each instruction, and its result is all that is sent back: one of the replies whose fields
are listed in `pleura_shared.protocol.messages`. Each is in the ledger before it is returned.
"""

import logging
from collections.abc import Callable, Sequence
from contextlib import nullcontext

from cryptography.exceptions import InvalidTag

from pleura_node.federation.assignments import Assignments
from pleura_node.federation.consent import Refuse, check_conditions, check_plan, needs_secure_aggregation
from pleura_node.federation.home import LocalGains, NodeHome
from pleura_node.privacy.events import Asked, Charged, Counted, Recovered, Sampled, Scored, Sent, Trained
from pleura_node.privacy.gains import private_gains
from pleura_node.privacy.ledger import Ledger, Transaction
from pleura_node.privacy.mechanism import Patient, census, noised_count, private_step
from pleura_node.privacy.reply_timing import Schedule
from pleura_node.training.example import Example
from pleura_node.training.objective import Objective
from pleura_shared.errors import PleuraError
from pleura_shared.identity import digest, own_key
from pleura_shared.model import weights
from pleura_shared.protocol import messages, weighting, wire
from pleura_shared.protocol.accounting import epsilon_of
from pleura_shared.protocol.messages import SMALL_DELTA, Code, Reply, Round, Update
from pleura_shared.protocol.secure_aggregation import Pads

log = logging.getLogger(__name__)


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
        self._key, self._assignments = own_key(home.key), Assignments(home)

    def answer(self, body: bytes) -> bytes:
        """Raises only if the ledger fails, and then nothing is sent."""
        try:
            return self._answer(body)
        except Refuse as refusal:
            code = refusal.code
        except PleuraError:
            raise
        except Exception as error:
            log.error("%s. The coordinator is told only of a fault.", error, exc_info=not isinstance(error, OSError))
            code = Code.FAILED
        log.info("Refused an instruction: %s. The coordinator shows: %s.", code, messages.REASONS[code])
        with self._ledger.transaction() as tx:
            return _record(tx, messages.Refusal(code=code))

    def _answer(self, body: bytes) -> bytes:
        try:
            asked = wire.decode(messages.INSTRUCTION, body)
        except ValueError:
            raise Refuse(Code.MALFORMED) from None
        with self._ledger.transaction() as tx:
            if forgotten := tx.account.unknown(asked.history):
                tx.add(Recovered(source="coordinator", charges=forgotten))
            site = tx.account.opened.site
        pads = Pads(site, self._key, asked.plan.run)
        match asked:
            case messages.Offer():
                return self._offer(asked, pads)
            case messages.Census():
                return self._census(asked.plan)
            case Round():
                return self._round(asked, pads)
            case messages.KeyRequest() | messages.SeedRequest():
                return self._unpadding(asked, pads)
            case messages.Scoring():
                return self._scoring(asked)
            case messages.Delivery():
                return self._delivery(asked)

    def _offer(self, asked: messages.Offer, pads: Pads) -> bytes:
        self._check_films()
        plan, run = asked.plan, asked.plan.run
        with self._ledger.transaction() as tx:
            check_plan(tx.account, plan)
            if tx.account.required.approval and run not in tx.account.asked:
                tx.add(Asked(offer=asked.with_history(())))
                log.warning("A run of ε = %g awaits approval. See `pleura node approve %s`.", plan.epsilon, run)
        with self._ledger.transaction() as tx:
            check_plan(tx.account, plan)
            check_conditions(tx.account, plan, secure=asked.secure_aggregation)
            acceptance = messages.Acceptance(
                run=run,
                structures=tx.account.structures_in(run),
                exchange_key=pads.public_key,
                needs_secure_aggregation=needs_secure_aggregation(tx.account, run),
            )
            return _record(tx, acceptance)

    def _census(self, plan: messages.Plan) -> bytes:
        """A count is no update, so it has no sum to hide in."""
        with self._ledger.transaction() as tx:
            check_plan(tx.account, plan)
            check_conditions(tx.account, plan, secure=True)
            run = tx.account.runs.get(plan.run)
            if not (counted := run and run.census):
                if run or plan.census_epsilon < messages.MIN_CENSUS_EPSILON:
                    raise Refuse(Code.OUTSIDE_PLAN)
                count = census(len(self._patients), plan)
                tx.add(counted := Counted(run=plan.run, epsilon=plan.census_epsilon, noised_patients=count))
                log.info("Sending a noised count of the patients, for ε = %.3f.", plan.census_epsilon)
            return _record(tx, messages.Count(run=plan.run, noised_patients=counted.noised_patients))

    def _round(self, asked: Round, pads: Pads) -> bytes:
        """Charge the run, take and store the round's one noised step, and release it, padded if the run is secure."""
        with self._ledger.transaction() as tx:
            check_plan(tx.account, asked.plan)
            objective = self._assignments.objective(asked, tx.account, pads)
            count = self._charge(tx, asked, objective).noised_patients
            stored = tx.account.runs[asked.plan.run].updates.get(asked.number)
            update = tx.kept_update(stored) if stored else None

        if update is None:
            update = self._step(asked, objective, count)
        reply = _padded(update, asked, objective, pads) if asked.peers else update

        with self._ledger.transaction() as tx:
            check_plan(tx.account, asked.plan)  # the operator may have paused meanwhile
            epsilon = tx.account.runs[asked.plan.run].epsilon
            log.info("Sending round %d of %d, in a run of ε = %.3f.", asked.number, asked.plan.rounds, epsilon)
            return _record(tx, reply)

    def _charge(self, tx: Transaction, asked: Round, objective: Objective) -> Charged:
        """The first round pays for the whole run, before its step: even a refusal's timing would show the count."""
        plan = asked.plan
        if (run := tx.account.runs.get(plan.run)) and run.charge:
            if run.charge.secure_aggregation != bool(asked.peers):
                raise Refuse(Code.OUTSIDE_PLAN)
            return run.charge
        check_conditions(tx.account, plan, secure=bool(asked.peers))
        self._check_films()
        objective.gradients([Example.phantom(0)], [0])  # a machine that cannot train raises here, and pays nothing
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

        with self._schedule.step_slot(objective, asked.plan, count) if self._schedule else nullcontext():
            private_step(objective, patients, asked.plan, count)
        trained = weights.made_sane(weights.flatten(objective.network.parameters()))
        update = Update(run=run, number=number, noised_patients=count, weights=weights.encode(trained))

        with self._ledger.transaction() as tx:
            tx.add(Trained(run=run, number=number, sha256=tx.keep_update(update)))
        return update

    def _unpadding(self, asked: messages.KeyRequest | messages.SeedRequest, pads: Pads) -> bytes:
        with self._ledger.transaction() as tx:
            check_plan(tx.account, asked.plan)
            try:
                reply = _pad_secrets(asked, pads)
            except (InvalidTag, ValueError):
                raise Refuse(Code.MALFORMED) from None
            return _record(tx, reply)

    def _scoring(self, asked: messages.Scoring) -> bytes:
        """The patients are scored once in a run. Whatever is asked after that gets the same answer."""
        plan = asked.plan
        with self._ledger.transaction() as tx:
            check_plan(tx.account, plan)
            run = tx.account.runs.get(plan.run)
            if run is None or run.charge is None or plan.gain_noise is None:
                raise Refuse(Code.OUTSIDE_PLAN)
            if run.scores:
                return _record(tx, run.scores)
            scorer, count = self._assignments.scorer(asked, tx.account), run.charge.noised_patients

        self._check_films()
        with self._schedule.scoring_slot(scorer, plan, count) if self._schedule else nullcontext():
            sums, exact = private_gains(scorer, self._patients, plan.gain_noise)
            self._home.keep_gains(plan.run, LocalGains(gains=exact))
        with self._ledger.transaction() as tx:
            tx.add(scored := Scored(scores=messages.Scores(run=plan.run, sums=sums)))
        with self._ledger.transaction() as tx:
            check_plan(tx.account, plan)
            return _record(tx, scored.scores)

    def _delivery(self, asked: messages.Delivery) -> bytes:
        run = asked.plan.run
        with self._ledger.transaction() as tx:
            if run not in tx.account.runs or not self._home.accept_model(run, asked.model):
                raise Refuse(Code.MALFORMED)
            return _record(tx, messages.Receipt(run=run))


def _padded(update: Update, asked: Round, objective: Objective, pads: Pads) -> messages.PaddedUpdate:
    trained = weighting.trained_by(objective.network, objective.site, asked.structures, objective.declared)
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
