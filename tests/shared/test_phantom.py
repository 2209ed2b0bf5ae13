import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from pleura_shared.phantom import Scanner, draw_chest, pose


def film_of(seed):
    rng = np.random.default_rng(seed)
    chest = pose(draw_chest(rng), rng)
    return Scanner.random(rng).expose(chest.attenuation, rng), chest.masks


@given(st.integers(0, 2**32))
def test_a_phantom_is_a_plausible_chest(seed):
    film, masks = film_of(seed)
    lungs, heart, whole_lungs, mediastinum, airways, _, spine = masks > 0.5
    assert film.dtype == np.float32
    assert 0 <= film.min() < film.max() <= 1
    assert 0.04 < lungs.mean() < 0.7
    assert (lungs & heart).sum() < 0.1 * heart.sum()
    assert np.nonzero(heart)[1].mean() > np.nonzero(spine)[1].mean()  # the heart is on the patient's left
    assert (whole_lungs & heart).any() and (whole_lungs & spine).sum() < 0.02 * spine.sum()
    assert (heart & ~mediastinum).sum() < 0.02 * heart.sum()
    assert np.nonzero(airways)[0].mean() < np.nonzero(heart)[0].mean()


def test_a_seed_gives_one_phantom():
    assert np.array_equal(film_of(5)[0], film_of(5)[0])
    assert not np.array_equal(film_of(5)[0], film_of(6)[0])
