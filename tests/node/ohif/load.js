// Opens a SEG on its film as OHIF does, and prints the pixels of each segment. Usage: FILM SEG [FILM SEG ...]
import { readFileSync } from "node:fs";
import { adaptersSEG } from "@cornerstonejs/adapters";
import { metaData } from "@cornerstonejs/core";
import dcmjs from "dcmjs";

const { DicomMessage, DicomMetaDictionary } = dcmjs.data;
const read = (path) => new Uint8Array(readFileSync(path)).buffer;

// What a viewer's image loader knows of the film. Without a plane of its own, it has the default one.
function describe(imageId, film) {
  const cosines = film.ImageOrientationPatient ?? [1, 0, 0, 0, 1, 0];
  const grid = { rows: film.Rows, columns: film.Columns };
  const modules = {
    instance: film,
    generalImageModule: { sopInstanceUID: film.SOPInstanceUID },
    generalSeriesModule: { seriesInstanceUID: film.SeriesInstanceUID },
    imagePixelModule: { ...grid, bitsAllocated: film.BitsAllocated, samplesPerPixel: 1 },
    imagePlaneModule: {
      ...grid,
      rowCosines: cosines.slice(0, 3),
      columnCosines: cosines.slice(3),
      imageOrientationPatient: cosines,
      imagePositionPatient: [0, 0, 0],
      rowPixelSpacing: 1,
      columnPixelSpacing: 1,
    },
  };
  metaData.addProvider((type, asked) => (asked === imageId ? modules[type] : undefined));
}

async function load(filmPath, segPath) {
  const imageId = `film:${filmPath}`;
  describe(imageId, DicomMetaDictionary.naturalizeDataset(DicomMessage.readFile(read(filmPath)).dict));
  const { labelMapImages, segMetadata } = await adaptersSEG.Cornerstone3D.Segmentation.createFromDICOMSegBuffer(
    [imageId],
    read(segPath),
    { metadataProvider: { get: metaData.get } },
  );
  const segments = {};
  for (const layer of labelMapImages.flat()) {
    layer.getPixelData().forEach((number, pixel) => {
      if (number) (segments[segMetadata.data[number].SegmentLabel] ??= []).push(pixel);
    });
  }
  return segments;
}

async function main(paths) {
  const loaded = [];
  while (paths.length) loaded.push(await load(...paths.splice(0, 2)));
  console.log(JSON.stringify(loaded));
}

main(process.argv.slice(2));
