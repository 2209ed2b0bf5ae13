"""The storage service. A film is acknowledged only once it is safely on disk."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pydicom import uid
from pynetdicom import AE, ALL_TRANSFER_SYNTAXES, evt
from pynetdicom.sop_class import Verification  # type: ignore[attr-defined]

from pleura_node.pacs.peers import Caller
from pleura_shared.errors import PleuraError
from pleura_shared.files import write_atomically
from pleura_shared.identity import digest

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


@contextmanager
def receiving(inbox: Path, title: str, interface: str, port: int, callers: list[Caller]) -> Iterator[None]:
    entity = AE(title)
    entity.maximum_associations, entity.maximum_pdu_size = MAX_ASSOCIATIONS, 2**20
    entity.add_supported_context(Verification)
    for sop_class in _CLASSES:
        entity.add_supported_context(sop_class, list(dict.fromkeys(_SYNTAXES)))
    handlers: list = [(evt.EVT_REQUESTED, _admit, [callers]), (evt.EVT_C_STORE, _store, [inbox])]
    try:
        entity.start_server((interface, port), block=False, evt_handlers=handlers)
    except OSError as error:
        raise PleuraError(f"Cannot listen on {interface}, port {port}: {error.strerror}.") from error
    try:
        yield
    finally:
        entity.shutdown()


def _admit(event: evt.Event, callers: list[Caller]) -> None:
    requestor = event.assoc.requestor
    title = getattr(requestor.primitive, "calling_ae_title", "")
    if not any(caller.matches(title, requestor.address) for caller in callers):
        log.warning("Refused %r at %s, which no --allow names.", title, requestor.address)
        event.assoc.acse.send_reject(*_UNKNOWN_CALLER)
        event.assoc.kill()


def _store(event: evt.Event, inbox: Path) -> int:
    """The name holds the UID, to find the film in the PACS, and a digest, for UIDs can repeat."""
    content = event.encoded_dataset()
    if len(content) > MAX_BYTES:
        log.warning("Refused a film of over %d MiB.", MAX_BYTES // 2**20)
        return _OUT_OF_RESOURCES
    image_uid = re.sub(r"[^0-9.]", "", str(event.file_meta.MediaStorageSOPInstanceUID)).strip(".")[:64]
    try:
        write_atomically(inbox / f"{image_uid or 0}-{digest(content)[:12]}.dcm", content, private=True)
    except OSError as error:
        log.warning("Refused a film, so that its sender will try again: %s.", error.strerror)
        return _OUT_OF_RESOURCES
    return _STORED
