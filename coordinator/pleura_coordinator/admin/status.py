"""What the operator is shown, by `pleura coordinator status` and on the page."""

from collections import Counter
from collections.abc import Iterator
from math import ceil
from pathlib import Path
from statistics import median
from typing import Any

from pleura_coordinator.state.home import CoordinatorHome
from pleura_coordinator.state.roster import Roster
from pleura_coordinator.state.runs import RunFolder, RunState, all_runs
from pleura_shared.identity import expiry
from pleura_shared.model.card import Gain, gains_in_words
from pleura_shared.protocol.messages import SMALL_DELTA


def status(home: Path) -> dict[str, Any]:
    coordinator = CoordinatorHome(home)
    coordinator.require_serving()
    listing, online, settings = Roster(home).read(), coordinator.online(), coordinator.settings()
    runs = [_run(folder) for folder in all_runs(home)]
    spent: Counter[str] = Counter()
    for run in runs:
        spent.update(run["epsilon_spent"])
    sites = dict.fromkeys(spent, "revoked") | dict.fromkeys(listing.invited, "invited")
    sites |= {site: "online" if site in online else "offline" for site in listing.members}
    return {
        "url": settings.address.url,
        "page": f"http://127.0.0.1:{settings.page_port}/",
        "fingerprint": settings.address.fingerprint,
        "sites": sites,
        "epsilon_spent": dict(spent),
        "certificate_expires": {site: f"{expiry(one.certificate):%Y-%m-%d}" for site, one in listing.members.items()},
        "rounds_done": runs[-1]["rounds_done"] if runs else 0,
        "run": runs[-1] if runs else None,
        "runs": runs,
    }


def status_in_words(figures: dict[str, Any]) -> Iterator[str]:
    yield f"Serving at {figures['url']}. The status page is {figures['page']}"
    yield f"Models are signed as {figures['fingerprint']}."
    for site, state in sorted(figures["sites"].items()):
        yield f"  {site}: {state}; it has spent ε = {figures['epsilon_spent'].get(site, 0):.3f} here"
    if run := figures["run"]:
        yield f"Run {run['id']}: {run['phase']}. {run['summary']}"
        if run["note"]:
            yield run["note"]
        yield from gains_in_words([Gain(**gain) for gain in run["gains"]])
        if run["model"]:
            yield f"Its model is kept at {run['model']}, and has reached: {', '.join(run['delivered_to']) or 'nobody'}."


def _run(folder: RunFolder) -> dict[str, Any]:
    state = folder.read()
    seconds_a_round = round(median(state.round_seconds), 2) if state.round_seconds else None
    return {
        "id": state.plan.run,
        "phase": state.phase,
        "note": state.note,
        "summary": f"{_cost(state)} {_progress(state, seconds_a_round)}".strip(),
        "launched": state.launched and f"{state.launched:%Y-%m-%d %H:%M}",
        "rounds": state.plan.rounds,
        "rounds_done": state.rounds_done,
        "rounds_by_site": state.rounds_by_site,
        "round_seconds": state.round_seconds,
        "seconds_a_round": seconds_a_round,
        "secure_aggregation": state.secure,
        "epsilon": state.epsilon,
        "epsilon_at_small_delta": state.epsilon_at_small_delta,
        "epsilon_spent": state.spent,
        "gains": [gain.model_dump() for gain in state.gains],
        "model": str(folder.result) if folder.result.exists() else None,
        "delivered_to": folder.delivered(),
    }


def _cost(state: RunState) -> str:
    if state.is_over and not state.noised_patients:
        return "No site sent an update."
    parts = [f"{state.rounds_done} of {state.plan.rounds} rounds at ε = {state.epsilon:.3f}"]
    if state.epsilon_at_small_delta is not None:
        parts.append(f"or {state.epsilon_at_small_delta:.3f} at δ = {SMALL_DELTA:g}")
    if state.participants:
        parts.append("with secure aggregation" if state.secure else "without secure aggregation")
    return ", ".join(parts) + "."


def _progress(state: RunState, seconds_a_round: float | None) -> str:
    if state.stalled:
        return "It is stalled."
    if not seconds_a_round:
        return ""
    if state.is_over:
        return f"A round took about {seconds_a_round:g} s."
    minutes_left = ceil(seconds_a_round * (state.plan.rounds - state.rounds_done) / 60)
    return f"A round takes about {seconds_a_round:g} s, so it should end in {minutes_left} min."
