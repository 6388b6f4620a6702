"""A scanner's export, whose files have no suffix, is recognised by DICOM's signature."""

import numpy as np
import pytest

from tests.data.images.test_dicom_and_heic import scan_of
from tests.data.readers.test_archives import zip_of
from tests.data.writing import contents, listed, pack, photo, photos, tar_of, write_files

NAMES = ["IM{:04d}", "1.2.840.113619.2.{}", "HEAD.MR.0002.{}.IMA"]
OTHERS = {"DICOMDIR": bytes(128) + b"DICM", "README": b"text", "LOCKFILE": b"", "viewer.exe": b"MZ"}


def export(name):
    scans = (scan_of(np.arange(64, dtype=np.uint16).reshape(8, 8) + n) for n in range(12))
    return {f"DICOM/{'ab'[n // 6]}/{name.format(10 + n)}": scan for n, scan in enumerate(scans)}


@pytest.mark.parametrize("name", NAMES)
def test_a_folder_a_tar_and_their_packs_give_the_scans(tmp_path, name):
    scans = export(name)
    wanted, files = [(scan, path[6]) for path, scan in scans.items()], OTHERS | scans
    write_files(tmp_path / "folder", files | {"viewer/logo.jpg": photo(0)})
    archives = {"a.tar": tar_of(files), "a.tgz": tar_of(files, "w:gz"), "a.zip": zip_of(files)}
    write_files(tmp_path, archives)
    assert contents(tmp_path / "folder") == contents(tmp_path / "a.tar") == wanted
    for source in ("folder", "a.tgz", "a.zip"):
        assert pack(tmp_path / source, out := tmp_path / f"{source}-packed")["unusable"] == []
        assert contents(out) == wanted
        assert listed(out / "shard-000000.tar")[0][0].endswith(".dcm")


def test_scans_with_and_without_a_suffix_are_all_used(tmp_path):
    assert len(listed(write_files(tmp_path, export("{}") | export("{}.dcm")))) == 24


def test_beside_as_many_pictures_they_are_left_out(tmp_path):
    assert [name for name, _ in listed(write_files(tmp_path, export("{}") | photos(12)))] == [
        *photos(12)
    ]
