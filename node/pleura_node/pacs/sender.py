"""Emptying the outbox. An object is deleted only once the destination says that it has stored it."""

import logging
import threading
from pathlib import Path

import pydicom
from pydicom import config, uid
from pydicom.datadict import dictionary_VR
from pydicom.dataelem import DataElement
from pynetdicom import AE
from pynetdicom.association import Association
from pynetdicom.status import code_to_category

from pleura_node.imaging.identity import identity
from pleura_node.pacs.peers import Destination
from pleura_node.pacs.retries import Retries, longer
from pleura_node.pacs.tls import Tls

_CLASSES = (uid.SegmentationStorage, uid.ComprehensiveSRStorage, uid.SecondaryCaptureImageStorage)
_IDLE_SECONDS, _CONNECT_SECONDS = 0.2, 10
log = logging.getLogger(__name__)


class _Unreachable(Exception):
    """No association could be made. The text says why."""


class Sender:
    def __init__(self, outbox: Path, title: str, destination: Destination, tls: Tls | None) -> None:
        self._outbox, self._destination, self._tls = outbox, destination, tls
        self._retries, self._last_warning = Retries(), ""
        self._entity = AE(title)
        self._entity.connection_timeout = _CONNECT_SECONDS
        for sop_class in _CLASSES:
            self._entity.add_requested_context(sop_class, [uid.ExplicitVRLittleEndian, uid.ImplicitVRLittleEndian])

    def run(self, stop: threading.Event) -> None:
        pause = 0.0
        while not stop.wait(pause or _IDLE_SECONDS):
            try:
                self._send_all(self._retries.due(sorted(self._outbox.glob("*.dcm"))))
                pause = 0
            except Exception as error:  # the thread must outlive anything
                self._warn(str(error) if isinstance(error, _Unreachable | OSError) else type(error).__name__)
                pause = longer(pause)

    def _send_all(self, paths: list[Path]) -> None:
        """An object that is refused, or on which the destination aborts, waits its turn behind the others."""
        if not paths:
            return
        association = self._associate()
        try:
            for path in paths:
                if not association.is_established:
                    break
                if fault := self._send(association, path):
                    self._retries.postpone(path)
                    self._warn(fault)
                else:
                    path.unlink(missing_ok=True)
                    self._retries.forget(path)
        finally:
            association.release()
        if not any(self._outbox.glob("*.dcm")):
            self._last_warning = ""

    def _associate(self) -> Association:
        host, port = self._destination.host, self._destination.port
        tls_args = (self._tls.client, host) if self._tls else None
        association = self._entity.associate(host, port, ae_title=self._destination.title, tls_args=tls_args)
        if association.is_established:
            return association
        if association.is_rejected:
            raise _Unreachable(f"it rejected us; have it accept the title {self._entity.ae_title}, and check its own")
        if association.rejected_contexts:
            raise _Unreachable("it takes none of SEG, Comprehensive SR and Secondary Capture")
        if self._tls:
            raise _Unreachable(self._tls.fault_with(host, port) or "it hung up; check that it trusts our certificate")
        raise _Unreachable("it does not answer, or it wants TLS")

    def _send(self, association: Association, path: Path) -> str:
        """The fault, if the object should be tried again."""
        try:
            dataset = _read_for_sending(path)
            if dataset.SOPClassUID not in {context.abstract_syntax for context in association.accepted_contexts}:
                if dataset.SOPClassUID != uid.SecondaryCaptureImageStorage:
                    return f"it does not accept {dataset.SOPClassUID.name}"
                log.info("%s takes no Secondary Capture, so %s is not sent.", self._destination, path.name)
                return ""
            status = association.send_c_store(dataset).get("Status")
        except Exception as error:  # a damaged file; the error's text may quote it
            return f"{path.name} could not be sent ({type(error).__name__})"
        if status is None:
            association.abort()  # at once, or the next object would be blamed too
            return "the connection broke"
        if code_to_category(status) not in ("Success", "Warning"):
            return f"it refused an object, with status {status:#06x}"
        return ""

    def _warn(self, fault: str) -> None:
        if fault != self._last_warning:
            message = "Could not send to %s: %s. Results wait in %s, and are tried again."
            log.warning(message, self._destination, fault, self._outbox)
        self._last_warning = fault


def _read_for_sending(path: Path) -> pydicom.Dataset:
    """For a destination that wants implicit VR, pydicom would decode and encode all text. Bytes it leaves alone."""
    dataset = pydicom.dcmread(path)
    for keyword, value in identity(dataset).items():
        dataset.add(DataElement(keyword, dictionary_VR(keyword), value, validation_mode=config.IGNORE))
    return dataset
