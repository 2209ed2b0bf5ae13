"""`pleura coordinator run`: hand `serve` a plan, and watch until its model is written."""

import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from datetime import UTC, datetime
from pathlib import Path

from pleura_coordinator.state.home import CoordinatorHome
from pleura_coordinator.state.runs import RunFolder, RunState, all_runs, latest_run
from pleura_shared.errors import PleuraError
from pleura_shared.files import prepare_output, private_folder, write_atomically
from pleura_shared.locks import exclusively
from pleura_shared.model.file import Model
from pleura_shared.progress import say, track
from pleura_shared.protocol.accounting import calibrate, check_settings, epsilon_of
from pleura_shared.protocol.messages import ROUNDS

SAMPLE_RATE = 0.2
_BUSY = "Another `coordinator run` is in progress. Wait for it, or use `pleura coordinator cancel`."


def load_start(path: Path | None) -> Model:
    model = Model.load(path)
    if model.card.kind == "adapted":
        raise PleuraError(f"{path} is an adapted model. It holds patient data with no guarantee, so it is never sent.")
    return model


def launch(
    home: Path,
    out: Path,
    *,
    rounds: int = ROUNDS,
    epsilon: float = 1.0,
    min_sites: int = 2,
    start: Path | None = None,
    translator: bool = True,
    secure_aggregation: bool = True,
    check: Callable[[], None] = lambda: None,
) -> None:
    """Start a run, or go back to the same one if it is still training. `check` is called while waiting."""
    check_settings(rounds, epsilon)
    model, coordinator = load_start(start), CoordinatorHome(home)
    prepare_output(out)
    coordinator.require_serving()
    with exclusively(home / "launch.lock", _BUSY), ExitStack() as held:
        folder = _unfinished(coordinator)
        if folder:
            plan = folder.read().plan
            if (plan.rounds, plan.epsilon) != (rounds, epsilon) or Model.load(folder.start_model).card != model.card:
                raise PleuraError(
                    f"A run of {plan.rounds} rounds at ε = {plan.epsilon:g} is still training. Repeat its options to "
                    "go back to it, or use `pleura coordinator cancel`."
                )
            say("Going back to the run that is still training.")
        else:
            folder = RunFolder(private_folder(home / "runs" / f"{len(all_runs(home)) + 1:06}"))
            held.enter_context(exclusively(folder.launcher_lock, _BUSY))
            plan = calibrate(secrets.token_hex(8), epsilon, rounds, SAMPLE_RATE)
            model.save(folder.start_model, private=True)
            state = RunState(
                plan=plan,
                epsilon=epsilon_of(plan),
                min_sites=min_sites,
                translator=translator,
                secure_aggregation=secure_aggregation,
                launched=datetime.now(UTC),
            )
            folder.write(state)
        for _ in track(_rounds(coordinator, folder, check), "Rounds", rounds):
            pass
    state = folder.read()
    if state.phase != "finished":
        kept = f"\nThe model after round {state.rounds_done} is at {folder.result}." if state.rounds_done else ""
        raise PleuraError(f"The run {'failed' if state.phase == 'failed' else 'was cancelled'}. {state.note}{kept}")
    write_atomically(out, folder.result.read_bytes())


def _unfinished(coordinator: CoordinatorHome) -> RunFolder | None:
    """The run that is training. One that was abandoned or cancelled is about to end, so this waits for that."""
    folder = latest_run(coordinator.root)
    while folder and not (state := folder.read()).is_over:
        if state.phase == "training" and not folder.cancel_marker.exists():
            return folder
        coordinator.require_serving()
        time.sleep(0.1)
    return None


def _rounds(coordinator: CoordinatorHome, folder: RunFolder, check: Callable[[], None]) -> Iterator[int]:
    """Yields as each round is done, and stops when the run is over."""
    seen, told = 0, ""
    while True:
        state = folder.read()
        yield from range(seen, seen := state.rounds_done)
        if state.is_over:
            return
        note = state.note if coordinator.is_serving else "Waiting for `pleura coordinator serve` to come back."
        if note and note != told:
            say(told := note)
        check()
        time.sleep(0.2)
