"""A labelled folder of small pictures, written again as full-size DICOM of four kinds in turn."""

import argparse
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path

import cv2
import numpy as np
from pydicom import uid

from pleura.phantom_sites import PhantomSite
from pleura_node.datasets.folder import LabelledFolder
from pleura_node.png import to_png
from pleura_shared.phantom import Scanner

NOISE = 1 / 255  # an enlarged picture is smooth, and would be quicker to decode than a real film


@dataclass(frozen=True)
class Kind:
    modality: str
    bits: int
    inverse: bool
    compression: uid.UID | None = None

    def dataset(self, grey, patient):
        dataset = PhantomSite(Scanner(), bits=self.bits, inverse=self.inverse).radiograph(grey, patient)
        if self.modality == "DX":
            dataset.Modality, dataset.SOPClassUID = "DX", uid.DigitalXRayImageStorageForPresentation
            dataset.PresentationIntentType = "FOR PRESENTATION"
            dataset.PresentationLUTShape = "INVERSE" if self.inverse else "IDENTITY"
        if self.compression:
            dataset.compress(self.compression, generate_instance_uid=False)
        return dataset


KINDS = (
    Kind("DX", 14, inverse=False),
    Kind("CR", 12, inverse=True),
    Kind("DX", 12, inverse=True, compression=uid.JPEGLSLossless),
    Kind("CR", 10, inverse=False, compression=uid.JPEG2000Lossless),
)


def read_grey(path):
    return cv2.imread(path, cv2.IMREAD_GRAYSCALE).astype(np.float32) / 255


def written(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def convert(site, out, side=2048, limit=None):
    folder, rng = LabelledFolder(site), np.random.default_rng(0)
    patients, _ = folder.listed_patients()
    for name, kind in zip(sorted(folder.images)[:limit], cycle(KINDS)):
        small = read_grey(folder.images[name])
        size = [round(length * side / max(small.shape)) for length in small.shape[::-1]]
        grey = cv2.resize(small, size, interpolation=cv2.INTER_CUBIC) + rng.normal(0, NOISE, size[::-1])
        dataset = kind.dataset(grey.clip(0, 1), patients.get(name, name))
        dataset.save_as(written(out / "images" / f"{name}.dcm"), enforce_file_format=True)
        for structure, (mask,) in folder.masks[name].items():
            written(out / structure / f"{name}.png").write_bytes(to_png(cv2.resize(read_grey(mask.path), size) > 0.5))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("site", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--side", type=int, default=2048, help="the longer one, in pixels")
    parser.add_argument("--limit", type=int, help="so many films at most")
    convert(**vars(parser.parse_args()))
