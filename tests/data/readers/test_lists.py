"""Lists and tables as people save them."""

import csv
import os
import random
import shlex

import pytest

from mocofast import UsageError
from mocofast.data.index.cache import open_index
from tests.data.writing import listed, write

PATHS = [f"images/{('cat', 'dog')[n % 2]}/{n}.jpg" for n in range(32)]
BY_FOLDER = [(path, path.split("/")[1]) for path in PATHS]
BY_LABEL = [(path, str(n % 3)) for n, path in enumerate(PATHS)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write(tmp_path_factory.mktemp("lists"), *PATHS, *(f"masks/{n}.png" for n in range(32)))


def save(folder, before, line, after=""):
    lines = (
        line.format(path=path, label=label, n=n, windows=path.replace("/", "\\"))
        for n, (path, label) in enumerate(BY_LABEL)
    )
    (folder / "list.txt").write_bytes((before + "".join(lines) + after).encode())
    return folder / "list.txt"


@pytest.mark.parametrize(
    "form",
    [
        ("", "{path}\n"),
        ("", "{n} {path}\n"),
        ("path\n", "{path}\n"),
        ("", "{windows}\r\n"),
        ("\ufeff\r\n", "./{path} \r\n\r\n"),
        ("", "{path}\r"),
        ("File Name\n", '"{path}"\n'),
        ("# made on Monday\n# from old/a.jpg\n", "{path}\n", "32 files\n"),
        (".\nimages\nimages/cat\n", "{path}\nimages/dog\n"),
        ("path,width,height\n", "{path},60,40\n"),
        (",path\n", "{n},{path}\n"),
        ("path,label\n", "{path},\n"),
        ("path,mask\n", "{path},masks/{n}.png\n"),
    ],
    ids=repr,
)
def test_without_labels_the_folder_is_the_class(folder, form):
    assert listed(save(folder, *form)) == BY_FOLDER


@pytest.mark.parametrize(
    "form",
    [
        ("", "{path} {label}\n"),
        ("", "{path}\t{label}\n"),
        ("", "{path},{label}\n"),
        ("", "{label},{path}\n"),
        ("", "{label} {path}\n"),
        ("", "  {windows}   {label}\r\n"),
        ("path label\n", "{path} {label}\n"),
        ("path,label\n", "{path},{label}\n"),
        ("path,label\n", "{path},{label}\npath,label\n"),
        ("Label\tImage\n", "{label}\t{path}\n"),
        ("path | label\n", "{path} | {label}\n"),
        ("\ufeffsep=;\r\nDatei;Class;;\r\n", "{windows};{label},0;;\r\n", ";;;\r\nTotal;32;;\r\n"),
        ("My photographs,,\n,,\nid,file_name,class\n", "{n},{path},{label}\n"),
        ("Images\npath,label\n(text),(number)\n", "{path},{label}\n"),
        ("My photographs,\n", "{path},{label}\n"),
        (",path,label\n", "{n},{path},{label}.0\n"),
        ('"path", "label"\n', '"{path}", "{label}"\n'),
        ('"path" "label"\n', '"{n}" "{path}" {label}\n'),
        ("path,caption,label\n", '{path},"a ""b"",\nc",{label}\n'),
        ("name,file,label,label_name\n", "{n}.jpg,{path},{label},x\n"),
    ],
    ids=repr,
)
def test_a_label_is_the_class(folder, form):
    assert listed(save(folder, *form)) == BY_LABEL


@pytest.mark.parametrize(
    ("form", "cause"),
    [
        (("image,mask\n", "{path},masks/{n}.png\n"), "path column.*'image', 'mask'"),
        (("", "{path} masks/{n}.png\n"), "path column.*'column 1', 'column 2'"),
        (("path,label\n", "{path},{label}\n" * 9, "a,b.jpg,1\nb.jpg,cat,dog\n"), "more than 2"),
        (("path,label\n", "{path},{label}\n", 'a.jpg,"cat\nb.jpg,dog\n'), "line 35.*quotation"),
    ],
    ids=repr,
)
def test_what_is_ambiguous_is_refused_with_its_columns(folder, form, cause):
    with pytest.raises(UsageError, match=cause):
        open_index(save(folder, *form))


@pytest.mark.parametrize(
    ("form", "columns"),
    [
        (("path,label,class\n", "{path},{label},{n}\n"), ["label", "class"]),
        (("path,breed,colour\n", "{path},{label},red\n"), ["breed", "1"]),
        (("Datei;Klasse\r\n", "{windows};{label},0\r\n"), ["Klasse", "1"]),
        (("", "{n}\t{label}\t{path}\n"), ["column 2", "1"]),
        (("", "{path} {label} 1\n"), ["column 2", "1"]),
    ],
    ids=repr,
)
def test_among_several_candidates_none_is_the_class_until_it_is_named(folder, form, columns):
    labels = open_index(file := save(folder, *form)).labels
    named = [shlex.split(line.partition(":")[0])[1] for line in labels.doubt[1:]]
    assert (labels.classes, named) == ([], columns)
    assert listed(file, label_column=columns[0]) == BY_LABEL


def test_guesses_and_ignored_lines_are_noted(folder):
    index = open_index(save(folder, "Pets\npath,breed,split\n", "{path},{label},val\n", "Sum,32\n"))
    assert "title" in index.stored["notes"][0] and "'breed'" in index.labels.doubt[1]
    assert index.ignored == {"lines that name no image": 1}


def test_a_line_without_a_label_gets_no_class_however_late_labels_start(folder):
    last = "images/cat/0.jpg golden retriever\n"
    classes = [label for _, label in listed(save(folder, "", "{path}\n" * 10, last))]
    assert classes == [None] * 320 + ["golden retriever"]


def odd_names(rng):
    def word():
        return "".join(rng.choices("ab1é ,;|\"'\\#\t", k=rng.randint(0, 4))) + "x"

    endings = [".jpg", ".PNG", ".jpg 2.jpg", ".jpg copy", "", ".dat"]
    depth = rng.randint(0, 2)
    folders = ["".join(f"d{word()}/" for _ in range(depth)) for _ in range(3)]
    return [f"{rng.choice(folders)}f{word()}{n}{rng.choice(endings)}" for n in range(8)]


@pytest.mark.parametrize("seed", range(40))
def test_a_list_of_existing_paths_is_read_as_it_always_was(tmp_path, seed):
    names = odd_names(random.Random(seed))
    write(tmp_path, *names)
    lines = [str(tmp_path / name) if seed % 2 else name for name in names]
    (tmp_path / "list.txt").write_text("\n".join(lines))
    shared = os.path.commonpath([(tmp_path / name).parent for name in names])
    below = [(tmp_path / name).relative_to(shared).parts for name in names]
    classes = [parts[0] if len(parts) > 1 else None for parts in below]
    assert listed(tmp_path / "list.txt", label_column="1") == list(zip(lines, classes, strict=True))


@pytest.mark.parametrize("seed", range(20))
def test_whatever_the_csv_module_writes_is_read_back(tmp_path, seed):
    rng = random.Random(seed)
    rows = [(name, rng.choice(["a, b", 'c "d"', "7"])) for name in odd_names(rng)]
    write(tmp_path, *(name for name, _ in rows))
    with (tmp_path / "table.csv").open("w", newline="") as file:
        quoting = rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
        writer = csv.writer(file, delimiter=rng.choice(",;\t"), quoting=quoting)
        writer.writerows([("path", "label"), *rows])
    assert listed(tmp_path / "table.csv") == rows


def test_a_list_whose_first_path_starts_as_parquet_does_is_a_list(tmp_path):
    write(tmp_path, "PAR1.jpg").joinpath("list.txt").write_text("PAR1.jpg cat")
    assert listed(tmp_path / "list.txt") == [("PAR1.jpg", "cat")]


@pytest.mark.parametrize(
    ("before", "line"),
    [
        ("patientId,x,y,Target", "{id},,,{label}"),
        ("Target;SOPInstanceUID", "{label};{id}"),
        ("Scans of 2018\nBild\tclass", "{id}\t{label}"),
        ("id,site_id,isic_id,target", "{n},7,{id},{label}"),
        ("", "{label},{id}"),
        ("", "{id} {label}"),
    ],
    ids=repr,
)
def test_the_column_of_ids_is_the_one_whose_files_exist_given_a_suffix(tmp_path, before, line):
    ids = [f"1.2.{n:04x}-ab" for n in range(24)]
    write(tmp_path / "scans", *(f"{each}.dcm" for each in ids))
    rows = [line.format(id=each, n=n, label=n % 3) for n, each in enumerate(ids)]
    (file := tmp_path / "table.csv").write_text("\n".join([before, *rows]))
    wanted = [(f"{each}.dcm", str(n % 3)) for n, each in enumerate(ids)]
    assert listed(file, root=str(tmp_path / "scans")) == wanted


def test_ids_that_are_numbers_are_told_from_labels_and_row_numbers_and_may_lack_a_file(tmp_path):
    write(tmp_path, *(f"{n}.png" for n in range(23)))
    rows = [f"{n},{n % 2},{23 - n}" for n in range(24)]
    (file := tmp_path / "table.csv").write_text("\n".join([",label,caseId", *rows]))
    assert listed(file) == [(f"{23 - n}.png", str(n % 2)) for n in range(24)]
