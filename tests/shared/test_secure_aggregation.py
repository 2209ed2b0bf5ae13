import numpy as np
import pytest
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.asymmetric import ec
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from pleura_shared.model.dimensions import MAX_WIDTH, Dimensions
from pleura_shared.model.networks import CoDAFew
from pleura_shared.protocol import wire
from pleura_shared.protocol.messages import MAX_BODY_BYTES, PaddedUpdate
from pleura_shared.protocol.secure_aggregation import WORD, Pads, unpad

RUN = "0" * 16
KEYS = {f"site {number}": ec.derive_private_key(1000 + number, ec.SECP384R1()) for number in range(8)}
PADS = {site: Pads(site, key, RUN) for site, key in KEYS.items()}


def attempt(values, number=1):
    """Each site's words, the peers, and the seed holder's boxes."""
    peers = {site: PADS[site].public_key for site in values}
    uploads = {site: PADS[site].pad(values[site], number, peers) for site in values}
    return {site: np.frombuffer(words, WORD) for site, (words, _) in uploads.items()}, peers, uploads[min(values)][1]


def is_noise(words):
    return stats.chisquare(np.bincount(words.view(np.uint8), minlength=256)).pvalue > 1e-4


@given(st.sets(st.sampled_from(sorted(KEYS)), min_size=3), st.floats(1e-3, 4e6), st.integers(1, 2000))
def test_any_one_peer_can_open_the_plain_sum(sites, size, number):
    rng = np.random.default_rng(number)
    values = {site: rng.uniform(-size, size, 100).astype(np.float32) for site in sorted(sites)}
    words, peers, boxes = attempt(values, number)
    expected = np.sum(list(values.values()), 0, np.float64)
    for site in sites:
        total = unpad(sum(words.values()), PADS[site].open(boxes[site], number, peers))
        np.testing.assert_allclose(total, expected, rtol=1e-6, atol=2e-8)


def test_a_late_upload_to_an_abandoned_attempt_shows_nothing():
    zeros = {site: np.zeros(5000, np.float32) for site in sorted(KEYS)[:4]}
    abandoned, _, _ = attempt(zeros)
    del zeros["site 3"]
    completed, peers, boxes = attempt(zeros)
    seed = PADS["site 1"].open(boxes["site 1"], 1, peers)
    assert not unpad(sum(completed.values()), seed).any()

    late_sum = sum(abandoned.values())
    assert np.median(np.abs(unpad(late_sum, seed))) > 1e9
    views = [*abandoned.values(), *completed.values(), late_sum, late_sum - sum(completed.values())]
    assert all(map(is_noise, [*views, *(abandoned[site] - completed[site] for site in completed)]))


def test_a_padded_update_of_the_largest_network_fits_in_a_request():
    network = CoDAFew(Dimensions(widths=(MAX_WIDTH,) * 5), structures=64, sites=1024)
    words = bytes(8 * sum(weight.numel() for weight in network.parameters()))
    boxes = {f"{site:063}": bytes(48) for site in range(1024)}
    update = PaddedUpdate(run=RUN, number=1, noised_patients=10, weights=words, boxes=boxes)
    assert len(wire.encode(update)) < 0.99 * MAX_BODY_BYTES


def test_keys_and_streams_are_not_used_again_but_survive_a_restart():
    zeros = {site: np.zeros(5000, np.float32) for site in sorted(KEYS)[:3]}
    (first, peers, boxes), (second, _, _) = attempt(zeros, 1), attempt(zeros, 2)
    assert is_noise(first["site 1"] - second["site 1"])
    assert Pads("site 1", KEYS["site 1"], RUN).public_key == peers["site 1"]
    assert Pads("site 1", KEYS["site 1"], "1" * 16).public_key != peers["site 1"]
    for site, number in (("site 2", 1), ("site 1", 2)):
        with pytest.raises(InvalidTag):
            PADS[site].open(boxes["site 1"], number, peers)
