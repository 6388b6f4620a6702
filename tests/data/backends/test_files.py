"""What each kind of file gets, on every backend."""

import io
import os
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from mocofast import UsageError
from mocofast.data.index.cache import open_index
from mocofast.data.loader import Loader
from mocofast.data.sampling.sampler import centre_crop_plan
from mocofast.data.unusable import Unusable, UnusableTally
from tests.support import mean_error, picture

RGB = picture(0, 32, 32)
IMAGE = Image.fromarray(RGB)
GREY = np.asarray(IMAGE.convert("L"))


def encode(image, format, **options):
    image.save(buffer := io.BytesIO(), format, **options)
    return buffer.getvalue()


def jpeg(image=IMAGE, **options):
    return encode(image, "JPEG", quality=98, subsampling=0, **options)


def oriented(tag, stored):
    exif = Image.Exif()
    exif[0x0112] = tag
    return jpeg(Image.fromarray(stored), exif=exif)


def as_rgb(plane):
    return np.repeat(plane[..., None], 3, axis=2)


def good_files():
    """File name to content, and the picture that a viewer shows."""
    palette, bilevel = IMAGE.quantize(), GREY > 128
    alpha = np.tile(np.uint8([255] * 16 + [0] * 16), (32, 1))
    from_palette = np.reshape(palette.getpalette(), (-1, 3))[np.asarray(palette)]
    return {
        "baseline.jpg": (jpeg(), RGB),
        "progressive.jpg": (jpeg(progressive=True), RGB),
        "grey.jpg": (jpeg(IMAGE.convert("L")), as_rgb(GREY)),
        "cmyk.jpg": (jpeg(IMAGE.convert("CMYK")), RGB),
        "no end marker.jpg": (jpeg()[:-2], RGB),
        "progressive, no end marker.jpg": (jpeg(progressive=True)[:-2], RGB),
        "trailing bytes.jpg": (jpeg() + b"a phone's video", RGB),
        "turned.jpg": (oriented(6, np.rot90(RGB)), RGB),
        "mirrored.jpg": (oriented(2, RGB[:, ::-1]), RGB),
        "palette.png": (encode(palette, "PNG"), from_palette),
        "alpha.png": (
            encode(Image.fromarray(np.dstack([RGB, alpha])), "PNG"),
            np.where(as_rgb(alpha), RGB, 255),
        ),
        "1-bit.png": (encode(Image.fromarray(bilevel), "PNG"), as_rgb(255 * bilevel)),
        "16-bit.png": (encode(Image.fromarray(GREY.astype(np.uint16) * 257), "PNG"), as_rgb(GREY)),
        "a png.JPEG": (encode(IMAGE, "PNG"), RGB),
        "x.webp": (encode(IMAGE, "WEBP", lossless=True), RGB),
        "x.bmp": (encode(IMAGE, "BMP"), RGB),
        "x.tiff": (encode(IMAGE, "TIFF"), RGB),
        "x.gif": (encode(palette, "GIF"), from_palette),
        "x.avif": (encode(IMAGE, "AVIF", quality=100, subsampling="4:4:4"), RGB),
        "1x1.jpg": (
            jpeg(Image.new("RGB", (1, 1), (9, 99, 199))),
            np.tile([9, 99, 199], (32, 32, 1)),
        ),
        "фото 写真 100%.JPG": (jpeg(), RGB),
        os.fsdecode(b"latin-1 \xe9.jpg"): (jpeg(), RGB),
    }


def load_all(loader):
    count = len(loader.source)
    return loader.load(centre_crop_plan(range(count), 1.0, 32))


def test_every_format_gives_the_picture_that_a_viewer_shows(open_loader, tmp_path):
    files = good_files()
    for name, (content, _) in files.items():
        (tmp_path / name).write_bytes(content)
    loader = open_loader(tmp_path)
    views = load_all(loader)
    assert views.unusable == [] and len(views.ids) == len(files)
    for sample, (view,) in enumerate(views.pixels):
        name = loader.source.name(sample)
        assert mean_error(view, files[name][1]) < 2, name


def write_dirty_folder(folder):
    """Returns each bad file's name, and a word of its reason."""
    for seed in range(12):
        (folder / f"good{seed}.jpg").write_bytes(jpeg(Image.fromarray(picture(seed, 32, 32))))
    whole, progressive = jpeg(), jpeg(progressive=True)
    scan = whole.index(b"\xff\xda")
    bad = {
        "empty.jpg": (b"", "empty"),
        "truncated.jpg": (whole[: len(whole) * 3 // 4], "truncated"),
        "truncated progressive.jpg": (progressive[: len(progressive) * 3 // 4], "truncated"),
        "truncated.png": (encode(IMAGE, "PNG")[:900], "truncated"),
        "page.jpg": (b"<html>404</html>", "not an image"),
        # Its header and its end are in order, so only the decoder finds out.
        "bad scan.jpg": (whole[: scan + 4] + b"\x09" + whole[scan + 5 :], "damaged"),
        "huge.png": (encode(Image.new("1", (12_000, 9_000)), "PNG")[:200], "max_pixels"),
    }
    for name, (content, _) in bad.items():
        (folder / name).write_bytes(content)
    (folder / "dangling.jpg").symlink_to("nowhere.jpg")
    os.mkfifo(folder / "pipe.jpg")
    reasons = {name: reason for name, (_, reason) in bad.items()}
    return reasons | {"dangling.jpg": "dangling link", "pipe.jpg": "not a regular file"}


def test_unusable_files_are_named_and_get_a_fixed_stand_in(open_loader, tmp_path):
    reasons = write_dirty_folder(tmp_path)
    loader = open_loader(tmp_path)
    views = load_all(loader)
    found = {os.path.basename(each.path): each.reason for each in views.unusable}
    assert found.keys() == reasons.keys()
    assert all(reasons[name] in reason for name, reason in found.items()), found

    index = loader.source
    good = [views.pixels[i] for i in views.ids if index.name(i).startswith("good")]
    on_host = load_all(Loader(index, replace(loader.settings, backend="cpu", color="workers")))
    for view, wanted in zip(views.pixels, on_host.pixels, strict=True):
        assert any(map(view.equal, good)) and mean_error(view, wanted) < 1


def test_a_file_deleted_during_the_run_is_replaced(open_loader, tmp_path):
    for seed in range(3):
        (tmp_path / f"{seed}.jpg").write_bytes(jpeg(Image.fromarray(picture(seed, 32, 32))))
    loader = open_loader(tmp_path)
    (tmp_path / "1.jpg").unlink()
    found = {(each.sample, each.reason) for each in load_all(loader).unusable}
    assert found == {(1, "cannot read: No such file or directory")}


def test_a_dataset_with_nothing_usable_stops(open_loader, tmp_path):
    (tmp_path / "only.jpg").touch()
    with pytest.raises(UsageError, match="in a row were unusable") as caught:
        list(
            open_loader(tmp_path, workers=1).stream(
                lambda ids: centre_crop_plan(ids, 1, 32), [range(1)]
            )
        )
    assert "Traceback" not in str(caught.value)


@pytest.mark.parametrize(
    ("bad", "share", "stops"), [(9, 0.01, False), (10, 0.01, True), (10, 0.1, False)]
)
def test_the_limit_on_unusable_files(images, bad, share, stops):
    tally = UnusableTally(open_index(images), share)
    found = [Unusable(sample, "path", "reason") for sample in range(bad)]
    assert tally.add(found + found) == found and tally.add(found) == []
    if stops:
        with pytest.raises(UsageError, match="10 of 100 files"):
            tally.refuse_too_many()
    else:
        tally.refuse_too_many()
