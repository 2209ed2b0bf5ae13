"""The federation's own certificate authority."""

import ipaddress
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes

from pleura_shared.files import write_atomically
from pleura_shared.identity import PEM, PublicKey, own_key

LIFETIME = timedelta(days=90)
_NEVER = datetime(9999, 12, 31, 23, 59, 59, tzinfo=UTC)  # RFC 5280 4.1.2.5. Sites pin the authority, so it must last.
_NAME = "pleura coordinator authority"


class CertificateAuthority:
    def __init__(self, home: Path) -> None:
        """Makes its key and certificate if `home` has none."""
        self.key, self.certificate_file = own_key(home / "authority.key"), home / "authority.crt"
        if not self.certificate_file.exists():
            only_signs = x509.KeyUsage(
                digital_signature=True,
                key_cert_sign=True,
                crl_sign=True,
                content_commitment=False,
                key_encipherment=False,
                data_encipherment=False,
                key_agreement=False,
                encipher_only=False,
                decipher_only=False,
            )
            extensions = [x509.BasicConstraints(ca=True, path_length=0), only_signs]
            write_atomically(self.certificate_file, self._issue(_NAME, self.key.public_key(), extensions), private=True)

    def certify_server(self, host: str, key: PublicKey) -> bytes:
        try:
            name: x509.GeneralName = x509.IPAddress(ipaddress.ip_address(host))
        except ValueError:
            name = x509.DNSName(host)
        usage = x509.ExtendedKeyUsage([x509.ExtendedKeyUsageOID.SERVER_AUTH])
        return self._issue("pleura coordinator", key, [usage, x509.SubjectAlternativeName([name])])

    def certify_site(self, site: str, key: PublicKey) -> bytes:
        return self._issue(site, key, [x509.ExtendedKeyUsage([x509.ExtendedKeyUsageOID.CLIENT_AUTH])])

    def _issue(self, subject: str, key: PublicKey, extensions: list[x509.ExtensionType]) -> bytes:
        now, is_own = datetime.now(UTC), key == self.key.public_key()
        builder = x509.CertificateBuilder(
            issuer_name=_common_name(_NAME),
            subject_name=_common_name(subject),
            public_key=key,
            serial_number=x509.random_serial_number(),
            not_valid_before=now - timedelta(days=1),
            not_valid_after=_NEVER if is_own else now + LIFETIME,
        )
        identifiers = [
            x509.SubjectKeyIdentifier.from_public_key(key),
            x509.AuthorityKeyIdentifier.from_issuer_public_key(self.key.public_key()),
        ]
        for extension in (*extensions, *identifiers):
            builder = builder.add_extension(extension, isinstance(extension, x509.BasicConstraints | x509.KeyUsage))
        return builder.sign(self.key, hashes.SHA384()).public_bytes(PEM)


def _common_name(text: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, text)])
