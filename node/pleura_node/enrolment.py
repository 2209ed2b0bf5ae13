"""Trading an invite for a certificate. The site's key is made here and never leaves."""

import httpx
from cryptography import x509
from cryptography.hazmat.primitives import hashes

from pleura_node.home import NodeHome, trusting_only
from pleura_shared.errors import PleuraError
from pleura_shared.files import write_atomically
from pleura_shared.identity import PEM, Invite, own_key
from pleura_shared.wire import Enrolment


def enrol(home: NodeHome, invite: Invite) -> None:
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, invite.site)])
    request = x509.CertificateSigningRequestBuilder(name).sign(own_key(home.key), hashes.SHA384())
    body = Enrolment(secret=invite.secret, signing_request=request.public_bytes(PEM)).model_dump_json()
    url = invite.coordinator.url
    try:
        response = httpx.post(f"{url}/enrol", content=body, verify=trusting_only(invite.coordinator), timeout=60)
    except httpx.HTTPError as error:
        raise PleuraError(
            f"Could not enrol at {url}: {error}. Check that the coordinator is serving, that this machine may "
            "reach that port, and that its clock is right. The invite is still good."
        ) from error
    if not response.is_success:
        raise PleuraError(f"The coordinator refused the invite: {response.text[:200]}")
    write_atomically(home.certificate, response.content, private=True)
