"""A coordinator and three hospitals as four hosts, in network namespaces that the test makes and joins by cables."""

import os
import secrets
import subprocess
import time

import pytest

from pleura.phantom_sites import PhantomSite
from pleura_coordinator.admin.sites import invite
from pleura_coordinator.state.home import CoordinatorHome
from pleura_coordinator.state.runs import latest_run
from pleura_shared.model.card import read_card
from pleura_shared.phantom import Scanner
from support import COMMAND, needs, wait_for

SITES, HUB_ADDRESS = ("east", "north", "south"), "10.77.0.1"


def ip(*words):
    subprocess.run(["ip", *words], check=True)


@pytest.fixture
def hosts():
    """Each site has a cable to the hub, and no route to anything else."""
    names = {host: f"pleura-{host}-{secrets.token_hex(3)}" for host in ("hub", *SITES)}
    if os.geteuid() or subprocess.run(["ip", "netns", "add", names["hub"]]).returncode:
        pytest.skip("it takes root to make network namespaces")
    try:
        ip("-n", names["hub"], "link", "set", "lo", "up")
        for number, site in enumerate(SITES, 2):
            address = f"10.77.0.{number}"
            ip("netns", "add", names[site])
            ip("-n", names["hub"], "link", "add", site, "type", "veth", "peer", "name", "wan", "netns", names[site])
            for host, cable, own, other in (("hub", site, HUB_ADDRESS, address), (site, "wan", address, HUB_ADDRESS)):
                ip("-n", names[host], "address", "add", own, "peer", other, "dev", cable)
                ip("-n", names[host], "link", "set", cable, "up")
        yield names
    finally:
        for name in names.values():
            subprocess.run(["ip", "netns", "delete", name])


@needs("ip")
def test_four_hosts_train_with_nothing_changed_and_ride_out_a_pulled_cable(hosts, tmp_path, start):
    hub, processes = tmp_path / "hub", []

    def begin(host, *words):
        command = ["ip", "netns", "exec", hosts[host], *COMMAND, *words, f"--home={tmp_path / host}"]
        processes.append(subprocess.Popen(command, env=os.environ | {"no_proxy": HUB_ADDRESS}))

    try:
        begin("hub", "coordinator", "serve", f"--host={HUB_ADDRESS}")
        wait_for(lambda: CoordinatorHome(hub).is_serving)
        for number, site in enumerate(SITES):
            data = PhantomSite(Scanner(), side=128).write(tmp_path / f"{site} films", range(3 * number, 3 * number + 3))
            begin(site, "node", "join", f"--site={site}", f"--data={data}", f"--invite={invite(hub, site)}")
        options = "--rounds=2", "--epsilon=2", "--min-sites=3", "--no-translator"
        launcher = start("coordinator", "run", "--out", tmp_path / "model", "--home", hub, "--anyway", *options)
        wait_for(lambda: latest_run(hub) and latest_run(hub).read().rounds_done, 300)
        ip("-n", hosts["hub"], "link", "set", "north", "down")
        time.sleep(3)
        ip("-n", hosts["hub"], "link", "set", "north", "up")
        assert launcher.wait(300) == 0
        for site in SITES:
            listening = subprocess.run(["ip", "netns", "exec", hosts[site], "ss", "-Hltu"], capture_output=True)
            assert (listening.returncode, listening.stdout) == (0, b"")
    finally:
        for process in processes:
            process.kill()
            process.wait()
    card = read_card(tmp_path / "model")
    assert set(card.totals()) == set(SITES)
    assert "under secure aggregation" in card.origin[-1]
