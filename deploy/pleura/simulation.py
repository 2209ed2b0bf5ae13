"""`pleura simulate`: the real coordinator and nodes, as processes on loopback."""

import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from pleura.lifeline import SCRATCH_VARIABLE, UNTIMED_VARIABLE
from pleura_coordinator.admin.launch import launch, load_start
from pleura_coordinator.admin.sites import invite
from pleura_coordinator.state.home import CoordinatorHome
from pleura_coordinator.state.runs import latest_run, reasons
from pleura_node.imaging.discovery import check_folder
from pleura_node.privacy.witness import FOLDER_VARIABLE
from pleura_shared.errors import PleuraError
from pleura_shared.files import prepare_output
from pleura_shared.progress import say
from pleura_shared.protocol.sizing import check_settings
from pleura_shared.records import check_name


class _Process:
    """A pleura command that ends when this process does, however that happens."""

    def __init__(self, name: str, arguments: list[str], environment: dict[str, str]) -> None:
        self.name = name
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "pleura", *arguments],
            env=os.environ | environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
            start_new_session=True,  # so that it outlives a hangup, and can tidy up
        )
        self._reader = threading.Thread(target=self._relay, daemon=True)
        self._reader.start()

    def check(self) -> None:
        if self._process.poll() is not None:
            self._reader.join()
            raise PleuraError(f"{self.name} stopped, for the reason above. Nothing was written.")

    def stop(self) -> None:
        self._process.kill()
        self._process.wait()

    def _relay(self) -> None:
        for line in self._process.stdout or ():
            if " INFO " not in line:
                say(f"{self.name}: {line.rstrip()}")


def simulate(
    folders: Sequence[Path],
    out: Path,
    *,
    epsilon: float = 1.0,
    rounds: int | None = None,
    start: Path | None = None,
    translator: bool = True,
    schedule: bool = False,
    one_film_per_patient: bool = False,
    keep_names: bool = False,
) -> None:
    """Each labelled folder is a site, named after the folder.

    Nobody outside can time the replies, so they wait for their slots only with `schedule`. The model is the same.
    """
    sites = _site_names(folders)
    check_settings(rounds, epsilon)
    load_start(start)
    prepare_output(out)
    say("The ledgers of a simulation are temporary: running it again spends ε again, and nothing adds that up.")
    with tempfile.TemporaryDirectory(prefix="pleura-") as temporary, ExitStack() as running:
        scratch, processes = Path(temporary), []
        home = scratch / "coordinator"
        environment = {
            FOLDER_VARIABLE: str(scratch / "witness"),
            SCRATCH_VARIABLE: temporary,
            UNTIMED_VARIABLE: "" if schedule else "1",
            "no_proxy": "127.0.0.1",
        }
        shared_options = [f"--budget={epsilon}", f"--cap={epsilon}"]
        if one_film_per_patient:
            shared_options.append("--one-film-per-patient")
        if keep_names:
            shared_options.append("--keep-names")

        def begin(name: str, *arguments: str, token: str = "") -> None:
            processes.append(_Process(name, list(arguments), environment | {"PLEURA_INVITE": token}))
            running.callback(processes[-1].stop)

        def check() -> None:
            for process in processes:
                process.check()
            if (run := latest_run(home)) and (faults := run.read().faults):
                raise PleuraError(reasons("A site could not go on. Nothing was written.", faults))

        begin("The coordinator", "coordinator", "serve", "--host=127.0.0.1", "--port=0", f"--home={home}")
        while not CoordinatorHome(home).is_serving:
            check()
            time.sleep(0.1)
        for number, (site, folder) in enumerate(zip(sites, folders, strict=True)):
            options = [f"--site={site}", f"--data={folder}", f"--home={scratch / str(number)}"]
            begin(site, "node", "join", *options, *shared_options, token=invite(home, site))
        launch(
            home,
            out,
            rounds=rounds,
            epsilon=epsilon,
            min_sites=len(sites),
            start=start,
            translator=translator,
            anyway=True,
            simulated=True,
            check=check,
        )


def _site_names(folders: Sequence[Path]) -> list[str]:
    for folder in folders:
        check_folder(folder)
    names = [check_name(Path(os.path.abspath(folder)).name, "site") for folder in folders]  # noqa: PTH100 (keeps links)
    if len(set(names)) < len(names):
        raise PleuraError("Two folders have the same name. A folder's name is its site's name, so rename one.")
    return names
