"""The peer of `pleura segment`: a plain loop of pydicom, MONAI, the same network and highdicom.

It writes the same outputs, but has no quality control.
Usage: FOLDER OUT [PART PARTS]
"""

import csv
import sys
from pathlib import Path

import highdicom
import numpy as np
import pydicom
import torch
from monai import transforms
from PIL import Image
from pydicom.pixels import apply_modality_lut, apply_voi_lut
from pydicom.sr.codedict import codes
from pydicom.sr.coding import Code
from skimage.segmentation import mark_boundaries

from pleura_node.imaging.identity import REQUIRED
from pleura_node.segmentation.measurement import measure
from pleura_shared.model.file import Model

PREPARE = transforms.Compose([transforms.ScaleIntensity(), transforms.Resize((256, 256), mode="area")])
TIDY = [
    transforms.Compose([transforms.KeepLargestConnectedComponent([1], num_components=parts), transforms.FillHoles([1])])
    for parts in (2, 1)
]


def write_seg(source, segments, path):
    algorithm = highdicom.AlgorithmIdentificationSequence("plain", codes.DCM.ArtificialIntelligence, "1")
    described = [
        highdicom.seg.SegmentDescription(number, name, codes.SCT.Organ, code, "AUTOMATIC", algorithm)
        for number, (name, code) in enumerate(
            [("Right lung", codes.SCT.Lung), ("Left lung", codes.SCT.Lung), ("Heart", codes.SCT.Heart)], 1
        )
    ]
    identity = highdicom.UID(), 1, highdicom.UID(), 1, "plain", "plain", "1", "1"
    frames = np.stack(segments, -1)[None]
    highdicom.seg.Segmentation([source], frames, "BINARY", described, *identity, omit_empty_frames=False).save_as(path)


def write_sr(source, widths, path):
    sr = highdicom.sr

    def code(meaning):
        return Code(meaning.upper(), "99PLAIN", meaning)

    measurements = [sr.Measurement(code("Ratio"), round(widths.ratio, 3), Code("{ratio}", "UCUM", "ratio"))]
    for name, span in (("Heart width", widths.heart), ("Chest width", widths.chest)):
        ends = np.array([[span.start, span.row], [span.end, span.row]], float)
        line = sr.CoordinatesForMeasurement("POLYLINE", ends, sr.SourceImageForRegion.from_source_image(source))
        width = round(span.width * source.ImagerPixelSpacing[1], 1)
        measurements.append(sr.Measurement(code(name), width, Code("mm", "UCUM", "mm"), referenced_coordinates=[line]))
    group = sr.MeasurementsAndQualitativeEvaluations(
        sr.TrackingIdentifier(highdicom.UID(), "Ratio"),
        measurements=measurements,
        source_images=[sr.SourceImageForMeasurementGroup.from_source_image(source)],
    )
    observer = sr.ObserverContext(codes.DCM.Device, sr.DeviceObserverIdentifyingAttributes(highdicom.UID()))
    report = sr.MeasurementReport(sr.ObservationContext(observer_device_context=observer), code("Chest film"), [group])
    sr.ComprehensiveSR([source], report, highdicom.UID(), 2, highdicom.UID(), 1, "plain").save_as(path)


@torch.no_grad()
def segment(network, path, out):
    dataset = pydicom.dcmread(path)
    pixels = apply_voi_lut(apply_modality_lut(dataset.pixel_array, dataset), dataset).astype(np.float32)
    image = PREPARE((-pixels if dataset.PhotometricInterpretation == "MONOCHROME1" else pixels)[None])
    logits = transforms.Resize((256, 256), mode="bilinear")(network(image[None], [0, 1])[0])
    small = torch.cat([tidy((plane[None] > 0).float()) for tidy, plane in zip(TIDY, logits, strict=True)])
    lungs, heart = np.asarray(transforms.Resize(pixels.shape, mode="bilinear")(small) > 0.5)
    for name, mask in (("lungs", lungs), ("heart", heart)):
        Image.fromarray(mask.astype(np.uint8) * 255).save(out / f"{path.stem}-{name}.png")
    overlay = mark_boundaries(np.asarray(image[0]), np.asarray(small[0] + 2 * small[1]).astype(int))
    Image.fromarray((overlay * 255).astype(np.uint8)).resize((512, 512)).save(out / f"{path.stem}.jpg")

    widths = measure({"lungs": lungs, "heart": heart})
    right = np.arange(lungs.shape[1]) < np.flatnonzero(lungs.any(0)).mean()
    for keyword in REQUIRED:  # highdicom reads them, even if they are empty
        dataset.setdefault(keyword, "")
    write_seg(dataset, [lungs & right, lungs & ~right, heart], out / f"{path.stem}-seg.dcm")
    write_sr(dataset, widths, out / f"{path.stem}-sr.dcm")
    return path.stem, widths.ratio


def main(folder, out, part=0, parts=1):
    (out := Path(out)).mkdir(parents=True, exist_ok=True)
    network = Model.load().network
    rows = [segment(network, path, out) for path in sorted(Path(folder).iterdir())[int(part) :: int(parts)]]
    with (out / f"results-{part}.csv").open("w", newline="") as table:
        csv.writer(table).writerows(rows)
    (out / f"report-{part}.html").write_text("".join(f"<img src='{name}.jpg'>{ratio:.2f}" for name, ratio in rows))


if __name__ == "__main__":
    main(*sys.argv[1:])
