"""`pleura coordinator run`: hand `serve` a plan, and watch until its model is written."""

import filecmp
import secrets
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

from pleura_coordinator.admin.planning import MIN_ROUNDS, SAMPLE_RATE, check_sizes
from pleura_coordinator.state.home import CoordinatorHome
from pleura_coordinator.state.runs import RunFolder, RunState, all_runs, latest_run, new_run_folder
from pleura_shared.errors import PleuraError
from pleura_shared.files import prepare_output, write_atomically
from pleura_shared.locks import exclusively
from pleura_shared.model.card import Card, read_card
from pleura_shared.model.file import Model
from pleura_shared.progress import say, track
from pleura_shared.protocol.accounting import calibrate, census_epsilon, epsilon_of
from pleura_shared.protocol.messages import MIN_PEERS, SMALL_DELTA
from pleura_shared.protocol.sizing import check_settings

_BUSY = "Another `coordinator run` is in progress. Wait for it, or use `pleura coordinator cancel`."


class _Request(NamedTuple):
    """All that the operator chooses. A command with the same request means the same run."""

    rounds: int | None
    epsilon: float
    min_sites: int
    translator: bool
    secure_aggregation: bool
    start: Card

    @classmethod
    def of(cls, folder: RunFolder, asked: "_Request") -> "_Request":
        """That of a run. Naming the very rounds that it chose for itself is no other request."""
        state, start = folder.read(), read_card(folder.start_model)
        rounds = asked.rounds if asked.rounds == state.plan.rounds else state.asked_rounds
        return cls(rounds, state.plan.epsilon, state.min_sites, state.translator, state.secure_aggregation, start)


def load_start(path: Path | None) -> Model:
    model = Model.load(path)
    if model.card.kind == "adapted":
        raise PleuraError(f"{path} is an adapted model. It holds patient data with no guarantee, so it is never sent.")
    return model


def launch(
    home: Path,
    out: Path,
    *,
    rounds: int | None = None,
    epsilon: float = 1.0,
    min_sites: int = 2,
    start: Path | None = None,
    translator: bool = True,
    secure_aggregation: bool = True,
    patients: Sequence[int] = (),
    anyway: bool = False,
    simulated: bool = False,
    check: Callable[[], None] = lambda: None,
) -> None:
    """Start a run, or go back to the same one if its command was stopped. `check` is called while waiting.

    `patients` are the sites' rough sizes. Without them, a site that has never given a noised count is asked for one.
    """
    check_settings(rounds, epsilon)
    if patients:
        check_sizes(patients)
    model, coordinator = load_start(start), CoordinatorHome(home)
    request = _Request(rounds, epsilon, min_sites, translator, secure_aggregation, model.card)
    prepare_output(out)
    coordinator.require_serving()
    with exclusively(home / "launch.lock", _BUSY), ExitStack() as held:
        folder = _run_to_go_back_to(coordinator, request)
        if folder is None:
            _check_not_done_already(home, request, out)
            counted = _counted_run(home, epsilon)
            folder = counted or new_run_folder(home)
            held.enter_context(exclusively(folder.launcher_lock, _BUSY))
            model.save(folder.start_model, private=True)
            folder.uncollected_marker.touch(0o600)
            folder.cancel_marker.unlink(missing_ok=True)
            folder.write(_first_state(request, counted.read() if counted else None, tuple(patients), anyway, simulated))
        _watch(coordinator, folder, check)
        _collect(folder, out)


def _check_not_done_already(home: Path, request: _Request, out: Path) -> None:
    """A command that is repeated by mistake would spend the patients' privacy again, and replace what it paid for."""
    if not out.is_file():
        return
    for folder in all_runs(home):
        is_written = folder.result.exists() and filecmp.cmp(folder.result, out, shallow=False)
        if is_written and _Request.of(folder, request) == request:
            raise PleuraError(
                f"A run with these options has finished already, and {out} is its model. Nothing more was spent. "
                f"To spend ε = {request.epsilon:g} on another run, name another --out."
            )


def _counted_run(home: Path, epsilon: float) -> RunFolder | None:
    """The latest run, if it stopped after its census. Taking it up again makes that a part of this run's ε."""
    folder = latest_run(home)
    if folder and (state := folder.read()).census and not state.planned and state.plan.epsilon == epsilon:
        return folder
    return None


def _first_state(
    request: _Request, counted: RunState | None, patients: tuple[int, ...], anyway: bool, simulated: bool
) -> RunState:
    needs_sizes = bool(counted or patients) or request.rounds is None or not anyway
    census = census_epsilon(request.epsilon) if needs_sizes and (counted or not patients) else 0
    run = counted.plan.run if counted else secrets.token_hex(8)
    plan = calibrate(run, request.epsilon, request.rounds or MIN_ROUNDS, SAMPLE_RATE, census)
    return RunState(
        plan=plan,
        epsilon=epsilon_of(plan),
        epsilon_at_small_delta=epsilon_of(plan, SMALL_DELTA),
        min_sites=request.min_sites,
        translator=request.translator,
        secure_aggregation=request.secure_aggregation,
        simulated=simulated,
        launched=datetime.now(UTC),
        asked_rounds=request.rounds,
        declared_patients=patients,
        anyway=anyway,
        planned=not needs_sizes,
        census=counted.census if counted else {},
    )


def _run_to_go_back_to(coordinator: CoordinatorHome, request: _Request) -> RunFolder | None:
    """The latest run, if it is still training, or finished after its command was stopped."""
    folder = latest_run(coordinator.root)
    if folder is None:
        return None
    while not (state := folder.read()).is_over:
        if state.phase == "training" and not folder.cancel_marker.exists():
            if differences := _differences(_Request.of(folder, request), request):
                raise PleuraError(
                    f"A run with other options is still training: {', '.join(differences)}. Repeat its options to "
                    "go back to it, or use `pleura coordinator cancel`."
                )
            say("Going back to the run that is still training.")
            return folder
        coordinator.require_serving()  # it was abandoned or cancelled, and is about to end
        time.sleep(0.1)

    if state.phase == "finished" and folder.uncollected_marker.exists():
        if _Request.of(folder, request) == request:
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


def _watch(coordinator: CoordinatorHome, folder: RunFolder, check: Callable[[], None]) -> None:
    states = _states(coordinator, folder, check)
    for state in states:
        if state.planned and state.participants:
            say("\n".join([*state.outlook, _secure_aggregation_in_words(state)]))
            deque(track(_rounds(states), "Rounds", state.plan.rounds), maxlen=0)


def _states(coordinator: CoordinatorHome, folder: RunFolder, check: Callable[[], None]) -> Iterator[RunState]:
    """The run's state every moment, until it is over. Each new note is told."""
    told = ""
    while not (state := folder.read()).is_over:
        yield state
        note = state.note if coordinator.is_serving else "Waiting for `pleura coordinator serve` to come back."
        if note and note != told:
            say(note)
            told = note
        check()
        time.sleep(0.2)
    yield state


def _rounds(states: Iterator[RunState]) -> Iterator[int]:
    seen = 0
    for state in states:
        yield from range(seen, state.rounds_done)
        seen = state.rounds_done


def _secure_aggregation_in_words(state: RunState) -> str:
    if state.secure:
        return "The run has secure aggregation."
    why = f"needs {MIN_PEERS} sites" if state.secure_aggregation else "was turned off"
    return f"The run has no secure aggregation, which {why}. The coordinator sees each site's noised updates."


def _collect(folder: RunFolder, out: Path) -> None:
    state = folder.read()
    if state.phase != "finished":
        outcome = "failed" if state.phase == "failed" else "was cancelled"
        lines = [state.note if state.participants and not state.planned else f"The run {outcome}. {state.note}"]
        if folder.result.exists():
            lines.append(f"The model after round {state.rounds_done} is at {folder.result}.")
        raise PleuraError("\n".join(lines))
    write_atomically(out, folder.result.read_bytes())
    folder.uncollected_marker.unlink(missing_ok=True)
    if state.note:
        say(state.note)
