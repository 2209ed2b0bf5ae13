"""A round's overhead with training stubbed out: beside stock Flower or another version, as sites grow or drop out."""

import json
import math
import os
import signal
import subprocess
import sys
from collections import Counter
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import median

from common import arguments, fresh, peak_so_far
from stock_flower import round_seconds

from pleura.phantom_sites import PhantomSite
from pleura_coordinator.admin.sites import invite
from pleura_coordinator.state.home import CoordinatorHome
from pleura_coordinator.state.runs import latest_run
from pleura_node.federation.admin import verified_log
from pleura_node.federation.home import NodeHome
from pleura_node.privacy.witness import FOLDER_VARIABLE
from pleura_shared.model.file import Model
from pleura_shared.phantom import Scanner
from pleura_shared.protocol.secure_aggregation import Pads
from pleura_shared.structures import DEFAULT
from processes import Command
from support import COMMAND, ROOT, wait_for

_IN_CHECKOUT = """
import json, pathlib, sys, federation
print(json.dumps(federation.ours(pathlib.Path(sys.argv[1]), *map(int, sys.argv[2:]))))
"""


def without_training():
    """All else is real: the ledger and its syncs, pads, signatures and checkpoints."""
    import pleura.cli.node
    import pleura_node.federation.boundary

    pleura.cli.node.skips_reply_timing = lambda: True
    pleura_node.federation.boundary.private_step = lambda *_: None


def dying_in(number):
    """The site is killed in that round, when it has taken its step and before it uploads."""
    without_training()
    pad = Pads.pad

    def pad_or_die(pads, values, attempt):
        if attempt.number == number:
            os.kill(os.getpid(), signal.SIGKILL)
        return pad(pads, values, attempt)

    Pads.pad = pad_or_die


def processor_seconds(pid):
    return sum(map(int, Path(f"/proc/{pid}/stat").read_text().split()[13:15])) / os.sysconf("SC_CLK_TCK")


class Federation(ExitStack):
    """A coordinator and its sites, as processes that end with the block."""

    def __init__(self, work):
        super().__init__()
        self.work, self.hub = work, fresh(work) / "hub"
        self._data = PhantomSite(Scanner(), side=128).write(work / "films", range(1))
        os.environ[FOLDER_VARIABLE] = str(work / "witness")
        serve = [*COMMAND, "coordinator", "serve", "--host=127.0.0.1", "--port=0", f"--home={self.hub}"]
        self.server = subprocess.Popen(serve, stderr=subprocess.DEVNULL)
        self.callback(self.server.kill)

    def join(self, site, prepare=without_training):
        words = [f"--site={site}", f"--data={self._data}", f"--home={self.work / site}"]
        if not NodeHome(self.work / site).has_joined:
            words.append(f"--invite={invite(self.hub, site)}")
        self.callback(Command("node", "join", *words, prepare=prepare).kill)
        wait_for(lambda: site in CoordinatorHome(self.hub).online())

    def launch(self, *options):
        return Command("coordinator", "run", "--out", self.work / "model", f"--home={self.hub}", "--anyway", *options)

    def after_round(self, number):
        wait_for(lambda: latest_run(self.hub) and latest_run(self.hub).read().rounds_done >= number, 900)
        return latest_run(self.hub).read()


def ours(work, nodes, rounds, *options):
    """The median seconds of a round after the first, the coordinator's processor time in one, and its peak GB."""
    with Federation(work) as federation:
        for site in range(nodes):
            federation.join(str(site))
        launcher, spent = federation.launch(f"--rounds={rounds}", f"--min-sites={nodes}", *options), []
        for number in (1, rounds):
            state = federation.after_round(number)
            spent.append(processor_seconds(federation.server.pid))
        assert launcher.wait() == 0, launcher.err
        peak = peak_so_far(federation.server)
    return median(state.round_seconds[1:]), (spent[1] - spent[0]) / (rounds - 1), peak


def in_checkout(root, *settings):
    """`ours`, by that checkout's own code and benchmark."""
    folders = (root.absolute() / name for name in ("node", "coordinator", "shared", "deploy", "tests/benchmarks"))
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, folders))}
    command = [sys.executable, "-P", "-c", _IN_CHECKOUT, *map(str, settings)]
    return json.loads(subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout)


def report(label, seconds, processor, peak):
    print(f"{label}: {seconds:.2f} s a round; the coordinator: {processor:.2f} CPU s, {peak:.2f} GB", flush=True)


def overhead(options):
    weights = sum(one.numel() for one in Model.load().grown(DEFAULT, tuple("abc")).parameters())
    stock = median(round_seconds(fresh(options.work / "stock"), 3, 6, weights)[1:])
    print(f"stock Flower, {weights} weights: {stock:.2f} s a round", flush=True)
    for flag in ("--secure-aggregation", "--no-secure-aggregation"):
        seconds = ours(options.work / "ours", 3, 21, flag)[0]
        print(f"pleura {flag}: {seconds:.2f} s a round, {stock / seconds:.0f} times less", flush=True)


def scale(options):
    for nodes in (3, 10, 25, 50):
        report(f"{nodes} sites", *ours(options.work / "ours", nodes, 5))


def versus(options):
    seconds = []
    for label, root in (("the baseline", options.baseline), ("this checkout", ROOT)):
        figures = in_checkout(root, options.work / "ours", options.sites, options.rounds)
        report(f"{options.sites} sites, {label}", *figures)
        seconds.append(figures[0])
    print(f"{seconds[0] / seconds[1]:.2f} times as fast")


def dropouts(options):
    """In each round after the first, a twentieth of the sites are killed. They are started again when it is over."""
    sites, killed = list(map(str, range(options.sites))), math.ceil(options.sites / 20)
    last_round = {site: 2 + index // killed for index, site in enumerate(sites)}
    with Federation(options.work / "ours") as federation:
        for site in sites:
            federation.join(site, partial(dying_in, last_round[site]))
        launcher, summed = federation.launch(f"--rounds={options.rounds}", f"--min-sites={options.sites // 2}"), 0
        for number in range(1, options.rounds + 1):
            state, dead = federation.after_round(number), [site for site in sites if last_round[site] == number]
            before, summed = summed, sum(state.rounds_by_site.values())
            seconds = state.round_seconds[number - 1]
            print(f"round {number}: {len(dead)} killed, {summed - before} in the sum, {seconds:.1f} s", flush=True)
            for site in dead:
                federation.join(site)
        assert launcher.wait() == 0, launcher.err
    uploads = Counter(
        (site, entry.what.number)
        for site in sites
        for entry in verified_log(federation.work / site).entries
        if entry.what.event == "sent" and entry.what.kind == "masked"
    )
    print(f"the most uploads by one site in one round: {max(uploads.values())}")


def main():
    parts = {part.__name__: part for part in (overhead, scale, versus, dropouts)}
    parser = arguments(__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--baseline", type=Path, help="for versus: a checkout of the version to compare with")
    parser.add_argument("--sites", type=int, default=50, help="for versus and dropouts")
    parser.add_argument("--rounds", type=int, default=6, help="for versus and dropouts")
    options = parser.parse_args()
    if options.part == "versus" and not options.baseline:
        parser.error("versus needs --baseline")
    parts[options.part](options)


if __name__ == "__main__":
    main()
