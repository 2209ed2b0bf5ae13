"""The sensitivity bound, on the real joint loss."""

import secrets
import shutil

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from pleura.phantom_sites import PhantomSite
from pleura_node.datasets import labelled_film
from pleura_node.datasets.cohort import load_cohort
from pleura_node.datasets.folder import LabelledFolder
from pleura_node.privacy import mechanism, randomness
from pleura_node.privacy.mechanism import CLIPPING_BOUND, GRID_STEPS, census, noised_count, noised_sum, private_step
from pleura_node.segmentation.screening import Screening
from pleura_node.training.example import Example
from pleura_node.training.objective import Objective
from pleura_node.training.teacher import Teacher
from pleura_shared.model.file import Model
from pleura_shared.model.weights import flatten
from pleura_shared.phantom import Scanner
from pleura_shared.structures import DEFAULT
from support import plan_of, radiograph, save

EVERYONE = plan_of().model_copy(update={"sample_rate": 1.0, "noise_multiplier": 0.0})


def objective_of(translating=True, scale=1.0):
    """Kernels learn whenever the translator does, so that the two cases cover every group."""
    start = Model.load()
    structures = (*start.card.structures, "ribs")
    network = start.grown(structures, ("north", "south"))
    for weight in network.parameters():
        weight.data *= scale
    return Objective(network, structures, DEFAULT, Teacher(start), 0, translating=translating, kernels=translating)


def released_sum(objective, patients, plan=EVERYONE):
    """The sum of clipped gradients and noise, worked back from how the weights moved, as an observer could."""
    before = [flatten(group.parameters).double() for group in objective.groups]
    private_step(objective, patients, plan, noised_patients=1)
    steps = [old - flatten(group.parameters) for old, group in zip(before, objective.groups, strict=True)]
    scales = [plan.sample_rate * group.share**0.5 / group.rate for group in objective.groups]
    return torch.cat([step * scale for step, scale in zip(steps, scales, strict=True)])


def fix_the_dice(patch, seed):
    """The same film and view for each patient in both worlds: the coupling that the proof uses."""
    patch.setattr(secrets, "randbits", lambda _: seed)
    patch.setattr(secrets, "choice", lambda films: films[seed % len(films)])


@settings(max_examples=8)
@given(st.integers(1, 5), st.booleans(), st.sampled_from([1.0, 4.0]), st.integers(0, 2**31), st.booleans())
def test_one_patient_moves_the_sum_by_at_most_the_bound(tmp_path_factory, films, translating, scale, seed, is_noise):
    scratch = tmp_path_factory.mktemp("neighbours")
    without = PhantomSite(Scanner()).write(scratch / "without", range(2))
    within = PhantomSite(Scanner(contrast=9)).write(shutil.copytree(without, scratch / "with"), range(50, 50 + films))
    names = [f"phantom-{number:04}" for number in range(50, 50 + films)]
    (within / "patients.csv").write_text("id,patient\n" + "".join(f"{name},the extra one\n" for name in names))
    for name in names if is_noise else ():
        save(radiograph(np.random.default_rng(seed).random((384, 384))), within / "images" / f"{name}.dcm")

    with pytest.MonkeyPatch.context() as patch:
        fix_the_dice(patch, seed)
        patch.setattr(Screening, "is_frontal", True)  # the bound must hold for what screening would keep out, too
        patch.setattr(labelled_film, "check_masks", lambda *_: None)
        cohorts = [
            load_cohort(LabelledFolder(folder), scratch / f"{folder.name}.cache") for folder in (without, within)
        ]
        sums = [released_sum(objective_of(translating, scale), cohort.patients()) for cohort in cohorts]
    assert [len(cohort.films) for cohort in cohorts] == [2, 3]
    assert 0.1 < (sums[1] - sums[0]).norm() <= CLIPPING_BOUND * 1.001


@pytest.mark.parametrize("translating", [False, True])
def test_the_step_equals_a_plain_loop_over_patients(monkeypatch, translating):
    fix_the_dice(monkeypatch, 7)
    examples, plain = [Example.phantom(seed) for seed in range(4)], objective_of(translating)
    generating = {id(weight) for weight in plain.network.parameters()} - {
        id(weight) for part in (plain.network.discriminator, plain.network.looks) for weight in part.parameters()
    }
    expected = 0
    for example in examples:
        (lesson,) = plain.lessons([example], [7])
        generator_loss, judge_loss = next(plain.translator_losses([example], [7]))
        generator_loss = lesson.loss(plain.network(lesson.film[None], plain.heads)) + (generator_loss or 0)
        clipped = []
        for group in plain.groups:
            plain.network.zero_grad()
            (generator_loss if id(group.parameters[0]) in generating else judge_loss).backward(retain_graph=True)
            gradient = flatten(torch.zeros_like(p) if p.grad is None else p.grad for p in group.parameters)
            assert gradient.any()
            clipped.append(gradient / max(gradient.norm(), group.threshold) * group.share**0.5)
        expected += torch.cat(clipped)
    found = released_sum(objective_of(translating), [[lambda one=one: one] for one in examples])
    assert (found - expected).norm() < 0.002 * expected.norm()
    assert sum(group.share for group in plain.groups) == pytest.approx(1)


@pytest.mark.parametrize("translating", [False, True])
def test_not_one_bit_of_a_gradient_depends_on_who_else_was_drawn(monkeypatch, translating):
    fix_the_dice(monkeypatch, 5)
    objective, own = objective_of(translating), Example.phantom(0)
    others = [Example.phantom(1), Example(own.image * torch.nan, {}), Example(own.image[:, :9], {})]

    def among(before, after):
        patients = [[lambda one=one: one] for one in (*before, own, *after)]
        return torch.cat(list(mechanism.clipped_gradients(objective, patients))[len(before)])

    alone = among([], [])
    assert alone.any()
    for before, after in [(others[:2], others[:1]), (others[:1] * (mechanism.BATCH - 1), []), ([], others)]:
        assert torch.equal(among(before, after), alone)


def test_weights_outside_the_groups_do_not_move():
    objective = objective_of(translating=False)
    resting = [*objective.network.decoder.parameters(), *objective.network.site_style(1).parameters()]
    resting += [objective.network.content.residual[0].weight, *objective.network.heads[2].parameters()]
    before = flatten(resting)
    private_step(objective, [[lambda: Example.phantom(0)]], EVERYONE, 1)
    assert torch.equal(flatten(resting), before)


def test_an_empty_batch_gets_the_plans_noise_afresh_whatever_the_seed():
    plan, draws = plan_of(), []
    for _ in range(2):
        objective = objective_of()
        torch.manual_seed(0)
        np.random.seed(0)
        draws.append(released_sum(objective, [], plan) / plan.noise_multiplier)
    assert stats.kstest(draws[0], "norm").statistic < 0.006
    assert abs(np.corrcoef(*draws)[0, 1]) < 0.015


def test_the_noised_sum_takes_the_same_values_with_a_patient_as_without():
    deviation = plan_of().noise_multiplier
    for total in (torch.zeros(100_000), torch.full((100_000,), 0.00123)):
        released = noised_sum(total, deviation)
        steps = (released.double() * GRID_STEPS / deviation).round()
        assert torch.equal(released, (steps * (deviation / GRID_STEPS)).float())


def test_the_optimizer_releases_only_values_on_the_grid():
    optimizer = mechanism.PatientOptimizer(objective_of(), noise_multiplier=4, expected_patients=1)
    optimizer.step_on([[torch.full_like(vector, 1.23e-4) for vector in optimizer.params]])
    assert not (flatten(vector.grad for vector in optimizer.params) * GRID_STEPS / 4).frac().any()


def test_far_into_both_tails_the_noise_is_finer_than_the_grid(monkeypatch):
    rarest = np.arange(2**18, 2**18 + 4, dtype=np.uint64)  # a pair of neighbours in each tail
    monkeypatch.setattr(randomness, "_words", lambda _: rarest)
    noise = randomness.normal(4)
    assert noise[0] == -noise[1] > 7.5
    assert 0 < noise[0] - noise[2] < 1 / GRID_STEPS


def test_a_film_without_labels_teaches_and_an_undeclared_label_is_not_used(monkeypatch):
    fix_the_dice(monkeypatch, 3)
    phantom = Example.phantom(0)
    bare, undeclared = Example(phantom.image, {}), Example(phantom.image, {"spine": phantom.masks["heart"]})
    first, second = (released_sum(objective_of(False), [[lambda one=one: one]]) for one in (bare, undeclared))
    assert 0.8 < first.norm() <= CLIPPING_BOUND * 1.001
    assert torch.equal(first, second)


def test_the_census_has_the_geometric_mechanisms_noise():
    plan = plan_of().model_copy(update={"census_epsilon": 0.5})
    noise = np.array([census(500, plan) - 500 for _ in range(20_000)])
    for value in range(-4, 5):
        assert np.mean(noise == value) == pytest.approx(stats.dlaplace.pmf(value, 0.5), abs=0.015)


def test_a_faulty_film_adds_nothing():
    def unreadable():
        raise OSError

    good = Example.phantom(0)
    patients = [[unreadable], [lambda: Example(good.image * torch.nan, good.masks)]]
    assert not released_sum(objective_of(), patients).any()


def test_patients_are_drawn_independently_at_the_plans_rate(monkeypatch):
    sizes = [len(randomness.poisson_sample(200, 0.25)) for _ in range(4000)]
    assert np.mean(sizes) == pytest.approx(50, abs=0.6)
    assert np.var(sizes) == pytest.approx(200 * 0.25 * 0.75, rel=0.15)

    seen = []
    monkeypatch.setattr(mechanism, "clipped_gradients", lambda _, patients: seen.extend(patients) or [])
    private_step(objective_of(), range(4000), plan_of(), 4000)
    assert 840 < len(set(seen)) == len(seen) < 1160


def test_the_count_is_noised():
    counts = [noised_count(500, plan_of()) for _ in range(4000)]
    assert np.mean(counts) == pytest.approx(500, abs=2)
    assert np.std(counts) == pytest.approx(plan_of().count_noise, rel=0.08)
