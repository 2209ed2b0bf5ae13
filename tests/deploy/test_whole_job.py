import json
import shutil
import subprocess
import sys

from support import pleura, read_results


def test_a_shortened_job_on_real_radiographs(public_data, tmp_path):
    """Three rounds and 25 films, where `benchmarks/whole_job.py` has the full run."""
    cxr, site, five = public_data / "cxr", tmp_path / "site", tmp_path / "five"
    federated, local = tmp_path / "fed.safetensors", tmp_path / "local.safetensors"
    pleura("simulate", cxr / "wingspan", cxr / "openist", cxr / "shenzhen", "--rounds", 3, "--out", federated)
    convert = [sys.executable, public_data / "tools" / "as_dicom.py", cxr / "montgomery", site]
    subprocess.run([*convert, "--limit", "25", "--side", "1024"], check=True)
    for folder in ("images", "lungs"):
        (five / folder).mkdir(parents=True)
        for path in sorted((site / folder).iterdir())[:5]:
            shutil.move(path, five / folder)
    pleura("adapt", five, "--model", federated, "--out", local)
    pleura("segment", site / "images", "--model", local, "--out", tmp_path / "results")

    assert [bool(row["seg"]) for row in read_results(tmp_path / "results").values()] == [True] * 20
    for model in (federated, local):
        scores = json.loads(pleura("evaluate", site, "--model", model, "--json"))
        assert scores["structures"]["lungs"]["jaccard"]["mean"] >= 92
