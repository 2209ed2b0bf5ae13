"""One run, from the offer of its plan to its signed model. It can be stopped at any instant, and resumed."""

import logging
import time
from contextlib import closing

import torch

from pleura_coordinator.state.runs import Phase
from pleura_coordinator.training.active_run import Ended, LiveRun
from pleura_coordinator.training.aggregation import Aggregator, BadSum
from pleura_coordinator.training.model_delivery import Courier
from pleura_coordinator.training.rounds import Rounds
from pleura_coordinator.training.site_selection import Recruiter
from pleura_shared.files import write_atomically
from pleura_shared.identity import PrivateKey
from pleura_shared.model.file import Model

_DELIVERY_SECONDS = 30  # that the launcher is kept waiting; delivery goes on after that
log = logging.getLogger(__name__)


def conduct(run: LiveRun, signer: PrivateKey, courier: Courier) -> None:
    torch.set_num_threads(1)  # averaging is light, and nodes may share this machine
    ending: tuple[Phase, str] = ("finished", "")
    try:
        with closing(Recruiter(run)) as recruiter:
            if run.state.phase == "waiting":
                recruiter.gather()
            _train(run, recruiter)
    except Ended as end:
        ending = end.args
    except BadSum as error:
        ending = "failed", f"In round {run.state.rounds_done + 1}, {error}."
    if run.state.rounds_done and not run.folder.result.exists():  # the budget is spent, so a cut-short run has one too
        write_atomically(run.folder.result, _restored(run).model(run.state).to_bytes(signer), private=True)
    deadline = time.monotonic() + _DELIVERY_SECONDS
    while courier.advance() and time.monotonic() < deadline:
        run.sites.grid.wait(0.1)
    run.change(phase=ending[0], note=ending[1])


def _train(run: LiveRun, recruiter: Recruiter) -> None:
    aggregator, planned = _restored(run), run.state.plan.rounds
    rounds = Rounds(run, recruiter, aggregator)
    for number in range(run.state.rounds_done + 1, planned + 1):
        began = time.monotonic()
        total, sites = rounds.sum_of(number)
        aggregator.merge(total, {site: run.state.noised_patients[site] for site in sites})
        aggregator.save(run.folder.checkpoint(number))
        run.change(
            rounds_done=number,
            round_seconds=(*run.state.round_seconds, round(time.monotonic() - began, 3)),
            rounds_by_site=run.state.rounds_by_site
            | {site: run.state.rounds_by_site.get(site, 0) + 1 for site in sites},
            note="",
        )
        run.folder.keep_only_checkpoint(number)
        log.info("Round %d of %d is done, with %d sites.", number, planned, len(sites))


def _restored(run: LiveRun) -> Aggregator:
    torch.manual_seed(0)  # a new structure's head must start the same after a restart
    aggregator = Aggregator(Model.load(run.folder.start_model), run.state)
    if run.state.rounds_done:
        aggregator.restore(run.folder.checkpoint(run.state.rounds_done))
    return aggregator
