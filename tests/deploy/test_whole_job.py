import json
import shutil
import subprocess
import sys

from conventions import draw_lungs_tightly, lung_jaccard
from support import ROOT, pleura, read_results


def test_a_shortened_job_on_real_radiographs(public_data, tmp_path):
    """Four rounds and 25 films, where `benchmarks/whole_job.py` has the full run.

    All sites draw lungs in a way of their own, so each stage must learn to get its score.
    """
    cxr, site, five = public_data / "cxr", tmp_path / "site", tmp_path / "five"
    federated, local = tmp_path / "fed.safetensors", tmp_path / "local.safetensors"
    sources = [shutil.copytree(cxr / name, tmp_path / name) for name in ("wingspan", "openist", "shenzhen")]
    options = "--rounds=4", "--epsilon=8", "--no-translator"
    pleura("simulate", *map(draw_lungs_tightly, sources), *options, "--out", federated)
    convert = [sys.executable, ROOT / "tests" / "benchmarks" / "as_dicom.py", cxr / "montgomery", site]
    subprocess.run([*convert, "--limit", "25", "--side", "1024"], check=True)
    draw_lungs_tightly(site)
    for folder in ("images", "lungs"):
        (five / folder).mkdir(parents=True)
        for path in sorted((site / folder).iterdir())[:5]:
            shutil.move(path, five / folder)
    pleura("adapt", five, "--model", federated, "--out", local)
    pleura("segment", site / "images", "--model", local, "--out", tmp_path / "results")

    assert [bool(row["seg"]) for row in read_results(tmp_path / "results").values()] == [True] * 20
    untrained, after_federating, after_adapting = (
        lung_jaccard(json.loads(pleura("evaluate", site, *model, "--json")))
        for model in ([], ["--model", federated], ["--model", local])
    )
    assert after_federating > untrained + 3
    assert after_adapting > max(after_federating, 88)
