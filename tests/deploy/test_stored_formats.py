"""What any release has stored must open whole. What a later one has stored must be refused."""

import json
import sqlite3
import tarfile
from contextlib import closing

import pytest
import safetensors.torch

import pleura as api
from pleura_coordinator.state.home import CoordinatorHome
from pleura_coordinator.state.roster import Roster
from pleura_coordinator.state.runs import RunFolder, RunState, all_runs
from pleura_node.federation import admin
from pleura_node.federation.home import NodeHome
from pleura_node.privacy.witness import FOLDER_VARIABLE
from pleura_shared.errors import PleuraError
from pleura_shared.model.card import METADATA_KEY, read_card
from pleura_shared.model.file import Model
from pleura_shared.model.signature import read_signer
from support import ROOT, overlap, phantom, plan_of, pleura, wait_for


@pytest.fixture(params=sorted((ROOT / "tests" / "samples").glob("*.tar.xz")), ids=lambda path: path.name)
def stored(request, tmp_path, monkeypatch):
    with tarfile.open(request.param) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.setenv(FOLDER_VARIABLE, str(tmp_path / "witness"))
    return tmp_path


def test_models_segment_and_keep_their_record(stored):
    for kind in ("federated", "adapted"):
        path = stored / f"{kind}.safetensors"
        assert overlap(api.Segmenter(path).segment(phantom()[0]).masks["lungs"], phantom()[1]["lungs"]) > 0.93
        assert (read_card(path).kind, read_card(path).totals()["north"][0]) == (kind, pytest.approx(1, abs=0.01))
    assert Model.load(stored / "adapted.safetensors").originals
    assert read_signer(stored / "federated.safetensors") == admin.status(stored / "node")["fingerprint"]
    assert RunFolder(stored).read_padded_sum(1).total == bytes(range(16))


@pytest.mark.parametrize(("rounds", "asked"), [(24, None), (30, 30)])
def test_a_run_of_the_first_version_asked_for_its_rounds_unless_they_are_the_default(tmp_path, rounds, asked):
    plan = plan_of().model_copy(update={"rounds": rounds})
    RunFolder(tmp_path).write(RunState(format_version=1, plan=plan, epsilon=1, min_sites=1))
    assert RunFolder(tmp_path).read().asked_rounds == asked


def test_the_site_and_its_coordinator_finish_the_run_that_they_had_begun_and_train_on(stored, start, phantom_site):
    hub, node = CoordinatorHome(stored / "coordinator"), NodeHome(stored / "node")
    before = admin.status(node.root)
    assert (before["witnessed"], [run["rounds_sent"] for run in before["runs"]]) == (True, [1, 1])
    assert not before["running"]
    assert before["epsilon_spent"] == pytest.approx(2, abs=0.02)

    start("coordinator", "serve", "--port=0", "--home", hub.root)
    wait_for(lambda: hub.is_serving)
    address = node.membership().coordinator.model_copy(update={"port": hub.address().port})  # the old one may be taken
    node.membership().model_copy(update={"coordinator": address}).store(node.membership_file)
    start("node", "join", "--site=north", "--data", phantom_site, "--home", node.root)
    wait_for(lambda: all_runs(hub.root)[1].read().phase == "finished")
    after = admin.status(node.root)
    assert (after["epsilon_spent"], after["runs"][1]["rounds_sent"]) == (before["epsilon_spent"], 2)
    assert all(1.2 < run["epsilon_at_small_delta"] < 1.5 for run in after["runs"])
    assert json.loads((all_runs(hub.root)[1].path / "state.json").read_text())["format_version"] == 2
    with closing(sqlite3.connect(node.ledger_file)) as database:
        assert database.execute("PRAGMA user_version").fetchone() == (2,)
    assert "2 of 2 rounds" in read_card(all_runs(hub.root)[1].result).origin[-1]

    options = "--model", all_runs(hub.root)[1].result, "--rounds=1", "--min-sites=1", "--anyway"
    pleura("coordinator", "run", "--out", stored / "next", "--home", hub.root, *options)
    card = read_card(stored / "next")
    assert card.totals()["north"][0] == pytest.approx(2, abs=0.02)
    assert (card.gains[-1].run, card.gains[-1].site) == (all_runs(hub.root)[2].read().plan.run, "north")
    assert admin.status(node.root)["epsilon_spent"] == pytest.approx(3, abs=0.03)


def test_each_file_from_a_newer_release_is_refused(stored):
    hub, node = stored / "coordinator", stored / "node"
    readers = {
        hub / "settings.json": CoordinatorHome(hub).address,
        hub / "roster.json": Roster(hub).read,
        hub / "runs/000002/state.json": all_runs(hub)[1].read,
        node / "membership.json": NodeHome(node).membership,
        next(stored.glob("witness/*.json")): lambda: admin.verified_log(node),
    }
    newer = {"format_version": 99, "something": "new"}
    for path in readers:
        path.write_text(json.dumps(json.loads(path.read_text()) | newer))
    model = stored / "federated.safetensors"
    safetensors.torch.save_file(safetensors.torch.load(model.read_bytes()), model, {METADATA_KEY: json.dumps(newer)})

    def newer_ledger():
        with closing(sqlite3.connect(node / "ledger.sqlite")) as database:
            database.execute("PRAGMA user_version = 99")
        NodeHome(node).ledger()

    for read in (*readers.values(), lambda: Model.load(model), newer_ledger):
        with pytest.raises(PleuraError, match=r"version 99.*Upgrade pleura"):
            read()
