"""What an operator does between and around runs, with real processes."""

import shutil

import pytest
import torch

from faults import Federation
from pleura_coordinator.admin.status import status
from pleura_coordinator.state.runs import all_runs, latest_run
from pleura_node.federation import admin
from pleura_shared.model.card import Card, read_card
from pleura_shared.model.dimensions import Dimensions
from pleura_shared.model.file import Model
from pleura_shared.model.networks import CoDAFew
from support import pleura, wait_for

SMALL = Dimensions(widths=(8, 16, 16, 24), side=128)


@pytest.fixture
def small_start(tmp_path):
    """It is not the default network, and is quick to train."""
    card = Card(kind="starting", dimensions=SMALL, structures=("lungs", "heart"), sites=("phantoms",), origin=())
    Model(card, CoDAFew(SMALL, 2, 1)).save(tmp_path / "start")
    return tmp_path / "start"


def run_of(model_file):
    return read_card(model_file).privacy[-1].run


def test_another_network_trains_through_a_secure_round(tmp_path, start, small_start):
    federation = Federation(tmp_path, start, ["east", "north", "south"])
    assert federation.run(tmp_path / "model", "--model", small_start, "--rounds=1", "--min-sites=3").wait() == 0
    before, after = Model.load(small_start), Model.load(tmp_path / "model")
    assert (after.card.dimensions, federation.state.secure) == (SMALL, True)
    assert "simulation" not in after.card.origin[-1]
    assert not torch.equal(*(next(model.network.decoder.parameters()) for model in (before, after)))


def test_a_stopped_command_a_moved_run_and_a_damaged_checkpoint(tmp_path, start, small_start):
    federation, out = Federation(tmp_path, start, ["north"]), tmp_path / "model"
    options = "--model", small_start, "--rounds=2", "--min-sites=1"
    run = "coordinator", "run", "--out", out, "--home", federation.hub, "--anyway", *options

    def stop_in_mid_run():
        federation.arm("hub", ("before", "pleura_coordinator.state.runs:RunFolder.keep_only_checkpoint"))
        launcher = federation.run(out, *options)
        federation.processes["hub"].wait()
        launcher.kill()

    stop_in_mid_run()
    pleura("node", "pause", "--home", tmp_path / "north")
    federation.restart("hub")
    wait_for(lambda: federation.state.stalled)
    assert "It is stalled." in status(federation.hub)["run"]["summary"]
    assert "should end" not in status(federation.hub)["run"]["summary"]
    assert "still training: translator = True" in pleura(*run, "--no-translator", status=1)
    pleura("node", "resume", "--home", tmp_path / "north")
    wait_for(lambda: federation.state.is_over)
    pleura(*run)
    assert "has finished already" in pleura(*run, status=1)
    assert admin.status(tmp_path / "north")["running"]
    assert [one["run"] for one in admin.status(tmp_path / "north")["runs"]] == [first := run_of(out)]

    assert "over its cap" in pleura(*run, "--epsilon=3", status=1)
    assert status(federation.hub)["run"]["summary"] == "No site sent an update."

    shutil.move(all_runs(federation.hub)[0].path, tmp_path / "archived")
    pleura(*run)
    assert run_of(out) == federation.state.plan.run != first
    assert latest_run(federation.hub).delivered() == ("north",)

    out.unlink()
    stop_in_mid_run()
    latest_run(federation.hub).checkpoint(1).write_bytes(b"damaged")
    federation.restart("hub")
    wait_for(lambda: federation.state.is_over)
    assert (federation.state.phase, federation.processes["hub"].running) == ("failed", True)
    assert "round-1.safetensors is damaged" in federation.state.note


def test_a_returning_site_gets_its_model_while_the_next_run_waits(tmp_path, start, small_start):
    federation = Federation(tmp_path, start, ["north"])
    federation.arm("north", ("before", "pleura_node.federation.boundary:Boundary._delivery"))
    assert federation.run(tmp_path / "model", "--model", small_start, "--rounds=1", "--min-sites=1").wait() == 0
    assert not all_runs(federation.hub)[0].delivered()
    federation.run(tmp_path / "second", "--model", small_start, "--rounds=1", "--min-sites=2")
    wait_for(lambda: "Not connected: north" in federation.state.note)
    federation.restart("north")
    wait_for(all_runs(federation.hub)[0].delivered)
    assert federation.state.phase == "waiting"


def test_a_weak_plan_stops_and_going_on_anyway_costs_one_epsilon_in_all(tmp_path, start, small_start):
    federation = Federation(tmp_path, start, ["north"])
    run = "coordinator", "run", "--out", tmp_path / "model", "--home", federation.hub, "--min-sites=1"
    run += "--model", small_start, "--rounds=1"

    def spent():
        return admin.status(tmp_path / "north")["epsilon_spent"]

    assert "No budget was spent" in pleura(*run, "--patients=3", status=1)
    assert spent() == 0
    for _ in range(2):
        assert "A noised count cost each site ε = 0.04" in pleura(*run, status=1)
        assert spent() == status(federation.hub)["epsilon_spent"]["north"] == 0.04
    pleura(*run, "--anyway")
    assert 0.99 < spent() <= 1
    assert read_card(tmp_path / "model").totals()["north"][0] == pytest.approx(spent())


def test_a_run_waits_for_approval_and_leaves_out_a_site_that_needs_secure_aggregation(tmp_path, start, small_start):
    federation = Federation(tmp_path, start, [])
    federation.join("north", "--require-approval")
    federation.join("south", "--require-secure-aggregation")
    launcher = federation.run(tmp_path / "model", "--model", small_start, "--rounds=1", "--min-sites=1")
    wait_for(lambda: "`pleura node approve" in launcher.err)
    waiting = admin.status(tmp_path / "north")
    assert (waiting["awaiting_approval"], waiting["epsilon_spent"]) == (federation.state.plan.run, 0)
    pleura("node", "approve", waiting["awaiting_approval"], "--home", tmp_path / "north")
    assert launcher.wait() == 0
    assert "The run has no secure aggregation" in launcher.err
    assert list(read_card(tmp_path / "model").totals()) == ["north"]
    assert "is exactly" in pleura("node", "status", "--home", tmp_path / "north")
