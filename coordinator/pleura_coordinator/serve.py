"""`pleura coordinator serve`: listen for sites, and conduct the runs that the operator launches."""

import logging
import re
import time
from pathlib import Path

from pleura_coordinator.state.certificate_authority import Authority
from pleura_coordinator.state.home import DEFAULT_PORT, CoordinatorHome
from pleura_coordinator.state.runs import all_runs
from pleura_coordinator.training.active_run import LiveRun
from pleura_coordinator.training.model_delivery import Courier
from pleura_coordinator.transport.https import listening
from pleura_coordinator.transport.messaging import Sites
from pleura_shared.errors import PleuraError

DISK_RETRY_SECONDS = 5
_HOST = r"[A-Za-z0-9.-]{1,253}|[0-9A-Fa-f.]*:[0-9A-Fa-f.]*:[0-9A-Fa-f:.]*"
log = logging.getLogger(__name__)


def serve(
    home: Path, host: str | None = None, port: int | None = None, bind: str | None = None, page_port: int | None = None
) -> None:
    """Runs until stopped. `host` is the name that sites dial. It and the ports are remembered; 0 picks a free one."""
    state = CoordinatorHome(home)
    if state.is_set_up:
        host, port = host or state.address().host, state.address().port if port is None else port
    if not host or not re.fullmatch(_HOST, host):
        raise PleuraError("--host takes the name or IP address at which sites reach this machine, without a port.")
    with listening(state, host, DEFAULT_PORT if port is None else port, bind, page_port) as sites:
        courier = Courier(home, sites)
        while True:
            try:
                attend(home, sites, courier)
                time.sleep(0.2)
            except OSError as error:
                log.warning("Cannot write to %s: %s. The run will resume from its last round.", home, error.strerror)
                time.sleep(DISK_RETRY_SECONDS)


def attend(home: Path, sites: Sites, courier: Courier) -> None:
    """Does what is due: deliveries, and the whole of a run if there is one."""
    sites.online()
    courier.advance()
    runs = all_runs(home)
    if runs and not runs[-1].read().is_over:
        from pleura_coordinator.training.loop import conduct  # torch can wait until there is a run

        conduct(LiveRun(runs[-1], [run.read() for run in runs[:-1]], sites), Authority(home).key, courier)
