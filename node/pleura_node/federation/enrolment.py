"""Getting a certificate, by an invite or to replace one that will expire. The site's key is made here, and stays."""

import httpx
from cryptography import x509
from cryptography.hazmat.primitives import hashes

from pleura_node.federation.connection_errors import describe
from pleura_node.federation.home import NodeHome, trusting_only
from pleura_node.federation.response_limit import limit_responses
from pleura_shared.errors import PleuraError
from pleura_shared.files import write_atomically
from pleura_shared.identity import PEM, Address, Invite, is_due_for_renewal, own_key
from pleura_shared.protocol.messages import HEADERS, MAX_ENROLMENT_BYTES, Enrolment

_EXPLAINED = (400, 403, 429, 507)  # the coordinator's answer is a reason in words


def enrol(home: NodeHome, invite: Invite) -> None:
    try:
        _fetch_certificate(home, invite.coordinator, invite.secret)
    except httpx.HTTPError as error:
        if isinstance(error, httpx.HTTPStatusError) and error.response.status_code in _EXPLAINED:
            raise PleuraError(f"The coordinator refused the invite: {error.response.text[:200]}") from error
        raise PleuraError(f"Could not enrol at {invite.coordinator.url}: {describe(error)}.") from error


def renew_if_due(home: NodeHome, coordinator: Address) -> None:
    """The key is the proof, so this works even if the node was off when its certificate expired."""
    if is_due_for_renewal(home.certificate.read_text()):
        _fetch_certificate(home, coordinator, b"")


def _fetch_certificate(home: NodeHome, coordinator: Address, secret: bytes) -> None:
    request = x509.CertificateSigningRequestBuilder(x509.Name([])).sign(own_key(home.key), hashes.SHA384())
    body = Enrolment(secret=secret, signing_request=request.public_bytes(PEM)).model_dump_json()
    with httpx.Client(headers=HEADERS, verify=trusting_only(coordinator), timeout=30) as client:
        limit_responses(client, MAX_ENROLMENT_BYTES)
        response = client.post(f"{coordinator.url}/enrol", content=body)
    write_atomically(home.certificate, response.raise_for_status().content, private=True)
