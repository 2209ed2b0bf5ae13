"""What the operator is shown, by `pleura coordinator status` and on the page."""

from collections import Counter
from collections.abc import Iterator
from math import ceil
from pathlib import Path
from statistics import median
from typing import Any

from pleura_coordinator.state.home import CoordinatorHome
from pleura_coordinator.state.roster import Roster
from pleura_coordinator.state.runs import RunFolder, all_runs
from pleura_shared.identity import expiry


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
        yield from [run["note"]] if run["note"] else []
        if run["model"]:
            yield f"Its model is kept at {run['model']}, and has reached: {', '.join(run['delivered_to']) or 'nobody'}."


def _run(folder: RunFolder) -> dict[str, Any]:
    state = folder.read()
    pace = round(median(state.round_seconds), 2) if state.round_seconds else None
    summary = f"{state.rounds_done} of {state.plan.rounds} rounds at ε = {state.epsilon:.3f}"
    summary += f", {'with' if state.masked else 'without'} secure aggregation." if state.cohort else "."
    if pace:
        summary += f" A round takes about {pace:g} s"
        left = ceil(pace * (state.plan.rounds - state.rounds_done) / 60)
        summary += "." if state.is_over else f", so it should end in {left} min."
    return {
        "id": state.plan.run,
        "phase": state.phase,
        "note": state.note,
        "summary": summary,
        "launched": state.launched and f"{state.launched:%Y-%m-%d %H:%M}",
        "rounds": state.plan.rounds,
        "rounds_done": state.rounds_done,
        "rounds_by_site": state.rounds_by_site,
        "round_seconds": state.round_seconds,
        "seconds_a_round": pace,
        "secure_aggregation": state.masked,
        "epsilon": state.epsilon,
        "epsilon_spent": dict.fromkeys(state.noised_patients, state.epsilon),
        "model": str(folder.result) if folder.result.exists() else None,
        "delivered_to": folder.delivered(),
    }
