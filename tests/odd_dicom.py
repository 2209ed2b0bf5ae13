"""DICOM as faulty writers make it, and an outside check of ours."""

import shutil
import subprocess

import pytest
from pydicom.charset import convert_encodings, default_encoding
from pydicom.dataelem import RawDataElement
from pydicom.tag import Tag


def with_bytes(dataset, keyword, vr, value):
    """The value is saved as it is, so the character set must be set before."""
    declared = dataset.get("SpecificCharacterSet")
    dataset.set_original_encoding(False, True, convert_encodings(declared) if declared else default_encoding)
    dataset["PixelData"].VR = "OW"
    value += b" " * (len(value) % 2)
    dataset[keyword] = RawDataElement(Tag(keyword), vr, len(value), value, 0, False, True)
    return dataset


def assert_conformant(*paths):
    if not shutil.which("dciodvfy"):
        pytest.skip("dciodvfy, from dicom3tools, is not installed")
    assert paths
    for path in paths:
        verdict = subprocess.run(["dciodvfy", path], capture_output=True, errors="replace").stderr
        assert not [line for line in verdict.splitlines() if line.startswith("Error")], path
