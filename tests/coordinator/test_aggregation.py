import pytest
import torch

from pleura_coordinator.aggregation import Aggregator
from pleura_coordinator.runs import RunState
from pleura_shared.model import Model
from support import plan_of


def trained(start, cohort, steps, run=1):
    """Each site moves every weight by its own constant."""
    counts = dict.fromkeys(cohort, 100)
    state = RunState(plan=plan_of(run), epsilon=1, min_sites=1, cohort=cohort, noised_patients=counts, rounds_done=1)
    aggregator = Aggregator(start, state)
    aggregator.merge({site: aggregator.weights + step for site, step in steps.items()}, counts)
    return aggregator.model(state)


def test_each_weight_follows_the_sites_that_train_it():
    start = Model.load()
    network = trained(start, {"a": ("heart", "lungs"), "b": ("lungs",)}, {"a": 1, "b": 3}).network

    def moved(name, source=None):
        return float((network.state_dict()[name] - start.network.state_dict()[source or name]).mean())

    unit = moved("content.residual.0.weight") / 2
    assert moved("heads.0.fine.weight") == pytest.approx(2 * unit, rel=1e-3)
    assert moved("heads.1.fine.weight") == pytest.approx(unit, rel=1e-3)
    assert moved("looks.1.style", "looks.0.style") == pytest.approx(3 * moved("looks.0.style"), rel=1e-3)


def test_a_model_states_the_privacy_of_the_runs_that_it_started_from():
    first = trained(Model.load(), {"a": ("lungs",), "b": ("lungs",)}, {"a": 0.1, "b": 0.2})
    second = trained(first, {"b": ("lungs",), "c": ("ribs",)}, {"b": 0, "c": 0}, run=2)
    assert second.card.totals() == {"a": (1, 1e-5), "b": (2, 2e-5), "c": (1, 1e-5)}
    assert second.card.structures == ("lungs", "heart", "ribs")
    assert torch.equal(second.network.look(second.card.sites.index("a")).style, first.network.look(0).style)
