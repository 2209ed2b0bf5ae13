import os

os.environ["OMP_WAIT_POLICY"] = "PASSIVE"  # before torch loads: two workers' threads would spin against each other
os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # ONNX Runtime, which checks the export, reports to its maker by default

import shutil
from pathlib import Path

import pytest
from hypothesis import settings

from pleura.phantom_sites import PhantomSite
from pleura_node.privacy.witness import FOLDER_VARIABLE
from pleura_shared.phantom import Scanner
from processes import Command

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _own_witnesses(tmp_path_factory):
    os.environ[FOLDER_VARIABLE] = str(tmp_path_factory.mktemp("witness"))
    os.environ["no_proxy"] = "127.0.0.1,localhost"


@pytest.fixture(scope="session")
def public_data():
    """A folder with cxr/, dicom/ and not-frontal/. Its terms keep it out of the repository."""
    if not (folder := os.environ.get("PLEURA_TEST_DATA")):
        pytest.skip("PLEURA_TEST_DATA is not set")
    return Path(folder)


@pytest.fixture(scope="session")
def phantom_site(tmp_path_factory):
    """Six labelled patients. Copy it before changing it."""
    return PhantomSite(Scanner()).write(tmp_path_factory.mktemp("sites") / "north", range(6))


@pytest.fixture
def start():
    """Starts a command, which is killed when the test ends. What it said is shown if the test fails."""
    commands = []

    def begin(*arguments, **options):
        commands.append(Command(*arguments, **options))
        return commands[-1]

    yield begin
    for command in commands:
        command.kill()
        print(command.err[-600:])


@pytest.fixture(scope="session")
def browser():
    from pages import chromium

    if not (shutil.which("chromium") and shutil.which("chromedriver")):
        pytest.skip("not installed: chromium, chromedriver")
    with chromium() as driver:
        yield driver
