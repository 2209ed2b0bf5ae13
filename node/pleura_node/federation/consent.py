"""Whether a site may answer a plan: its budget, its cap, and its operator's conditions."""

from pleura_node.privacy.events import ROUNDING, Account
from pleura_shared.protocol.accounting import epsilon_of
from pleura_shared.protocol.messages import Code, Plan


class Refuse(Exception):
    def __init__(self, code: Code) -> None:
        self.code = code


def check_plan(account: Account, plan: Plan) -> None:
    """Refuses a plan that the site has not paid for, and may not."""
    if account.state != "active":
        raise Refuse(Code.PAUSED)
    run = account.runs.get(plan.run)
    if run and run.closed:
        raise Refuse(Code.RUN_CLOSED)
    if run and run.charge:
        if run.charge.plan != plan:
            raise Refuse(Code.OUTSIDE_PLAN)
        return
    paid = run.epsilon if run else 0.0  # for its census
    if plan.census_epsilon < paid:
        raise Refuse(Code.OUTSIDE_PLAN)
    epsilon = epsilon_of(plan)
    if not epsilon <= plan.epsilon * (1 + ROUNDING):
        raise Refuse(Code.TOO_LITTLE_NOISE)
    if epsilon - paid > account.epsilon_left or not account.has_delta_left:
        raise Refuse(Code.OVER_BUDGET)
    if epsilon > account.limits.cap:
        raise Refuse(Code.OVER_CAP)


def check_conditions(account: Account, plan: Plan, *, secure: bool) -> None:
    """Call it before anything is spent. An approval holds for the ε, and the secure aggregation, that were shown."""
    shown = account.asked.get(plan.run)
    if account.required.secure_aggregation and not secure:
        raise Refuse(Code.NEEDS_SECURE_AGGREGATION)
    if account.required.approval:
        if shown is None or plan.run not in account.approved:
            raise Refuse(Code.AWAITING_APPROVAL)
        if plan.epsilon > shown.plan.epsilon:
            raise Refuse(Code.OUTSIDE_PLAN)
        if shown.secure_aggregation and not secure:
            raise Refuse(Code.NEEDS_SECURE_AGGREGATION)


def needs_secure_aggregation(account: Account, run: str) -> bool:
    shown = account.asked.get(run) if account.required.approval else None
    return account.required.secure_aggregation or bool(shown and shown.secure_aggregation)
