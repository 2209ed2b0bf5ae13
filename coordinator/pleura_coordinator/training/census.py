"""Settling a run's plan once its sites are known, from their rough sizes."""

from statistics import median_low

from pleura_coordinator.admin.planning import choose_settings
from pleura_coordinator.state.runs import reasons
from pleura_coordinator.training.active_run import ActiveRun, RunEnded, reason
from pleura_coordinator.training.survey import survey
from pleura_shared.protocol.accounting import calibrate, epsilon_of
from pleura_shared.protocol.messages import SMALL_DELTA, Census, Count


def settle_plan(run: ActiveRun) -> None:
    """Raises `RunEnded`, before any site has paid for training, if the plan can teach next to nothing."""
    draft = run.state.plan
    needs_census = bool(run.state.census)
    if not (patients := run.state.declared_patients):
        uncounted = run.state.participants.keys() - run.known_sizes().keys()
        needs_census |= bool(uncounted)
        patients = _sizes(run, uncounted)
    settings = choose_settings(patients, draft.epsilon, run.state.asked_rounds)
    if settings.is_too_weak and not run.state.anyway:
        cost = f"A noised count cost each site ε = {draft.census_epsilon:g}" if needs_census else "No budget was spent"
        advice = (
            "Add sites or patients, and state the new sizes with --patients; or pass --anyway to train all the same."
        )
        raise RunEnded("failed", "\n".join([f"The run stopped before training. {cost}.", *settings.in_words(), advice]))

    census_epsilon = draft.census_epsilon if needs_census else 0
    plan = calibrate(draft.run, draft.epsilon, settings.rounds, settings.sample_rate, census_epsilon)
    with run.editing() as state:
        state.plan, state.epsilon, state.epsilon_at_small_delta = plan, epsilon_of(plan), epsilon_of(plan, SMALL_DELTA)
        state.planned, state.outlook = True, tuple(settings.in_words())


def _sizes(run: ActiveRun, uncounted: set[str]) -> tuple[int, ...]:
    """A site that gives no count is taken to be like the others."""
    refusals = dict.fromkeys(uncounted, "it did not answer")
    for site, reply in survey(run, uncounted, Census(plan=run.state.plan)):
        if isinstance(reply, Count) and reply.run == run.state.plan.run:
            with run.editing() as state:
                state.census[site] = reply.noised_patients
        else:
            refusals[site] = reason(reply)
    known = {site: count for site, count in run.known_sizes().items() if site in run.state.participants}
    if not known:
        raise RunEnded("failed", reasons("No site gave its noised count.", refusals))
    usual = median_low(known.values())
    return tuple(known.get(site, usual) for site in sorted(run.state.participants))
