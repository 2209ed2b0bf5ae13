"""One short real federation, called from a program that watches its own state."""

import json
import os
import signal
import subprocess
import sys
from types import SimpleNamespace

import pytest

import pleura as api
from conventions import draw_lungs_tightly, lung_jaccard
from faults import forget_the_temporary_folder
from pleura.phantom_sites import PhantomSite
from pleura_shared.model.card import STARTING_WEIGHTS
from pleura_shared.phantom import Scanner
from support import pleura, wait_for

CALLER = """
import json, logging, os, pathlib, random, signal, sys
import numpy, torch

def state():
    return {
        "environment": dict(os.environ),
        "logging": repr((logging.root.handlers, logging.root.level, logging.root.manager.disable)),
        "signals": repr([signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)]),
        "random": hash((random.getstate(), numpy.random.get_state()[1].tobytes(), numpy.random.get_state()[2])),
        "torch": [hash(torch.get_rng_state().numpy().tobytes()), torch.get_num_threads()],
    }

before = state()
from pleura.simulation import simulate
out, *folders = map(pathlib.Path, sys.argv[1:])
simulate(folders, out, epsilon=50, rounds=12, translator=False)
print(json.dumps([before, state()]))
"""


def tight_site(folder, seeds):
    return draw_lungs_tightly(PhantomSite(Scanner(), ("lungs",), side=192).write(folder, seeds))


@pytest.fixture(scope="module")
def simulated(tmp_path_factory):
    root = tmp_path_factory.mktemp("simulated")
    folders = tight_site(root / "north", range(30)), tight_site(root / "south", range(30, 60))
    printed = subprocess.check_output([sys.executable, "-c", CALLER, root / "model", *folders])
    return SimpleNamespace(model=root / "model", states=json.loads(printed))


def test_a_short_federation_clearly_beats_its_start(simulated, tmp_path):
    unseen = tight_site(tmp_path / "unseen", range(100, 108))
    before, after = lung_jaccard(api.evaluate(unseen)), lung_jaccard(api.evaluate(unseen, simulated.model))
    assert after > before + 4


def test_the_gains_that_the_sites_show_are_near_the_gain_at_an_unseen_one(simulated, tmp_path):
    unseen = tight_site(tmp_path / "unseen", range(100, 108))
    lungs = api.evaluate(unseen, simulated.model, baseline=STARTING_WEIGHTS)["structures"]["lungs"]
    assert lungs["difference"]["mean"] == pytest.approx(lungs["jaccard"]["mean"] - lung_jaccard(api.evaluate(unseen)))
    assert lungs["difference"]["interval"][0] > 0
    assert "phantom-0107" in pleura("evaluate", unseen, "--model", simulated.model, "--baseline=bundled")

    gains = json.loads(pleura("inspect", simulated.model, "--json"))["gains"]
    assert [(one["site"], one["structure"]) for one in gains] == [("north", "lungs"), ("south", "lungs")]
    assert all(abs(one["gain"] - lungs["difference"]["mean"]) < 2 + 2 * one["margin"] for one in gains)


def test_the_callers_process_is_left_as_it_was(simulated):
    before, after = simulated.states
    assert after == before


def test_the_model_says_that_no_lasting_ledger_was_charged(simulated):
    printed = pleura("inspect", simulated.model)
    assert "no lasting ledger was charged" in printed
    assert "At δ = 1e-07, its ε is" in printed


def test_a_killed_simulation_leaves_no_decoded_films(tmp_path, phantom_site, start, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    command = start("simulate", phantom_site, "--out", tmp_path / "model", prepare=forget_the_temporary_folder)
    wait_for(lambda: list(tmp_path.glob("pleura-*/0/ledger.sqlite")))
    os.kill(command.process.pid, signal.SIGKILL)
    wait_for(lambda: not list(tmp_path.glob("pleura-*/0/cache/*")), 20)
