"""The operator's quick commands. They work through the home folder, and load no networks."""

import time
from pathlib import Path
from typing import Any

from pleura_coordinator.home import CoordinatorHome
from pleura_coordinator.roster import Roster
from pleura_coordinator.runs import latest_run
from pleura_shared.errors import PleuraError
from pleura_shared.identity import Invite
from pleura_shared.records import check_name

_SET_UP_SECONDS = 5  # a script may have started `serve` just now


def invite(home: Path, site: str) -> str:
    """A token that enrols this site once, within seven days."""
    coordinator, deadline = CoordinatorHome(home), time.monotonic() + _SET_UP_SECONDS
    while not coordinator.is_set_up and time.monotonic() < deadline:
        time.sleep(0.1)
    address = coordinator.address()
    return Invite(site=site, secret=Roster(home).invite(check_name(site, "site")), coordinator=address).token()


def revoke(home: Path, site: str) -> None:
    CoordinatorHome(home).address()
    Roster(home).revoke(site)


def cancel(home: Path) -> None:
    run = latest_run(home)
    if run is None or run.read().is_over:
        raise PleuraError("No run is in progress.")
    run.cancel_marker.touch()


def status(home: Path) -> dict[str, Any]:
    coordinator = CoordinatorHome(home)
    coordinator.require_serving()
    listing, online, folder = Roster(home).read(), coordinator.online(), latest_run(home)
    sites = dict.fromkeys(listing.invited, "invited")
    sites |= {site: "online" if site in online else "offline" for site in listing.members}
    figures: dict[str, Any] = {"url": coordinator.address().url, "sites": sites, "rounds_done": 0, "run": None}
    if folder:
        state = folder.read()
        figures["rounds_done"] = state.rounds_done
        figures["run"] = {
            "id": state.plan.run,
            "phase": state.phase,
            "note": state.note,
            "rounds": state.plan.rounds,
            "epsilon_spent": dict.fromkeys(state.noised_patients, state.epsilon),
            "model": str(folder.result) if folder.result.exists() else None,
        }
    return figures


def status_in_words(figures: dict[str, Any]) -> list[str]:
    lines = [
        f"Serving at {figures['url']}.",
        *(f"  {site}: {state}" for site, state in sorted(figures["sites"].items())),
    ]
    if run := figures["run"]:
        lines += [f"Run {run['id']}: {run['phase']}, {figures['rounds_done']} of {run['rounds']} rounds. {run['note']}"]
        lines += [f"  {site} has spent ε = {epsilon:.3f} on it" for site, epsilon in run["epsilon_spent"].items()]
        lines += [f"Its model is kept at {run['model']}."] if run["model"] else []
    return lines
