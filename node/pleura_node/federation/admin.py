"""What a site's operator and privacy officer can see and decide."""

import secrets
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from pleura_node.datasets.names import structure_name
from pleura_node.federation.home import NodeHome
from pleura_node.federation.log_words import conditions_in_words
from pleura_node.privacy.events import (
    Account,
    Approved,
    Declared,
    Recovered,
    Required,
    Run,
    State,
    Switched,
)
from pleura_node.privacy.ledger import UNWITNESSED, Transaction
from pleura_shared.errors import PleuraError
from pleura_shared.locks import exclusively, is_held
from pleura_shared.model.card import read_card
from pleura_shared.protocol.messages import DELTA, SMALL_DELTA, STEPS, Charge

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
            "delta": run.delta,
            "epsilon_at_small_delta": _epsilon_at_small_delta(run),
            "rounds_sent": len(run.sent),
            "rounds_planned": run.charge.plan.rounds if run.charge else None,
            "secure_aggregation": run.charge.secure_aggregation if run.charge else None,
            "model": str(node.model_file(name)) if node.model_file(name).exists() else None,
            "counted_only": bool(run.census and not run.charge),
            "gains": _gains(node, name, account.opened.site),
        }
        for name, run in account.runs.items()
    ]
    return {
        "site": account.opened.site,
        "state": account.state,
        "running": is_held(node.running_lock),
        "coordinator": membership.coordinator.url if membership else None,
        "fingerprint": membership.coordinator.fingerprint if membership else None,
        "structures": account.structures,
        "requires_secure_aggregation": account.required.secure_aggregation,
        "requires_approval": account.required.approval,
        "awaiting_approval": (waiting := _awaiting(account)),
        "awaiting_plan": _terms(account, waiting) if waiting else [],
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


def _awaiting(account: Account) -> str | None:
    """A coordinator has one run at a time, so only the latest plan can still be waiting."""
    latest = next(reversed(account.asked), None)
    return latest if account.required.approval and latest not in account.approved else None


def _gains(node: NodeHome, run: str, site: str) -> list[dict[str, Any]]:
    """What the run's model says of this site, beside the exact figure."""
    if not (node.model_file(run).exists() and (local := node.local_gains(run))):
        return []
    rows = []
    for gain in read_card(node.model_file(run)).gains:
        if (gain.run, gain.site) == (run, site) and gain.structure in local.gains:
            exact = dict(zip(STEPS, local.gains[gain.structure], strict=True)).get(gain.step, 0.0)
            rows.append({"structure": gain.structure, "exact": exact, "noised": gain.gain, "margin": gain.margin})
    return rows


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
    yield "Its node is running." if figures["running"] else "Its node is not running. `pleura node join` starts it."
    required = Required(
        secure_aggregation=figures["requires_secure_aggregation"], approval=figures["requires_approval"]
    )
    yield f"It requires {conditions_in_words(required)}."
    if figures["awaiting_approval"]:
        yield from figures["awaiting_plan"]
        yield f"It awaits `pleura node approve {figures['awaiting_approval']}`."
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
        detail = "stopped after counting the patients" if run["counted_only"] else detail
        yield f"  {run['started'][:10]}  run {run['run']}  ε = {run['epsilon']:.3f}, δ = {run['delta']:g}  {detail}"
        if run["epsilon_at_small_delta"] is not None:
            yield f"    That is also ε = {run['epsilon_at_small_delta']:.3f} at δ = {figures['small_delta']:g}."
        yield from (f"    {_gain_in_words(gain)}" for gain in run["gains"])
        if run["model"]:
            yield f"    Its model, for `pleura segment --model`, is {run['model']}"
    if not figures["witnessed"]:
        yield UNWITNESSED


def _gain_in_words(gain: dict[str, Any]) -> str:
    if not gain["margin"]:
        return f"It may have harmed {gain['structure']}, so its model draws that as its start did."
    return (
        f"Its gain on {gain['structure']} here is exactly {gain['exact']:+.2f} Jaccard points. That figure "
        f"never left; others see {gain['noised']:+.1f} ± {gain['margin']:.1f}."
    )


def verified_log(home: Path) -> Transaction:
    tx = NodeHome(home).ledger().verify()
    if not tx.witnessed:
        raise PleuraError(f"The log's {len(tx.entries)} entries are intact, but its end is unproven. {UNWITNESSED}")
    return tx


def set_limits(home: Path, budget: float | None, cap: float | None) -> None:
    """The only way to raise a limit."""
    with NodeHome(home).ledger().transaction() as tx:
        tx.add(tx.account.limits.changed(budget, cap))


def declare(home: Path, structures: Sequence[str]) -> None:
    node = NodeHome(home)
    ledger, busy = node.ledger(), "Stop the node first: it reads the declared labels when it starts."
    with exclusively(node.running_lock, busy), ledger.transaction() as tx:
        tx.add(Declared(structures=tuple(sorted(set(map(structure_name, structures))))))


def require(home: Path, *, secure_aggregation: bool | None, approval: bool | None) -> None:
    """None leaves a condition as it is."""
    changes = {"secure_aggregation": secure_aggregation, "approval": approval}
    with NodeHome(home).ledger().transaction() as tx:
        changed = tx.account.required.model_copy(update={k: v for k, v in changes.items() if v is not None})
        if changed != tx.account.required:
            tx.add(changed)


def plan_in_words(home: Path, run: str) -> list[str]:
    """What an approval of this run would agree to."""
    with NodeHome(home).ledger().transaction() as tx:
        account = tx.account
    if run not in account.asked:
        waiting = f"The one that waits is {latest}." if (latest := _awaiting(account)) else "None is waiting."
        raise PleuraError(f"No plan {run!r} has asked for this site's approval. {waiting}")
    return _terms(account, run)


def _terms(account: Account, run: str) -> list[str]:
    offer, peers = account.asked[run], set(account.asked[run].invited) - {account.opened.site}
    return [
        f"Run {run} costs each patient up to ε = {offer.plan.epsilon:g} and δ = {DELTA:g}. "
        f"The site has ε = {account.epsilon_left:.3f} left.",
        f"The coordinator says that it also asks: {', '.join(sorted(peers)) or 'nobody'}.",
        "The site's updates will leave only under secure aggregation."
        if offer.secure_aggregation
        else "It has no secure aggregation, so the coordinator will see this site's noised updates.",
        f"It trains on all films, and on the labels of: {', '.join(account.structures) or 'nothing'}.",
    ]


def approve(home: Path, run: str) -> None:
    with NodeHome(home).ledger().transaction() as tx:
        if run in tx.account.asked.keys() - tx.account.approved:
            tx.add(Approved(run=run))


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
