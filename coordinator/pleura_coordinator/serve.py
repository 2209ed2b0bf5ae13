"""`pleura coordinator serve`: accept sites, and carry out the runs that the operator launches."""

import logging
import re
import time
from pathlib import Path

from pleura_coordinator.state.certificate_authority import CertificateAuthority
from pleura_coordinator.state.home import DEFAULT_PORT, CoordinatorHome
from pleura_coordinator.state.runs import all_runs
from pleura_coordinator.training.active_run import ActiveRun
from pleura_coordinator.training.model_delivery import ModelDelivery
from pleura_coordinator.transport.https import open_ports
from pleura_coordinator.transport.messaging import Sites
from pleura_shared.errors import PleuraError

DISK_RETRY_SECONDS = 5
_HOST = r"[A-Za-z0-9.-]{1,253}|[0-9A-Fa-f.]*:[0-9A-Fa-f.]*:[0-9A-Fa-f:.]*"
log = logging.getLogger(__name__)


def serve(
    home: Path, host: str | None = None, port: int | None = None, bind: str | None = None, page_port: int | None = None
) -> None:
    """Runs until stopped. `host` is the name that sites dial. It and the ports are remembered; 0 picks a free one."""
    coordinator = CoordinatorHome(home)
    if coordinator.is_set_up:
        remembered = coordinator.address()
        host = host or remembered.host
        port = remembered.port if port is None else port
    if not host or not re.fullmatch(_HOST, host):
        raise PleuraError("--host takes the name or IP address at which sites reach this machine, without a port.")
    with open_ports(coordinator, host, DEFAULT_PORT if port is None else port, bind, page_port) as sites:
        delivery = ModelDelivery(home, sites)
        while True:
            try:
                do_due_work(home, sites, delivery)
                time.sleep(0.2)
            except OSError as error:
                log.warning("Cannot write to %s: %s. The run will resume from its last round.", home, error.strerror)
                time.sleep(DISK_RETRY_SECONDS)
            except PleuraError as error:
                log.error("%s Restore it from a backup or, if it is a run's, move that run's folder away.", error)
                time.sleep(DISK_RETRY_SECONDS)


def do_due_work(home: Path, sites: Sites, delivery: ModelDelivery) -> None:
    """Does what is due: deliveries, and the whole of a run if there is one."""
    sites.online()
    delivery.advance()
    runs = all_runs(home)
    if runs and not runs[-1].read().is_over:
        from pleura_coordinator.training.loop import complete_run  # torch can wait until there is a run

        earlier = [run.read() for run in runs[:-1]]
        complete_run(ActiveRun(runs[-1], earlier, sites, delivery), CertificateAuthority(home).key)
