import numpy as np
import pytest
import torch

from pleura_coordinator.state.runs import RunState
from pleura_coordinator.training.aggregation import Aggregator, BadSum
from pleura_shared.model.file import Model
from pleura_shared.protocol.secure_aggregation import unmask
from support import plan_of


def trained(start, cohort, steps, run=1):
    """Each site moves every weight by its own constant."""
    counts = dict.fromkeys(cohort, 100)
    state = RunState(plan=plan_of(run), epsilon=1, min_sites=1, cohort=cohort, noised_patients=counts, rounds_done=1)
    aggregator = Aggregator(start, state)
    terms = [aggregator.contribution(site, aggregator.weights + step, 100) for site, step in steps.items()]
    aggregator.merge(sum(terms), counts)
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
    assert torch.equal(second.network.site_style(second.card.sites.index("a")).style, first.network.site_style(0).style)


def test_a_latecomer_gets_a_look_and_moves_nothing_else(tmp_path):
    state = RunState(plan=plan_of(), epsilon=1, min_sites=1, cohort={"b": ("lungs",), "c": ("lungs",)})
    first = Aggregator(Model.load(), state)
    first.merge(first.contribution("b", first.weights + 1, 50), {"b": 50})
    first.save(tmp_path / "checkpoint")
    before = first.weights
    state = state.model_copy(update={"cohort": state.cohort | {"a": ("ribs",)}, "late": ("a",)})
    first.follow(state)
    resumed = Aggregator(Model.load(), state)
    resumed.restore(tmp_path / "checkpoint")
    for aggregator in (first, resumed):
        assert (aggregator.sites, aggregator.structures) == (("b", "c", "a"), ("lungs", "heart"))
        assert torch.equal(aggregator.weights[: len(before)], before)
        aggregator.check_length(len(before))
        assert not aggregator.contribution("b", before, 50).any()
    assert torch.equal(first.weights, resumed.weights)
    with pytest.raises(ValueError, match="wrong number"):
        first.check_length(len(before) - 1)


def test_a_sum_whose_masks_did_not_cancel_is_refused():
    aggregator = Aggregator(Model.load(), RunState(plan=plan_of(), epsilon=1, min_sites=1, cohort={"a": ("lungs",)}))
    with pytest.raises(BadSum):
        aggregator.merge(torch.from_numpy(unmask(np.zeros(len(aggregator.weights), np.uint64), bytes(32))), {"a": 200})
