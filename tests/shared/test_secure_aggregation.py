import numpy as np
import pytest
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.asymmetric import ec
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from pleura_coordinator.state.runs import PaddedSum
from pleura_shared.model.dimensions import MAX_WIDTH, Dimensions
from pleura_shared.model.networks import CoDAFew
from pleura_shared.protocol import wire
from pleura_shared.protocol.messages import MAX_BODY_BYTES, Attempt, PaddedUpdate, Plan
from pleura_shared.protocol.secure_aggregation import WORD, Pads, add_up, unpad
from support import ROOT

RUN = "0" * 16
PLAN = Plan(run=RUN, epsilon=1, rounds=2, sample_rate=1, noise_multiplier=9, count_noise=9)
KEYS = {f"site {number}": ec.derive_private_key(1000 + number, ec.SECP384R1()) for number in range(8)}
PADS = {site: Pads(site, key, RUN) for site, key in KEYS.items()}
SITES = st.sampled_from(sorted(KEYS))


def uploads_of(values, number=1, nonce=b"first"):
    """The attempt, each site's padded words, and the boxes that each receives."""
    peers = {site: PADS[site].public_key for site in values}
    attempt = Attempt(plan=PLAN, number=number, peers=peers, nonce=nonce)
    padded = {site: PADS[site].pad(values[site], attempt) for site in values}
    boxes = {opener: {site: padded[site][1][opener] for site in values} for opener in values}
    return attempt, {site: padded[site][0] for site in values}, boxes


def opened_sum(attempt, uploads, boxes, remaining, opener):
    """The sum without the other sites, and the keys and seeds that the coordinator was given for it."""
    revealed = {site: PADS[site].reveal(attempt, uploads.keys() - remaining) for site in remaining}
    seeds = PADS[opener].open(attempt, {site: boxes[opener][site] for site in remaining})
    return unpad(add_up({site: uploads[site] for site in remaining}, revealed), seeds.values()), revealed, seeds


def zeros(sites):
    return {site: np.zeros(5000, np.float32) for site in sorted(KEYS)[:sites]}


def is_noise(upload, less=None):
    words = np.frombuffer(upload, WORD) - (np.frombuffer(less, WORD) if less else np.uint64(0))
    return stats.chisquare(np.bincount(words.view(np.uint8), minlength=256)).pvalue > 1e-4


@given(st.sets(SITES, min_size=3), st.sets(SITES), st.floats(1e-3, 1e8), st.integers(1, 2000))
def test_any_one_site_can_open_the_plain_sum_of_those_that_remain(remaining, others, size, number):
    rng = np.random.default_rng(number)
    values = {site: rng.uniform(-size, size, 100).astype(np.float32) for site in sorted(remaining | others)}
    sent = uploads_of(values, number)
    expected = np.sum([values[site] for site in remaining], 0, np.float64)
    for opener in remaining:
        np.testing.assert_allclose(opened_sum(*sent, remaining, opener)[0], expected, rtol=1e-6, atol=2e-8)


def test_neither_a_late_upload_nor_one_in_the_sum_shows_anything():
    attempt, uploads, boxes = uploads_of(zeros(4))
    remaining = uploads.keys() - {"site 3"}
    total, revealed, seeds = opened_sum(attempt, uploads, boxes, remaining, "site 1")
    assert not total.any()

    late = add_up({"site 3": uploads["site 3"]}, {"site 3": {site: revealed[site]["site 3"] for site in remaining}})
    assert is_noise(late)
    assert not unpad(late, PADS["site 1"].open(attempt, {"site 3": boxes["site 1"]["site 3"]}).values()).any()
    for site in remaining:
        assert np.median(np.abs(unpad(add_up({site: uploads[site]}, revealed), [seeds[site]]))) > 1e9


def test_keys_that_were_revealed_fit_no_later_attempt():
    first, second = (uploads_of(zeros(4), nonce=nonce)[0] for nonce in (b"first", b"second"))
    assert PADS["site 0"].reveal(first, ["site 3"]) != PADS["site 0"].reveal(second, ["site 3"])


@pytest.mark.parametrize("dropped", [["site 2", "site 3"], ["site 0"], ["site 7"]])
def test_a_site_reveals_keys_only_for_a_sum_of_three_peers_with_itself(dropped):
    with pytest.raises(ValueError, match="no secure sum"):
        PADS["site 0"].reveal(uploads_of(zeros(4))[0], dropped)


def test_a_sum_that_was_stored_in_version_1_opens():
    """That release made the sample, from these keys. Each of three sites gave the same values."""
    padded = PaddedSum.load(ROOT / "tests" / "samples" / "padded-sum-1.json")
    attempt = Attempt(plan=PLAN, number=1, peers=padded.peers, nonce=padded.nonce)
    for site in padded.boxes:
        seeds = PADS[site].open(attempt, padded.boxes_for(site))
        assert unpad(padded.total, seeds.values()).tolist() == [
            3,
            -7.5,
            0.375,
        ]


def test_a_padded_update_of_the_largest_network_fits_in_a_request():
    network = CoDAFew(Dimensions(widths=(MAX_WIDTH,) * 5), structures=64, sites=1024)
    words = bytes(8 * sum(weight.numel() for weight in network.parameters()))
    boxes = {f"{site:063}": bytes(48) for site in range(1024)}
    update = PaddedUpdate(run=RUN, number=1, noised_patients=10, weights=words, boxes=boxes)
    assert len(wire.encode(update)) < 0.99 * MAX_BODY_BYTES


def test_keys_and_streams_are_not_used_again_but_survive_a_restart():
    attempt, first, boxes = uploads_of(zeros(3))
    later = [uploads_of(zeros(3), number=2), uploads_of(zeros(3), nonce=b"second")]
    assert all(is_noise(first["site 1"], less=uploads["site 1"]) for _, uploads, _ in later)
    assert Pads("site 1", KEYS["site 1"], RUN).public_key == attempt.peers["site 1"]
    assert Pads("site 1", KEYS["site 1"], "1" * 16).public_key != attempt.peers["site 1"]
    box = boxes["site 1"]["site 0"]
    misuses = [("site 2", attempt, "site 0"), ("site 0", attempt, "site 1")]
    for opener, asked, sender in misuses + [("site 1", other, "site 0") for other, _, _ in later]:
        with pytest.raises(InvalidTag):
            PADS[opener].open(asked, {sender: box})
