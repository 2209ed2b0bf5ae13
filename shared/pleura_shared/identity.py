"""Keys, invites and signatures."""

import base64
import hashlib
import re
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from pathlib import Path
from typing import Self

from cryptography import x509
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from pleura_shared.errors import PleuraError
from pleura_shared.files import write_atomically
from pleura_shared.records import Name, Record

PrivateKey = ec.EllipticCurvePrivateKey
PublicKey = ec.EllipticCurvePublicKey
PEM = serialization.Encoding.PEM
RENEW_BEFORE = timedelta(days=30)
_TOKEN_PREFIX = "pleura1."
_ECDSA = ec.ECDSA(hashes.SHA384())


def own_key(path: Path) -> PrivateKey:
    """The key at `path`, made there if there is none. It is P-384, which Flower's node authentication needs."""
    if not path.exists():
        fresh = ec.generate_private_key(ec.SECP384R1())
        pem = fresh.private_bytes(PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
        write_atomically(path, pem, private=True)
    try:
        key = serialization.load_pem_private_key(path.read_bytes(), None)
    except ValueError as error:
        raise PleuraError(f"The key in {path} is damaged.") from error
    assert isinstance(key, PrivateKey)
    return key


def sign(key: PrivateKey, content: bytes) -> bytes:
    return key.sign(content, _ECDSA)


def is_signed(key: PublicKey, content: bytes, signature: bytes) -> bool:
    try:
        key.verify(signature, content, _ECDSA)
    except InvalidSignature:
        return False
    return True


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def public_bytes(key: PublicKey) -> bytes:
    return key.public_bytes(serialization.Encoding.DER, serialization.PublicFormat.SubjectPublicKeyInfo)


def fingerprint(key: PublicKey) -> str:
    return digest(public_bytes(key))[:32]


@lru_cache(4096)
def certified_key(certificate: str) -> PublicKey:
    key = x509.load_pem_x509_certificate(certificate.encode()).public_key()
    assert isinstance(key, PublicKey)
    return key


def expiry(certificate: str) -> datetime:
    return x509.load_pem_x509_certificate(certificate.encode()).not_valid_after_utc


def is_due_for_renewal(certificate: str) -> bool:
    return expiry(certificate) - datetime.now(UTC) < RENEW_BEFORE


class Address(Record):
    """Where a coordinator is, and the only certificate authority that may vouch for it."""

    host: str
    port: int
    authority: str  # PEM

    @property
    def fingerprint(self) -> str:
        """Of the key that signs the coordinator's certificates and models."""
        return fingerprint(certified_key(self.authority))

    @property
    def url(self) -> str:
        return f"https://[{self.host}]:{self.port}" if ":" in self.host else f"https://{self.host}:{self.port}"


class Invite(Record):
    site: Name
    secret: bytes
    coordinator: Address

    def token(self) -> str:
        return _TOKEN_PREFIX + base64.urlsafe_b64encode(self.model_dump_json().encode()).decode().rstrip("=")

    @classmethod
    def from_token(cls, token: str) -> Self:
        text = "".join(token.split()).strip("\"'`").removeprefix(_TOKEN_PREFIX)  # mail programs wrap long lines
        if re.match(r"pleura\d+\.", text):
            raise PleuraError("That invite is from a newer pleura. Upgrade this one.")
        try:
            return cls.model_validate_json(base64.urlsafe_b64decode(text + "=="))
        except ValueError as error:
            raise PleuraError("That is not a whole invite. Copy all that `coordinator invite` printed.") from error
