"""Secure aggregation: one-time pads that hide each site's contribution, and cancel in the sum.

Each pair of sites shares a pad, which one adds and the other subtracts (Bonawitz et al., CCS 2017). One site, the seed
holder, adds a further pad that does not cancel, and boxes its seed for each peer. The coordinator has a box opened only
once it holds every upload. So an attempt that it abandons stays hidden for good, even if the missing upload comes
late, and one that it completes needs only one site to survive.
"""

import json

import numpy as np
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms
from cryptography.hazmat.primitives.ciphers.aead import ChaCha20Poly1305
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from numpy.typing import NDArray

from pleura_shared.identity import PrivateKey
from pleura_shared.protocol.messages import Peers

Words = NDArray[np.uint64]  # arithmetic wraps around
WORD = "<u8"
_SCALE = 2.0**28  # of fixed point. The largest sum, from 1024 sites, needs 32 bits before the point.
_NONCE = bytes(12)  # a box's key seals one seed, ever


def seed_holder(peers: Peers) -> str:
    return min(peers)


class Pads:
    """One site's keys in one run. They follow from its own key, so they survive a restart with nothing stored."""

    def __init__(self, site: str, key: PrivateKey, run: str) -> None:
        self._site = site
        self._secret = _derive(key.private_numbers().private_value.to_bytes(48), "run", run)
        self._private = X25519PrivateKey.from_private_bytes(_derive(self._secret, "exchange"))
        self.public_key = self._private.public_key().public_bytes_raw()

    def check_peers(self, peers: Peers) -> None:
        """Raises ValueError unless this site is among them, and can agree a secret with each."""
        if peers.get(self._site) != self.public_key:
            raise ValueError("the site is not among the peers")
        for key in peers.values():
            self._shared_with(key)  # X25519 refuses a key of low order, such as all zeros

    def pad(self, values: NDArray[np.floating], number: int, peers: Peers) -> tuple[bytes, dict[str, bytes]]:
        """The padded values of round `number` and, from the seed holder, a box for each peer."""
        attempt = _attempt(number, peers)
        words = np.rint(values.astype(np.float64) * _SCALE).astype(np.int64).view(np.uint64)
        shared = {site: self._shared_with(key) for site, key in peers.items()}
        for site in shared.keys() - {self._site}:
            pad = _stream(_derive(shared[site], "mask", attempt), len(words))
            words += pad if self._site < site else -pad
        boxes = {}
        if self._site == seed_holder(peers):
            seed = _derive(self._secret, "seed", attempt)
            words += _stream(seed, len(words))
            boxes = {site: _box(secret, attempt).encrypt(_NONCE, seed, None) for site, secret in shared.items()}
        return words.astype(WORD).tobytes(), boxes

    def open(self, box: bytes, number: int, peers: Peers) -> bytes:
        """The holder's seed. Raises `InvalidTag` unless the holder sealed it for this site and this attempt."""
        secret = self._shared_with(peers[seed_holder(peers)])
        return _box(secret, _attempt(number, peers)).decrypt(_NONCE, box, None)

    def _shared_with(self, key: bytes) -> bytes:
        return self._private.exchange(X25519PublicKey.from_public_bytes(key))


def unpad(total: Words, seed: bytes) -> NDArray[np.float32]:
    """The sum of the values, from the sum of every peer's words."""
    return ((total - _stream(seed, len(total))).view(np.int64) / _SCALE).astype(np.float32)


def _attempt(number: int, peers: Peers) -> str:
    """Another round, or another set of peers, gets other pads."""
    return json.dumps([number, {site: key.hex() for site, key in peers.items()}], sort_keys=True)


def _derive(secret: bytes, purpose: str, context: str = "") -> bytes:
    return HKDF(hashes.SHA256(), 32, context.encode(), f"pleura {purpose}".encode()).derive(secret)


def _box(secret: bytes, attempt: str) -> ChaCha20Poly1305:
    return ChaCha20Poly1305(_derive(secret, "box", attempt))


def _stream(key: bytes, length: int) -> Words:
    cipher = Cipher(algorithms.ChaCha20(key, bytes(16)), None).encryptor()
    return np.frombuffer(cipher.update(bytes(8 * length)), WORD)
