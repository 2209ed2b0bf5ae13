"""A small federation of real processes on loopback, and ways to hurt it."""

import os
import pkgutil
import resource
import signal
import socket
import tempfile
import threading
import time
from contextlib import suppress
from functools import partial

from pleura.phantom_sites import PhantomSite
from pleura_coordinator.admin.sites import invite
from pleura_coordinator.state.home import CoordinatorHome
from pleura_coordinator.state.runs import latest_run
from pleura_node.datasets.cache import FilmCache
from pleura_shared.identity import Invite
from pleura_shared.phantom import Scanner
from processes import free_port
from support import wait_for

# Where a process can be killed: just before or just after a function of the product's.
NODE_STAGES = [
    ("before", "pleura_node.federation.boundary:Boundary._round"),
    ("before", "pleura_node.federation.boundary:private_step"),
    ("after", "pleura_node.federation.boundary:private_step"),
    ("after", "pleura_node.privacy.ledger:Transaction.keep_update"),
    ("before", "pleura_node.privacy.ledger:_write_witness"),
    ("after", "pleura_node.federation.boundary:Boundary._round"),
    ("before", "pleura_node.federation.flower:Link._push"),
    ("after", "pleura_node.federation.flower:Link._push"),
    ("after", "pleura_shared.protocol.secure_aggregation:Pads.open"),
    ("after", "pleura_node.federation.boundary:private_gains"),
    ("after", "pleura_node.federation.boundary:Boundary._scoring"),
    ("before", "pleura_node.federation.boundary:Boundary._delivery"),
]
DROPOUT_STAGE = ("before", "pleura_shared.protocol.secure_aggregation:Pads.reveal")  # only if another has dropped out
COORDINATOR_STAGES = [
    ("after", "pleura_coordinator.transport.flower:FleetGrid.send"),
    ("after", "pleura_coordinator.training.rounds:Rounds._record_spending"),
    ("before", "pleura_coordinator.state.runs:RunFolder.write_padded_sum"),
    ("after", "pleura_coordinator.state.runs:RunFolder.write_padded_sum"),
    ("after", "pleura_coordinator.training.secure_sum:SecureSum._seeds"),
    ("after", "pleura_coordinator.training.aggregation:Aggregator.save"),
    ("before", "pleura_coordinator.state.runs:RunFolder.keep_only_checkpoint"),
    ("before", "pleura_coordinator.training.scoring:survey"),
    ("before", "pleura_coordinator.training.aggregation:Aggregator.model"),
    ("before", "pleura_coordinator.state.runs:RunFolder.mark_delivered"),
]
_QUICKER = {
    "pleura.cli.node:skips_reply_timing": lambda: True,
    "pleura_node.privacy.randomness:two_sided_geometric": lambda _: 5,  # or a tiny site would now and then look large
    "pleura_coordinator.training.active_run:GRACE_SECONDS": 2,
    "pleura_coordinator.serve:DISK_RETRY_SECONDS": 0.3,
    "pleura_node.federation.flower:RETRY_SECONDS": 0.2,
    "pleura_node.federation.flower:_HEARTBEAT_EVERY": 0.5,
    "flwr.server.superlink.linkstate.in_memory_linkstate:HEARTBEAT_PATIENCE": 0.3,
}


def _replace(name, value):
    module, _, path = name.partition(":")
    owner, _, attribute = path.rpartition(".")
    owner = pkgutil.resolve_name(f"{module}:{owner}")
    getattr(owner, attribute)  # a stage that has been renamed must fail the test
    setattr(owner, attribute, value)


def prepare(armed):
    """Shortens the waits. The process kills itself at a stage while the file `armed` names that stage."""
    for name, value in _QUICKER.items():
        _replace(name, value)

    def die_at(stage):
        with suppress(FileNotFoundError):
            if armed.read_text() == repr(stage):
                armed.unlink()
                os.kill(os.getpid(), signal.SIGKILL)

    def watched(name, function):
        def wrapper(*arguments, **options):
            die_at(("before", name))
            result = function(*arguments, **options)
            die_at(("after", name))
            return result

        return wrapper

    for name in {name for _, name in (*NODE_STAGES, DROPOUT_STAGE, *COORDINATOR_STAGES)}:
        _replace(name, watched(name, pkgutil.resolve_name(name)))


def read_films_slowly():
    def get(cache, image_id, real=FilmCache.get):
        film = real(cache, image_id)
        time.sleep(1)
        return film

    FilmCache.get = get


def forget_the_temporary_folder():
    """So that TMPDIR counts in a forked process."""
    tempfile.tempdir = None


class Relay:
    """A site's link to the coordinator, which can be cut or slowed."""

    def __init__(self, target):
        self._listener, self._target, self._open = socket.create_server(("127.0.0.1", 0)), target, []
        self.port, self.is_cut, self.delay = self._listener.getsockname()[1], False, 0
        threading.Thread(target=self._accept, daemon=True).start()

    def cut(self):
        self.is_cut = True
        while self._open:
            with suppress(OSError):
                self._open.pop().shutdown(socket.SHUT_RDWR)

    def _accept(self):
        while True:
            near = self._listener.accept()[0]
            try:
                if self.is_cut:
                    raise ConnectionError
                far = socket.create_connection(("127.0.0.1", self._target))
            except OSError:
                near.close()
                continue
            self._open = [one for one in self._open if one.fileno() != -1] + [near, far]
            for ends in ((near, far), (far, near)):
                ends[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                threading.Thread(target=self._pump, args=ends, daemon=True).start()

    def _pump(self, source, sink):
        with source, suppress(OSError):
            try:
                while chunk := source.recv(2**16):
                    time.sleep(self.delay)
                    sink.sendall(chunk)
            finally:
                sink.shutdown(socket.SHUT_RDWR)


class Federation:
    """The coordinator is the process named "hub"."""

    def __init__(self, root, start, sites, homes=None):
        self.root, self.homes, self._start, self._port = root, homes or root, start, free_port()
        self.hub, self.commands, self.processes, self.relays = self.homes / "hub", {}, {}, {}
        self._add("hub", "coordinator", "serve", "--host=127.0.0.1", f"--port={self._port}")
        wait_for(lambda: CoordinatorHome(self.hub).is_serving)
        for site in sites:
            self.join(site)

    def join(self, site, *options):
        structures = ("lungs",) if self.relays else ("heart", "lungs")
        first = 10 * len(self.relays)
        data = PhantomSite(Scanner(), structures, side=128).write(self.root / f"{site} films", range(first, first + 3))
        self.relays[site], direct = Relay(self._port), Invite.from_token(invite(self.hub, site))
        address = direct.coordinator.model_copy(update={"port": self.relays[site].port})
        token = direct.model_copy(update={"coordinator": address}).token()
        self._add(
            site, "node", "join", f"--site={site}", f"--data={data}", f"--invite={token}", "--budget=100", *options
        )
        wait_for(lambda: site in CoordinatorHome(self.hub).online())

    def run(self, out, *options, anyway=True):
        """Returns the launcher, once its run exists."""
        before = latest_run(self.hub)
        launcher = self._start("coordinator", "run", "--out", out, "--home", self.hub, *options, *["--anyway"] * anyway)
        wait_for(lambda: latest_run(self.hub) != before or not launcher.running)
        return launcher

    @property
    def state(self):
        return latest_run(self.hub).read()

    def restart(self, name):
        armed = self.root / f"{name}.armed"
        self.processes[name] = self._start(*self.commands[name], prepare=partial(prepare, armed))

    def revive(self):
        """As a service manager would."""
        for name, process in self.processes.items():
            if not process.running:
                assert "Traceback" not in process.err, process.err[-3000:]
                self.restart(name)

    def arm(self, name, stage):
        """Returns the file that is there until the process has died at that stage."""
        (armed := self.root / f"{name}.armed").write_text(repr(stage))
        return armed

    def limit_files(self, name, size):
        """Writes past this size fail, as on a full disk."""
        with suppress(ProcessLookupError):
            resource.prlimit(self.processes[name].process.pid, resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))

    def _add(self, name, *words):
        self.commands[name] = *words, f"--home={self.homes / name}"
        self.restart(name)
