"""What the benchmarks share. They drive the installed command, and score its output with code of their own."""

import argparse
import csv
import itertools
import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from PIL import Image

from pleura_shared.phantom import Scanner, draw_chest, pose

sys.path.append(str(Path(__file__).parents[1]))  # the tests' helpers


def arguments(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--data", type=Path, default=os.environ.get("PLEURA_TEST_DATA"), help="holds cxr/")
    parser.add_argument(
        "--work", type=lambda text: Path(text).absolute(), required=True, help="a folder for models and results"
    )
    return parser


# A child inherits its parent's peak memory, so a small process stands between us and the one that is measured.
_WITNESS = """
import os, subprocess, sys
_, status, usage = os.wait4(subprocess.Popen([sys.executable, *sys.argv[1:]], stdout=sys.stderr).pid, 0)
print(usage.ru_maxrss / 2**20)
sys.exit(status != 0)
"""


def measured(*words, environment=None):
    """Runs Python with these arguments. Returns its seconds, and the peak gigabytes of its largest process."""
    start, command = time.monotonic(), [sys.executable, "-S", "-c", _WITNESS, *map(str, words)]
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    if done.returncode:
        sys.exit(done.stderr)
    return time.monotonic() - start, float(done.stdout)


def peak_so_far(process):
    return int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1]) / 2**20


def pleura(*words):
    """Runs the command, and returns the seconds that it took."""
    return measured("-m", "pleura", *words)[0]


def as_dicom(options, site, films):
    """A public set as a labelled folder of full-size DICOM. It is made once."""
    folder = options.work / f"{site}-{films}"
    if not folder.exists():
        partial = fresh(folder.with_suffix(".partial"))
        measured(Path(__file__).with_name("as_dicom.py"), options.data / "cxr" / site, partial, "--limit", films)
        partial.rename(folder)
    return folder


def labelled(work, films, seed=0, per_patient=1):
    """A labelled folder of phantoms at 256 px. It is made once."""
    folder, rng = work / f"phantoms-{films}-{per_patient}-{seed}", np.random.default_rng(seed)
    if not (folder / "patients.csv").exists():
        for name in ("images", "lungs", "heart"):
            (folder / name).mkdir(parents=True, exist_ok=True)
        for number in range(films):
            if number % 20 == 0:
                body = draw_chest(rng)
            chest = pose(body, rng)
            grey = Scanner.random(rng).expose(chest.attenuation, rng)
            Image.fromarray((grey * 255).astype(np.uint8)).save(folder / "images" / f"{number}.jpg", quality=90)
            for name, mask in zip(("lungs", "heart"), chest.masks, strict=False):
                Image.fromarray(mask > 0.5).save(folder / name / f"{number}.png")
        (folder / "patients.csv").write_text(
            "id,patient\n" + "".join(f"{n},p{n // per_patient}\n" for n in range(films))
        )
    return folder


def linked(paths, folder, count):
    """A folder of `count` files, which are these over again."""
    folder.mkdir(parents=True, exist_ok=True)
    for number, path in zip(range(count), itertools.cycle(paths)):
        if not (link := folder / f"{number}{path.suffix}").exists():
            link.symlink_to(path.absolute())
    return folder


def fresh(path):
    shutil.rmtree(path, ignore_errors=True)
    return path


def square(path):
    return np.asarray(Image.open(path).convert("F").resize((256, 256), Image.BOX)) / 255


def film_scores(results, labelled, structure, folder=None, under=""):
    """Each labelled film's row, and its Jaccard index at 256 px. A film that got no mask scores 0."""
    with (results / "results.csv").open(newline="", encoding="utf-8") as table:
        for row in csv.DictReader(table):
            label = labelled / (folder or structure) / f"{Path(row['file']).stem}.png"
            if row["file"].startswith(under) and label.exists():
                truth = square(label) > 0.5
                found = square(results / row[f"{structure}_mask"]) > 0.5 if row[f"{structure}_mask"] else ~truth
                yield row, (found & truth).sum() / (found | truth).sum()


def jaccard(results, labelled, structure, folder=None, under=""):
    return 100 * float(np.mean([score for _, score in film_scores(results, labelled, structure, folder, under)]))
