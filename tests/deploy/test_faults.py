"""Kills, cut links, full disks, dropouts and latecomers, with real processes."""

import os
import random
import resource
import shutil
import subprocess
import time

import httpx
import pytest
import torch
from selenium.webdriver.common.by import By

from faults import COORDINATOR_STAGES, DROPOUT_STAGE, NODE_STAGES, Federation
from pleura_coordinator.admin.status import status
from pleura_coordinator.state.runs import all_runs
from pleura_coordinator.training.aggregation import Aggregator
from pleura_coordinator.training.verdict import judge
from pleura_node.federation import admin
from pleura_node.federation.home import NodeHome
from pleura_shared.model import weights
from pleura_shared.model.card import read_card
from pleura_shared.model.file import Model
from support import is_open, pleura, wait_for

SITES = ["east", "north", "south"]


def sent(federation, site):
    return [one.what for one in admin.verified_log(federation.homes / site).entries if one.what.event == "sent"]


def assert_nothing_lost(federation, folder):
    """The model is what the sites' own ledgers give without pads or faults, and each site paid once and has it."""
    state, steps = folder.read(), {}
    for site in SITES:
        home = NodeHome(federation.homes / site)
        with home.ledger().transaction() as tx:
            run = tx.account.runs[state.plan.run]
            steps[site] = [tx.kept_update(run.updates[n]) for n in sorted(run.updates)]
            events = [one.what for one in tx.entries]
        assert sum(one.event == "trained" and one.run == state.plan.run for one in events) == state.plan.rounds
        assert not [one for one in events if one.event == "recovered" or getattr(one, "kind", "") == "update"]
        assert sum(one.event == "scored" and one.scores.run == state.plan.run for one in events) <= 1
        assert run.epsilon == pytest.approx(state.epsilon)
        assert home.model_file(state.plan.run).read_bytes() == folder.result.read_bytes()

    replay, counts = Aggregator(Model.load(folder.start_model), state), {s: state.noised_patients[s] for s in SITES}
    for updates in zip(*steps.values(), strict=True):
        terms = zip(SITES, updates, strict=True)
        replay.merge(sum(replay.contribution(s, weights.decode(u.weights), counts[s]) for s, u in terms), counts)
    expected, found = (
        replay.model(state, judge(state, replay.start.card.structures)).network.state_dict(),
        Model.load(folder.result).network.state_dict(),
    )
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-5)


def test_fifty_seeded_faults_lose_nothing(tmp_path, start):
    """They include a kill at every stage. Runs follow one another until the faults are over."""
    rng, federation, launchers = random.Random(7), Federation(tmp_path, start, SITES), []

    def carry_on():
        federation.revive()
        if not launchers or not launchers[-1].running:
            assert not launchers or launchers[-1].wait() == 0 or "No coordinator is serving" in launchers[-1].err
            (tmp_path / "model").unlink(missing_ok=True)
            launchers.append(federation.run(tmp_path / "model", "--rounds=6", "--min-sites=3", "--no-translator"))

    def for_a_while():
        end = time.monotonic() + rng.uniform(0.2, 1.5)
        wait_for(lambda: carry_on() or time.monotonic() > end)

    def kill_at(stage):
        # The first site is asked for the seeds.
        armed = federation.arm("hub" if stage in COORDINATOR_STAGES else SITES[0], stage)
        wait_for(lambda: carry_on() or not armed.exists())

    def kill(name):
        for_a_while()
        federation.processes[name].kill()

    def cut(site):
        federation.relays[site].cut()
        for_a_while()
        federation.relays[site].is_cut = False

    def slow(site):
        federation.relays[site].delay = 0.05
        for_a_while()
        federation.relays[site].delay = 0

    def fill_disk(name):
        federation.limit_files(name, 200_000)
        for_a_while()
        federation.limit_files(name, resource.RLIM_INFINITY)

    faults = [(kill_at, stage) for stage in NODE_STAGES + COORDINATOR_STAGES]
    while len(faults) < 50:
        fault = rng.choice([kill, kill, cut, slow, fill_disk])
        faults.append((fault, rng.choice(SITES if fault in (cut, slow) else [*SITES, "hub"])))
    rng.shuffle(faults)
    for fault, target in faults:
        carry_on()
        fault(target)
    wait_for(lambda: federation.revive() or federation.state.is_over)

    runs = all_runs(federation.hub)
    wait_for(lambda: federation.revive() or all(len(folder.delivered()) == 3 for folder in runs))
    for folder in runs:
        assert folder.read().phase == "finished"
        assert_nothing_lost(federation, folder)
    assert admin.status(tmp_path / "north")["epsilon_spent"] == pytest.approx(len(runs) * federation.state.epsilon)


def test_a_round_goes_on_without_sites_that_die_and_nobody_uploads_twice(tmp_path, start):
    """One dies before it uploads, and another when it is asked for the keys that make up for that."""
    federation = Federation(tmp_path, start, [*SITES, "west", "york"])
    federation.arm("west", ("after", "pleura_node.federation.boundary:private_step"))
    federation.arm("york", DROPOUT_STAGE)
    assert federation.run(tmp_path / "model", "--rounds=1", "--min-sites=3", "--no-translator").wait() == 0
    assert federation.state.rounds_by_site == dict.fromkeys(SITES, 1)
    for site in SITES:
        kinds = [one.kind for one in sent(federation, site)]
        assert (kinds.count("masked"), kinds.count("keys")) == (1, 2)
    assert_nothing_lost(federation, all_runs(federation.hub)[0])


def test_a_dropout_a_wait_a_latecomer_and_the_status_page(tmp_path, start, browser):
    federation, out = Federation(tmp_path, start, [*SITES, "west"]), tmp_path / "model"
    launcher = federation.run(out, "--rounds=8")
    wait_for(lambda: federation.state.rounds_done >= 1)
    federation.arm("east", ("after", "pleura_node.federation.boundary:private_step"))
    wait_for(lambda: federation.state.rounds_done > federation.state.rounds_by_site["east"])

    pleura("node", "pause", "--home", tmp_path / "west")
    wait_for(lambda: "its operator has paused it" in federation.state.note)
    stalled, page = federation.state.rounds_done, status(federation.hub)["page"]
    browser.get(page)
    assert "waiting for a quorum of 3" in browser.find_element(By.ID, "note").text
    assert "It is stalled" in browser.find_element(By.ID, "run").text
    assert f"{stalled} of 8 rounds at ε = 0.99" in browser.find_element(By.ID, "run").text
    assert f"north online {stalled} 0.99" in browser.find_element(By.ID, "sites").text
    assert "east offline" in browser.find_element(By.ID, "sites").text
    browser.execute_script("getSelection().selectAllChildren(document.querySelector('code'))")
    assert httpx.post(page).status_code == 405
    assert httpx.get(page, headers={"host": "rebound.example"}).status_code == 400
    assert not is_open(httpx.URL(page).port, "127.0.0.2")
    assert federation.state.rounds_done == stalled

    federation.join("a latecomer")
    assert launcher.wait() == 0
    card, figures = read_card(out), status(federation.hub)
    assert set(card.totals()) == set(card.sites) == {*SITES, "west", "a latecomer"}
    assert figures["run"]["rounds_by_site"]["a latecomer"] == 8 - stalled
    assert not [one for site in card.sites for one in sent(federation, site) if one.kind == "update"]
    assert figures["fingerprint"] in pleura("inspect", out)

    assert browser.execute_script("return refresh().then(() => String(getSelection()))") == figures["fingerprint"]
    browser.execute_script("getSelection().removeAllRanges(); return refresh()")
    assert figures["run"]["model"] in browser.find_element(By.ID, "model").text
    gain = next(one for one in card.gains if one.site == "north")
    assert figures["run"]["gains"] == [one.model_dump() for one in card.gains]
    assert f"north {gain.structure} " in browser.find_element(By.ID, "gains").text
    assert browser.execute_script(
        "document.body.style.width = '320px'; return document.body.scrollWidth <= document.body.clientWidth"
    )
    assert browser.get_log("browser") == []
    browser.get("about:blank")

    federation.restart("east")
    kept = wait_for(lambda: admin.status(tmp_path / "east")["runs"][0]["model"])
    assert "unchanged since" in pleura("inspect", kept, "--signer", admin.status(tmp_path / "east")["fingerprint"])

    federation.join("zurich")
    second = federation.run(tmp_path / "second", "--model", out, "--rounds=50", "--no-secure-aggregation")
    wait_for(lambda: federation.state.rounds_done >= 1)
    pleura("coordinator", "cancel", "--home", federation.hub)
    assert second.wait() == 1
    totals = read_card(all_runs(federation.hub)[1].result).totals()
    assert [round(totals[site][0]) for site in ("north", "west", "zurich")] == [2, 1, 1]


@pytest.fixture
def small_disk(tmp_path):
    (disk := tmp_path / "disk").mkdir()
    if os.geteuid() or subprocess.run(["mount", "-t", "tmpfs", "-o", "size=100m", "none", disk]).returncode:
        pytest.skip("it takes root to mount a small disk")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


def test_a_really_full_disk_stops_nodes_cleanly_and_the_run_goes_on_afterwards(tmp_path, start, small_disk):
    federation = Federation(tmp_path, start, SITES, homes=small_disk)
    launcher = federation.run(tmp_path / "model", "--rounds=5", "--no-translator")
    wait_for(lambda: federation.state.rounds_done >= 1)
    with (small_disk / "filler").open("wb") as filler:
        while (free := shutil.disk_usage(small_disk).free) or all(one.running for one in federation.processes.values()):
            subprocess.run(["head", "-c", str(free + 1), "/dev/zero"], stdout=filler, stderr=subprocess.DEVNULL)
            if "No space left" in federation.processes["hub"].err:
                break
    assert all("disk is full" in one.err for one in federation.processes.values() if not one.running)
    assert federation.processes["hub"].running
    (small_disk / "filler").unlink()
    wait_for(lambda: federation.revive() or not launcher.running)
    assert launcher.wait() == 0
    wait_for(lambda: federation.revive() or len(all_runs(federation.hub)[0].delivered()) == 3)
    assert_nothing_lost(federation, all_runs(federation.hub)[0])
