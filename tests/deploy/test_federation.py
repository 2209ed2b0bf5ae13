"""The documented commands, as separate processes under mutual TLS."""

import json

import pytest

from pleura.phantom_sites import PhantomSite
from pleura_coordinator.admin.status import status
from pleura_coordinator.state.home import CoordinatorHome
from pleura_shared.model.card import read_card
from pleura_shared.phantom import Scanner
from support import pleura, wait_for


def test_two_hospitals_train_through_restarts_and_then_refuse(tmp_path, phantom_site, start):
    hub, out = tmp_path / "hub", tmp_path / "out.safetensors"
    data = {
        "north": phantom_site,
        "south": PhantomSite(Scanner(white=0.6), ("lungs",)).write(tmp_path / "s", range(9, 14)),
    }

    def join(site, *options):
        return start("node", "join", "--site", site, "--data", data[site], "--home", tmp_path / site, *options)

    def spent(site):
        return json.loads(pleura("node", "status", "--json", "--home", tmp_path / site))["epsilon_spent"]

    def after_round(number):
        wait_for(lambda: CoordinatorHome(hub).is_serving and status(hub)["rounds_done"] >= number)

    assert "No coordinator is serving" in pleura("coordinator", "status", "--home", hub, status=1)
    server = start("coordinator", "serve", "--host", "127.0.0.1", "--port", 0, "--home", hub)
    wait_for(lambda: CoordinatorHome(hub).is_serving)
    assert json.loads(pleura("coordinator", "status", "--json", "--home", hub))["rounds_done"] == 0
    tokens = {site: pleura("coordinator", "invite", site, "--home", hub).strip() for site in data}
    north, south = (
        join("north", "--invite", tokens["north"]),
        join("south", "--invite", tokens["south"], "--budget", 1.5),
    )

    run = start("coordinator", "run", "--out", out, "--rounds", 5, "--anyway", "--home", hub)
    after_round(1)
    server.kill()
    start("coordinator", "serve", "--home", hub)
    after_round(3)
    south.kill()
    join("south", "--budget", 99)
    assert run.wait(180) == 0

    totals = read_card(out).totals()
    assert totals == {site: (pytest.approx(spent(site)), 1e-5) for site in data}
    assert 0.99 < totals["north"][0] <= 1
    assert "south: ε = " in pleura("inspect", out)
    assert pleura("node", "log", "--home", tmp_path / "north").count("Charged") == 1
    assert "intact" in pleura("node", "verify", "--home", tmp_path / "south")

    refusal = pleura("coordinator", "run", "--out", tmp_path / "second", "--rounds", 2, "--home", hub, status=1)
    assert "south: the plan's ε is more than is left" in refusal
    assert spent("north") == pytest.approx(totals["north"][0])

    pleura("node", "leave", "--home", tmp_path / "north")
    assert north.wait(30) == 0
    for home in (hub, tmp_path / "south"):
        assert not [path for path in (home, *home.rglob("*")) if path.is_file() and path.stat().st_mode & 0o077]
