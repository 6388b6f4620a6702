import io
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path

import imagecodecs
import numpy as np
import pytest
from PIL import Image

from mocofast.cli import main
from mocofast.data.decode import read_picture
from mocofast.data.images.errors import UnusableImage
from tests.support import decode, flags, mean_error, picture

pydicom, pillow_heif = map(pytest.importorskip, ("pydicom", "pillow_heif"))
BUNDLED, LIMIT = Path(pydicom.__file__).parent / "data/test_files", 10**7


def saved(file, **changes):
    for name, value in changes.items():
        setattr(file, name, value)
    file.save_as(stream := io.BytesIO())
    return stream.getvalue()


def grey(data, value_range=None):
    return decode(data, LIMIT, value_range, 1)[..., 0]


@pytest.fixture
def ct():
    file = pydicom.dcmread(BUNDLED / "CT_small.dcm")
    assert file.RescaleIntercept == -1024
    return file


def test_a_window_applies_to_rescaled_values_and_a_users_range_takes_its_place(ct):
    hounsfield = ct.pixel_array - 1024.0
    data = saved(ct, WindowCenter=[40, 500], WindowWidth=[400, 2000])
    standards = ((hounsfield - 39.5) / 399 + 0.5).clip(0, 1) * 255
    assert abs(grey(data) - standards).max() <= 1 and read_picture(data, LIMIT).deep is None
    assert abs(grey(data, (-1000, 0)) - (hounsfield / 1000 + 1).clip(0, 1) * 255).max() <= 1


def test_with_no_window_the_picture_spans_black_to_white(ct):
    values = ct.pixel_array.astype(float)
    assert abs(grey(saved(ct)) - 255 * (values - values.min()) / np.ptp(values)).max() <= 1


@pytest.mark.parametrize(
    "name",
    [f"MR_small{end}" for end in ("", "_bigendian", "_RLE", "_jp2klossless", "_jpeg_ls_lossless")],
)
def test_pydicoms_own_window_agrees_in_every_encoding(name):
    file = pydicom.dcmread(BUNDLED / "MR_small.dcm")
    shown = (pydicom.pixels.apply_voi_lut(file.pixel_array, file) + 32768) / 65535 * 255
    assert abs(grey((BUNDLED / f"{name}.dcm").read_bytes()) - shown).max() <= 1


def test_monochrome1_is_inverted(ct):
    upright = grey(saved(ct))
    assert np.array_equal(grey(saved(ct, PhotometricInterpretation="MONOCHROME1")), 255 - upright)


def test_a_sigmoid_a_table_and_an_enhanced_files_window(ct):
    hounsfield, window = ct.pixel_array - 1024.0, {"WindowCenter": 40, "WindowWidth": 400}
    linear = grey(saved(pydicom.dcmread(BUNDLED / "CT_small.dcm"), **window))
    shared, inner = pydicom.Dataset(), pydicom.Dataset()
    inner.update(window)
    shared.FrameVOILUTSequence = [inner]
    assert np.array_equal(grey(saved(ct, SharedFunctionalGroupsSequence=[shared])), linear)
    del ct.SharedFunctionalGroupsSequence
    sigmoid = 255 / (1 + np.exp(-4 * (hounsfield - 40) / 400))
    assert abs(grey(saved(ct, **window, VOILUTFunction="SIGMOID")) - sigmoid).max() <= 1
    table = pydicom.Dataset()
    table.add_new("LUTDescriptor", "US", [3, 0, 12])
    table.add_new("LUTData", "US", [0, 2048, 4095])
    wanted = np.array([0, 128, 255])[hounsfield.clip(0, 2).astype(int)]
    assert np.array_equal(grey(saved(ct, VOILUTSequence=[table])), wanted)


@pytest.mark.parametrize(
    "name",
    ["SC_rgb_rle_16bit", "SC_rgb_jpeg_dcmtk", "SC_rgb_jpeg_gdcm", "SC_ybr_full_422_uncompressed"],
)
def test_colour_dicoms_show_the_same_bars(name):
    bars = pydicom.dcmread(BUNDLED / "SC_rgb_rle.dcm").pixel_array
    assert mean_error(decode((BUNDLED / f"{name}.dcm").read_bytes(), LIMIT), bars) < 4


def test_a_palette_several_frames_and_no_picture():
    file = pydicom.dcmread(path := BUNDLED / "examples_palette.dcm")
    red = np.frombuffer(file.RedPaletteColorLookupTableData, "<u2")[file.pixel_array] >> 8
    assert np.array_equal(decode(path.read_bytes(), LIMIT)[..., 0], red)
    assert "frames" in read_picture((BUNDLED / "SC_rgb_rle_2frame.dcm").read_bytes(), LIMIT).remark
    with pytest.raises(UnusableImage, match="no picture"):
        decode((BUNDLED / "rtplan.dcm").read_bytes(), LIMIT)


def scan_of(values, space="MONOCHROME2", **tags):
    file = pydicom.Dataset()
    file.SOPClassUID = pydicom.uid.CTImageStorage
    file.set_pixel_data(values, space, 8 * values.itemsize)
    for name, value in tags.items():  # A pair has a value representation of its own.
        if isinstance(value, tuple):
            file.add_new(name, *value)
        else:
            setattr(file, name, value)
    file.save_as(stream := io.BytesIO(), enforce_file_format=True, implicit_vr=False)
    return stream.getvalue()


@pytest.mark.parametrize(
    ("padding", "tags"),
    [
        ([-2000, -2000], {"PixelPaddingValue": ("SS", -2000)}),
        ([-2000, -2000], {"PixelPaddingValue": ("US", 2**16 - 2000)}),
        ([30_000, 30_000], {"PixelPaddingValue": ("SS", 30_000), "RescaleSlope": 2}),
        ([-900, -500], {"PixelPaddingValue": ("SS", -500), "PixelPaddingRangeLimit": ("SS", -900)}),
    ],
    ids=["signed", "stored as unsigned", "above the tissue", "a range"],
)
def test_padding_is_black_and_no_part_of_the_span(padding, tags):
    values = np.int16([[*padding, 100, 150, 200]] * 2)
    tags = {"RescaleSlope": 1, "RescaleIntercept": -1024} | tags
    assert grey(scan_of(values, **tags))[0].tolist() == [0, 0, 0, 128, 255]
    assert grey(scan_of(values, "MONOCHROME1", **tags))[0].tolist() == [0, 0, 255, 127, 0]
    assert grey(scan_of(values, **tags), (-1024, 0))[0, :2].tolist() == [0, 0]


@pytest.mark.parametrize("first", [0, -1024])
@pytest.mark.parametrize(
    ("bits", "stored_as"), [(8, "US"), (8, "u1"), (8, "<u2"), (12, "<u2"), (16, "US")]
)
def test_a_table_of_any_depth_turns_a_ramp_into_a_ramp(first, bits, stored_as):
    entries, table = np.arange(1024) * 2**bits // 1024, pydicom.Dataset()
    table.add_new("LUTDescriptor", "US", [1024, first % 2**16, bits])
    if stored_as == "US":
        table.add_new("LUTData", "US", entries.tolist())
    else:
        table.add_new("LUTData", "OW", entries.astype(stored_as).tobytes())
    values = np.tile(np.arange(0, 1100, 4, np.uint16), (2, 1))
    data = scan_of(values, VOILUTSequence=[table], RescaleSlope=1, RescaleIntercept=first)
    assert np.array_equal(grey(data), (values // 4).clip(max=255))


def test_an_inverse_presentation_inverts_once():
    values = np.uint16([[0, 100]] * 2)
    for space in ("MONOCHROME1", "MONOCHROME2"):
        assert grey(scan_of(values, space, PresentationLUTShape="INVERSE"))[0].tolist() == [255, 0]


def test_every_bundled_sample_that_pydicom_decodes_is_usable():
    decoded, refused = set(), {}
    for path in filter(Path.is_file, BUNDLED.parent.rglob("*")):
        try:
            decode(path.read_bytes(), LIMIT)
        except UnusableImage as error:
            refused[path] = str(error)
        with suppress(Exception):  # By now pydicom has the plugin for this file's compression.
            pydicom.pixels.pixel_array(pydicom.dcmread(path, force=True), index=0)
            decoded.add(path)
    assert {path.name: refused[path] for path in decoded & refused.keys()} == {}
    needing_plugin = {"JPGExtended", "SC_rgb_jpeg_gdcm", "JPEGLSNearLossless_16", "GDCMJ2K_TextGBR"}
    assert needing_plugin <= {path.stem for path in decoded}


def compressed(values, syntax, frame, space="MONOCHROME2"):
    file = pydicom.dcmread(io.BytesIO(scan_of(values, space)))
    file.file_meta.TransferSyntaxUID = syntax
    file.add_new("PixelData", "OB", pydicom.encaps.encapsulate([bytes(frame)]))
    return saved(file)


def lossless_jpeg(values):
    space = "RGB" if values.ndim == 3 else None
    options = {"bitspersample": 8 * values.itemsize, "colorspace": space, "outcolorspace": space}
    return imagecodecs.jpeg8_encode(values, lossless=True, **options)


@pytest.mark.parametrize(
    ("syntax", "encode"),
    [
        (pydicom.uid.JPEGLossless, lossless_jpeg),
        (pydicom.uid.JPEGLosslessSV1, lossless_jpeg),
        (pydicom.uid.JPEGLSLossless, imagecodecs.jpegls_encode),
        (pydicom.uid.HTJ2KLossless, partial(imagecodecs.htj2k_encode, reversible=True)),
    ],
    ids=["JPEG", "JPEG SV1", "JPEG-LS", "HTJ2K"],
)
def test_a_lossless_compression_changes_nothing_and_a_cut_frame_is_damaged(syntax, encode, capfd):
    rgb = picture(0, 40, 48)
    deep = rgb[..., 0].astype(np.uint16) * 200
    signed = (deep - 20_000).astype(np.int16)
    for values, space in (rgb, "RGB"), (deep, "MONOCHROME2"), (signed, "MONOCHROME2"):
        frame = encode(values.view(f"u{values.itemsize}"))
        wanted = decode(scan_of(values, space), LIMIT)
        assert np.array_equal(decode(compressed(values, syntax, frame, space), LIMIT), wanted)
        with pytest.raises(UnusableImage, match="damaged"):
            decode(compressed(values, syntax, frame[: len(frame) // 2], space), LIMIT)
    assert capfd.readouterr().err == ""


def test_a_compression_with_no_decoder_is_named():
    data = compressed(np.zeros((4, 4), np.uint8), pydicom.uid.MPEG2MPML, b"video")
    with pytest.raises(UnusableImage, match=r"^a DICOM in the transfer syntax 'MPEG2.*no decoder"):
        decode(data, LIMIT)


def heic(pixels, orientation=1):
    exif, stream = Image.Exif(), io.BytesIO()
    exif[0x0112] = orientation
    pillow_heif.register_heif_opener()
    Image.fromarray(pixels).save(stream, "HEIF", exif=exif.tobytes(), quality=95)
    return stream.getvalue()


@pytest.mark.parametrize(("orientation", "quarters"), [(1, 0), (6, 1), (3, 2), (8, 3)])
def test_a_rotated_heic_is_turned_upright_once(orientation, quarters):
    upright = picture(0, 64, 96)
    assert (
        mean_error(decode(heic(np.rot90(upright, quarters).copy(), orientation), LIMIT), upright)
        < 4
    )


@pytest.mark.parametrize(
    ("suffix", "module", "extra"), [("heic", "pillow_heif", "heic"), ("dcm", "pydicom", "dicom")]
)
def test_a_missing_library_names_its_extra_before_the_run(
    tmp_path, monkeypatch, capsys, ct, suffix, module, extra
):
    (folder := tmp_path / "in").mkdir()
    content = heic(picture(0)) if suffix == "heic" else saved(ct)
    for number in range(20):
        Image.fromarray(picture(number)).save(folder / f"{number}.png")
    for number in range(4):
        (folder / f"{number}.{suffix}").write_bytes(content)
    command = ["pretrain", *flags(folder, tmp_path / "run", {"train.stop_at_step": 1})]
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, module, None)
        assert main(command) == 2 and f"mocofast[{extra}]" in capsys.readouterr().err
    assert main(command) == 0 and "24 images" in capsys.readouterr().err
