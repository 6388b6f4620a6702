"""What would be on the disk after a power cut: only the bytes and the names that were synced."""

import os
from pathlib import Path

import pytest

import mocofast
from tests.support import cli, tiny


class Disk:
    """Records each `fsync`, and checks each rename and each deletion of a checkpoint against it."""

    def __init__(self):
        self.sizes, self.names, self.faults, self.deleted = {}, {}, [], []

    def sync(self, file):
        number = file if isinstance(file, int) else file.fileno()
        status = os.fstat(number)
        if os.path.isdir(number):
            self.names[status.st_ino] = set(os.listdir(number))
        else:
            self.sizes[status.st_ino] = status.st_size

    def has_bytes(self, path):
        status = os.stat(path)
        return self.sizes.get(status.st_ino) == status.st_size

    def has(self, path):
        return self.has_bytes(path) and path.name in self.names.get(path.parent.stat().st_ino, ())

    def before_rename(self, source, target):
        if not self.has_bytes(source):
            self.faults.append(f"{Path(target).name} got its name before its bytes were synced")

    def before_deletion(self, path):
        if (path := Path(path)).match("checkpoints/step-*.pt"):
            self.deleted.append(path.name)
            if not self.has(max(path.parent.glob("step-*.pt"))):
                self.faults.append(f"{path.name} was deleted before the next one was synced")


@pytest.fixture
def disk(monkeypatch):
    def after(check, work):
        return lambda *paths, **options: (check(*paths), work(*paths, **options))[1]

    disk = Disk()
    monkeypatch.setattr(os, "fsync", disk.sync)
    monkeypatch.setattr(os, "unlink", after(disk.before_deletion, os.unlink))
    for name in "rename", "replace":
        monkeypatch.setattr(os, name, after(disk.before_rename, getattr(os, name)))
    return disk


def test_a_run_always_has_a_whole_checkpoint_and_its_records(images, tmp_path, disk):
    keys = {"train.checkpoint_every": 1, "train.keep_checkpoints": 1, "train.stop_at_step": 4}
    mocofast.pretrain(tiny(images, tmp_path, keys))
    assert disk.deleted and [fault for fault in disk.faults if "step-" in fault] == []
    assert disk.has(tmp_path / "checkpoints/step-000000004.pt") and disk.has(
        tmp_path / "config.yaml"
    )
    assert disk.has_bytes(tmp_path / "metrics.jsonl")


def test_an_export_is_synced_before_it_replaces_anything(trained, tmp_path, disk):
    files = cli("export", trained, "--format=detectron2", "--out", tmp_path / "w.pkl")["files"]
    assert disk.faults == [] and len(files) == 2 and all(map(disk.has_bytes, files))


def test_a_pack_is_synced(val_images, tmp_path, disk):
    cli("data", "pack", val_images, "--out", tmp_path / "packed", "--workers=0")
    shards = list(tmp_path.glob("packed/*.tar"))
    assert shards and all(map(disk.has_bytes, shards))
    assert disk.has(tmp_path / "packed/mocofast-index.pt")
