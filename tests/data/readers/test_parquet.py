"""Parquet and Arrow files, from the `datasets` library and from plain pyarrow."""

import json
import os

import pytest

from tests.data.writing import contents, listed, pack, photos, refusal, write_files

pyarrow = pytest.importorskip("pyarrow")
parquet = pytest.importorskip("pyarrow.parquet")

PHOTOS = photos(10)
IMAGES = list(PHOTOS.values())
CLASSES = ["tench", "goldfish", "shark"]


@pytest.fixture(scope="module")
def datasets(tmp_path_factory):
    offline = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1"}
    with pytest.MonkeyPatch.context() as patch:
        for name, value in (offline | {"HF_HOME": str(tmp_path_factory.mktemp("hf"))}).items():
            patch.setenv(name, value)
        yield pytest.importorskip("datasets")


def labelled(datasets, images):
    features = {"image": datasets.Image(), "label": datasets.ClassLabel(names=CLASSES)}
    rows = {"image": images, "label": [n % 3 for n in range(9)] + [-1]}
    return datasets.Dataset.from_dict(rows, datasets.Features(features))


WANTED = list(zip(IMAGES, [*CLASSES * 3, None], strict=True))


def test_what_the_datasets_library_writes(datasets, tmp_path):
    dataset = labelled(datasets, [{"bytes": c, "path": name} for name, c in PHOTOS.items()])
    for number in range(2):
        part = dataset.shard(2, number, contiguous=True)
        part.to_parquet(tmp_path / f"hub/data/train-0000{number}-of-00002.parquet", batch_size=2)
    dataset.save_to_disk(tmp_path / "saved", num_shards=3)
    datasets.load_from_disk(tmp_path / "saved").map(lambda row: {"label": 0})
    assert any(name.startswith("cache-") for name in os.listdir(tmp_path / "saved"))
    for source in ("hub", "saved"):
        pack(tmp_path / source, tmp_path / f"{source}.out")
        assert contents(tmp_path / f"{source}.out") == WANTED
    assert listed(tmp_path / "hub.out")[5][0] == "data/train-00001-of-00002.parquet/0005.jpg"


def test_rows_that_hold_only_paths(datasets, tmp_path, capsys):
    folder = write_files(tmp_path / "images", PHOTOS)
    labelled(datasets, [str(folder / name) for name in PHOTOS]).to_parquet(tmp_path / "a.parquet")
    pack(tmp_path / "a.parquet", tmp_path / "out")
    assert contents(tmp_path / "out") == WANTED
    folder.rename(tmp_path / "moved")
    errors = refusal(capsys, "data", "pack", tmp_path / "a.parquet", "--out", tmp_path / "x")
    assert "only the paths" in errors


def write(path, **columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    parquet.write_table(pyarrow.table(columns), path)
    return path


def test_plain_columns_and_a_missing_image(tmp_path):
    labels = [1.0, None] * 5
    source = write(tmp_path / "a.parquet", url=list(PHOTOS), jpg=[None, *IMAGES[1:]], label=labels)
    (unusable,) = pack(source, tmp_path / "out")["unusable"]
    assert unusable == {"path": f"{source}/000000", "reason": "an empty file"}
    assert contents(tmp_path / "out") == list(zip([b"", *IMAGES[1:]], ["1", None] * 5, strict=True))


def test_ambiguous_columns_are_named_and_can_be_chosen(tmp_path, capsys):
    columns = {
        "left": IMAGES,
        "right": IMAGES[::-1],
        "fine_label": range(10),
        "coarse_label": [7] * 10,
    }
    words = "data", "pack", write(tmp_path / "a.parquet", **columns), "--out", tmp_path / "out"
    assert "'left', 'right'. Choose with --image_column" in refusal(capsys, *words)
    pack(words[2], tmp_path / "both", "--image_column=right")
    assert "--label_column fine_label" in capsys.readouterr().err
    assert "--label_column coarse_label" in refusal(
        capsys, *words, "--image_column=left", "--label_column=x"
    )
    assert "no column 'up'" in refusal(capsys, *words, "--image_column=up")
    pack(words[2], words[4], "--image_column=right", "--label_column=coarse_label")
    assert contents(tmp_path / "out") == [(image, "7") for image in IMAGES[::-1]]


@pytest.mark.parametrize("layout", ["data/{}-00000.parquet", "default/{}/0000.parquet"])
def test_splits_are_not_merged_and_the_suggested_pattern_works(tmp_path, capsys, layout):
    write(tmp_path / "in" / layout.format("train"), image=IMAGES[:7])
    write(tmp_path / "in" / layout.format("test"), image=IMAGES[7:])
    errors = refusal(capsys, "data", "pack", tmp_path / "in", "--out", tmp_path / "out")
    assert "splits test, train" in errors
    pack(errors.split("'")[1], tmp_path / "out")
    assert contents(tmp_path / "out") == [(image, None) for image in IMAGES[:7]]


def test_a_cut_file_and_one_without_images_are_named(tmp_path, capsys):
    os.truncate(write(tmp_path / "cut.parquet", image=IMAGES), 3000)
    write(tmp_path / "links.parquet", url=list(PHOTOS), caption=list(PHOTOS))
    for name, cause in ("cut", "is not a whole parquet file"), ("links", "has no column of image"):
        words = "data", "pack", tmp_path / f"{name}.parquet", "--out", tmp_path / "out"
        assert f"{name}.parquet {cause}" in refusal(capsys, *words)


def described(path, features, **columns):
    table = pyarrow.table({"image": IMAGES, **columns})
    named = {name: {"_type": "ClassLabel", "names": names} for name, names in features.items()}
    info = json.dumps({"info": {"features": named}})
    path.parent.mkdir(exist_ok=True)
    parquet.write_table(table.replace_schema_metadata({"huggingface": info}), path)
    return path


def test_a_column_called_label_beats_another_with_class_names(tmp_path):
    pets, hospitals = ["cat", "dog"] * 5, [0] * 5 + [1] * 5
    features = {"hospital": ["north", "south"]}
    pack(
        described(tmp_path / "a.parquet", features, label=pets, hospital=hospitals),
        tmp_path / "out",
    )
    assert contents(tmp_path / "out") == list(zip(IMAGES, pets, strict=True))
    assert listed(tmp_path / "out", label_column="hospital")[-1][1] == "south"


def test_a_partition_states_the_label(tmp_path):
    for name in ("cat", "sea%20lion"):
        write(tmp_path / f"in/label={name}/0.parquet", image=IMAGES[:2], camera=["a", "b"])
    pack(tmp_path / "in", tmp_path / "out")
    assert [label for _, label in listed(tmp_path / "out")] == ["cat"] * 2 + ["sea lion"] * 2


@pytest.mark.parametrize(
    ("features", "column"), [({}, "label"), ({"label": ["x", "y"]}, "label"), ({}, "class")]
)
def test_files_that_disagree_on_their_labels_are_refused(tmp_path, capsys, features, column):
    described(tmp_path / "in/0.parquet", {"label": ["cat", "dog"]}, label=[0, 1] * 5)
    described(tmp_path / "in/1.parquet", features, **{column: [0, 1] * 5})
    errors = refusal(capsys, "data", "pack", tmp_path / "in", "--out", tmp_path / "out")
    assert "0.parquet and 1.parquet disagree" in errors


def test_dev_is_a_split_too(tmp_path, capsys):
    for split in ("train", "dev"):
        write(tmp_path / f"in/{split}-00000-of-00001.parquet", image=IMAGES)
    words = "data", "pack", tmp_path / "in", "--out", tmp_path / "out"
    assert "splits dev, train" in refusal(capsys, *words)
