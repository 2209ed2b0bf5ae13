"""The release of a site's gains: what it measures, and how much one patient can move it."""

import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from pleura_node.privacy.gains import Scorer, private_gains
from pleura_node.segmentation.predictor import Predictor
from pleura_node.training.example import Example
from pleura_node.training.teacher import Teacher
from pleura_shared.model.file import Model
from pleura_shared.protocol.messages import GAINS_SCALE, LABELLED_SCALE
from support import overlap

BOUNDS = {"lungs": 4.0, "heart": 30.0}


def released(rows, noise):
    """In units of the sensitivity, as the accountant sees it."""
    scorer = SimpleNamespace(bounds=BOUNDS, of_patients=lambda patients: map(torch.tensor, patients))
    sums, _ = private_gains(scorer, rows, noise)
    parts = [
        [LABELLED_SCALE * one.labelled, *(GAINS_SCALE * gain / BOUNDS[name] for gain in one.gains)]
        for name, one in sums.items()
    ]
    return np.ravel(parts) / math.sqrt(len(BOUNDS))


@given(arrays(np.float32, (3, 2, 3), elements=st.floats(-1e6, 1e6, width=32)))
def test_one_patient_moves_the_release_by_at_most_one(rows):
    assert np.linalg.norm(released(rows, 0) - released(rows[:2], 0)) <= 1 + 1e-9


def test_each_figure_gets_the_plans_noise():
    assert np.std([released([], 14) for _ in range(1500)], axis=0) == pytest.approx([14] * 6, rel=0.1)


def test_the_exact_gain_is_the_difference_in_jaccard_on_the_labelled_patients():
    start, shrunk = Model.load(), Model.load()
    shrunk.network.heads[0].fine.bias.data -= 4
    phantoms = [Example.phantom(seed) for seed in range(3)]

    def unreadable():
        raise OSError

    def score(model):
        found = [Predictor(model)(one.image[0].numpy())["lungs"].mask for one in phantoms]
        return 100 * np.mean([overlap(a, b.masks["lungs"].numpy() > 0.5) for a, b in zip(found, phantoms, strict=True)])

    patients = [[lambda one=one: one] for one in (*phantoms, Example(phantoms[0].image, {}))] + [[unreadable]]
    scorer = Scorer(Teacher(start), [start.network, shrunk.network], start.card.structures, {"lungs": 100})
    sums, exact = private_gains(scorer, patients, 0)
    assert exact["lungs"] == pytest.approx((0, score(shrunk) - score(start)), abs=1e-3)
    assert exact["lungs"][1] < -1
    assert (sums["lungs"].labelled, sums["lungs"].gains[1]) == pytest.approx((3, 3 * exact["lungs"][1]))
