"""What a site's operator and privacy officer can see and decide."""

import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pleura_node.federation.home import NodeHome
from pleura_node.privacy.events import (
    Charged,
    Enrolled,
    Event,
    Limits,
    Opened,
    Recovered,
    Run,
    Sampled,
    Sent,
    State,
    Switched,
    Trained,
)
from pleura_node.privacy.ledger import UNWITNESSED, Transaction
from pleura_shared.errors import PleuraError
from pleura_shared.protocol.messages import DELTA, SMALL_DELTA, Charge

_SHOWN_PRECISION = 0.001  # status prints ε to three decimals


def status(home: Path) -> dict[str, Any]:
    node = NodeHome(home)
    with node.ledger().transaction(need_witness=False) as tx:
        account, membership = tx.account, node.membership()
    runs = [
        {
            "run": name,
            "started": run.started.isoformat(timespec="seconds"),
            "epsilon": run.epsilon,
            "delta": DELTA,
            "epsilon_at_small_delta": _epsilon_at_small_delta(run),
            "rounds_sent": len(run.sent),
            "rounds_planned": run.charge.plan.rounds if run.charge else None,
            "secure_aggregation": run.charge.secure_aggregation if run.charge else None,
            "model": str(node.model_file(name)) if node.model_file(name).exists() else None,
        }
        for name, run in account.runs.items()
    ]
    return {
        "site": account.opened.site,
        "state": account.state,
        "coordinator": membership.coordinator.url if membership else None,
        "fingerprint": membership.coordinator.fingerprint if membership else None,
        "structures": account.opened.structures,
        "budget": account.limits.budget,
        "cap": account.limits.cap,
        "epsilon_spent": account.epsilon_spent,
        "epsilon_left": account.epsilon_left,
        "delta_spent": account.delta_spent,
        "delta_budget": DELTA * account.limits.max_runs,
        "small_delta": SMALL_DELTA,
        "witnessed": tx.witnessed,
        "runs": runs,
    }


def _epsilon_at_small_delta(run: Run) -> float | None:
    """None if the run's plan was lost in a restore."""
    if run.charge is None:
        return None
    if run.charge.epsilon_at_small_delta is not None:
        return run.charge.epsilon_at_small_delta
    from pleura_shared.protocol.accounting import epsilon_of  # it loads torch, which status does not otherwise need

    return epsilon_of(run.charge.plan, SMALL_DELTA)


def status_in_words(figures: dict[str, Any]) -> Iterator[str]:
    state = {"active": "takes part in runs", "paused": "is paused", "left": "has left"}[figures["state"]]
    yield f"{figures['site']} {state}. It labels: {', '.join(figures['structures']) or 'nothing'}."
    if figures["coordinator"]:
        yield f"Its coordinator is {figures['coordinator']}, which signs models as {figures['fingerprint']}."
    yield (
        f"Of its lifetime privacy budget of ε = {figures['budget']:g}, it has spent {figures['epsilon_spent']:.3f} "
        f"and has {figures['epsilon_left']:.3f} left. One run may cost at most {figures['cap']:g}. "
        f"Of its lifetime δ = {figures['delta_budget']:g}, it has spent {figures['delta_spent']:g}."
    )
    yield "ε bounds how much any one patient can have changed all that left this site. Smaller is more private."
    for run in figures["runs"]:
        rounds = f"{run['rounds_sent']} of {run['rounds_planned']} rounds sent"
        detail = rounds if run["rounds_planned"] else "charged again after a restore"
        yield f"  {run['started'][:10]}  run {run['run']}  ε = {run['epsilon']:.3f}, δ = {run['delta']:g}  {detail}"
        if run["epsilon_at_small_delta"] is not None:
            yield f"    That is also ε = {run['epsilon_at_small_delta']:.3f} at δ = {figures['small_delta']:g}."
        if run["model"]:
            yield f"    Its model is {run['model']}"
    if not figures["witnessed"]:
        yield UNWITNESSED


def verified_log(home: Path) -> Transaction:
    tx = NodeHome(home).ledger().verify()
    if not tx.witnessed:
        raise PleuraError(f"The log's {len(tx.entries)} entries are intact, but its end is unproven. {UNWITNESSED}")
    return tx


def event_in_words(event: Event) -> str:
    match event:
        case Opened():
            return f"Opened the ledger of {event.site}. {event_in_words(event.limits)}"
        case Enrolled():
            return f"Sent the site's name and public key to {event.coordinator}."
        case Limits():
            return f"The operator set the budget to ε = {event.budget:g}, and the cap on a run to {event.cap:g}."
        case Switched():
            return f"The operator set the site to {event.state}."
        case Charged():
            return f"Charged ε = {event.epsilon:.3f} for run {event.plan.run}; noised count {event.noised_patients}."
        case Sent(kind="update"):
            return f"Sent noised weights for round {event.number} of run {event.run} (SHA-256 {event.sha256})."
        case Sampled():
            return f"Drew the patients for round {event.number} of run {event.run}."
        case Trained():
            return f"Took the noised step of round {event.number} of run {event.run} (SHA-256 {event.sha256})."
        case Sent(kind="masked"):
            return f"Sent round {event.number} of run {event.run} for a secure sum (SHA-256 {event.sha256})."
        case Sent(kind="keys"):
            return f"Sent the keys of the pads shared with sites that left round {event.number} of run {event.run}."
        case Sent(kind="seed"):
            return f"Sent the seeds that open the secure sum of round {event.number} of run {event.run}."
        case Sent(kind="receipt"):
            return f"Received the signed model of run {event.run}, and said so."
        case Sent(kind="acceptance"):
            return f"Accepted run {event.run}, and sent the site's structures and a public key for secure aggregation."
        case Sent():
            return f"Refused an instruction: {event.code}."
        case Recovered():
            lost = sum(charge.epsilon for charge in event.charges)
            return f"Closed all runs after a restore, and charged ε = {lost:.3f} on the word of the {event.source}."


def set_limits(home: Path, budget: float | None, cap: float | None) -> None:
    """The only way to raise a limit."""
    with NodeHome(home).ledger().transaction() as tx:
        tx.add(tx.account.limits.changed(budget, cap))


def switch(home: Path, state: State) -> None:
    """Takes effect at once: a running node checks the ledger before each reply."""
    with NodeHome(home).ledger().transaction() as tx:
        tx.add(Switched(state=state))


def recover(home: Path, spent: float) -> None:
    """Vouch for a home that has come to another machine, by stating the ε that the site has spent in all."""
    with NodeHome(home).ledger().transaction(need_witness=False) as tx:
        missing = spent - tx.account.epsilon_spent
        if not missing > -_SHOWN_PRECISION:
            raise PleuraError(f"The ledger itself shows ε = {tx.account.epsilon_spent:.3f}, so it cannot be {spent:g}.")
        charges = (Charge(run=secrets.token_hex(8), epsilon=missing),) if missing > _SHOWN_PRECISION else ()
        tx.add(Recovered(source="operator", charges=charges))
