"""Who is invited, and who has enrolled."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric import ec
from pydantic import Field

from pleura_coordinator.state.certificate_authority import CertificateAuthority
from pleura_shared.errors import PleuraError
from pleura_shared.identity import PublicKey, certified_key, digest, is_due_for_renewal
from pleura_shared.locks import lock
from pleura_shared.protocol.messages import Enrolment
from pleura_shared.records import Name, Record, Stored

INVITE_LIFETIME = timedelta(days=7)


class Invitation(Record):
    secret_sha256: str
    expires: datetime


class Member(Record):
    certificate: str  # PEM
    secret_sha256: str  # of the invite that it used

    @property
    def key(self) -> PublicKey:
        return certified_key(self.certificate)


class Listing(Stored):
    invited: dict[Name, Invitation] = Field(default_factory=dict)
    members: dict[Name, Member] = Field(default_factory=dict)


class Roster:
    """One file, which `serve` and the operator's commands share."""

    def __init__(self, home: Path) -> None:
        self._home, self._path = home, home / "roster.json"

    def read(self) -> Listing:
        return _parse(self._path.read_bytes(), self._path) if self._path.exists() else Listing()

    def invite(self, site: str) -> bytes:
        """A new secret, which replaces the site's unused one. Only its hash is kept."""
        secret = secrets.token_bytes(24)
        with self._editing() as listing:
            listing.invited[site] = Invitation(
                secret_sha256=digest(secret), expires=datetime.now(UTC) + INVITE_LIFETIME
            )
        return secret

    def revoke(self, site: str) -> None:
        with self._editing() as listing:
            invitation, member = listing.invited.pop(site, None), listing.members.pop(site, None)
            if not (invitation or member):
                raise PleuraError(f"There is no site named {site!r}. `pleura coordinator status` lists them.")

    def enrol(self, enrolment: Enrolment) -> str:
        """The site's certificate. A member's key can always ask again, in case an answer was lost, or to renew."""
        key, secret = _requested_key(enrolment), digest(enrolment.secret)
        with self._editing() as listing:
            holder = next((name for name, member in listing.members.items() if member.key == key), None)
            site = next((name for name, invite in listing.invited.items() if invite.secret_sha256 == secret), None)
            if site:
                if listing.invited.pop(site).expires < datetime.now(UTC):
                    raise PleuraError("it has expired. Ask for a new one.")
                if holder not in (None, site):
                    raise PleuraError("this key belongs to another site. Use a new --home.")
            elif holder and (not enrolment.secret or secret == listing.members[holder].secret_sha256):
                site, member = holder, listing.members[holder]
                if not is_due_for_renewal(member.certificate):
                    return member.certificate
                secret = member.secret_sha256
            else:
                raise PleuraError("it was used already, replaced or revoked. Ask for a new one.")
            certificate = CertificateAuthority(self._home).certify_site(site, key).decode()
            listing.members[site] = Member(certificate=certificate, secret_sha256=secret)
        return certificate

    @contextmanager
    def _editing(self) -> Iterator[Listing]:
        with lock(self._home / "roster.lock"):
            listing = self.read().model_copy(deep=True)
            yield listing
            listing.store(self._path)


_parse = lru_cache(1)(Listing.parse)


def _requested_key(enrolment: Enrolment) -> PublicKey:
    try:
        request = x509.load_pem_x509_csr(enrolment.signing_request)
        key = request.public_key()
        if request.is_signature_valid and isinstance(key, PublicKey) and isinstance(key.curve, ec.SECP384R1):
            return key
    except (ValueError, UnsupportedAlgorithm):
        pass
    raise PleuraError("it did not come with a signing request for a P-384 key.")
