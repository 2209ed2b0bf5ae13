"""`pleura listen` over TLS, with DCMTK at the other end."""

import datetime
import ipaddress
import socket
import subprocess
from pathlib import Path

import pydicom
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from pleura_node.pacs.tls import Tls
from pleura_shared.errors import PleuraError
from processes import free_port
from support import is_open, needs, radiograph, save, wait_for

STORESCU, STORESCP = "/usr/bin/storescu", "/usr/bin/storescp"  # pynetdicom installs programs of these names too


@pytest.fixture(scope="module")
def pem(tmp_path_factory):
    """A self-signed certificate and its key for each party. The one of `elsewhere` names another address."""
    folder, now = tmp_path_factory.mktemp("pem"), datetime.datetime.now(datetime.UTC)
    for party in ("pleura", "pacs", "stranger", "elsewhere"):
        key, name = rsa.generate_private_key(65537, 2048), x509.Name.from_rfc4514_string(f"CN={party}")
        address = x509.IPAddress(ipaddress.ip_address("127.0.0.2" if party == "elsewhere" else "127.0.0.1"))
        day = datetime.timedelta(days=1)
        builder = x509.CertificateBuilder(
            name, name, key.public_key(), x509.random_serial_number(), now - day, now + day
        )
        certificate = builder.add_extension(x509.SubjectAlternativeName([address]), False).sign(key, hashes.SHA256())
        text = serialization.Encoding.PEM
        (folder / f"{party}.crt").write_bytes(certificate.public_bytes(text))
        secret = key.private_bytes(text, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
        (folder / f"{party}.key").write_bytes(secret)
    (folder / "trusted.crt").write_text((folder / "pacs.crt").read_text() + (folder / "elsewhere.crt").read_text())
    return folder


@needs(STORESCU, STORESCP)
def test_only_trusted_peers_send_films_and_get_results(pem, start, tmp_path):
    port, pacs_port, received = free_port(), free_port(), tmp_path / "received"
    received.mkdir()
    film = save(radiograph(patient="MARKER"), tmp_path / "film.dcm")
    tls = "--tls-cert", pem / "pleura.crt", "--tls-key", pem / "pleura.key", "--tls-ca", pem / "trusted.crt"
    peers = "--allow", "PACS", "--send-to", f"PACS@127.0.0.1:{pacs_port}"
    listener = start("listen", "--out", tmp_path / "out", "--port", port, *peers, *tls)
    wait_for(lambda: "with TLS" in listener.err or not listener.running)

    def showing(party):
        return "+tls", pem / f"{party}.key", pem / f"{party}.crt", "+cf", pem / "pleura.crt"

    def sends(*security):
        command = [STORESCU, *security, "-aet", "PACS", "127.0.0.1", str(port), film]
        return subprocess.run(command, capture_output=True, timeout=60).returncode == 0

    def as_destination(party, until):
        with subprocess.Popen([STORESCP, "-q", *showing(party), "-od", received, str(pacs_port)]) as destination:
            try:
                wait_for(until)
            finally:
                destination.kill()

    assert [sends(), sends("+tla", "+cf", pem / "pleura.crt"), sends(*showing("stranger"))] == [False] * 3
    wait_for(lambda: listener.err.count("TLS handshake failed") == 3)
    with socket.create_connection(("127.0.0.1", port)):  # a caller that says nothing holds up no other
        assert sends(*showing("pacs"))
        assert listener.err.count("Refused") == 3
    as_destination("elsewhere", until=lambda: "IP address mismatch" in listener.err)
    assert not any(received.iterdir())
    as_destination("pacs", until=lambda: not any((tmp_path / "out" / "outbox").iterdir()))
    objects = [pydicom.dcmread(path) for path in received.iterdir()]
    assert sorted((one.Modality, one.PatientID) for one in objects) == [(m, "MARKER") for m in ("OT", "SEG", "SR")]

    listener.process.terminate()
    assert listener.wait() == 0
    assert "Traceback" not in listener.err
    assert not is_open(port)


def test_files_that_cannot_serve_are_explained(pem):
    for files, message in (
        (("pleura.crt", "pleura.key", None), "all three"),
        (("pleura.crt", "pacs.key", "pacs.crt"), "not a PEM certificate and its key: key values mismatch"),
        (("pleura.crt", "pleura.key", "pacs.key"), "no PEM certificate to trust"),
    ):
        with pytest.raises(PleuraError, match=message):
            Tls.load(*(name and Path(pem, name) for name in files))
