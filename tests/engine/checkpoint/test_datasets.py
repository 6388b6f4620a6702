"""A run whose shards change between two starts, and runs that listed by version 1's rules."""

import hashlib
import os
import shutil

import numpy as np
import pytest
import torch

from tests.data.writing import bitmaps, pack, photos, refusal, tar_of, write_files, write_ramps
from tests.support import cli, flags


def start_words(data, run, **keys):
    return "pretrain", *flags(data, run, {"train.stop_at_step": 0, **keys})


def test_a_shard_rewritten_between_two_starts_is_named_and_an_added_one_changes_nothing(
    tmp_path, capsys
):
    shards = {f"{n}.tar": tar_of(photos(10, first=10 * n)) for n in range(3)}
    data, run = write_files(tmp_path / "data", shards), tmp_path / "run"
    cli(*start_words(data, run))
    write_files(data, {"1.tar": tar_of(photos(10, first=50)), "3.tar": shards["0.tar"]})
    assert "1.tar was cut or rewritten" in refusal(capsys, *start_words(data, run))
    write_files(data, shards)
    assert cli(*start_words(data, run))["total_steps"] == 200

    shutil.rmtree(data)
    pack(write_files(tmp_path / "again", shards), tmp_path / "packed")
    write_files(tmp_path / "packed", {"more.tar": shards["0.tar"]})
    cli(*start_words(tmp_path / "packed", run))
    assert "more.tar was added" in capsys.readouterr().err


def shards_of(files):
    names = list(files)
    return {f"{n}.tar": tar_of({k: files[k] for k in names[12 * n :][:12]}) for n in range(3)}


@pytest.mark.parametrize("change", ["in place", "in a pack", "after a move"])
def test_one_replaced_image_of_the_same_size_stops_a_resume_but_a_copy_does_not(
    tmp_path, capsys, change
):
    files, run = bitmaps(36, side=96), tmp_path / "run"  # Each is larger than its checked part.
    data = write_files(tmp_path / "data", shards_of(files))
    other = shards_of(files | {"0017.bmp": bitmaps(1, first=99, side=96)["0000.bmp"]})
    other, name = write_files(tmp_path / "other", other), "1.tar"
    if change == "in a pack":
        for folder in (data, other):
            pack(folder.rename(f"{folder}.tars"), folder, "--shard_size=12")
        name = "shard-000001.tar"
    cli(*start_words(data, run))

    shutil.copytree(data.rename(tmp_path / "before"), data, copy_function=shutil.copy)
    if change == "after a move":
        cli(*start_words(data := data.rename(tmp_path / "moved"), run))
    os.utime(data / name)
    capsys.readouterr()
    cli(*start_words(data, run))
    assert "changed after" not in capsys.readouterr().err

    shutil.copyfile(other / name, data / name)
    if change == "after a move":
        data = data.rename(tmp_path / "moved again")
    cause = "other content in 1 image" if change == "after a move" else f"{name} was cut or rew"
    assert cause in refusal(capsys, *start_words(data, run))


def test_a_version_1_run_keeps_its_list_when_it_moves_and_may_be_given_a_range(
    trained, tmp_path, capsys
):
    """Version 1 took the header for an image, and trained on 12 bits as nearly black."""
    data = write_ramps(tmp_path / "moved", "12bit", 16)
    names = ["path", *(f"{n}.png" for n in range(16))]
    (data / "list.txt").write_text("\n".join(names))
    record = {
        "format_version": 1,
        "source": "/where/it/was/list.txt",
        "names": torch.tensor(list("".join(names).encode()), dtype=torch.uint8),
        "name_ends": torch.from_numpy(np.cumsum([0, *map(len, names)])),
        "names_digest": hashlib.sha256("\0".join(names).encode()).hexdigest(),
        "classes": [],
        "labels": torch.full([17], -1),
        "shards": [],
        "spans": torch.zeros(0, 3, dtype=torch.int64),
    }
    probed = (data / names[at] for at in np.linspace(0, 16, 16, dtype=int))
    record["probes"] = [
        hashlib.sha256(file.read_bytes()).hexdigest()[:16] if file.exists() else ""
        for file in probed
    ]
    checkpoint = torch.load(trained / "checkpoints/step-000000002.pt")
    checkpoint["dataset"] = {"samples": 17} | {
        k: record[k] for k in checkpoint["dataset"] if k in record
    }
    del checkpoint["config"]["data"]["value_range"]
    (tmp_path / "run/checkpoints").mkdir(parents=True)
    torch.save(record, tmp_path / "run/index.pt")
    torch.save(checkpoint, tmp_path / "run/checkpoints/step-000000002.pt")

    words = start_words(data / "list.txt", tmp_path / "run")
    assert cli(*words)["step"] == 2
    errors = capsys.readouterr().err
    assert "17 images" in errors and "value_range '[0,4095]'" in errors
    cli(*words, "--data.value_range=[0,4095]")
    assert "nearly flat" not in capsys.readouterr().err
