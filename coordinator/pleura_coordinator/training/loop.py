"""One run, from the offer of its plan to its signed model. It can be stopped at any instant, and resumed."""

import logging
import time
from contextlib import closing

import torch

from pleura_coordinator.training.active_run import ActiveRun, RunEnded
from pleura_coordinator.training.aggregation import Aggregator, BadSum
from pleura_coordinator.training.census import settle_plan
from pleura_coordinator.training.plain_sum import PlainSum
from pleura_coordinator.training.rounds import Rounds
from pleura_coordinator.training.scoring import score
from pleura_coordinator.training.secure_sum import SecureSum
from pleura_coordinator.training.site_selection import SiteSelection
from pleura_coordinator.training.verdict import judge
from pleura_shared.errors import PleuraError
from pleura_shared.files import write_atomically
from pleura_shared.identity import PrivateKey
from pleura_shared.model.file import Model

_DELIVERY_SECONDS = 30  # that the launcher is kept waiting; delivery goes on after that
log = logging.getLogger(__name__)


def complete_run(run: ActiveRun, signer: PrivateKey) -> None:
    torch.set_num_threads(1)  # averaging is light, and nodes may share this machine
    ending = RunEnded("finished", "")
    try:
        with closing(SiteSelection(run)) as selection:
            if run.state.phase == "waiting":
                selection.gather()
            if not run.state.planned:
                settle_plan(run)
            _train(run, selection)
    except RunEnded as early:
        ending = early
    except BadSum as error:
        ending = RunEnded("failed", f"In round {run.state.rounds_done + 1}, {error}.")

    notes: tuple[str, ...] = ()
    try:
        notes = _write_model(run, signer)
    except RunEnded as damage:
        ending = damage
    deadline = time.monotonic() + _DELIVERY_SECONDS
    while run.delivery.advance() and time.monotonic() < deadline:
        run.sites.grid.wait(0.1)
    with run.editing() as state:
        state.phase, state.note, state.stalled = ending.phase, "\n".join([ending.note, *notes]).strip(), False


def _train(run: ActiveRun, selection: SiteSelection) -> None:
    aggregator, planned = _restored(run), run.state.plan.rounds
    rounds = Rounds(run, selection, aggregator)
    summation = SecureSum(run, rounds) if run.state.secure else PlainSum(run, rounds, aggregator)
    for number in range(run.state.rounds_done + 1, planned + 1):
        began = time.monotonic()
        total, sites = summation.collect(number)
        aggregator.merge(total, {site: run.state.noised_patients[site] for site in sites})
        aggregator.save(run.folder.checkpoint(number))
        with run.editing() as state:
            state.finish_round(sites, time.monotonic() - began)
        run.folder.keep_only_checkpoint(number)
        log.info("Round %d of %d is done, with %d sites.", number, planned, len(sites))
    if not run.folder.result.exists():
        score(run, aggregator)


def _write_model(run: ActiveRun, signer: PrivateKey) -> tuple[str, ...]:
    """A run that was cut short has one too, for its budget is spent. Returns what the operator should know of it."""
    if not run.state.rounds_done:
        return ()
    aggregator = _restored(run)
    verdict = judge(run.state, aggregator.start.card.structures)
    with run.editing() as state:
        state.gains = verdict.gains
    if not run.folder.result.exists():
        write_atomically(run.folder.result, aggregator.model(run.state, verdict).to_bytes(signer), private=True)
    return verdict.notes


def _restored(run: ActiveRun) -> Aggregator:
    try:
        aggregator = Aggregator(Model.load(run.folder.start_model), run.state)
        if run.state.rounds_done:
            aggregator.restore(run.folder.checkpoint(run.state.rounds_done))
    except PleuraError as error:
        log.error("The run cannot go on. %s", error)
        raise RunEnded("failed", str(error)) from error
    return aggregator
