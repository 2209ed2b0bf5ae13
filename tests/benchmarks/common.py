"""What the benchmarks share. They drive the installed command, and score its output with code of their own."""

import argparse
import csv
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from PIL import Image


def arguments(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--data", type=Path, default=os.environ.get("PLEURA_TEST_DATA"), help="holds cxr/ and tools/")
    parser.add_argument("--work", type=Path, required=True, help="a folder for models and results")
    return parser


def pleura(*words):
    """Runs the command, and returns the seconds that it took."""
    start = time.monotonic()
    done = subprocess.run([sys.executable, "-m", "pleura", *map(str, words)], capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return time.monotonic() - start


def square(path):
    return np.asarray(Image.open(path).convert("F").resize((256, 256), Image.BOX)) / 255


def jaccard(results, labelled, structure):
    """The mean over films, at 256 px. A film that got no mask scores 0."""
    scores = []
    with (results / "results.csv").open(newline="", encoding="utf-8") as table:
        for row in csv.DictReader(table):
            truth = square(labelled / structure / f"{Path(row['file']).stem}.png") > 0.5
            found = square(results / row[f"{structure}_mask"]) > 0.5 if row[f"{structure}_mask"] else ~truth
            scores.append((found & truth).sum() / (found | truth).sum())
    return 100 * float(np.mean(scores))
