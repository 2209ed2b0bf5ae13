"""`pleura coordinator run`: hand `serve` a plan, and watch until its model is written."""

import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

from pleura_coordinator.state.home import CoordinatorHome
from pleura_coordinator.state.runs import RunFolder, RunState, latest_run, new_run_folder
from pleura_shared.errors import PleuraError
from pleura_shared.files import prepare_output, write_atomically
from pleura_shared.locks import exclusively
from pleura_shared.model.card import Card, read_card
from pleura_shared.model.file import Model
from pleura_shared.progress import say, track
from pleura_shared.protocol.accounting import calibrate, check_settings, epsilon_of
from pleura_shared.protocol.messages import ROUNDS, SMALL_DELTA

SAMPLE_RATE = 0.2
_BUSY = "Another `coordinator run` is in progress. Wait for it, or use `pleura coordinator cancel`."


class _Request(NamedTuple):
    """All that the operator chooses. A command with the same request means the same run."""

    rounds: int
    epsilon: float
    min_sites: int
    translator: bool
    secure_aggregation: bool
    start: Card

    @classmethod
    def of(cls, folder: RunFolder) -> "_Request":
        state, start = folder.read(), read_card(folder.start_model)
        plan = state.plan
        return cls(plan.rounds, plan.epsilon, state.min_sites, state.translator, state.secure_aggregation, start)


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
    simulated: bool = False,
    check: Callable[[], None] = lambda: None,
) -> None:
    """Start a run, or go back to the same one if its command was stopped. `check` is called while waiting."""
    check_settings(rounds, epsilon)
    model, coordinator = load_start(start), CoordinatorHome(home)
    request = _Request(rounds, epsilon, min_sites, translator, secure_aggregation, model.card)
    prepare_output(out)
    coordinator.require_serving()
    with exclusively(home / "launch.lock", _BUSY), ExitStack() as held:
        folder = _run_to_go_back_to(coordinator, request)
        if folder is None:
            folder = new_run_folder(home)
            held.enter_context(exclusively(folder.launcher_lock, _BUSY))
            model.save(folder.start_model, private=True)
            folder.uncollected_marker.touch(0o600)
            folder.write(_first_state(request, simulated))
        for _ in track(_rounds(coordinator, folder, check), "Rounds", rounds):
            pass
        _collect(folder, out)


def _first_state(request: _Request, simulated: bool) -> RunState:
    plan = calibrate(secrets.token_hex(8), request.epsilon, request.rounds, SAMPLE_RATE)
    return RunState(
        plan=plan,
        epsilon=epsilon_of(plan),
        epsilon_at_small_delta=epsilon_of(plan, SMALL_DELTA),
        min_sites=request.min_sites,
        translator=request.translator,
        secure_aggregation=request.secure_aggregation,
        simulated=simulated,
        launched=datetime.now(UTC),
    )


def _run_to_go_back_to(coordinator: CoordinatorHome, request: _Request) -> RunFolder | None:
    """The latest run, if it is still training, or finished after its command was stopped."""
    folder = latest_run(coordinator.root)
    if folder is None:
        return None
    while not (state := folder.read()).is_over:
        if state.phase == "training" and not folder.cancel_marker.exists():
            if differences := _differences(_Request.of(folder), request):
                raise PleuraError(
                    f"A run with other options is still training: {', '.join(differences)}. Repeat its options to "
                    "go back to it, or use `pleura coordinator cancel`."
                )
            say("Going back to the run that is still training.")
            return folder
        coordinator.require_serving()  # it was abandoned or cancelled, and is about to end
        time.sleep(0.1)

    if state.phase == "finished" and folder.uncollected_marker.exists():
        if _Request.of(folder) == request:
            say("This run finished after its command was stopped, so nothing more is spent.")
            return folder
        say(f"The last run finished after its command was stopped. Its model is at {folder.result}.")
    return None


def _differences(running: _Request, asked: _Request) -> list[str]:
    return [
        "another starting model" if isinstance(value, Card) else f"{name.replace('_', ' ')} = {value}"
        for name, value in running._asdict().items()
        if value != getattr(asked, name)
    ]


def _rounds(coordinator: CoordinatorHome, folder: RunFolder, check: Callable[[], None]) -> Iterator[int]:
    """Yields as each round is done, and stops when the run is over."""
    seen, told = 0, ""
    while True:
        state = folder.read()
        yield from range(seen, state.rounds_done)
        seen = state.rounds_done
        if state.is_over:
            return
        note = state.note if coordinator.is_serving else "Waiting for `pleura coordinator serve` to come back."
        if note and note != told:
            say(note)
            told = note
        check()
        time.sleep(0.2)


def _collect(folder: RunFolder, out: Path) -> None:
    state = folder.read()
    if state.phase != "finished":
        outcome = "failed" if state.phase == "failed" else "was cancelled"
        lines = [f"The run {outcome}. {state.note}"]
        if folder.result.exists():
            lines.append(f"The model after round {state.rounds_done} is at {folder.result}.")
        raise PleuraError("\n".join(lines))
    write_atomically(out, folder.result.read_bytes())
    folder.uncollected_marker.unlink(missing_ok=True)
