"""`pleura listen`, between real DICOM peers on loopback."""

import io
import json
import subprocess
from types import SimpleNamespace

import highdicom
import httpx
import pydicom
import pytest
from pydicom import uid
from pynetdicom import AE, evt

from mishaps import faulty_decoder
from odd_dicom import with_bytes
from pleura_node.pacs.inbox import MAX_CRASHES
from pleura_node.pacs.peers import Caller, Destination
from pleura_node.segmentation.dicom_form import to_bytes
from pleura_shared.errors import PleuraError
from processes import free_port
from support import is_open, needs, overlap, phantom, radiograph, read_results, wait_for


@pytest.fixture
def listener(start, tmp_path):
    def begin(destination, *options, prepare=None):
        send_to = f"PACS@127.0.0.1:{destination}"
        arguments = "--out", tmp_path / "out", "--port", begin.port, "--send-to", send_to, *options
        command = start("listen", *arguments, prepare=prepare)
        wait_for(lambda: "Listening" in command.err or not command.running)
        return command

    begin.port = free_port()
    return begin


@pytest.fixture
def pacs():
    """A destination that wants implicit VR, and aborts on the patient POISON."""

    def keep(event):
        raw_name = event.dataset.get_item("PatientName").value
        if event.dataset.PatientID == "POISON":
            event.assoc.abort()
        else:
            held[event.dataset.SOPInstanceUID] = event.dataset.PatientID
            names.add(raw_name)
        return 0

    held, names, entity = {}, set(), AE("PACS")
    for sop_class in (uid.SegmentationStorage, uid.ComprehensiveSRStorage, uid.SecondaryCaptureImageStorage):
        entity.add_supported_context(sop_class, uid.ImplicitVRLittleEndian)
    server = entity.start_server(("127.0.0.1", 0), block=False, evt_handlers=[(evt.EVT_C_STORE, keep)])
    yield SimpleNamespace(port=server.server_address[1], patients=lambda: sorted(held.values()), names=names)
    entity.shutdown()


def store(port, dataset, title="PACS", source="127.0.0.1"):
    """The status, or None if the listener will not talk."""
    entity = AE(title)
    entity.add_requested_context(dataset.SOPClassUID, dataset.file_meta.TransferSyntaxUID)
    association = entity.associate("127.0.0.1", port, bind_address=(source, 0))
    if not association.is_established:
        return None
    status = association.send_c_store(dataset).Status
    association.release()
    return status


@needs("Orthanc")
def test_a_round_trip_through_orthanc(listener, tmp_path):
    dicom_port, http_port = free_port(), free_port()
    settings = {
        "StorageDirectory": str(tmp_path / "orthanc"),
        "DicomAet": "PACS",
        "DicomPort": dicom_port,
        "HttpPort": http_port,
        "RemoteAccessAllowed": False,
        "DicomAlwaysAllowStore": False,
        "DicomCheckModalityHost": True,
        "DicomModalities": {"pleura": ["PLEURA", "127.0.0.1", listener.port]},
    }
    (tmp_path / "orthanc.json").write_text(json.dumps(settings))
    listener(dicom_port, "--allow", "PACS")
    films = [radiograph(patient="MARKER"), radiograph(patient="MARKER", inverse=True)]
    films[1].compress(uid.JPEGLSLossless)
    with (
        subprocess.Popen(["Orthanc", tmp_path / "orthanc.json"], stderr=subprocess.DEVNULL) as orthanc,
        httpx.Client(base_url=f"http://127.0.0.1:{http_port}", timeout=60) as pacs,
    ):
        try:
            wait_for(lambda: is_open(http_port))
            pacs.post("/modalities/pleura/echo", json={}).raise_for_status()
            sent = [pacs.post("/instances", content=to_bytes(film)).json()["ID"] for film in films]
            pacs.post("/modalities/pleura/store", json=sent).raise_for_status()
            wait_for(lambda: len(pacs.get("/instances").json()) == 8)
            assert len(pacs.get("/studies").json()) == 2
            held = [pacs.get(f"/instances/{one}/file").content for one in pacs.get("/instances").json()]
        finally:
            orthanc.kill()

    objects = {(one.StudyInstanceUID, one.Modality): one for one in map(pydicom.dcmread, map(io.BytesIO, held))}
    for film in films:
        seg = highdicom.seg.Segmentation.from_dataset(objects[film.StudyInstanceUID, "SEG"])
        lungs = seg.get_pixels_by_source_instance([film.SOPInstanceUID])[0, ..., :2].any(2)
        assert overlap(lungs, phantom()[1]["lungs"]) > 0.93
        assert objects[film.StudyInstanceUID, "SR"].PatientID == "MARKER"
        assert objects[film.StudyInstanceUID, "OT"].pixel_array.shape[2] == 3
    wait_for(lambda: len(read_results(tmp_path / "out")) == 2)


def test_nothing_is_lost_to_a_kill_or_to_a_destination_that_is_down_or_refuses(listener, tmp_path):
    port, received, attempts = free_port(), {}, []
    films = [radiograph(patient="MARKER") for _ in range(6)]
    first = listener(port, "--allow", "PACS")
    assert [store(listener.port, film) for film in films] == [0] * 6
    first.kill()
    second = listener(port, "--allow", "PACS")
    wait_for(lambda: "Could not send" in second.err)

    def refuse_at_first(event):
        attempts.append(event)
        if len(attempts) <= 3:
            return 0xA700
        received[event.dataset.SOPInstanceUID] = event.dataset.StudyInstanceUID
        return 0

    destination = AE("PACS")
    for sop_class in (uid.SegmentationStorage, uid.ComprehensiveSRStorage):
        destination.add_supported_context(sop_class, uid.ImplicitVRLittleEndian)
    destination.start_server(("127.0.0.1", port), block=False, evt_handlers=[(evt.EVT_C_STORE, refuse_at_first)])
    try:
        assert store(listener.port, films[0]) == 0  # a second time
        wait_for(lambda: len(received) >= 12 and not list((tmp_path / "out").glob("*box/*.dcm")))
    finally:
        destination.shutdown()
    assert sorted(received.values()) == sorted(film.StudyInstanceUID for film in films * 2)
    wait_for(lambda: len(read_results(tmp_path / "out")) == 6)
    assert "MARKER" not in first.err + second.err + (tmp_path / "out" / "report.html").read_text()


def test_an_object_on_which_the_destination_aborts_holds_up_no_other(listener, pacs, tmp_path):
    listener(pacs.port, "--allow", "PACS")
    poison, sound = radiograph(patient="POISON"), radiograph(patient="SOUND")
    poison.SOPInstanceUID, sound.SpecificCharacterSet = "1.1", "ISO_IR 192"  # so that its objects sort first
    assert store(listener.port, poison) == 0
    wait_for(lambda: len(list(tmp_path.glob("out/outbox/*.dcm"))) == 3)
    assert store(listener.port, with_bytes(sound, "PatientName", "PN", b"M\xfcller")) == 0
    wait_for(lambda: pacs.patients() == ["SOUND"] * 3)
    assert pacs.names == {b"M\xfcller"}
    wait_for(lambda: len(list(tmp_path.glob("out/outbox/*.dcm"))) == 3)
    assert not any(path.stat().st_mode & 0o077 for path in [tmp_path / "out", *tmp_path.glob("out/*/*")])


def test_a_film_gets_one_set_of_objects_in_any_syntax_and_another_with_its_uids_gets_its_own(listener, pacs, tmp_path):
    listener(pacs.port, "--allow", "PACS")
    film, other = radiograph(), radiograph(phantom(4)[0])
    other.update(
        {keyword: film[keyword].value for keyword in ("StudyInstanceUID", "SeriesInstanceUID", "SOPInstanceUID")}
    )
    assert store(listener.port, film) == 0
    film.compress(uid.JPEGLSNearLossless, jls_error=8, generate_instance_uid=False)
    assert [store(listener.port, one) for one in (film, other)] == [0, 0]
    wait_for(lambda: not list(tmp_path.glob("out/inbox/*.dcm")) and not list(tmp_path.glob("out/outbox/*.dcm")))
    assert len(pacs.patients()) == 6
    wait_for(lambda: len(read_results(tmp_path / "out")) == 2)


def test_no_film_is_lost_to_a_fault_and_none_stops_the_rest(listener, pacs, tmp_path):
    first = listener(pacs.port, "--allow", "PACS", prepare=faulty_decoder)
    cut, odd = radiograph(patient="CUT"), with_bytes(radiograph(patient="ODD"), "ImagerPixelSpacing", "FD", b"\1" * 6)
    cut.PixelData = cut.PixelData[:1000]
    assert [store(listener.port, film) for film in (radiograph(patient="HUNGRY"), cut, odd)] == [0] * 3
    wait_for(lambda: pacs.patients() == ["HUNGRY"] * 3 + ["ODD"] * 3)
    assert "not enough memory" in first.err

    first.kill()
    (tmp_path / "out" / "inbox" / "1.2-0.dcm").write_bytes(to_bytes(radiograph(patient="FATAL")))
    for _ in range(MAX_CRASHES):
        assert listener(pacs.port, "--allow", "PACS", prepare=faulty_decoder).wait() < 0
    listener(pacs.port, "--allow", "PACS", prepare=faulty_decoder)
    wait_for(lambda: len(read_results(tmp_path / "out")) == 4)
    assert sorted(row["status"] for row in read_results(tmp_path / "out").values()) == ["ok"] * 2 + ["skipped"] * 2
    assert sorted(pydicom.dcmread(path).PatientID for path in tmp_path.glob("out/set-aside/*")) == ["CUT", "FATAL"]


def test_only_listed_callers_and_radiographs_get_in(listener):
    command = listener(free_port(), "--allow", "PACS@127.0.0.1")
    assert store(listener.port, radiograph(), title="STRANGER") is None
    assert store(listener.port, radiograph(), source="127.0.0.2") is None
    assert "Refused 'STRANGER'" in command.err
    scan = radiograph()
    scan.SOPClassUID = uid.CTImageStorage
    assert store(listener.port, scan) is None
    assert not is_open(listener.port, "127.0.0.2")
    assert store(listener.port, radiograph()) == 0


def test_peers_are_checked():
    assert Destination.parse(" MY PACS@[::1]:104") == Destination("MY PACS", "::1", 104)
    for text in ("PACS", "PACS@host", "PACS@host:0", "@host:104", "A_TITLE_THAT_IS_TOO_LONG@host:104"):
        with pytest.raises(PleuraError):
            Destination.parse(text)
    with pytest.raises(PleuraError, match="Name its machine"):
        Caller.parse("PACS", "0.0.0.0")
