"""The operator's quick commands. They work through the home folder, and load no networks."""

import time
from pathlib import Path

from pleura_coordinator.state.home import CoordinatorHome
from pleura_coordinator.state.roster import Roster
from pleura_coordinator.state.runs import latest_run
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
