"""`pleura coordinator serve`: listen for sites, and conduct the runs that the operator launches."""

import ipaddress
import logging
import re
import socket
import ssl
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import uvicorn

from pleura_coordinator.authority import Authority
from pleura_coordinator.exchange import Sites
from pleura_coordinator.flower import FleetGrid
from pleura_coordinator.gateway import CertificateProtocol, Gateway
from pleura_coordinator.home import DEFAULT_PORT, CoordinatorHome
from pleura_coordinator.runs import all_runs
from pleura_shared.errors import PleuraError
from pleura_shared.files import private_folder, write_atomically
from pleura_shared.identity import Address, own_key
from pleura_shared.locks import exclusively

_HOST = r"[A-Za-z0-9.-]{1,253}|[0-9A-Fa-f.]*:[0-9A-Fa-f.]*:[0-9A-Fa-f:.]*"
log = logging.getLogger(__name__)


def serve(home: Path, host: str | None = None, port: int | None = None, bind: str | None = None) -> None:
    """Runs until stopped. `host` is the name that sites dial. It and `port` are remembered; port 0 picks a free one."""
    state = CoordinatorHome(home)
    if state.is_set_up:
        host, port = host or state.address().host, state.address().port if port is None else port
    if not host or not re.fullmatch(_HOST, host):
        raise PleuraError("--host takes the name or IP address at which sites reach this machine, without a port.")
    with listening(state, host, DEFAULT_PORT if port is None else port, bind) as sites:
        while True:
            conduct_next_run(home, sites)
            time.sleep(0.2)


@contextmanager
def listening(home: CoordinatorHome, host: str, port: int, bind: str | None = None) -> Iterator[Sites]:
    """Sets the home up if need be, and keeps the port open in a thread."""
    busy = f"A coordinator is already serving from {home.root}."
    with (
        exclusively(private_folder(home.root) / "starting.lock", busy),
        _listen(bind or _interface(host), port) as listener,
    ):
        authority, key_file, certificate_file = Authority(home.root), home.root / "server.key", home.root / "server.crt"
        write_atomically(certificate_file, authority.certify_server(host, own_key(key_file).public_key()), private=True)
        address = Address(host=host, port=listener.getsockname()[1], authority=authority.certificate_file.read_text())
        home.store_address(address)

        sites = Sites(home, FleetGrid())
        sites.online()
        config = uvicorn.Config(
            Gateway(sites.roster, sites.grid),
            http=CertificateProtocol,
            ws="none",
            lifespan="off",
            log_level="error",
            server_header=False,
            timeout_graceful_shutdown=1,
            ssl_keyfile=key_file,
            ssl_certfile=certificate_file,
            ssl_ca_certs=str(authority.certificate_file),
            ssl_cert_reqs=ssl.CERT_OPTIONAL,  # a site that is enrolling has none; the gateway checks route by route
        )
        config.load()
        server = uvicorn.Server(config)
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            with exclusively(home.serving_lock, busy):
                log.info("Serving at %s.", address.url)
                yield sites
        finally:
            server.should_exit = True
            thread.join(5)


def conduct_next_run(home: Path, sites: Sites) -> None:
    sites.online()
    runs = all_runs(home)
    if runs and not runs[-1].read().is_over:
        from pleura_coordinator.rounds import Conductor  # torch can wait until there is a run

        Conductor(runs[-1], [run.read() for run in runs[:-1]], sites).conduct()


def _interface(host: str) -> str:
    """A coordinator that sites reach on loopback is not opened to the network."""
    try:
        address = ipaddress.ip_address("127.0.0.1" if host == "localhost" else host)
    except ValueError:
        return "0.0.0.0"
    return str(address) if address.is_loopback else "::" if address.version == 6 else "0.0.0.0"


def _listen(interface: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server(
            (interface, port), family=socket.AF_INET6 if ":" in interface else socket.AF_INET
        )
    except OSError as error:
        raise PleuraError(f"Cannot listen on {interface}, port {port}: {error.strerror}.") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or each small reply waits 40 ms
    return listener
