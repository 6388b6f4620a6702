"""A stated label wins. A lone candidate is taken. Among several, evaluation asks."""

import json
import unicodedata

import pytest

from mocofast.data.config import DataConfig
from mocofast.data.index.cache import open_index
from tests.data.readers.test_archives import zip_of
from tests.data.writing import listed, pack, photo, refusal, tar_of, write, write_files
from tests.support import cli, flags

PETS = ("cat", "dog", "owl")
NAMES = [f"part{n // 12}/{n:02d}.jpg" for n in range(24)]
WANTED = [(name, PETS[n % 3]) for n, name in enumerate(NAMES)]
PHOTOS = {name: photo(n) for n, name in enumerate(NAMES)}
TABLES = {
    "metadata.csv": "file_name;label\n" + "".join(f"{n};{pet}\n" for n, pet in WANTED[::-1]),
    "metadata.jsonl": "".join(json.dumps({"file_name": n, "label": p}) + "\n" for n, p in WANTED),
}


def classes(path, **keys):
    return [label for _, label in listed(path, **keys)]


def table(folder, header, cells):
    write(folder, *(f"{n}.jpg" for n in range(len(cells))))
    rows = "".join(f"{n}.jpg,{cell}\n" for n, cell in enumerate(cells))
    return write_files(folder, {"table.csv": f"{header}\n{rows}".encode()}) / "table.csv"


@pytest.mark.parametrize("name", TABLES)
def test_a_table_beside_the_images_beats_their_folders(tmp_path, name):
    files = {f"train/{n}": data for n, data in (PHOTOS | {name: TABLES[name].encode()}).items()}
    write_files(tmp_path / "loose", files)
    write_files(tmp_path, {"a.tar": tar_of(files), "a.zip": zip_of(files)})
    pack(tmp_path / "a.zip", tmp_path / "packed")
    assert listed(tmp_path / "loose/train") == WANTED
    for source in ("loose", "a.tar", "packed"):
        assert listed(tmp_path / source) == [(f"train/{name}", pet) for name, pet in WANTED]
    assert classes(tmp_path / "packed", label_column="1") == [name[:5] for name in NAMES]


@pytest.mark.parametrize("source", ["loose", "a.tar"])
@pytest.mark.parametrize("again", ["cat", "", "owl"])
def test_rows_that_disagree_on_an_image_are_not_settled_by_their_order(tmp_path, source, again):
    files = PHOTOS | {"metadata.csv": f"{TABLES['metadata.csv']}{NAMES[0]};{again}\n".encode()}
    write_files(tmp_path / "loose", files)
    write_files(tmp_path, {"a.tar": tar_of(files)})
    if again == "owl":
        labels = open_index(tmp_path / source).labels
        assert labels.classes == [] and "several labels, such as 'cat|owl'" in labels.doubt[0]
    else:
        assert listed(tmp_path / source) == WANTED


def test_an_edited_table_is_noticed_and_a_broken_one_stops_only_evaluation(
    trained, tmp_path, capsys
):
    data = write_files(
        tmp_path / "data", PHOTOS | {"metadata.jsonl": TABLES["metadata.jsonl"].encode()}
    )
    assert listed(data) == WANTED
    (data / "metadata.jsonl").write_text('{"file": "part0/00.jpg", "label": 1}\n')
    assert cli("pretrain", *flags(data, tmp_path / "run", {"train.stop_at_step": 0}))["step"] == 0
    errors = refusal(capsys, "eval", "knn", trained, "--train", data, "--val", data)
    assert "metadata.jsonl cannot be read: a line has no 'file_name'" in errors


@pytest.mark.parametrize("text", ["", "file_name,label\nelsewhere/00.jpg,cat\n"])
def test_a_table_that_fits_no_image_does_not_hand_over_to_the_folders(tmp_path, text):
    labels = open_index(write_files(tmp_path, PHOTOS | {"metadata.csv": text.encode()})).labels
    assert labels.classes == [] and "describes no image" in labels.doubt[0]
    assert classes(tmp_path, label_column="1") == [name[:5] for name in NAMES]


@pytest.mark.parametrize("beside", ["{}.json", "{}.jpg.json", "{}.meta.json"])
def test_a_json_member_beats_the_tars_name(tmp_path, beside):
    for part in "ab":
        members = {f"{n}.jpg": b"A" for n in range(6)}
        members |= {beside.format(n): b'{"width": 3, "label": %d}' % (n % 3) for n in range(6)}
        write_files(tmp_path, {f"pets_{part}.tar": tar_of(members)})
    assert classes(tmp_path) == list("012") * 4


@pytest.mark.parametrize("count", [4, 100])
def test_each_dotted_name_has_the_label_with_its_own_stem(tmp_path, count):
    stems = [f"{first}.{n}" for first in "ab" for n in range(count)]
    members = {f"{stem}.jpg": b"A" for stem in stems}
    members |= {f"{stem}.cls": b"%d" % (n % 3) for n, stem in enumerate(stems) if n != 1}
    write_files(tmp_path, {"0.tar": tar_of(members)})
    assert classes(tmp_path) == [None if n == 1 else str(n % 3) for n in range(2 * count)]


@pytest.mark.parametrize(
    ("folders", "wanted"),
    [
        (["n01/images", "n02/images"], ["n01", "n02"]),
        (["set/cat", "set/dog"], ["cat", "dog"]),
        (["cat/cat_photos", "dog/dog_photos"], ["cat", "dog"]),
        (["cat", "dog", "cat", "dog", "cat/x", "dog/y"], ["cat"] * 3 + ["dog"] * 3),
        (["cat", "cat"], ["cat", "cat"]),
    ],
    ids=str,
)
def test_one_level_of_folders_tells_the_images_apart(tmp_path, folders, wanted):
    write(tmp_path, *(f"{folder}/{n}.jpg" for n, folder in enumerate(folders)))
    assert classes(tmp_path) == wanted


def test_with_two_levels_evaluation_asks_and_a_pack_keeps_both(trained, tmp_path, capsys):
    places = ("a/abbey", "a/airfield", "b/bakery/shop", "b/beach")
    data = write_files(tmp_path / "data", {f"{places[n % 4]}/{n}.jpg": photo(n) for n in range(24)})
    pack(data, tmp_path / "packed")
    pack(data, tmp_path / "named", "--label_column=folder")
    assert open_index(tmp_path / "named").labels.classes == list(places)
    for source in (data, tmp_path / "packed"):
        words = "eval", "knn", trained, "--train", source, "--val", source
        error = refusal(capsys, *words).partition("error:")[2]
        assert "--label_column 1: 2 from level 1 of the folders: a, b" in error
        cli(*words, "--label_column=2")
        assert "4 from level 2 of the folders: abbey, airfield, bakery" in capsys.readouterr().err

    def measured(run, *options):
        stop = {"train.stop_at_step": 1}
        return cli("pretrain", *flags(data, tmp_path / run, stop), *options)["knn_before"]

    assert measured("a") is None and measured("b", "--label_column=no such") is None
    assert measured("c", "--data.label_column=2") is not None


def test_a_table_with_many_findings_trains(tmp_path):
    write_files(tmp_path, PHOTOS)
    rows = "".join(f"{name},{30 + n % 7},{n % 2}.0,{n % 3 - 1}\n" for n, name in enumerate(NAMES))
    (file := tmp_path / "train.csv").write_text(f"Path,Age,Cardiomegaly,Edema\n{rows}")
    assert cli("pretrain", *flags(file, tmp_path / "run", {"train.stop_at_step": 1}))["step"] == 1
    assert classes(file, label_column="Cardiomegaly") == ["0", "1"] * 12


@pytest.mark.parametrize(
    "cells",
    [
        ["Mass", "Nodule", "Mass|Nodule", "Nodule|Mass"],
        ["a", "b", '"a,b"', "a"],
        ["haze", "water", "road", "haze water", "road water"],
    ],
    ids=str,
)
def test_cells_with_several_labels_are_not_scored(tmp_path, cells):
    labels = open_index(table(tmp_path, "Image Index,Finding Labels", cells)).labels
    assert labels.classes == [] and "several labels" in labels.doubt[0]


def test_a_name_of_several_words_is_one_label(tmp_path):
    cells = ["tench, Tinca tinca", "fire", "truck", "fire truck"]
    assert classes(table(tmp_path, "path,label", [f'"{cell}"' for cell in cells])) == cells


def test_labels_that_differ_only_in_unicode_form_are_one_class(tmp_path):
    forms = [unicodedata.normalize(form, "café") for form in ("NFC", "NFD")]
    write(tmp_path / "folders", *(f"{name}/1.jpg" for name in (*forms, "tea")))
    for source in (table(tmp_path, "path,label", [*forms, "tea"]), tmp_path / "folders"):
        assert classes(source) == ["café", "café", "tea"]


def test_a_field_with_too_many_values_is_dropped_with_a_note(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("mocofast.data.index.stored.MOST_OTHER_VALUES", 2)
    file = table(tmp_path / "in", "path,patient,caption", ["a,x", "b,y", "c,z", "c,z"])
    write_files(file.parent, {f"{n}.jpg": photo(n) for n in range(4)})
    pack(file, tmp_path / "out")
    errors = capsys.readouterr().err
    assert "'patient' has over 2 values" in errors and "caption" not in errors


def test_a_lone_column_is_taken_and_so_are_two_that_agree(tmp_path):
    assert classes(table(tmp_path / "a", "path,breed", "xyxy")) == list("xyxy")
    assert classes(table(tmp_path / "b", "path,label,class", ["0,x", "1,y"] * 2)) == list("0101")


@pytest.mark.parametrize("line", ["{n} {name}", "{stem},{pet}"], ids=["cub", "kaggle"])
def test_the_root_that_the_error_names_makes_a_list_work(tmp_path, capsys, line):
    files = {f"{pet}/{n}.JPEG": photo(n) for n, (_, pet) in enumerate(WANTED)}
    root = write_files(tmp_path / "ILSVRC/Data/val", files)
    rows = [
        line.format(n=n, name=name, stem=name[:-5], pet=name[:3]) for n, name in enumerate(files)
    ]
    (file := tmp_path / "list.csv").write_text("\n".join(["ImageId,label"] * ("," in line) + rows))
    assert f"--data.root {root}." in refusal(capsys, "pretrain", *flags(file, tmp_path / "run"))
    assert listed(file, root=str(root)) == [(name, name[:3]) for name in files]
    assert cli("data", "scan", file, f"--root={root}", "--workers=0")["usable"] == 24


def test_a_space_that_only_looks_like_another_makes_no_other_class(tmp_path):
    forms = ["sea lion", "sea\u00a0lion", "sea\u202flion", "\u200bsea lion"]
    write(tmp_path / "folders", *(f"{name}/1.jpg" for name in (*forms, "seal")))
    for source in (table(tmp_path, "path,label", [*forms, "seal"]), tmp_path / "folders"):
        assert sorted(classes(source)) == ["sea lion"] * 4 + ["seal"]


def test_a_label_column_is_found_whatever_its_case_unless_two_are_alike(tmp_path):
    cells = ["a,x", "b,x", "a,y"]
    file = table(tmp_path / "a", "PATH,CELL TYPE,SITE", cells)
    assert classes(file, label_column="cell_type") == list("aba")
    file = table(tmp_path / "b", "path,Site,SITE", cells)
    assert classes(file, label_column="SITE") == list("xxy")
    assert (
        "no label column 'site'"
        in open_index(file, DataConfig(label_column="site")).labels.doubt[0]
    )


@pytest.mark.parametrize("splits", [("test", "train"), ("train2017", "val2017")])
def test_splits_are_no_classes_unless_they_are_named(tmp_path, splits):
    write(tmp_path / "a", *(f"{split}/{n}.jpg" for split in splits for n in range(2)))
    labels = open_index(tmp_path / "a").labels
    assert labels.classes == [] and "splits" in labels.doubt[0]
    assert set(classes(tmp_path / "a", label_column="1")) == set(splits)
    assert classes(write(tmp_path / "b", "bus/1.jpg", "train/1.jpg")) == ["bus", "train"]


@pytest.mark.parametrize("name", TABLES)
@pytest.mark.parametrize("below", ["", "shards/"])
def test_a_table_beside_archives_labels_their_members(tmp_path, name, below):
    halves = [dict(list(PHOTOS.items())[start : start + 12]) for start in (0, 12)]
    for suffix, archive_of in ("tar", tar_of), ("zip", zip_of):
        files = {f"{below}{n}.{suffix}": archive_of(half) for n, half in enumerate(halves)}
        write_files(tmp_path / suffix / "train", files | {name: TABLES[name].encode()})
        pack(tmp_path / suffix, tmp_path / f"packed{suffix}")
        assert listed(tmp_path / f"packed{suffix}") == WANTED
