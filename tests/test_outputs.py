"""No command destroys what it did not write, or leaves half of its own work behind."""

import gzip
import json
import os
import pickle
import shutil
import signal
import stat
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import mocofast
from mocofast import demo
from mocofast.arguments import Parser
from mocofast.base.outputs import Output
from mocofast.cli import main
from mocofast.commands import COMMANDS
from tests.data.writing import by_class, refusal, write_files
from tests.forked import Forked
from tests.support import cli, flags, tiny

URLS = "s3://bucket/NAME", "gs:/bucket/NAME", "simplecache::https://example.invalid/NAME"
ONE_STEP = {"train.stop_at_step": 1}
TIMED = {"train.batch_size": 4, "moco.bn_group_size": 2, "data.backend": "cpu"}
# The same kinds of file as ours, as the user's own program would write them.
THEIRS = {
    ".pth": lambda path: torch.save({"conv1.weight": torch.ones(1)}, path),
    ".safetensors": lambda path: save_file({"conv1.weight": torch.ones(1)}, path),
    ".pkl": lambda path: path.write_bytes(pickle.dumps({"model": {}, "__author__": "mocofast"})),
    ".npz": lambda path: np.savez(path, features=np.ones(2)),
    ".png": lambda path: Image.new("RGB", (8, 8)).save(path),
    ".html": lambda path: path.write_text("<title>mocofast report</title>"),
    ".json": lambda path: path.write_text('{"rows": []}'),
    ".csv": lambda path: path.write_text("name,ms"),
    ".yaml": lambda path: path.write_text("MODEL: {}"),
    ".gz": lambda path: path.write_bytes(gzip.compress(b"{}")),
}


class Writer(NamedTuple):
    words: list
    file: str  # One that it writes.
    into_folder: bool = False
    flag: str = "--out"

    def to(self, folder):
        return [
            *map(str, self.words),
            f"{self.flag}={folder}{'' if self.into_folder else '/' + self.file}",
        ]


def writers(weights, run, data, other_data):
    """Each way in which a command writes. All read `data` or `run`."""
    read = [weights, "--workers=0"]
    labelled = [*read, "--train", other_data, "--val", data, "--epochs=1", "--lr=0.01"]
    export = ["export", weights, "--format"]
    race = ["--recipes=fast-cpu", "--train.epochs=1"]
    profile = ["profile", *flags(data, "", TIMED), "--rounds=1"]
    return [
        Writer(["pretrain", *flags(data, "", ONE_STEP)], "config.yaml", True),
        Writer(["demo"], "run/config.yaml", True),
        Writer(["ablate", "shuffle-bn", *flags(data, "", ONE_STEP)], "report.html", True),
        Writer(["ablate", "race", *flags(data, ""), *race], "report.html", True),
        Writer(["eval", "linear", *labelled, "--cached"], "w.pth"),
        Writer(["eval", "finetune", *labelled], "w.pth"),
        Writer(["embed", *read, "--data", data], "f.npz"),
        Writer(["similar", *read, "--data", data], "s.png"),
        Writer([*export, "torchvision"], "w.pth"),
        Writer([*export, "torchvision"], "w.safetensors"),
        Writer([*export, "moco"], "w.pth"),
        Writer([*export, "detectron2"], "w.pkl"),
        Writer([*export, "timm"], "model.safetensors", True),
        Writer([*export, "timm"], "config.json", True),
        Writer(["report", run], "r.html"),
        Writer(["data", "pack", data, "--workers=0"], "s.png", True),
        Writer(["data", "preview", *flags(data, "")], "s.png"),
        Writer(["bench", "fold", "--data.path", data], "bench.json", True),
        Writer(["bench", "fold", "--data.path", data], "bench.png", True),
        Writer(["bench", "fold", "--data.path", data], "bench.csv", True),
        Writer(profile, "s.png", flag="--chart"),
        Writer(profile, "t.json", flag="--trace"),
        Writer(profile, "t.json.gz", flag="--trace"),
    ]


def command_of(writer):
    return next(name for n in (2, 1) if (name := " ".join(map(str, writer.words[:n]))) in COMMANDS)


def options_of(name):
    COMMANDS[name].declare(parser := Parser(name))
    return {flag: action.help for flag, action in parser._option_string_actions.items()}


each_writer = pytest.mark.parametrize(
    "number",
    range(len(writers("", "", "", ""))),
    ids=[f"{command_of(each)} {each.file}" for each in writers("", "", "", "")],
)


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    row = {"component": "fold", "name": "a", "baseline": "torch", "speedup": 2.0}
    row |= {"ms": 1.0, "iqr_ms": 0.1, "baseline_ms": 2.0, "baseline_iqr_ms": 0.1}
    timings = {"device": "cpu", "kernels": "torch", "complete": True, "rows": [row]}
    monkeypatch.setattr("mocofast.bench.run.run_benchmarks", lambda *args: timings)
    monkeypatch.setenv("TRITON_INTERPRET", "1")  # `bench` and `profile` unset it.
    monkeypatch.setattr(demo, "_TRAIN_IMAGES", 64)
    monkeypatch.setattr(demo, "_VAL_IMAGES", 12)


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def refused(words, out):
    return main([*map(str, words), f"--out={out}"]) == 2


def test_every_command_that_writes_is_tried_here():
    writing = {
        (name, flag)
        for name in COMMANDS
        for flag, help in options_of(name).items()
        if (flag == "--out" and help != "ignored") or (help or "").startswith("write ")
    }
    # These need other inputs, and their own tests try their outputs.
    elsewhere = {("eval segment", "--out"), ("predict", "--out")}
    assert writing - elsewhere == {(command_of(e), e.flag) for e in writers("", "", "", "")}


@each_writer
def test_a_url_is_refused(number, trained, images, val_images, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for url in URLS:
        assert "is a URL" in refusal(
            capsys, *writers(trained, trained, val_images, images)[number].to(url)
        )
    assert os.listdir(tmp_path) == []


def test_also_where_out_is_ignored_and_from_python(images, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name in (name for name in COMMANDS if options_of(name).get("--out") == "ignored"):
        assert "is a URL" in refusal(capsys, *name.split(), "--out", URLS[0])
    for out in URLS[0], Path(URLS[0]):
        with pytest.raises(mocofast.UsageError, match="is a URL"):
            mocofast.pretrain(tiny(images, out, ONE_STEP))
    assert os.listdir(tmp_path) == []


@pytest.fixture
def trained_for(request):
    """timm reads an export back, and knows only the real network."""

    def trained(number):
        if "timm" in writers("", "", "", "")[number].to(Path()):
            request.getfixturevalue("real_resnet")
        return request.getfixturevalue("trained")

    return trained


@pytest.mark.slow
@each_writer
def test_the_users_own_file_is_replaced_only_on_request(
    number, trained_for, images, val_images, tmp_path, capsys
):
    trained = trained_for(number)
    writer = writers(trained, trained, val_images, images)[number]
    file = tmp_path / writer.file
    file.parent.mkdir(exist_ok=True)
    THEIRS[file.suffix](file)
    theirs = file.read_bytes()
    errors = refusal(capsys, *writer.to(tmp_path))
    assert file.read_bytes() == theirs
    if "--overwrite" not in options_of(command_of(writer)):  # It wants a folder of its own.
        assert "another --out" in errors
        return
    assert "--overwrite" in errors and list(snapshot(tmp_path)) == [file]
    if command_of(writer) == "ablate":
        return  # Its runs take long, and its page is `report`'s.
    cli(*writer.to(tmp_path), "--overwrite")
    umask = os.umask(0)
    os.umask(umask)
    assert file.read_bytes() != theirs and stat.S_IMODE(file.stat().st_mode) == 0o666 & ~umask
    if command_of(writer) not in ("profile", "eval linear", "eval finetune", "similar"):
        first = file.stat().st_ino
        cli(*writer.to(tmp_path))  # Now it is ours.
        assert file.stat().st_ino != first
    with file.open("ab") as edited:
        edited.write(b"\n")
    assert "changed since" in refusal(capsys, *writer.to(tmp_path))


@each_writer
def test_an_input_is_never_replaced(number, trained, images, val_images, tmp_path, capsys):
    """The output's place holds what a link in a list, or the checkpoint's name, leads to."""
    example, out = writers("", "", "", "")[number], tmp_path / "out"
    name, file = command_of(example), out / example.file
    if name == "demo":  # It reads nothing but the images that it writes.
        file = out / "images/train/rows/00000.jpg"
    file.parent.mkdir(parents=True)
    THEIRS[".pth" if name == "export" else ".png"](file.with_name("input.png"))
    file.with_name("input.png").rename(file)
    (tmp_path / "link.png").symlink_to(file)
    (listing := tmp_path / "list.txt").write_text(
        "".join(f"{path} {path.parent.name}\n" for path in val_images.rglob("*.jpg"))
        + "link.png rows\n"
    )
    run = shutil.copytree(trained, tmp_path / "run", ignore=shutil.ignore_patterns("*.pt"))
    (run / "warnings.jsonl").unlink(missing_ok=True)
    (run / "warnings.jsonl").symlink_to(file)
    weights = f"{tmp_path}/link.png:model" if name == "export" else trained
    before, words = snapshot(out), writers(weights, run, listing, images)[number].to(out)
    if "--overwrite" in options_of(name):
        assert "inputs" in refusal(capsys, *words, "--overwrite")
    else:
        assert "another --out" in refusal(capsys, *words)
    assert snapshot(out) == before


@pytest.mark.usefixtures("real_resnet")
def test_a_runs_and_a_packs_own_files_are_never_replaced(trained, val_images, tmp_path, capsys):
    run = shutil.copytree(trained, tmp_path / "run", copy_function=os.link)
    cli("data", "pack", val_images, "--out", tmp_path / "pack", "--workers=0")
    checkpoint = min(run.glob("checkpoints/*.pt"))
    (tmp_path / "link.pth").symlink_to(checkpoint)
    stored = [run / name for name in ("index.pt", "config.yaml", "metrics.jsonl")]
    os.link(checkpoint, tmp_path / checkpoint.name)
    stored += [
        checkpoint,
        tmp_path / checkpoint.name,
        tmp_path / "link.pth",
        tmp_path / "pack/mocofast-index.pt",
    ]
    for file in [*stored, run / "checkpoints/step-000000099.pt"]:
        words = "export", trained, "--format=torchvision", "--overwrite", "--out", file
        assert "belongs to a run or a pack" in refusal(capsys, *words)
    for _ in range(2):
        cli("export", run, "--format=torchvision", "--out", run / "step-4.pt")


def test_that_holds_for_each_file_that_a_run_has(trained):
    files = [
        path for path in trained.rglob("*.*") if path.suffix in (".pt", ".yaml", ".json", ".jsonl")
    ]
    assert len(files) >= 5
    for file in files:
        with pytest.raises(mocofast.UsageError, match="belongs to a run"):
            Output(file, "weights", overwrite=True)


@pytest.mark.usefixtures("real_resnet")
def test_a_timm_folder_is_not_exported_onto_itself(trained, tmp_path, capsys):
    cli("export", trained, "--format=timm", "--out", tmp_path)
    for format, out in ("timm", tmp_path), ("torchvision", tmp_path / "model.safetensors"):
        words = "export", tmp_path, "--format", format, "--out", out, "--overwrite"
        assert "inputs" in refusal(capsys, *words)


@pytest.mark.usefixtures("real_resnet")
def test_an_output_that_was_saved_again_with_its_mark_is_the_users(trained, tmp_path, capsys):
    words = "export", trained, "--format=torchvision", "--out", tmp_path / "w.safetensors"
    cli(*words)
    weights = {name: tensor.clone() for name, tensor in load_file(words[-1]).items()}
    weights["layer3.0.conv1.weight"][0, 0, 0, 0] += 1
    with safe_open(words[-1], "pt") as file:
        metadata = file.metadata()
    save_file(weights, words[-1], metadata)
    assert "changed since" in refusal(capsys, *words)

    cli("export", trained, "--format=detectron2", "--out", tmp_path / "w.pkl")
    settings = tmp_path / "w.yaml"
    settings.write_text(settings.read_text().replace("FREEZE_AT: 0", "FREEZE_AT: 2"))
    assert refused(["export", trained, "--format=detectron2"], tmp_path / "w.pkl")


def test_another_kind_of_output_and_a_device_are_kept_but_an_empty_file_is_not(trained, tmp_path):
    (tmp_path / "out").touch()
    cli("report", trained, "--out", tmp_path / "out")
    assert refused(["export", trained, "--format=torchvision"], tmp_path / "out")
    os.mkfifo(tmp_path / "pipe")
    assert refused(["report", trained, "--overwrite"], tmp_path / "pipe")


@pytest.mark.parametrize(
    ("container", "write", "read"),
    [
        ("zip", lambda file: np.savez(file, a=7), lambda path: np.load(path)["a"]),
        ("zip", lambda file: torch.save(7, file), lambda path: torch.load(path, mmap=True)),
        ("json", lambda file: file.write(b'{"a": 7}'), lambda p: json.loads(p.read_text())["a"]),
        (
            "gzip",
            lambda file: file.write(gzip.compress(b"7")),
            lambda path: int(gzip.decompress(path.read_bytes())),
        ),
        (
            "png",
            lambda file: Image.new("L", (7, 7)).save(file, "PNG"),
            lambda path: Image.open(path).verify() or Image.open(path).width,
        ),
    ],
)
def test_a_marked_file_is_still_valid(tmp_path, container, write, read):
    with Output(tmp_path / "out", "features").write(container) as file:
        write(file)
    assert read(tmp_path / "out") == 7
    Output(tmp_path / "out", "features")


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


@pytest.mark.parametrize("line_break", ["\n", "\r", "\x85", "\u2028"], ids=ascii)
def test_a_name_cannot_forge_a_line(tmp_path, capsys, line_break):
    forged = f"a{line_break}FORGED"
    data = write_files(tmp_path / "data", by_class(20) | {f"cat/{forged}.jpg": b"no image"})
    shards = write_files(tmp_path / "shards", {f"{forged}.tar": b"no tar" * 200})
    for status, *words in (
        (0, "data", "scan", data, "--workers=0"),
        (0, "data", "pack", data, "--out", tmp_path / forged, "--workers=0"),
        (0, "data", "preview", *flags(data, tmp_path / f"{forged}.png")),
        (2, "data", "scan", shards),
        (2, "export", tmp_path / f"{forged}.pt", "--format=moco", "--out", tmp_path / "w.pt"),
    ):
        assert main([*map(str, words)]) == status
        lines = [line for line in "".join(capsys.readouterr()).splitlines() if "FORGED" in line]
        assert lines and not any(line.lstrip().startswith("FORGED") for line in lines), words
