"""No command destroys what it did not write, or leaves half of its own work behind."""

import os
import shutil
import signal

import pytest
import torch
from safetensors.torch import load_file

from mocofast.cli import main
from tests.forked import Forked
from tests.support import cli, flags, newest


@pytest.fixture(scope="module")
def commands(trained, val_images):
    sets = "--train", val_images, "--val", val_images, "--epochs=1", "--cached", "--workers=0"
    return {
        "x.pt": ["export", trained, "--format=torchvision"],
        "x.safetensors": ["export", trained, "--format=torchvision"],
        "x.pth.tar": ["export", trained, "--format=moco"],
        "x.pkl": ["export", trained, "--format=detectron2"],
        "x.npz": ["embed", trained, "--data", val_images, "--workers=0"],
        "x.html": ["report", trained],
        "linear.pt": ["eval", "linear", trained, *sets],
        "x.png": ["similar", trained, "--data", val_images, "--workers=0"],
        "views.png": ["data", "preview", *flags(val_images, "")],
    }


def refused(words, out):
    return main([*map(str, words), f"--out={out}"]) == 2


def test_a_checkpoint_an_index_a_config_or_a_users_text_is_never_replaced(
    commands, trained, tmp_path
):
    checkpoint = max(trained.glob("checkpoints/*.pt"))
    (tmp_path / "notes").write_text("mine")
    for original in (checkpoint, trained / "index.pt", trained / "config.yaml", tmp_path / "notes"):
        for name, words in commands.items():
            out = tmp_path / name
            os.link(original, out)
            assert refused(words, out) and out.samefile(original), (name, original)
            out.unlink()


def test_an_earlier_output_or_an_empty_file_is_replaced(commands, trained, tmp_path):
    for name, words in commands.items():
        (tmp_path / name).touch()
        for _ in range(2):
            before = (tmp_path / name).stat().st_ino
            cli(*words, "--out", tmp_path / name)
            assert (tmp_path / name).stat().st_ino != before, name
    stored = newest(trained)["tensors"]["query.backbone.conv1.weight"]
    assert torch.equal(load_file(tmp_path / "x.safetensors")["conv1.weight"], stored)


def test_a_picture_of_the_dataset_is_not_taken_for_an_earlier_sheet(trained, val_images, tmp_path):
    data = shutil.copytree(val_images, tmp_path / "data")
    cli("data", "preview", *flags(val_images, ""), "--out", data / "mine.png")
    assert refused(["similar", trained, "--data", data], data / "mine.png")
    assert refused(["data", "preview", *flags(data, "")], data / "mine.png")


@pytest.mark.parametrize(
    ("format", "out", "theirs"),
    [
        ("detectron2", "w.pkl", "w.yaml"),
        ("timm", ".", "config.json"),
        ("timm", ".", "model.safetensors"),
    ],
)
def test_the_users_file_beside_an_export_is_kept(trained, tmp_path, format, out, theirs):
    (tmp_path / theirs).write_text('{"MODEL": {"WEIGHTS": "w.pkl"}}')
    assert refused(["export", trained, f"--format={format}"], tmp_path / out)
    assert os.listdir(tmp_path) == [theirs]


@pytest.mark.parametrize("theirs", ["config.yaml", "metrics.jsonl", "index.pt"])
def test_another_tools_run_folder_is_refused(images, tmp_path, theirs):
    (tmp_path / "checkpoints").mkdir()
    (tmp_path / "checkpoints/last.ckpt").write_text("theirs")
    (tmp_path / theirs).write_text("theirs")
    assert refused(["pretrain", *flags(images, "")], tmp_path)
    assert (tmp_path / theirs).read_text() == "theirs"


def test_a_terminated_export_leaves_nothing(trained, tmp_path):
    stall = "import time, torch; torch.save = lambda *args: time.sleep(600)"
    process = Forked(["export", trained, "--format=torchvision", "--out", tmp_path / "w.pt"], stall)
    process.wait_for(lambda: os.listdir(tmp_path))
    os.kill(process.pid, signal.SIGTERM)
    assert process.status() == 128 + signal.SIGTERM and os.listdir(tmp_path) == []


def test_nor_does_one_terminated_just_as_it_makes_its_folder(trained, tmp_path):
    signal_after_mkdir = """
import os
def mkdir(path, *args, make=os.mkdir):
    import signal
    make(path, *args)
    if ".export-" in str(path):
        signal.raise_signal(signal.SIGTERM)
os.mkdir = mkdir
"""
    command = ["export", trained, "--format=torchvision", "--out", tmp_path / "w.pt"]
    assert Forked(command, signal_after_mkdir).status() == 128 + signal.SIGTERM
    assert os.listdir(tmp_path) == []


def test_escape_bytes_in_a_name_never_reach_the_terminal(val_images, tmp_path, capsys):
    data = shutil.copytree(val_images, tmp_path / "data")
    (data / "\x1b[2Jbad.jpg").write_text("no image")
    assert main(["data", "scan", str(data), "--workers=0"]) == 0
    assert main(["data", "scan", str(data / "\x1b[2Jmissing")]) == 2
    assert main(["pretrain", *flags(data, tmp_path / "run", {"train.stop_at_step": 4})]) == 0
    output, errors = capsys.readouterr()
    assert "\x1b" not in output + errors
    assert "\\x1b[2Jbad" in output and "\\x1b[2Jbad" in errors and "\\x1b[2Jmissing" in errors
