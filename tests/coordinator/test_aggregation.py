import numpy as np
import pytest
import torch

from pleura_coordinator.state.runs import RunState
from pleura_coordinator.training.aggregation import Aggregator, BadSum, server_learning_rate
from pleura_coordinator.training.verdict import Verdict
from pleura_shared.errors import PleuraError
from pleura_shared.model.file import Model
from pleura_shared.model.weights import flatten
from pleura_shared.protocol.secure_aggregation import unpad
from support import plan_of

SHARED = "content.residual.0.weight"


def state_of(participants, plan=None, **fields):
    return RunState(plan=plan or plan_of(), epsilon=1, min_sites=1, participants=participants, **fields)


def trained(start, participants, steps, run=1, way=1.0):
    """One round, in which each site of `steps` moves every weight by its own constant. The model goes `way` of that."""
    counts = dict.fromkeys(steps, 100)
    state = state_of(participants, plan_of(run), noised_patients=counts)
    aggregator = Aggregator(start, state)
    aggregator.merge(
        sum(aggregator.contribution(s, aggregator.weights + step, 100) for s, step in steps.items()), counts
    )
    state.finish_round(steps, seconds=1)
    return aggregator.model(state, Verdict(dict.fromkeys(state.declared_by(steps), way), (), ()))


def segmenter(network, head):
    return flatten([*network.content.parameters(), *network.segmenter.parameters(), *network.heads[head].parameters()])


def test_each_weight_follows_the_sites_that_train_it():
    start = Model.load()
    lungs, heart = map(start.card.structures.index, ("lungs", "heart"))
    network = trained(start, {"a": ("heart", "lungs"), "b": ("lungs",)}, {"a": 1, "b": 3}).network

    def moved(name, source=None):
        return float((network.state_dict()[name] - start.network.state_dict()[source or name]).mean())

    # By hand: the signal is 0.25 √3 x 141.4 / noise, and momentum and averaging pass on 0.5 x 0.2 of a first step.
    signal = 61.24 / plan_of().noise_multiplier
    unit = 0.1 * (signal / 110) ** 0.75 * signal / 50
    assert moved(SHARED) == pytest.approx(2 * unit, rel=1e-3)
    assert moved(f"heads.{lungs}.fine.weight") == pytest.approx(2 * unit, rel=1e-3)
    assert moved(f"heads.{heart}.fine.weight") == pytest.approx(unit, rel=1e-3)
    assert moved("looks.0.style") == pytest.approx(0.2, rel=1e-3)
    assert moved("looks.1.style", "looks.0.style") == pytest.approx(0.6, rel=1e-3)


def test_the_model_ends_at_the_weighted_mean_of_where_the_sites_pull():
    start, counts, pulls = Model.load(), {"small": 100, "large": 5000}, {"small": 0.4, "large": 0.1}
    state = state_of(dict.fromkeys(counts, ("lungs",)), plan_of(epsilon=2.0, rounds=24), noised_patients=counts)
    aggregator = Aggregator(start, state)
    origin = aggregator.weights
    for _ in range(24):
        halfway = {site: aggregator.weights.lerp(origin + pull, 0.5) for site, pull in pulls.items()}
        aggregator.merge(sum(aggregator.contribution(site, halfway[site], counts[site]) for site in counts), counts)
        state.finish_round(counts, seconds=1)
    moved = aggregator.candidate(1).state_dict()[SHARED] - start.network.state_dict()[SHARED]
    assert float(moved.mean()) == pytest.approx((100 * 0.4 + 1000 * 0.1) / 1100, rel=0.03)


def test_a_noisier_run_takes_shorter_steps():
    rates = [server_learning_rate(plan_of(), [patients] * 3) for patients in (20, 100, 400, 100_000)]
    assert 0 < rates[0] < rates[1] < rates[2] < rates[3] == 2


@pytest.mark.parametrize("way", [0, 0.5])
def test_the_verdict_sets_how_far_a_structure_moves_but_not_the_translator(tmp_path, way):
    start, sites = Model.load(), {"a": ("lungs",)}
    whole = trained(start, sites, {"a": 1}).network
    trained(start, sites, {"a": 1}, way=way).save(tmp_path / "model")
    model, lungs = Model.load(tmp_path / "model"), start.card.structures.index("lungs")
    expected = segmenter(start.network, lungs).lerp(segmenter(whole, lungs), way)
    torch.testing.assert_close(segmenter(model.network_for("lungs"), lungs), expected)
    assert torch.equal(flatten(model.network.decoder.parameters()), flatten(whole.decoder.parameters()))


def test_a_run_without_labels_moves_the_structures_only_if_it_is_harmless():
    assert trained(Model.load(), {"a": ()}, {"a": 300}).card.unadapted == Model.load().card.structures
    model = trained(Model.load(), {"a": ()}, {"a": 1e-4})
    assert (model.card.labelled, model.originals) == ((), ())
    assert not torch.equal(segmenter(model.network, 0), segmenter(Model.load().network, 0))


def test_a_structure_that_no_training_site_labels_keeps_the_starting_network(tmp_path):
    start = Model.load()
    heart = start.card.structures.index("heart")
    trained(start, {"a": ("lungs",), "never answered": ("heart",)}, {"a": 1}).save(tmp_path / "model")
    model = Model.load(tmp_path / "model")
    assert model.card.labelled == ("lungs",)
    assert model.network_for("lungs") is model.network
    assert torch.equal(segmenter(model.network_for("heart"), heart), segmenter(start.network, heart))
    assert not torch.equal(segmenter(model.network, heart), segmenter(start.network, heart))


def test_a_second_run_trains_on_from_the_network_that_draws_what_its_sites_label(tmp_path):
    start = Model.load()
    lungs, heart = map(start.card.structures.index, ("lungs", "heart"))
    first = trained(start, {"a": ("lungs",)}, {"a": 1})
    trained(first, {"b": ("heart",)}, {"b": 0}, run=2).save(tmp_path / "model")
    second = Model.load(tmp_path / "model")
    assert second.network_for("heart") is second.network
    assert torch.equal(segmenter(second.network, heart), segmenter(start.network, heart))
    assert torch.equal(segmenter(second.network_for("lungs"), lungs), segmenter(first.network, lungs))
    assert torch.equal(flatten(second.network.decoder.parameters()), flatten(first.network.decoder.parameters()))


def test_a_model_states_the_privacy_of_the_runs_that_it_started_from():
    first = trained(Model.load(), {"a": ("lungs",), "b": ("lungs",)}, {"a": 0.1, "b": 0.2})
    second = trained(first, {"b": ("lungs",), "c": ("ribs",)}, {"b": 0, "c": 0}, run=2)
    assert second.card.totals() == {"a": (1, 1e-5), "b": (2, 2e-5), "c": (1, 1e-5)}
    assert second.card.structures == (*first.card.structures, "ribs")
    assert torch.equal(second.network.site_style(second.card.sites.index("a")).style, first.network.site_style(0).style)


def test_a_latecomer_gets_a_style_and_moves_nothing_else(tmp_path):
    state = state_of({"b": ("lungs",), "c": ("lungs",)})
    first = Aggregator(Model.load(), state)
    first.merge(first.contribution("b", first.weights + 1, 50), {"b": 50})
    first.save(tmp_path / "checkpoint")
    before = first.weights
    state.participants["a"], state.late = ("ribs",), ("a",)
    first.follow(state)
    resumed = Aggregator(Model.load(), state)
    resumed.restore(tmp_path / "checkpoint")
    for aggregator in (first, resumed):
        assert (aggregator.sites, aggregator.structures) == (("b", "c", "a"), Model.load().card.structures)
        assert torch.equal(aggregator.weights[: len(before)], before)
        aggregator.check_length(len(before))
        assert not aggregator.contribution("b", before, 50).any()
    assert torch.equal(first.weights, resumed.weights)
    with pytest.raises(ValueError, match="wrong number"):
        first.check_length(len(before) - 1)


@pytest.mark.parametrize("damage", [lambda _: b"", lambda whole: whole[:-9], lambda whole: whole[:-8] + b"\xff" * 8])
def test_a_damaged_checkpoint_is_named(tmp_path, damage):
    aggregator, path = Aggregator(Model.load(), state_of({"a": ("lungs",)})), tmp_path / "checkpoint"
    aggregator.save(path)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(PleuraError, match="damaged"):
        aggregator.restore(path)


def test_a_sum_whose_pads_did_not_cancel_is_refused():
    aggregator = Aggregator(Model.load(), state_of({"a": ("lungs",)}))
    with pytest.raises(BadSum):
        aggregator.merge(torch.from_numpy(unpad(np.zeros(len(aggregator.weights), np.uint64), [bytes(32)])), {"a": 200})
