"""Secure aggregation: one-time pads that hide each site's contribution, and cancel in the sum.

It is the double masking of Bonawitz et al. (CCS 2017). Each pair of sites shares a pad, which one adds and the other
subtracts. Each site also adds a pad of its own, and boxes that one's seed for each peer.

If a site drops out, the others give up the keys of the pads that they shared with it, and its own pad hides its upload
for good, even if that comes late. The coordinator has boxes opened only once it has stored a sum, and only those of the
sites in that sum. Any one of them can do that.
"""

import json
from collections.abc import Collection, Iterable, Mapping

import numpy as np
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, CipherContext, algorithms, modes
from cryptography.hazmat.primitives.ciphers.aead import ChaCha20Poly1305
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from numpy.typing import NDArray

from pleura_shared.identity import PrivateKey
from pleura_shared.protocol.messages import MIN_PEERS, Attempt, Peers

Words = NDArray[np.uint64]  # arithmetic wraps around
WORD = "<u8"
_SCALE = 2.0**28  # of fixed point, which leaves room for a sum of ±3e10


class Pads:
    """One site's keys in one run. They follow from its own key, so they survive a restart with nothing stored."""

    def __init__(self, site: str, key: PrivateKey, run: str) -> None:
        self._site = site
        self._secret = _derive(key.private_numbers().private_value.to_bytes(48), "run", run)
        self._private = X25519PrivateKey.from_private_bytes(_derive(self._secret, "exchange"))
        self._shared: dict[bytes, bytes] = {}  # by the peer's public key
        self.public_key = self._private.public_key().public_bytes_raw()

    def check_peers(self, peers: Peers) -> None:
        """Raises ValueError unless this site is among them, and can agree a secret with each."""
        if peers.get(self._site) != self.public_key:
            raise ValueError("the site is not among the peers")
        for key in peers.values():
            self._shared_with(key)  # X25519 refuses a key of low order, such as all zeros

    def pad(self, values: NDArray[np.floating], attempt: Attempt) -> tuple[bytes, dict[str, bytes]]:
        """The padded values, and a box for each peer that holds the seed of this site's own pad."""
        context, others = _context(attempt), attempt.peers.keys() - {self._site}
        seed = _derive(self._secret, "seed", context)
        words = np.rint(values.astype(np.float64) * _SCALE).astype(np.int64).view(np.uint64)
        _apply(words, [(_own_pad(seed), np.add), *_shared_pads(self._site, self._keys(attempt, others))])
        boxes = {
            site: self._box(key, context).encrypt(_direction(self._site, site), seed, None)
            for site, key in attempt.peers.items()
        }
        return words.astype(WORD, copy=False).tobytes(), boxes

    def reveal(self, attempt: Attempt, dropped: Collection[str]) -> dict[str, bytes]:
        """The keys of the pads shared with sites that dropped out. Raises ValueError unless enough others remain."""
        self.check_peers(attempt.peers)
        remaining = attempt.peers.keys() - set(dropped)
        if not attempt.peers.keys() >= set(dropped) or self._site not in remaining or len(remaining) < MIN_PEERS:
            raise ValueError("no secure sum with this site would remain")
        return self._keys(attempt, dropped)

    def open(self, attempt: Attempt, boxes: Mapping[str, bytes]) -> dict[str, bytes]:
        """Each sender's seed. Raises `InvalidTag` unless it sealed its box for this site and this attempt."""
        if not attempt.peers.keys() >= boxes.keys():
            raise ValueError("a box is not from a peer")
        context = _context(attempt)
        return {
            site: self._box(attempt.peers[site], context).decrypt(_direction(site, self._site), box, None)
            for site, box in boxes.items()
        }

    def _keys(self, attempt: Attempt, sites: Iterable[str]) -> dict[str, bytes]:
        context = _context(attempt)
        return {site: _derive(self._shared_with(attempt.peers[site]), "mask", context) for site in sites}

    def _box(self, key: bytes, context: str) -> ChaCha20Poly1305:
        return ChaCha20Poly1305(_derive(self._shared_with(key), "box", context))

    def _shared_with(self, key: bytes) -> bytes:
        if key not in self._shared:
            self._shared[key] = self._private.exchange(X25519PublicKey.from_public_bytes(key))
        return self._shared[key]


def add_up(uploads: Mapping[str, bytes], revealed: Mapping[str, Mapping[str, bytes]]) -> bytes:
    """The sum of the uploads under their own pads alone. `revealed` has each one's keys with the sites that dropped."""
    total = np.zeros_like(np.frombuffer(next(iter(uploads.values())), WORD))
    for upload in uploads.values():
        total += np.frombuffer(upload, WORD)
    for site in uploads:
        for dropped, key in revealed[site].items():
            _apply(total, _shared_pads(dropped, {site: key}))  # what the dropped site would have added
    return total.tobytes()


def unpad(total: bytes, seeds: Iterable[bytes]) -> NDArray[np.float32]:
    """The sum of the values, from what `add_up` gave and the seed of each site in it."""
    words = np.frombuffer(total, WORD).astype(np.uint64)
    _apply(words, ((_own_pad(seed), np.subtract) for seed in seeds))
    return (words.view(np.int64) / _SCALE).astype(np.float32)


def _context(attempt: Attempt) -> str:
    """Another round, set of peers or nonce gets other pads."""
    peers = {site: key.hex() for site, key in attempt.peers.items()}
    return json.dumps([attempt.number, peers], sort_keys=True) + attempt.nonce.hex()


def _derive(secret: bytes, purpose: str, context: str = "") -> bytes:
    return HKDF(hashes.SHA256(), 32, context.encode(), f"pleura {purpose}".encode()).derive(secret)


def _direction(sender: str, recipient: str) -> bytes:
    """A box's nonce. A pair's key seals one seed each way, ever."""
    return int(sender > recipient).to_bytes(12)


def _own_pad(seed: bytes) -> CipherContext:
    """Stored sums are under this cipher, so it cannot change."""
    return Cipher(algorithms.ChaCha20(seed, bytes(16)), None).encryptor()


def _shared_pads(site: str, keys: Mapping[str, bytes]) -> Iterable[tuple[CipherContext, np.ufunc]]:
    """These are most of a site's work, and processors make AES twice as fast as ChaCha20."""
    for peer, key in keys.items():
        yield Cipher(algorithms.AES256(key), modes.CTR(bytes(16))).encryptor(), np.add if site < peer else np.subtract


def _apply(words: Words, pads: Iterable[tuple[CipherContext, np.ufunc]]) -> None:
    """Adds or subtracts each cipher's key stream, in place."""
    zeros, stream = bytes(words.nbytes), np.empty(len(words), WORD)
    for cipher, operation in pads:
        cipher.update_into(zeros, stream.data.cast("B"))
        operation(words, stream, out=words)
