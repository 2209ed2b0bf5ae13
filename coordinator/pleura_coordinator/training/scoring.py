"""After the last round: asking each site that labels something how much the run has gained there."""

from pleura_coordinator.training.active_run import ActiveRun
from pleura_coordinator.training.aggregation import Aggregator
from pleura_coordinator.training.phantom_checks import gain_bounds
from pleura_coordinator.training.survey import survey
from pleura_shared.model import weights
from pleura_shared.protocol.messages import STEPS, Scores, Scoring


def score(run: ActiveRun, aggregator: Aggregator) -> None:
    state = run.state
    sites = {site for site in state.noised_patients if state.participants[site]} - state.scores.keys()
    if state.plan.gain_noise is None or not sites:
        return
    half, whole = map(aggregator.candidate, STEPS)
    with run.editing() as state:
        state.bounds, state.note = (
            state.bounds or gain_bounds(aggregator.start, whole, aggregator.structures),
            "Asking the sites what they have gained.",
        )
    asked = Scoring(
        plan=state.plan,
        dimensions=aggregator.dimensions,
        sites=aggregator.sites,
        structures=aggregator.structures,
        teacher=run.teacher,
        candidates=(
            weights.encode(weights.flatten(half.parameters())),
            weights.encode(weights.flatten(whole.parameters())),
        ),
        bounds=state.bounds,
    )
    for site, reply in survey(run, sites, asked):
        if isinstance(reply, Scores) and reply.run == state.plan.run:
            with run.editing() as state:
                state.scores[site] = reply
