import io
import sys
from pathlib import Path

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
    "name", ["MR_small", "MR_small_bigendian", "MR_small_RLE", "MR_small_jp2klossless"]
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
    "name", ["SC_rgb_rle_16bit", "SC_rgb_jpeg_dcmtk", "SC_ybr_full_422_uncompressed"]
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
