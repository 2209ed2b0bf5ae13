"""The budget, through the boundary that spends it."""

import random
import shutil
import sqlite3
import subprocess
import sys
import time
from contextlib import closing, contextmanager
from types import SimpleNamespace

import pytest

from pleura_node.federation import admin as officer
from pleura_node.federation import boundary
from pleura_node.federation.boundary import Boundary
from pleura_node.federation.home import NodeHome
from pleura_node.federation.join import keep_policy
from pleura_node.privacy.events import Limits
from pleura_node.privacy.ledger import Book, Ledger, LedgerError
from pleura_node.privacy.witness import FOLDER_VARIABLE
from pleura_node.training.example import Example
from pleura_shared.errors import PleuraError
from pleura_shared.protocol.messages import REPLY, Charge, Code, Offer, Refusal
from support import plan_of, round_of


@pytest.fixture
def home(tmp_path):
    (tmp_path / "home").mkdir()
    Ledger.create(tmp_path / "home" / "ledger.sqlite", "north", ("lungs",), Limits(budget=2.5))
    return tmp_path / "home"


def ask(home, instruction, patients=()):
    """Each call is a freshly started node."""
    return REPLY.validate_json(
        Boundary(NodeHome(home), NodeHome(home).ledger(), patients, None).answer(instruction.model_dump_json().encode())
    )


def spent(home):
    return officer.status(home)["epsilon_spent"]


def restore(backup, home):
    shutil.rmtree(home)
    shutil.copytree(backup, home)


def test_runs_add_up_until_the_budget_refuses(home):
    assert ask(home, Offer(plan=plan_of(1))).kind == "acceptance"
    assert spent(home) == 0
    first = [ask(home, round_of(plan_of(1), number)) for number in (1, 2, 3)]
    assert len({update.noised_patients for update in first}) == 1
    assert spent(home) == pytest.approx(1, abs=0.01)
    assert ask(home, Offer(plan=plan_of(3))).kind == "acceptance"
    ask(home, round_of(plan_of(2)))
    assert ask(home, round_of(plan_of(3))) == Refusal(code=Code.OVER_BUDGET)
    assert spent(home) == pytest.approx(2, abs=0.02)
    assert "3 of 3 rounds sent" in "\n".join(officer.status_in_words(officer.status(home)))


def test_only_the_operators_logged_act_raises_the_budget(home):
    keep_policy(NodeHome(home).ledger(), "north", ("lungs",), budget=100, cap=1.5)
    assert [officer.status(home)[limit] for limit in ("budget", "cap")] == [2.5, 1.5]
    officer.set_limits(home, budget=9, cap=None)
    assert officer.verified_log(home).entries[-1].what == Limits(budget=9, cap=1.5)


def test_a_pause_stops_even_the_round_in_progress(home, monkeypatch):
    monkeypatch.setattr(boundary, "private_step", lambda *_: officer.switch(home, "paused"))
    assert ask(home, round_of(plan_of())) == Refusal(code=Code.PAUSED)
    assert officer.status(home)["runs"][0]["rounds_sent"] == 0


def test_a_reply_is_recorded_only_after_its_slot_has_ended(home):
    sent_by_then = []

    @contextmanager
    def slot(*_):
        yield
        sent_by_then.append(officer.status(home)["runs"][0]["rounds_sent"])

    Boundary(NodeHome(home), NodeHome(home).ledger(), [], SimpleNamespace(slot=slot)).answer(
        round_of(plan_of()).model_dump_json().encode()
    )
    assert (sent_by_then, officer.status(home)["runs"][0]["rounds_sent"]) == ([0], 1)


def test_an_undeclared_structures_masks_are_not_used(home, monkeypatch):
    used = []
    monkeypatch.setattr(boundary, "private_step", lambda objective, *_: used.append(objective.structures))
    ask(home, round_of(plan_of()))
    assert Example.phantom(0).labelled(used[0]).tolist() == [1, 0]


def test_an_update_and_its_entry_are_stored_together_or_not_at_all(home, monkeypatch):
    def full_disk(book, event, add=Book.add):
        if event.event == "sent":
            raise sqlite3.OperationalError("database or disk is full")
        add(book, event)

    monkeypatch.setattr(Book, "add", full_disk)
    with pytest.raises(LedgerError):
        ask(home, round_of(plan_of()))
    with closing(sqlite3.connect(home / "ledger.sqlite")) as database:
        assert database.execute("SELECT count(*) FROM updates").fetchone() == (0,)
    assert officer.status(home)["runs"][0]["rounds_sent"] == 0


def test_a_restored_home_regains_nothing(home, tmp_path):
    ask(home, round_of(plan_of(1), 1))
    backup = shutil.copytree(home, tmp_path / "backup")
    ask(home, round_of(plan_of(1), 2))
    ask(home, round_of(plan_of(2), 1))
    officer.set_limits(home, budget=2.1, cap=None)
    before = spent(home)
    restore(backup, home)
    assert (spent(home), officer.status(home)["budget"]) == (before, 2.1)
    assert ask(home, round_of(plan_of(1), 2)) == Refusal(code=Code.RUN_CLOSED)  # fresh noise would be a second look


def test_a_home_on_another_machine_waits_for_its_operator(home, tmp_path, monkeypatch):
    ask(home, round_of(plan_of(1)))
    monkeypatch.setenv(FOLDER_VARIABLE, str(tmp_path / "another machine"))
    assert not officer.status(home)["witnessed"]
    with pytest.raises(LedgerError, match="node recover"):
        ask(home, Offer(plan=plan_of(2)))
    with pytest.raises(PleuraError, match="cannot be"):
        officer.recover(home, 0.5)
    officer.recover(home, 2.0)
    assert ask(home, Offer(plan=plan_of(2))) == Refusal(code=Code.OVER_BUDGET)


def test_the_coordinators_memory_mends_a_whole_machine_rolled_back(home):
    history = (Charge(run=plan_of(1).run, epsilon=2),)
    assert ask(home, Offer(plan=plan_of(2), history=history)) == Refusal(code=Code.OVER_BUDGET)
    assert spent(home) == 2


def edit(statement):
    def run(path):
        with closing(sqlite3.connect(path)) as database:
            database.executescript(f"DROP TRIGGER no_change; DROP TRIGGER no_removal; {statement}")

    return run


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: path.write_bytes(b""),
        lambda path: path.write_bytes(path.read_bytes()[:9000]),
        lambda path: path.write_bytes(b"x" * 9000),
        lambda path: path.rename(path.with_name("membership.json")),
        edit("UPDATE log SET entry = replace(entry, '2.5', '9.5')"),
        edit("DELETE FROM log WHERE number = 2"),
        edit("DELETE FROM log"),
        edit("UPDATE updates SET body = zeroblob(10)"),
    ],
)
def test_a_damaged_ledger_stops_the_node(home, damage):
    ask(home, round_of(plan_of()))
    damage(home / "ledger.sqlite")
    with pytest.raises(LedgerError):
        officer.verified_log(home)
    with pytest.raises(LedgerError):
        ask(home, round_of(plan_of()))


def test_a_running_node_sees_another_processs_changes_and_damage(home):
    ledger = NodeHome(home).ledger()
    officer.switch(home, "paused")
    with ledger.transaction() as book:
        assert book.account.state == "paused"
    edit("UPDATE log SET entry = replace(entry, '2.5', '9.5')")(home / "ledger.sqlite")
    with pytest.raises(LedgerError), ledger.transaction():
        pass


def test_a_masked_run_never_answers_without_masks_or_with_too_few_peers(home):
    peers = {"north": ask(home, Offer(plan=plan_of())).mask_key, "south": b"s" * 32, "west": b"w" * 32}
    first = ask(home, round_of(plan_of(), peers=peers))
    assert first.kind == "masked"
    assert ask(home, round_of(plan_of(), peers=peers)) == first
    assert [ask(home, round_of(plan_of(), number)) for number in (2, 3)] == [Refusal(code=Code.OUTSIDE_PLAN)] * 2
    pair = {site: peers[site] for site in ("north", "south")}
    for bad in (pair, pair | {"west": peers["north"]}, peers | {"north": b"n" * 32}):
        assert ask(home, round_of(plan_of(), peers=bad)) == Refusal(code=Code.MALFORMED)
    assert [entry.what.event for entry in officer.verified_log(home).entries].count("trained") == 1


def test_cutting_off_the_logs_end_is_noticed(home):
    ask(home, round_of(plan_of()))
    edit("DELETE FROM log WHERE number > 1")(home / "ledger.sqlite")
    assert spent(home) == pytest.approx(1, abs=0.01)


SPENDER = """
import pathlib, secrets, sys
from pleura_node.privacy.events import Charged, Trained
from pleura_node.privacy.ledger import Ledger
from pleura_shared.protocol.messages import Plan, Update

ledger = Ledger(pathlib.Path(sys.argv[1]))
with ledger.sole_spender():
    for _ in range(5000):
        plan = Plan(run=secrets.token_hex(8), epsilon=1, rounds=1, sample_rate=1, noise_multiplier=9, count_noise=9)
        update = Update(run=plan.run, number=1, noised_patients=10, weights=secrets.token_bytes(100_000))
        with ledger.transaction() as book:
            book.add(Charged(plan=plan, epsilon=1, noised_patients=10))
            book.add(Trained(run=plan.run, number=1, sha256=book.keep_update(update)))
        print(plan.run, flush=True)
"""


def spender(home):
    return subprocess.Popen([sys.executable, "-c", SPENDER, home / "ledger.sqlite"], stdout=subprocess.PIPE, text=True)


def test_a_kill_at_any_instant_loses_no_entry(home):
    rng, released = random.Random(0), set()
    for _ in range(15):
        with spender(home) as process:
            released.add(process.stdout.readline().strip())
            time.sleep(rng.uniform(0, 0.05))
            process.kill()
            released.update(process.stdout.read().split())
        runs = officer.verified_log(home).account.runs
        assert released <= set(runs)
        assert all(len(run.updates) == 1 and not run.closed for run in runs.values())


def test_two_processes_cannot_spend_at_once_even_from_a_copy(home, tmp_path):
    copy = shutil.copytree(home, tmp_path / "copy")
    with spender(home) as process:
        try:
            assert process.stdout.readline()
            for folder in (home, copy):
                with pytest.raises(PleuraError, match="already running"), NodeHome(folder).ledger().sole_spender():
                    pass
        finally:
            process.kill()
