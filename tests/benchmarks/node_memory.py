"""A real node's peak memory, and its time to read its films, over one round with many distinct films."""

import resource
import subprocess
import sys
import time

import numpy as np
from common import arguments
from PIL import Image

from pleura_shared.phantom import Scanner, draw_chest, pose


def write_site(folder, films):
    rng = np.random.default_rng(0)
    for name in ("images", "lungs", "heart"):
        (folder / name).mkdir(parents=True)
    for number in range(films):
        if number % 50 == 0:
            body = draw_chest(rng)
        chest = pose(body, rng)
        Image.fromarray((Scanner().expose(chest.attenuation, rng) * 255).astype(np.uint8)).save(
            folder / "images" / f"{number}.jpg"
        )
        for name, mask in zip(("lungs", "heart"), chest.masks, strict=True):
            Image.fromarray(mask > 0.5).save(folder / name / f"{number}.png")
    (folder / "patients.csv").write_text("id,patient\n" + "".join(f"{n},p{n // 5}\n" for n in range(films)))


def main():
    parser = arguments(__doc__)
    parser.add_argument("--films", type=int, default=10_000)
    options = parser.parse_args()
    write_site(options.work / "large", options.films)
    start = time.monotonic()
    command = [sys.executable, "-m", "pleura", "simulate", options.work / "large", "--rounds", "1"]
    subprocess.run([*command, "--out", options.work / "model.safetensors"], check=True)
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 2**20  # of the largest process, in kB on Linux
    print(f"{options.films} films: {time.monotonic() - start:.0f} s, and at most {peak:.2f} GB in any one process")


if __name__ == "__main__":
    main()
