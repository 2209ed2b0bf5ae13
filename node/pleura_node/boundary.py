"""Everything that can leave a hospital once it has enrolled.

`Boundary.answer` is given each instruction, and its result is all that is sent back: an `Acceptance`, a `Refusal`
or an `Update`, whose fields are listed in `pleura_shared.wire`. Each is in the ledger before it is returned.
"""

import logging
from collections.abc import Sequence
from contextlib import nullcontext

from pleura_node.privacy.events import Account, Charged, Recovered, Sent
from pleura_node.privacy.ledger import Book, Ledger
from pleura_node.privacy.mechanism import Patient, noised_count, private_step
from pleura_node.privacy.schedule import Schedule
from pleura_node.training.objective import Objective
from pleura_shared import weights
from pleura_shared.accounting import epsilon_of
from pleura_shared.device import best_device
from pleura_shared.errors import PleuraError
from pleura_shared.identity import digest
from pleura_shared.networks import CoDAFew
from pleura_shared.wire import INSTRUCTION, Acceptance, Code, Offer, Plan, Refusal, Reply, Round, Update

log = logging.getLogger(__name__)


class _Refuse(Exception):
    """Its one argument is a `Code`."""


class Boundary:
    def __init__(self, ledger: Ledger, patients: Sequence[Patient], schedule: Schedule | None) -> None:
        """Only a simulation, whose coordinator holds the films anyway, may go without a schedule."""
        self._ledger, self._patients, self._schedule = ledger, patients, schedule

    def answer(self, body: bytes) -> bytes:
        """Raises only if the ledger fails, and then nothing is sent."""
        try:
            return self._answer(body)
        except _Refuse as refusal:
            code = refusal.args[0]
        except PleuraError:
            raise
        except Exception:
            log.exception("A round failed. The coordinator is told only that.")
            code = Code.FAILED
        log.info("Refused an instruction: %s.", code)
        with self._ledger.transaction() as book:
            return _record(book, Refusal(code=code))

    def _answer(self, body: bytes) -> bytes:
        try:
            instruction = INSTRUCTION.validate_json(body)
        except ValueError:
            raise _Refuse(Code.MALFORMED) from None
        plan = instruction.plan
        epsilon = epsilon_of(plan)
        with self._ledger.transaction() as book:
            if forgotten := book.account.unknown(instruction.history):
                book.add(Recovered(source="coordinator", charges=forgotten))

        with self._ledger.transaction() as book:
            account = book.account
            _check(account, plan, epsilon)
            if isinstance(instruction, Offer):
                return _record(book, Acceptance(run=plan.run, structures=account.opened.structures))
            if not 1 <= instruction.number <= plan.rounds:
                raise _Refuse(Code.OUTSIDE_PLAN)
            objective = _objective(instruction, account)
            if plan.run not in account.runs:  # before the step, for even a refusal's timing would show the count
                book.add(Charged(plan=plan, epsilon=epsilon, noised_patients=noised_count(len(self._patients), plan)))
            run = account.runs[plan.run]
            if earlier := run.updates.get(instruction.number):
                return _record(book, Update.model_validate_json(book.kept_update(earlier)))

        assert run.charge
        count = run.charge.noised_patients
        with self._schedule.slot(objective, plan, count) if self._schedule else nullcontext():
            private_step(objective, self._patients, plan, count)
        trained = weights.encode(weights.flatten(objective.network.parameters()))

        with self._ledger.transaction() as book:
            _check(book.account, plan, epsilon)  # the operator may have paused meanwhile
            log.info("Sending round %d of %d, in a run of ε = %.3f.", instruction.number, plan.rounds, epsilon)
            return _record(
                book, Update(run=plan.run, number=instruction.number, noised_patients=count, weights=trained)
            )


def _check(account: Account, plan: Plan, epsilon: float) -> None:
    if account.state != "active":
        raise _Refuse(Code.PAUSED)
    if run := account.runs.get(plan.run):
        if run.closed or run.charge is None:
            raise _Refuse(Code.RUN_CLOSED)
        if run.charge.plan != plan:
            raise _Refuse(Code.OUTSIDE_PLAN)
    elif not epsilon <= plan.epsilon * (1 + 1e-6):  # another processor may round differently
        raise _Refuse(Code.TOO_LITTLE_NOISE)
    elif epsilon > account.epsilon_left:
        raise _Refuse(Code.OVER_BUDGET)
    elif epsilon > account.limits.cap:
        raise _Refuse(Code.OVER_CAP)


def _objective(instruction: Round, account: Account) -> Objective:
    network = CoDAFew(len(instruction.structures), len(instruction.sites))
    try:
        length = sum(parameter.numel() for parameter in network.parameters())
        weights.assign(network.parameters(), weights.decode(instruction.weights, length))
        site = instruction.sites.index(account.opened.site)
    except ValueError:
        raise _Refuse(Code.MALFORMED) from None
    # A mask is used only if the operator declared its structure; no film has one for the empty name.
    structures = tuple(name if name in account.opened.structures else "" for name in instruction.structures)
    return Objective(network.to(best_device()), structures, site, translating=instruction.translating)


def _record(book: Book, reply: Reply) -> bytes:
    body = reply.model_dump_json().encode()
    if isinstance(reply, Update):
        book.keep_update(body)
    book.add(Sent(sha256=digest(body), size=len(body), **reply.model_dump(include={"kind", "run", "number", "code"})))
    return body
