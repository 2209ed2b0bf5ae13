import struct
from pathlib import Path

import cv2
import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps
from pydicom import Dataset, uid
from pydicom.encaps import encapsulate, generate_frames
from pydicom.pixels import apply_voi_lut

from pleura_node.imaging.discovery import find_files
from pleura_node.imaging.film import UnusableFile, resample
from pleura_node.imaging.greyscale import grey_levels
from pleura_node.imaging.reader import read_film
from support import phantom, radiograph, save

GREY = phantom()[0]


def read(dataset, tmp_path):
    return read_film(save(dataset, tmp_path / "film"))


@pytest.mark.parametrize("inverse", [False, True])
@pytest.mark.parametrize("bits", [8, 12, 16])
def test_depth_and_polarity_do_not_change_the_film(tmp_path, bits, inverse):
    dataset = radiograph(bits=bits, inverse=inverse)
    dataset.PresentationLUTShape = "INVERSE" if inverse else "IDENTITY"
    np.testing.assert_allclose(read(dataset, tmp_path).grey, GREY, atol=0.003)


@pytest.mark.parametrize("syntax", [uid.RLELossless, uid.JPEGLSLossless, uid.JPEG2000Lossless])
def test_signed_and_compressed_pixels(tmp_path, syntax):
    dataset = radiograph()
    dataset.set_pixel_data(np.round(GREY * 4095 - 2048).astype(np.int16), "MONOCHROME2", 12)
    dataset.WindowCenter = 0
    dataset.compress(syntax)
    np.testing.assert_allclose(read(dataset, tmp_path).grey, GREY, atol=0.001)


@given(st.integers(1500, 2500), st.integers(1500, 5000), st.sampled_from(["LINEAR", "LINEAR_EXACT", "SIGMOID"]))
def test_windows_agree_with_pydicom(centre, width, function):
    dataset = radiograph()
    dataset.WindowCenter, dataset.WindowWidth, dataset.VOILUTFunction = [centre, 1], [width, 2], function
    expected = apply_voi_lut(dataset.pixel_array, dataset) / 4095
    np.testing.assert_allclose(grey_levels(dataset.pixel_array, dataset)[0], expected, atol=1e-5)


@pytest.mark.parametrize("keyword", ["ModalityLUTSequence", "VOILUTSequence"])
def test_a_12_bit_table_stored_as_words(tmp_path, keyword):
    dataset, table = radiograph(1 - GREY), Dataset()
    table.add_new("LUTDescriptor", "US", [4096, 0, 12])
    table.add_new("LUTData", "OW", np.arange(4095, -1, -1).astype("<u2").tobytes())
    setattr(dataset, keyword, [table])
    np.testing.assert_allclose(read(dataset, tmp_path).grey, GREY, atol=0.001)


@pytest.mark.parametrize(("centre", "width"), [(30_000, 100), (2048, 0), (2048, 10**6)])
def test_a_useless_window_gives_way_to_the_pixels_range(tmp_path, centre, width):
    dataset = radiograph()
    dataset.WindowCenter, dataset.WindowWidth = centre, width
    np.testing.assert_allclose(read(dataset, tmp_path).grey, GREY, atol=0.06)


def test_padding_and_shutters_are_black_in_either_polarity(tmp_path):
    grey = np.minimum(GREY, 0.99)
    grey[:20] = 1
    dataset = radiograph(grey, inverse=True)
    dataset.add_new("PixelPaddingValue", "US", 0)
    dataset.ShutterShape = "RECTANGULAR"
    dataset.ShutterLeftVerticalEdge, dataset.ShutterRightVerticalEdge = 101, 380
    dataset.ShutterUpperHorizontalEdge, dataset.ShutterLowerHorizontalEdge = 1, 400
    film = read(dataset, tmp_path).grey
    assert not film[:20].any()
    assert not film[:, :100].any()
    np.testing.assert_allclose(film[20:, 100:], grey[20:, 100:], atol=0.001)


@pytest.mark.parametrize(
    ("directions", "stored"),
    [
        ("LF", GREY),
        ("RF", np.fliplr(GREY)),
        ("LH", np.flipud(GREY)),
        ("RH", np.rot90(GREY, 2)),
        ("FR", np.rot90(GREY)),
        ("HL", np.rot90(GREY, -1)),
        ("FL", GREY.T),
        ("HR", np.rot90(GREY, 2).T),
    ],
)
def test_each_patient_orientation_comes_upright_and_goes_back(tmp_path, directions, stored):
    dataset = radiograph(np.ascontiguousarray(stored))
    dataset.PatientOrientation = list(directions)
    film = read(dataset, tmp_path)
    np.testing.assert_allclose(film.grey, GREY, atol=0.001)
    np.testing.assert_allclose(film.orientation.stored(film.grey), stored, atol=0.001)


@pytest.mark.parametrize("turn", range(1, 9))
def test_exif_orientation_agrees_with_pillow(tmp_path, turn):
    exif = Image.Exif()
    exif[0x0112] = turn
    Image.fromarray((GREY * 255).astype(np.uint8)).convert("RGB").save(tmp_path / "a.jpg", exif=exif)
    expected = np.asarray(ImageOps.exif_transpose(Image.open(tmp_path / "a.jpg")))[..., 1] / 255
    np.testing.assert_allclose(read_film(tmp_path / "a.jpg").grey, expected, atol=1e-6)


@pytest.mark.parametrize(
    ("pixels", "options"),
    [
        (np.uint8(GREY * 255), {"compression": "lzw"}),
        (np.uint16(GREY * 4095), {"byteorder": ">", "tile": (64, 64)}),
        (np.uint16((1 - GREY) * 65535), {"photometric": "miniswhite", "bigtiff": True}),
        (np.float32(GREY), {}),
        (np.uint16([GREY * 65535] * 3), {"photometric": "rgb", "planarconfig": "separate"}),
        (np.uint8(255 - GREY * 255), {"colormap": np.uint16([np.arange(255, -1, -1) * 257] * 3)}),
        (np.uint8(np.rot90(GREY) * 255), {"extratags": [(274, "H", 1, 6)]}),
    ],
)
def test_tiff(tmp_path, pixels, options):
    tifffile.imwrite(tmp_path / "a", pixels, **options)
    film = read_film(tmp_path / "a")
    np.testing.assert_allclose(film.grey, GREY, atol=0.1)
    assert film.stored_shape == pixels.shape[-2:]


def test_a_tiff_stack_is_refused(tmp_path):
    tifffile.imwrite(tmp_path / "a", np.uint8([GREY * 255] * 2))
    with pytest.raises(UnusableFile, match="several frames"):
        read_film(tmp_path / "a")


def test_a_16_bit_png_is_not_clipped(tmp_path):
    Image.fromarray((GREY * 4095).astype(np.uint16)).save(tmp_path / "a.png")
    np.testing.assert_allclose(read_film(tmp_path / "a.png").grey, GREY, atol=0.06)


@pytest.mark.parametrize(
    ("tags", "reason"),
    [
        ({"ViewPosition": "LL", "PatientOrientation": ["A", "F"]}, "lateral"),
        ({"SOPClassUID": uid.SecondaryCaptureImageStorage, "Modality": "US"}, "modality is US"),
        ({"NumberOfFrames": 2}, "several frames"),
        ({"PresentationIntentType": "FOR PROCESSING"}, "FOR PROCESSING"),
        ({"PatientSpeciesDescription": "Canis lupus"}, "human"),
        ({"SOPClassUID": uid.CTImageStorage}, "not a radiograph"),
        ({"Rows": 60_000, "Columns": 60_000}, "too large"),
        ({"Rows": 4000}, "damaged"),
    ],
)
def test_other_images_are_refused_with_the_reason(tmp_path, tags, reason):
    dataset = radiograph()
    dataset.update(tags)
    with pytest.raises(UnusableFile, match=reason):
        read(dataset, tmp_path)


@given(st.floats(0, 0.98), st.sampled_from([None, uid.JPEGLSLossless, uid.JPEG2000Lossless]))
def test_a_cut_off_file_is_never_read_as_a_film(tmp_path_factory, share, syntax):
    dataset, path = radiograph(GREY[::4, ::4].copy()), tmp_path_factory.mktemp("cut") / "film"
    if syntax:
        dataset.compress(syntax)
    whole = save(dataset, path).read_bytes()
    path.write_bytes(whole[: int(share * len(whole))])
    with pytest.raises(UnusableFile):
        read_film(path)


@pytest.mark.parametrize("shape", [(2048, 1685), (1027, 1201), (769, 3001)])
def test_a_large_film_shrinks_to_the_means_of_its_areas(shape):
    rows, columns = np.indices(shape, np.float32)
    plane = np.sin(rows / 40) * np.sin(columns / 40)
    assert np.abs(resample(plane, 256, 256) - cv2.resize(plane, (256, 256), interpolation=cv2.INTER_AREA)).max() < 0.02


def test_a_link_loop_ends(tmp_path):
    (tmp_path / "a").mkdir()
    (tmp_path / "a" / "film").touch()
    (tmp_path / "a" / "up").symlink_to(tmp_path)
    assert find_files(tmp_path) == [tmp_path / "a" / "film"]


def test_every_vendor_encoding_gives_the_reference_pixels(public_data):
    folder = public_data / "dicom" / "transcoded"
    reference = read_film(folder / "chest_explicit_le_reference.dcm").grey
    for path in folder.iterdir():
        np.testing.assert_allclose(read_film(path).grey, reference, atol=0.01 if "extended" in path.name else 0)


def test_a_folder_that_cannot_be_listed_gets_a_reason(tmp_path, monkeypatch):
    (tmp_path / "locked").mkdir()
    listing = Path.iterdir

    def refuse(path):  # permissions would not stop root
        if path.name == "locked":
            raise PermissionError
        return listing(path)

    monkeypatch.setattr(Path, "iterdir", refuse)
    (found,) = find_files(tmp_path)
    with pytest.raises(UnusableFile, match="locked folder"):
        read_film(found)


@pytest.mark.parametrize("syntax", [uid.JPEGLSLossless, uid.JPEG2000Lossless])
def test_a_stream_that_claims_another_size_than_the_header_is_refused_before_decoding(tmp_path, syntax):
    dataset = radiograph()
    dataset.compress(syntax)
    frame = next(generate_frames(dataset.PixelData, number_of_frames=1))
    true_size = struct.pack(">HH", 400, 380) if syntax == uid.JPEGLSLossless else struct.pack(">II", 380, 400)
    huge = struct.pack(">HH" if syntax == uid.JPEGLSLossless else ">II", 60_000, 60_000)
    dataset.PixelData = encapsulate([frame.replace(true_size, huge)])
    with pytest.raises(UnusableFile, match="size"):
        read(dataset, tmp_path)


def test_one_of_several_voi_tables_and_a_round_shutter(tmp_path):
    dataset, tables = radiograph(), [Dataset(), Dataset()]
    for table, data in zip(tables, (np.arange(4096) // 16, np.zeros(4096)), strict=True):
        table.add_new("LUTDescriptor", "US", [4096, 0, 8])
        table.add_new("LUTData", "OW", data.astype("<u2").tobytes())
    dataset.VOILUTSequence, dataset.ShutterShape = tables, "CIRCULAR"
    dataset.CenterOfCircularShutter, dataset.RadiusOfCircularShutter = [200, 190], 180
    film = read(dataset, tmp_path).grey
    assert not film[:40, :40].any()
    np.testing.assert_allclose(film[100:300, 100:300], GREY[100:300, 100:300], atol=0.005)


@pytest.mark.parametrize("shape", [(401, 381), (400, 382), (399, 380)])
def test_a_coarse_jpeg_2000_is_the_film_less_its_finest_detail(shape):
    dataset = radiograph(cv2.GaussianBlur(cv2.resize(phantom()[0], shape), (0, 0), 3))
    dataset.compress(uid.JPEG2000Lossless)
    assert 0 < np.abs(read_film(dataset, detail=90).grey - read_film(dataset).grey).mean() < 0.002
