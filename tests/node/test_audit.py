import numpy as np
import torch

from pleura_node.privacy import mechanism, randomness
from pleura_node.privacy.audit import audit, lower_bound


def test_the_real_step_stays_under_its_claim():
    result = audit(1.0, trials=60)
    assert result.lower_bound <= result.claimed_epsilon < result.detectable


def test_the_audit_catches_missing_noise_in_each_release(monkeypatch):
    monkeypatch.setattr(randomness, "normal", torch.zeros)
    monkeypatch.setattr(randomness, "two_sided_geometric", lambda _: 0)
    result = audit(1.0, trials=60)
    assert not result.passed
    assert len(result.releases) == 3
    assert min(result.releases.values()) > result.claimed_epsilon


def test_the_audit_catches_missing_clipping(monkeypatch):
    """There are two clips to break: ours by group, and Opacus's of the whole."""

    def unclipped_sum(optimizer):
        for vector in optimizer.params:
            vector.summed_grad = vector.grad_sample.sum(0) + (0 if vector.summed_grad is None else vector.summed_grad)

    monkeypatch.setattr(mechanism, "clipped", lambda gradient, _: gradient)
    monkeypatch.setattr(mechanism.PatientOptimizer, "clip_and_accumulate", unclipped_sum)
    assert not audit(1.0, trials=60).passed


def test_the_bound_holds_for_a_mechanism_of_known_epsilon():
    rng = np.random.default_rng(0)  # Laplace noise of scale 1 on a shift of 1 is exactly ε = 1
    bounds = [lower_bound(rng.laplace(0, 1, 5000), rng.laplace(1, 1, 5000)) for _ in range(50)]
    assert 0.6 < min(bounds) <= max(bounds) <= 1
