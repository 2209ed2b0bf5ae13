"""A round's overhead with training stubbed out: beside stock Flower, and as the number of sites grows."""

import os
import subprocess
from contextlib import ExitStack
from pathlib import Path
from statistics import median

from common import arguments, fresh, peak_so_far
from stock_flower import round_seconds

from pleura.phantom_sites import PhantomSite
from pleura_coordinator.admin.sites import invite
from pleura_coordinator.state.home import CoordinatorHome
from pleura_coordinator.state.runs import latest_run
from pleura_node.privacy.witness import FOLDER_VARIABLE
from pleura_shared.model.file import Model
from pleura_shared.phantom import Scanner
from pleura_shared.structures import DEFAULT
from processes import Command
from support import COMMAND, wait_for


def without_training():
    """All else is real: the ledger and its syncs, pads, signatures and checkpoints."""
    import pleura.cli.node
    import pleura_node.federation.boundary

    pleura.cli.node.skips_reply_timing = lambda: True
    pleura_node.federation.boundary.private_step = lambda *_: None


def processor_seconds(pid):
    return sum(map(int, Path(f"/proc/{pid}/stat").read_text().split()[13:15])) / os.sysconf("SC_CLK_TCK")


def ours(work, nodes, rounds, *options):
    """The median seconds of a round after the first, the coordinator's processor time in one, and its peak GB."""
    hub, data = fresh(work) / "hub", PhantomSite(Scanner(), side=128).write(work / "films", range(1))
    os.environ[FOLDER_VARIABLE] = str(work / "witness")
    with ExitStack() as running:
        serve = [*COMMAND, "coordinator", "serve", "--host=127.0.0.1", "--port=0", f"--home={hub}"]
        running.callback((server := subprocess.Popen(serve, stderr=subprocess.DEVNULL)).kill)
        for site in map(str, range(nodes)):
            words = f"--site={site}", f"--data={data}", f"--home={work / site}", f"--invite={invite(hub, site)}"
            running.callback(Command("node", "join", *words, prepare=without_training).kill)
            wait_for(lambda site=site: site in CoordinatorHome(hub).online())
        settings = f"--rounds={rounds}", f"--min-sites={nodes}", f"--home={hub}", *options
        launcher = Command("coordinator", "run", "--out", work / "model", *settings)
        spent = []
        for number in (1, rounds):
            wait_for(lambda number=number: latest_run(hub) and latest_run(hub).read().rounds_done >= number, 900)
            spent.append(processor_seconds(server.pid))
        assert launcher.wait() == 0, launcher.err
        peak = peak_so_far(server)
    return median(latest_run(hub).read().round_seconds[1:]), (spent[1] - spent[0]) / (rounds - 1), peak


def overhead(options):
    weights = sum(one.numel() for one in Model.load().grown(DEFAULT, tuple("abc")).parameters())
    stock = median(round_seconds(fresh(options.work / "stock"), 3, 6, weights)[1:])
    print(f"stock Flower, {weights} weights: {stock:.2f} s a round", flush=True)
    for flag in ("--secure-aggregation", "--no-secure-aggregation"):
        seconds = ours(options.work / "ours", 3, 21, flag)[0]
        print(f"pleura {flag}: {seconds:.2f} s a round, {stock / seconds:.0f} times less", flush=True)


def scale(options):
    for nodes in (3, 10, 25, 50):
        seconds, processor, peak = ours(options.work / "ours", nodes, 5)
        print(
            f"{nodes} sites: {seconds:.2f} s a round; the coordinator: {processor:.2f} CPU s, {peak:.2f} GB", flush=True
        )


def main():
    parts = {part.__name__: part for part in (overhead, scale)}
    parser = arguments(__doc__)
    parser.add_argument("part", choices=parts)
    options = parser.parse_args()
    parts[options.part](options)


if __name__ == "__main__":
    main()
