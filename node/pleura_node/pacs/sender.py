"""Emptying the outbox. An object is deleted only once the destination says that it has stored it."""

import logging
import threading
from pathlib import Path

from pydicom import uid
from pynetdicom import AE
from pynetdicom.association import Association
from pynetdicom.status import code_to_category

from pleura_node.pacs.peers import Destination

_SOONEST_RETRY, _LATEST_RETRY = 1.0, 60.0
log = logging.getLogger(__name__)


def keep_sending(outbox: Path, title: str, destination: Destination, stop: threading.Event) -> None:
    entity = AE(title)
    entity.connection_timeout = 10
    for sop_class in (uid.SegmentationStorage, uid.ComprehensiveSRStorage):
        entity.add_requested_context(sop_class, [uid.ExplicitVRLittleEndian, uid.ImplicitVRLittleEndian])
    pause, last_fault = 0.0, ""
    while not stop.wait(pause or 0.2):
        fault = _send_all(entity, destination, sorted(outbox.glob("*.dcm")))
        if fault and fault != last_fault:
            log.warning(
                "Could not send to %s: %s. Results wait in %s, and are tried again.", destination, fault, outbox
            )
        pause, last_fault = min(_LATEST_RETRY, max(_SOONEST_RETRY, 2 * pause)) if fault else 0, fault


def _send_all(entity: AE, destination: Destination, paths: list[Path]) -> str:
    """The last fault, if there was one. An object that is refused does not hold up the others."""
    if not paths:
        return ""
    try:
        association = entity.associate(destination.host, destination.port, ae_title=destination.title)
    except OSError as error:
        return str(error)
    if association.is_rejected:
        return f"it rejected us; have it accept the title {entity.ae_title}, and check its own"
    if not association.is_established:
        return "it does not answer, or takes neither SEG nor SR"
    faults = [_send(association, path) for path in paths if association.is_established]
    association.release()
    return next(filter(None, faults), "")


def _send(association: Association, path: Path) -> str:
    try:
        status = association.send_c_store(path).get("Status")
        if status is None:
            return "the connection broke"
        if code_to_category(status) not in ("Success", "Warning"):
            return f"it refused an object, with status {status:#06x}"
        path.unlink()
    except Exception as error:  # the thread must outlive a class that is not accepted, or a damaged file
        return f"an object could not be sent ({type(error).__name__}); check that it accepts SEG and Comprehensive SR"
    return ""
