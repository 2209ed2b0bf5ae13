"""The command in real processes that start at once, because they are forked from one that has done the imports."""

import multiprocessing
import os
import socket
import sys
import tempfile
from pathlib import Path

_forks = multiprocessing.get_context("forkserver")
_forks.set_forkserver_preload(
    [
        "pleura.cli",
        "pleura.demo",
        "pleura_coordinator.training.loop",
        "pleura_coordinator.serve",
        "pleura_node.federation.join",
        "pleura_node.federation.admin",
        "pleura_node.pacs.listen",
    ]
)


def _main(arguments, environment, folder, log, prepare):
    from pleura.cli import main

    multiprocessing.current_process().daemon = False  # or it could start no workers
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(folder)
    for stream, suffix in ((1, ".out"), (2, ".err")):
        os.dup2(os.open(log + suffix, os.O_WRONLY | os.O_CREAT | os.O_APPEND), stream)
    sys.argv = ["pleura", *arguments]
    if prepare:
        prepare()
    main()


class Command:
    """`prepare` runs in the new process first, and must be a function that can be pickled."""

    def __init__(self, *arguments, prepare=None):
        self._logs = tempfile.TemporaryDirectory()
        self._log = f"{self._logs.name}/log"
        settings = [*map(str, arguments)], dict(os.environ), Path.cwd(), self._log, prepare
        self.process = _forks.Process(target=_main, args=settings, daemon=True)
        self.process.start()

    @property
    def out(self):
        return self._read(".out")

    @property
    def err(self):
        return self._read(".err")

    @property
    def running(self):
        return self.process.is_alive()

    def wait(self, seconds=120):
        self.process.join(seconds)
        return self.process.exitcode

    def kill(self):
        self.process.kill()
        self.process.join()

    def _read(self, suffix):
        path = Path(self._log + suffix)
        return path.read_text(errors="replace") if path.exists() else ""


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]
