"""The storage service. A film is acknowledged only once it is safely on disk."""

import logging
import socketserver
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from pydicom import uid
from pynetdicom import AE, ALL_TRANSFER_SYNTAXES, evt
from pynetdicom.sop_class import Verification  # type: ignore[attr-defined]
from pynetdicom.transport import ThreadedAssociationServer

from pleura_node.pacs.inbox import Inbox
from pleura_node.pacs.peers import Caller
from pleura_node.pacs.tls import HANDSHAKE_SECONDS, Tls, in_words
from pleura_shared.errors import PleuraError

MAX_BYTES, MAX_ASSOCIATIONS = 256 * 2**20, 32
_CLASSES = (
    uid.ComputedRadiographyImageStorage,
    uid.DigitalXRayImageStorageForPresentation,
    uid.DigitalXRayImageStorageForProcessing,
    uid.SecondaryCaptureImageStorage,
)
# The first that a sender also offers is taken, so it is never asked to compress, least of all with loss.
_SYNTAXES = [uid.ExplicitVRLittleEndian, uid.ImplicitVRLittleEndian, uid.JPEGLSLossless, uid.JPEGLosslessSV1]
_SYNTAXES += [uid.JPEG2000Lossless, uid.RLELossless, uid.HTJ2KLossless, *map(uid.UID, ALL_TRANSFER_SYNTAXES)]
_STORED, _OUT_OF_RESOURCES = 0x0000, 0xA700  # PS3.4 B.2.3
_UNKNOWN_CALLER = (0x01, 0x01, 0x03)  # PS3.8 9.3.4: rejected for good, by us, calling title not recognised
log = logging.getLogger(__name__)


class _Server(ThreadedAssociationServer):
    """Each handshake has a thread. pynetdicom's are all in one, where a silent caller would shut out the others."""

    daemon_threads = True
    request_queue_size = MAX_ASSOCIATIONS
    tls: Tls | None = None

    def finish_request(self, request: Any, client_address: Any) -> None:
        if self.tls:
            request.settimeout(HANDSHAKE_SECONDS)
            try:
                request = self.tls.server.wrap_socket(request, server_side=True)
            except OSError as error:
                log.warning("Refused %s, whose TLS handshake failed (%s).", client_address[0], in_words(error))
                return
            request.settimeout(self.ae.network_timeout)
        super().finish_request(request, client_address)

    def shutdown(self) -> None:
        socketserver.BaseServer.shutdown(self)  # pynetdicom's own is only for a server that it started
        self.server_close()


@contextmanager
def receiving(
    inbox: Inbox, title: str, interface: str, port: int, callers: list[Caller], tls: Tls | None
) -> Iterator[None]:
    entity = AE(title)
    entity.maximum_associations, entity.maximum_pdu_size = MAX_ASSOCIATIONS, 2**20
    entity.add_supported_context(Verification)
    for sop_class in _CLASSES:
        entity.add_supported_context(sop_class, list(dict.fromkeys(_SYNTAXES)))
    handlers: list = [(evt.EVT_REQUESTED, _admit, [callers]), (evt.EVT_C_STORE, _store, [inbox])]
    try:
        server = entity.make_server((interface, port), evt_handlers=handlers, server_class=_Server)
    except OSError as error:
        raise PleuraError(f"Cannot listen on {interface}, port {port}: {error.strerror}.") from error
    assert isinstance(server, _Server)
    server.tls = tls
    threading.Thread(target=server.serve_forever, daemon=True).start()
    try:
        yield
    finally:
        server.shutdown()
        entity.shutdown()


def _admit(event: evt.Event, callers: list[Caller]) -> None:
    requestor = event.assoc.requestor
    title = getattr(requestor.primitive, "calling_ae_title", "")
    if not any(caller.matches(title, requestor.address) for caller in callers):
        log.warning("Refused %r at %s, which no --allow names.", title, requestor.address)
        event.assoc.acse.send_reject(*_UNKNOWN_CALLER)
        event.assoc.kill()


def _store(event: evt.Event, inbox: Inbox) -> int:
    try:
        content = event.encoded_dataset()
        if len(content) > MAX_BYTES:
            log.warning("Refused a film of over %d MiB.", MAX_BYTES // 2**20)
            return _OUT_OF_RESOURCES
        inbox.add(str(event.file_meta.MediaStorageSOPInstanceUID), content)
    except (OSError, MemoryError) as error:
        log.warning("Refused a film, so that its sender will try again: %s.", getattr(error, "strerror", "no memory"))
        return _OUT_OF_RESOURCES
    return _STORED
