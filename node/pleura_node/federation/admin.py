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
    Sent,
    State,
    Switched,
    Trained,
)
from pleura_node.privacy.ledger import UNWITNESSED, Book
from pleura_shared.errors import PleuraError
from pleura_shared.protocol.messages import DELTA, Charge


def status(home: Path) -> dict[str, Any]:
    node = NodeHome(home)
    with node.ledger().transaction(need_witness=False) as book:
        account, membership = book.account, node.membership()
    runs = [
        {
            "run": name,
            "started": run.started.isoformat(timespec="seconds"),
            "epsilon": run.epsilon,
            "delta": DELTA,
            "rounds_sent": len(run.updates),
            "rounds_planned": run.charge.plan.rounds if run.charge else None,
            "secure_aggregation": run.charge.masked if run.charge else None,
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
        "witnessed": book.witnessed,
        "runs": runs,
    }


def status_in_words(figures: dict[str, Any]) -> Iterator[str]:
    state = {"active": "takes part in runs", "paused": "is paused", "left": "has left"}[figures["state"]]
    yield f"{figures['site']} {state}. It labels: {', '.join(figures['structures']) or 'nothing'}."
    if figures["coordinator"]:
        yield f"Its coordinator is {figures['coordinator']}, which signs models as {figures['fingerprint']}."
    yield (
        f"Of its lifetime privacy budget of ε = {figures['budget']:g}, it has spent {figures['epsilon_spent']:.3f} "
        f"(with δ = {figures['delta_spent']:g}) and has {figures['epsilon_left']:.3f} left. "
        f"One run may cost at most {figures['cap']:g}."
    )
    yield "ε bounds how much any one patient can have changed all that left this site. Smaller is more private."
    for run in figures["runs"]:
        rounds = f"{run['rounds_sent']} of {run['rounds_planned']} rounds sent"
        detail = rounds if run["rounds_planned"] else "charged again after a restore"
        yield f"  {run['started'][:10]}  run {run['run']}  ε = {run['epsilon']:.3f}, δ = {run['delta']:g}  {detail}"
        if run["model"]:
            yield f"    Its model is {run['model']}"
    if not figures["witnessed"]:
        yield UNWITNESSED


def verified_log(home: Path) -> Book:
    book = NodeHome(home).ledger().verify()
    if not book.witnessed:
        raise PleuraError(f"The log's {len(book.entries)} entries are intact, but its end is unproven. {UNWITNESSED}")
    return book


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
        case Trained():
            return f"Took the noised step of round {event.number} of run {event.run} (SHA-256 {event.sha256})."
        case Sent(kind="masked"):
            return f"Sent round {event.number} of run {event.run} under masks (SHA-256 {event.sha256})."
        case Sent(kind="seed"):
            return f"Sent the seed that unmasks the sum of round {event.number} of run {event.run}."
        case Sent(kind="receipt"):
            return f"Received the signed model of run {event.run}, and said so."
        case Sent(kind="acceptance"):
            return f"Accepted run {event.run}, and sent the site's structures and its public masking key."
        case Sent():
            return f"Refused an instruction: {event.code}."
        case Recovered():
            lost = sum(charge.epsilon for charge in event.charges)
            return f"Closed all runs after a restore, and charged ε = {lost:.3f} on the word of the {event.source}."


def set_limits(home: Path, budget: float | None, cap: float | None) -> None:
    """The only way to raise a limit."""
    with NodeHome(home).ledger().transaction() as book:
        stored = book.account.limits
        book.add(Limits(budget=stored.budget if budget is None else budget, cap=stored.cap if cap is None else cap))


def switch(home: Path, state: State) -> None:
    """Takes effect at once: a running node checks the ledger before each reply."""
    with NodeHome(home).ledger().transaction() as book:
        book.add(Switched(state=state))


def recover(home: Path, spent: float) -> None:
    """Vouch for a home that has come to another machine, by stating the ε that the site has spent in all."""
    with NodeHome(home).ledger().transaction(need_witness=False) as book:
        missing = spent - book.account.epsilon_spent
        if not missing > -0.001:  # status prints three decimals
            raise PleuraError(
                f"The ledger itself shows ε = {book.account.epsilon_spent:.3f}, so it cannot be {spent:g}."
            )
        charges = (Charge(run=secrets.token_hex(8), epsilon=missing),) if missing > 0.001 else ()
        book.add(Recovered(source="operator", charges=charges))
