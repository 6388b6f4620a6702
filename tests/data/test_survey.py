"""The check before the first step, and what `scan` says of the same datasets."""

import json
import re
import shutil

import numpy as np
import pytest
from PIL import Image

import mocofast
from mocofast import UsageError
from mocofast.data.config import DataConfig
from mocofast.data.index.cache import open_index
from mocofast.data.index.index import Index
from mocofast.data.sampling.sampler import centre_crop_plan
from mocofast.data.survey import check_dataset
from tests.data.writing import (
    DEEP,
    by_class,
    photo,
    ramp,
    refusal,
    write_files,
    write_ramps,
)
from tests.support import cli, flags, losses, tiny


def check(path, **keys):
    check_dataset(open_index(path), DataConfig(**keys))


@pytest.mark.parametrize("kind", DEEP)
def test_a_ramp_is_a_ramp_with_its_range(open_loader, tmp_path, kind):
    loader = open_loader(write_ramps(tmp_path, kind, 1), value_range=(0, DEEP[kind][1]))
    view = loader.load(centre_crop_plan(range(1), 1.0, 48)).pixels[0, 0, :, :, 1].numpy()
    assert np.abs(view - 255 * ramp()[:, 8:56]).max() <= 1.5


@pytest.mark.parametrize("kind", ["12bit", "float-wide", "int32"])
def test_every_command_names_the_range_to_set(trained, tmp_path, capsys, kind):
    data, wanted = write_ramps(tmp_path / "data", kind, 16), [0, DEEP[kind][1]]
    option = f"--data.value_range '{json.dumps(wanted).replace(' ', '')}'"
    found = cli("data", "scan", data, "--workers=0")
    assert found["value_range"] == wanted and option in found["notes"][0]
    assert cli("data", "scan", data, "--workers=0", f"--value_range={wanted}")["notes"] == []
    assert option in refusal(capsys, "pretrain", *flags(data, tmp_path / "run"))
    assert option in refusal(capsys, "embed", trained, "--data", data, "--out", tmp_path / "f.npz")
    assert losses(tmp_path / "run") == []


def test_training_and_evaluation_see_12_bits_as_the_same_pictures_in_8(images, trained, tmp_path):
    for path in sorted(images.rglob("*.jpg"))[:16]:
        grey = np.asarray(Image.open(path).convert("L"))
        for bits, values in ("8", grey), ("12", grey.astype(np.uint16) * 16 + 8):
            (tmp_path / bits).mkdir(exist_ok=True)
            Image.fromarray(values).save(tmp_path / bits / f"{path.stem}.png")

    def features(run, bits, *options):
        cli("embed", run, "--data", tmp_path / bits, "--out", tmp_path / "f.npz", *options)
        return np.load(tmp_path / "f.npz")["features"]

    for bits, keys in ("8", {}), ("12", {"data.value_range": [0, 4095]}):
        run = tmp_path / f"run{bits}"
        cli("pretrain", *flags(tmp_path / bits, run, {"train.stop_at_step": 1, **keys}))
    assert losses(tmp_path / "run12") == losses(tmp_path / "run8")
    assert np.array_equal(features(run, "12"), features(run, "8"))
    assert np.array_equal(features(trained, "12", "--value_range=[0,4095]"), features(trained, "8"))
    with pytest.raises(UsageError, match=r"data\.value_range: was"):
        mocofast.pretrain(tiny(tmp_path / "12", run, {"data.value_range": [0, 2000]}))


def save_all(folder, make, count=12):
    rng = np.random.default_rng(0)
    for number in range(count):
        Image.fromarray(make(rng, number)).save(folder / f"{number}.tif")
    return folder


def with_hot_pixel(values):
    values[0, 0] = 65535
    return values


@pytest.mark.parametrize(
    "make",
    [
        lambda rng, n: with_hot_pixel(rng.integers(0, 4096, (64, 64), np.uint16)),
        lambda rng, n: rng.integers(0, 65536 if n == 0 else 1024, (64, 64), np.uint16),
        lambda rng, n: rng.integers(5000 * n, 5000 * n + 50, (64, 64), np.uint16),
        lambda rng, n: rng.normal(size=(64, 64)).astype(np.float32),
        lambda rng, n: rng.random((64, 64), np.float32) * 1e-6,
        lambda rng, n: np.where(ramp() < 0.2, np.nan, 255 * ramp()).astype(np.float32),
    ],
    ids=["hot pixel", "one wide file", "terrain", "z-scores", "tiny", "nan"],
)
def test_flat_deep_images_are_refused_and_the_named_range_is_accepted(tmp_path, make):
    with pytest.raises(UsageError, match="nearly flat") as caught:
        check(save_all(tmp_path, make))
    named = re.search(r"'(\[.*\])'", str(caught.value))[1]
    assert cli("data", "scan", tmp_path, "--workers=0", f"--value_range={named}")["usable"] == 12
    check(tmp_path, value_range=tuple(json.loads(named)))


@pytest.mark.parametrize(
    ("make", "value_range"),
    [
        (lambda rng, n: ramp().astype(np.float32), None),
        (lambda rng, n: (1.04 * ramp() - 0.02).astype(np.float32), None),
        (lambda rng, n: rng.integers(0, 40000, (64, 64), np.uint16), None),
        (lambda rng, n: (rng.random((64, 64)) < 0.01).astype(np.uint8) * 255, None),
        (lambda rng, n: (4000 * ramp() - 1000).astype(np.int32), (-160, 300)),
    ],
    ids=["unit", "overshoot", "16 bits", "sparse", "a scan's window"],
)
def test_sound_images_pass_without_a_word(tmp_path, caplog, make, value_range):
    check(save_all(tmp_path, make), value_range=value_range)
    assert caplog.messages == []


@pytest.mark.parametrize("value_range", [(0, 1), (0, 65535), (5000, 6000)])
def test_a_range_that_ruins_the_images_is_refused_too(tmp_path, value_range):
    with pytest.raises(UsageError, match=r"since the range is .*\[0,4095\]"):
        check(write_ramps(tmp_path, "12bit", 2), value_range=value_range)


def test_masks_in_place_of_images_are_refused(tmp_path):
    with pytest.raises(UsageError, match=r"from 0 to 3 of 255\. Are they masks"):
        check(save_all(tmp_path, lambda rng, n: rng.integers(0, 4, (9, 9), np.uint8)))


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("{name}", "the file is .*/images/cat/.*lack a folder. Set --data.root .*/images"),
        ("{stem}", r"the file is .*\.jpg: its paths lack a folder or a suffix"),
        ("D:\\photos\\{name}", "a Windows drive"),
        ("/no/such/mount/{name}", "Mount their storage"),
        ("caf\xe9/{name}", "not UTF-8"),
    ],
    ids=range(5),
)
def test_a_list_of_missing_files_gets_the_real_cause(tmp_path, line, cause):
    names = [name for name in by_class() if name.startswith("cat")]
    write_files(tmp_path / "images", by_class())
    rows = [line.format(name=name, stem=name[:-4]) + ",1" for name in names]
    (tmp_path / "list.csv").write_text("\n".join(["id,label", *rows]), encoding="cp1252")
    with pytest.raises(UsageError, match=f"16 of 16 sampled files.*{cause}"):
        check(tmp_path / "list.csv")


def test_mostly_unusable_files_stop_a_run_unless_the_limit_allows_them(tmp_path, capsys):
    pointers = {f"{n}.jpg": b"version https://git-lfs.github.com/spec/v1" for n in range(24)}
    data = write_files(tmp_path / "data", by_class(16) | pointers)
    errors = refusal(capsys, "pretrain", *flags(data, tmp_path / "run"))
    assert "24 of 40 sampled files" in errors and "git lfs pull" in errors
    assert not (tmp_path / "run/index.pt").exists()
    check(data, max_unusable=0.7)


@pytest.mark.parametrize(
    ("files", "note"),
    [
        (
            {f"{top}/{n}": c for top in ("train", "val") for n, c in by_class(4).items()},
            "train, val",
        ),
        ({f"{top}/{n}.jpg": photo(n) for top in ("images", "masks") for n in range(4)}, "4 of 8"),
        ({f"{n}{end}.jpg": photo(n) for end in ("", "_mask") for n in range(4)}, "like masks"),
        ({f"{n}.jpg": photo(0) for n in range(20)}, "placeholder"),
    ],
    ids=range(4),
)
def test_what_may_not_be_meant_gets_a_note(tmp_path, caplog, files, note):
    check(write_files(tmp_path, files))
    assert sum(note in message for message in caplog.messages) == 1


def test_only_a_sample_is_read_from_all_over_the_dataset(tmp_path, monkeypatch):
    (tmp_path / "list.txt").write_text("".join(f"{n}.jpg\n" for n in range(20_000)))
    index, read, content = open_index(tmp_path / "list.txt"), [], photo(0)
    monkeypatch.setattr(
        Index, "read", lambda self, sample, pieces=(): read.append(sample) or content
    )
    check_dataset(index, DataConfig())
    assert 16 <= len(read) <= 64 and {sample // 5000 for sample in read} == {0, 1, 2, 3}


def test_a_resume_stops_when_the_storage_is_gone(images, tmp_path, capsys):
    data = shutil.copytree(images, tmp_path / "data")
    options = flags(data, tmp_path / "run", {"train.stop_at_step": 0})
    cli("pretrain", *options)
    for folder in data.iterdir():
        shutil.rmtree(folder)
    assert "mount their storage" in refusal(capsys, "pretrain", *options)
