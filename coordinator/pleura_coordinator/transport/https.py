"""The coordinator's two sockets: the sites' port under TLS, and the status page on loopback."""

import ipaddress
import logging
import resource
import socket
import ssl
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import uvicorn
from starlette.types import ASGIApp

from pleura_coordinator.admin.status_page import status_page
from pleura_coordinator.state.certificate_authority import CertificateAuthority
from pleura_coordinator.state.home import CoordinatorHome, Settings
from pleura_coordinator.transport.connection_limits import ConnectionLimiter
from pleura_coordinator.transport.flower import FleetGrid
from pleura_coordinator.transport.gateway import Gateway, certificate_protocol
from pleura_coordinator.transport.messaging import Sites
from pleura_shared.errors import PleuraError
from pleura_shared.files import private_folder, write_atomically
from pleura_shared.identity import Address, is_due_for_renewal, own_key
from pleura_shared.locks import exclusively

RENEWAL_CHECK_SECONDS = 3600
log = logging.getLogger(__name__)


@contextmanager
def open_ports(
    home: CoordinatorHome, host: str, port: int, bind: str | None = None, page_port: int | None = None
) -> Iterator[Sites]:
    """Sets the home up if need be, and keeps both ports open in threads."""
    busy = f"A coordinator is already serving from {home.root}."
    with suppress(ValueError, OSError):  # the usual 1024 open files are too few for the limits on connections
        _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    with ExitStack() as held:
        held.enter_context(exclusively(private_folder(home.root) / "starting.lock", busy))
        limiter = held.enter_context(ConnectionLimiter(_bound_socket(bind or _interface(host), port)))
        page = held.enter_context(_page_socket(home, page_port))
        authority = CertificateAuthority(home.root)
        address = Address(host=host, port=limiter.getsockname()[1], authority=authority.certificate_file.read_text())
        home.store_settings(Settings(address=address, page_port=page.getsockname()[1]))
        sites = Sites(home, FleetGrid())
        sites.online()

        tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=authority.certificate_file)
        tls.minimum_version = ssl.TLSVersion.TLSv1_3
        tls.verify_mode = ssl.CERT_OPTIONAL  # a site that is enrolling has none; the gateway checks route by route
        held.enter_context(_kept_certified(tls, home, authority, host))
        gateway = Gateway(sites.roster, sites.grid)
        held.enter_context(_serving(gateway, limiter, tls, http=certificate_protocol(limiter)))
        held.enter_context(_serving(status_page(home.root), page, None, limit_concurrency=64))
        held.enter_context(exclusively(home.serving_lock, busy))
        log.info("Serving at %s. The status page is http://127.0.0.1:%d/", address.url, page.getsockname()[1])
        yield sites


@contextmanager
def _kept_certified(
    tls: ssl.SSLContext, home: CoordinatorHome, authority: CertificateAuthority, host: str
) -> Iterator[None]:
    key_file, certificate_file, stop = home.root / "server.key", home.root / "server.crt", threading.Event()

    def certify() -> None:
        write_atomically(certificate_file, authority.certify_server(host, own_key(key_file).public_key()), private=True)
        tls.load_cert_chain(certificate_file, key_file)

    def renew() -> None:
        while not stop.wait(RENEWAL_CHECK_SECONDS):
            with suppress(OSError):  # there are thirty days in which to try again
                if is_due_for_renewal(certificate_file.read_text()):
                    certify()

    certify()
    threading.Thread(target=renew, daemon=True).start()
    try:
        yield
    finally:
        stop.set()


@contextmanager
def _serving(app: ASGIApp, listener: socket.socket, tls: ssl.SSLContext | None, **options: Any) -> Iterator[None]:
    config = uvicorn.Config(
        app,
        loop="asyncio",  # uvloop would bypass the limiter
        ws="none",
        lifespan="off",
        log_level="critical",  # it would give a traceback for each broken connection
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=30,
        timeout_graceful_shutdown=1,
        **options,
    )
    config.load()
    config.ssl, server = tls, uvicorn.Server(config)
    thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
    thread.start()
    try:
        yield
    finally:
        server.should_exit = True
        thread.join(5)


def _page_socket(home: CoordinatorHome, port: int | None) -> socket.socket:
    """The port that was asked for; otherwise the last one used, if it is still free."""
    if port is None and home.is_set_up:
        with suppress(PleuraError):
            return _bound_socket("127.0.0.1", home.settings().page_port)
    return _bound_socket("127.0.0.1", port or 0)


def _interface(host: str) -> str:
    """A coordinator that sites reach on loopback is not opened to the network."""
    try:
        address = ipaddress.ip_address("127.0.0.1" if host == "localhost" else host)
    except ValueError:
        return "0.0.0.0"
    if address.is_loopback:
        return str(address)
    return "::" if address.version == 6 else "0.0.0.0"


def _bound_socket(interface: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server(
            (interface, port), family=socket.AF_INET6 if ":" in interface else socket.AF_INET
        )
    except OSError as error:
        raise PleuraError(f"Cannot listen on {interface}, port {port}: {error.strerror}.") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or each small reply waits 40 ms
    return listener
