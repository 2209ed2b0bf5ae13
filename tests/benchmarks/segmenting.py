"""`pleura segment` beside a plain script and beside decoding alone; its memory; its ratio; and spoilt films."""

import json
import os
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from common import arguments, as_dicom, fresh, linked, measured, pleura
from PIL import Image

PLAIN = Path(__file__).with_name("plain_segment.py")
DECODE = (
    "import sys, pathlib, pydicom\nfor path in pathlib.Path(sys.argv[1]).iterdir(): pydicom.dcmread(path).pixel_array"
)


def speed(options):
    films, out = as_dicom(options, "shenzhen", options.films) / "images", options.work / "segmented"
    for path in films.iterdir():  # so that the first to run does not pay for the disk
        path.read_bytes()
    ours = pleura("segment", films, "--out", fresh(out))
    print(f"pleura: {ours:.1f} s for {options.films} films", flush=True)

    def on_each_core():
        cores, alone, start = os.cpu_count(), os.environ | {"OMP_NUM_THREADS": "1"}, time.monotonic()
        with ThreadPoolExecutor(cores) as pool:
            list(pool.map(lambda part: measured(PLAIN, films, out, part, cores, environment=alone), range(cores)))
        return time.monotonic() - start

    peers = {
        "the plain script": lambda: measured(PLAIN, films, fresh(out))[0],
        "the plain script, once on each core": on_each_core,
        "decoding alone, by pydicom": lambda: measured("-c", DECODE, films)[0],
    }
    for name, run in peers.items():
        print(f"{name}: {(seconds := run()):.1f} s, {seconds / ours:.2f} times ours", flush=True)


def one_film(options):
    """The whole process, by turns with that of another checkout. Both have their bytecode, as once installed."""
    films = sorted((as_dicom(options, "shenzhen", options.films) / "images").iterdir())
    roots = {"pleura": Path(__file__).parents[2]} | ({"the other": options.against} if options.against else {})
    compiled = os.environ | {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(options.work / "bytecode")}
    seconds = {name: [] for name in roots}
    for turn, film in enumerate(films[:9]):
        for name, root in roots.items():
            packages = os.pathsep.join(str(root / part) for part in ("node", "coordinator", "shared", "deploy"))
            words = (
                "segment",
                linked([film], fresh(options.work / "one"), 1),
                "--out",
                fresh(options.work / "segmented"),
            )
            taken, _ = measured("-m", "pleura", *words, environment=compiled | {"PYTHONPATH": packages})
            seconds[name] += [taken] if turn else []  # the first turn compiles
    for name, taken in seconds.items():
        print(
            f"{name}: median {np.median(taken):.2f} s, {np.median(taken) / np.median(seconds['pleura']):.2f} times ours"
        )


def memory(options):
    films = sorted((options.data / "cxr" / "openist" / "images").iterdir())
    for count in (1000, 10_000):
        folder, out = linked(films, options.work / f"many-{count}", count), fresh(options.work / "segmented")
        seconds, peak = measured("-m", "pleura", "segment", folder, "--out", out)
        again = pleura("segment", folder, "--out", out)
        print(f"{count} small films: {seconds:.0f} s, {peak:.3f} GB; {again:.1f} s when all are done", flush=True)


def ratio(options):
    for model in ([], ["--model", options.model]) if options.model else ([],):
        command = [sys.executable, "-m", "pleura", "evaluate", options.data / "cxr" / "wingspan-f", "--json", *model]
        error = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)["ctr_error"]
        print(f"CTR error on wingspan-f, {'federated' if model else 'starting weights'}: {error}")


def orientation(options):
    """Every sixth film of three sets, spoilt in each way and without tags."""
    from pleura import Segmenter, UnusableFile

    ways = {"negative": np.invert, "mirrored": np.fliplr, "on its side": np.rot90, "transposed": np.transpose}
    ways["upside down"] = lambda plane: np.rot90(plane, 2)
    segmenter, cxr = Segmenter(), options.data / "cxr"
    films = [
        path for site in ("wingspan", "shenzhen", "montgomery") for path in sorted(cxr.glob(f"{site}/images/*"))[::6]
    ]
    for name, spoil in ways.items():
        outcomes = Counter()
        for path in films:
            pixels = np.asarray(Image.open(path).convert("L"))
            lungs = segmenter.segment(pixels).masks["lungs"]
            try:
                found = segmenter.segment(spoil(pixels).copy())
            except UnusableFile:
                outcomes["skipped"] += 1
                continue
            ours, wanted = found.masks["lungs"], lungs if name == "negative" else spoil(lungs)
            outcomes[
                found.status + " with the same lungs" * bool((ours & wanted).sum() > 0.9 * (ours | wanted).sum())
            ] += 1
        print(f"{name}: {dict(outcomes)}", flush=True)


def main():
    parts = {part.__name__: part for part in (speed, one_film, memory, ratio, orientation)}
    parser = arguments(__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--films", type=int, default=500)
    parser.add_argument("--model", type=Path, help="a federated model, for the ratio's error")
    parser.add_argument("--against", type=Path, help="another checkout, for one_film")
    options = parser.parse_args()
    parts[options.part](options)


if __name__ == "__main__":
    main()
