"""Writes an archive of all that this release stores, for later releases to open. Usage: ARCHIVE.tar.xz

It holds a site and its coordinator, after one finished run and one round of a second. The keys in it guard nothing.
Training is replaced by a nudge to one weight, so that the copies of the network compress to one.
"""

import os
import sys
import tarfile
import tempfile
import time
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))

from pleura.phantom_sites import PhantomSite
from pleura_coordinator.admin.sites import invite
from pleura_coordinator.state.runs import PaddedSum, RunFolder, latest_run
from pleura_node.privacy.witness import FOLDER_VARIABLE
from pleura_shared.model.file import Model
from pleura_shared.phantom import Scanner
from processes import Command
from support import wait_for


def nudge_and_then_stall():
    import pleura.cli.node
    import pleura_node.federation.boundary

    steps = iter((0, 0, 600))

    def step(objective, *_):
        time.sleep(next(steps))
        objective.network.heads[0].fine.bias.data += 0.1

    pleura.cli.node.skips_reply_timing, pleura_node.federation.boundary.private_step = lambda: True, step


def make(root, films):
    hub, start = root / "coordinator", Model.load()
    start.network.bfloat16().float()  # half of the bytes become zeros
    start.save(films / "start")
    server = Command("coordinator", "serve", "--host=127.0.0.1", "--port=0", f"--home={hub}")
    wait_for(lambda: "Serving" in server.err)
    site = "--site=north", f"--data={films}", f"--home={root / 'node'}", f"--invite={invite(hub, 'north')}"
    node = Command("node", "join", *site, prepare=nudge_and_then_stall)
    run = "coordinator", "run", "--min-sites=1", "--anyway", f"--home={hub}", f"--model={films / 'start'}"
    assert Command(*run, "--rounds=1", "--out", root / "federated.safetensors").wait() == 0
    launcher = Command(*run, "--rounds=2", "--out", films / "second")
    wait_for(lambda: (state := latest_run(hub).read()).plan.rounds == 2 and state.rounds_done)
    for command in (launcher, server, node):
        command.kill()

    peers = {site: site.encode() * 32 for site in "abc"}
    RunFolder(root).write_padded_sum(1, PaddedSum(peers=peers, boxes=peers, total=bytes(range(16))))
    federated = Model.load(root / "federated.safetensors")
    names = {"structures": federated.card.structures, "sites": federated.card.sites, "labelled": ["lungs"]}
    federated.succeeded_by(federated.network, "adapted", "Not trained.", **names).save(root / "adapted.safetensors")


def anonymous(entry):
    if "/cache" in entry.name or entry.name.endswith((".lock", ".running")):
        return None
    return entry.replace(uid=0, gid=0, uname="", gname="", deep=False)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as root, tempfile.TemporaryDirectory() as films:
        os.environ |= {FOLDER_VARIABLE: f"{root}/witness", "no_proxy": "127.0.0.1"}
        make(Path(root), PhantomSite(Scanner(), ("lungs",)).write(Path(films), range(2)))
        with tarfile.open(sys.argv[1], "x:xz", preset=9) as archive:
            archive.add(root, ".", filter=anonymous)
