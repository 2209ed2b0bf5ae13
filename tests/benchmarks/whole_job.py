"""Three public sites train at ε = 1; a fourth, as full-size DICOM, adapts with five films and segments the rest."""

import shutil

from as_dicom import convert
from common import arguments, jaccard, pleura


def main():
    parser = arguments(__doc__)
    parser.add_argument("--schedule", action="store_true", help="replies wait for their slots, as at real sites")
    options = parser.parse_args()
    cxr, work = options.data / "cxr", options.work
    site, five, federated, local = (work / name for name in ("site", "five", "fed.safetensors", "local.safetensors"))
    sources = [cxr / name for name in ("wingspan", "openist", "shenzhen")]
    seconds = pleura("simulate", *sources, "--epsilon", 1, "--out", federated, *["--schedule"] * options.schedule)
    print(f"simulate: {seconds:.0f} s", flush=True)

    convert(cxr / "montgomery", site)
    for folder in ("images", "lungs"):
        (five / folder).mkdir(parents=True)
        for path in sorted((site / folder).iterdir())[:5]:
            shutil.move(path, five / folder)
    print(f"adapt: {pleura('adapt', five, '--model', federated, '--out', local):.0f} s", flush=True)

    for model in (federated, local):
        seconds = pleura("segment", site / "images", "--model", model, "--out", work / model.stem)
        print(
            f"segment with {model.name}: {seconds:.0f} s, lung Jaccard {jaccard(work / model.stem, site, 'lungs'):.2f}"
        )


if __name__ == "__main__":
    main()
