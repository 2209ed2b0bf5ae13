"""DICOM over TLS 1.2 or later, in which each side shows a certificate (PS3.15 B.12)."""

import socket
import ssl
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from pleura_shared.errors import PleuraError

HANDSHAKE_SECONDS = 10
_CIPHERS = "ECDHE+AESGCM:ECDHE+CHACHA20:DHE+AESGCM"  # for TLS 1.2: forward secrecy and AEAD, as BCP 195 asks


@dataclass(frozen=True)
class Tls:
    server: ssl.SSLContext
    client: ssl.SSLContext

    @classmethod
    def load(cls, certificate: Path | None, key: Path | None, authority: Path | None) -> Self | None:
        """All are PEM files. Only `authority` is trusted: it holds the peers' own certificates, or their issuer's."""
        if not (certificate or key or authority):
            return None
        if not (certificate and key and authority):
            raise PleuraError("TLS needs all three of a certificate, its key, and the certificates to trust.")
        server, client = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        for context in (server, client):
            _configure(context, certificate, key, authority)
        return cls(server, client)

    def fault_with(self, host: str, port: int) -> str:
        """Why a handshake fails, if it does. pynetdicom keeps that to itself."""
        try:
            with socket.create_connection((host, port), HANDSHAKE_SECONDS) as connection:
                try:
                    self.client.wrap_socket(connection, server_hostname=host).close()
                except OSError as error:
                    return f"the TLS handshake failed ({in_words(error)})"
        except OSError:
            return "it does not answer"
        return ""


def in_words(error: OSError) -> str:
    if isinstance(error, ssl.SSLCertVerificationError):
        return f"its certificate is not accepted: {error.verify_message.rstrip('.')}"
    reason = getattr(error, "reason", None) or error.strerror or str(error)
    return reason.replace("_", " ").lower()


def _configure(context: ssl.SSLContext, certificate: Path, key: Path, authority: Path) -> None:
    def refuse_passphrase() -> str:
        raise PleuraError(f"{key} needs a passphrase, which a service cannot be asked for. Save it without one.")

    context.minimum_version = ssl.TLSVersion.TLSv1_2
    context.set_ciphers(_CIPHERS)
    context.verify_mode = ssl.CERT_REQUIRED
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    try:
        context.load_cert_chain(certificate, key, refuse_passphrase)
    except OSError as error:
        raise PleuraError(
            f"{certificate} and {key} are not a PEM certificate and its key: {in_words(error)}."
        ) from error
    try:
        context.load_verify_locations(authority)
    except OSError as error:
        raise PleuraError(f"{authority} gives no PEM certificate to trust: {in_words(error)}.") from error
