"""A stopped classifier continues its own state and no other, and outlasts a full disk."""

import itertools
import os
import shutil
import signal

import pytest
import torch

import mocofast
from tests.forked import Forked
from tests.support import assert_same_tensors, cli

SIGNAL_IN_STEP_5 = (
    "import itertools, signal, torch\n"
    "torch.GradScaler.update = lambda self, n=itertools.count(1), stop=signal.raise_signal: "
    "next(n) == 5 and stop(15)\n"
)
# Room for an index, but for no weights.
LITTLE_ROOM = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))\n"


@pytest.fixture
def command(untrained, images, val_images):
    sets = "--train", val_images, "--val", images, "--batch_size=12", "--workers=0", "--epochs=3"
    return lambda protocol, *options: ["eval", protocol, untrained, *sets, *options]


@pytest.mark.parametrize("mode", [["linear"], ["linear", "--cached"], ["finetune"]], ids=str)
def test_a_stopped_classifier_continues_to_the_same_weights(command, tmp_path, mode):
    cache = {"XDG_CACHE_HOME": str(tmp_path / "cache")}
    assert Forked(command(*mode), SIGNAL_IN_STEP_5, **cache).status() == 75
    second = Forked(command(*mode, "--out", tmp_path / "parts.pt"), **cache)
    cli(*command(*mode, "--out", tmp_path / "whole.pt"))
    assert second.status() == 0 and "Continuing after step 5," in second.output
    assert_same_tensors(*(torch.load(tmp_path / name) for name in ("parts.pt", "whole.pt")))
    assert not list(tmp_path.glob("cache/*/classifier-*"))


def test_only_the_same_job_continues(untrained, images, val_images, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(torch.GradScaler, "update", lambda _: signal.raise_signal(signal.SIGTERM))
    files = sorted(shutil.copytree(val_images, tmp_path / "train").rglob("*.jpg"))
    names = [file.parent.name for file in files]
    [checkpoint], numbers = untrained.glob("checkpoints/*.pt"), itertools.count()

    def continues(weights=checkpoint, labels=names, protocol="linear", **options):
        listed = tmp_path / f"{next(numbers)}.csv"
        rows = (f"{file},{label}" for file, label in zip(files, labels, strict=True))
        listed.write_text("\n".join(["path,label", *rows]))
        options = {"workers": 0, "batch_size": 8, "precision": "fp32"} | options
        result = mocofast.evaluate(weights, listed, images, protocol, **options)
        assert result == {"interrupted": True}
        return "Continuing after" in capsys.readouterr().err

    def changed(change):
        content = torch.load(checkpoint)
        change(content)
        torch.save(content, tmp_path / "changed.pt")
        return tmp_path / "changed.pt"

    assert not continues() and continues(workers=1) and continues(changed(lambda _: None))
    assert not continues(labels=[names[-1], *names[1:]])
    assert not continues(changed(lambda c: c["tensors"]["query.backbone.bn1.running_var"].add_(1)))
    assert not continues(changed(lambda c: c["config"]["augment"].update(mean=[0.5] * 3)))
    for option in (
        {"lr": 30},
        {"epochs": 50},
        {"batch_size": 4},
        {"seed": 1},
        {"label_fraction": 0.5},
        {"cached": True},
        {"image_size": 24},
        {"precision": "bf16"},
        {"protocol": "finetune"},
    ):
        assert not continues(**option), option

    # Other pixels under the same name and time, in a file that the index does not probe.
    stamp = files[1].stat()
    files[1].write_bytes(files[-1].read_bytes())
    os.utime(files[1], ns=(stamp.st_atime_ns, stamp.st_mtime_ns))
    assert not continues()


def test_a_full_disk_never_costs_the_result_and_is_never_called_a_save(command, tmp_path):
    cache, linear = {"XDG_CACHE_HOME": str(tmp_path / "cache")}, command("linear", "--cached")
    result = f"top-1 {cli(*linear)['top1']:.2f}%"
    for options, prelude, status, wanted in (
        ([], "", 0, ["Cannot save the classifier's state", result]),
        (["--out", tmp_path / "m.pt"], "", 1, [f"Cannot write {tmp_path}/m.pt", result]),
        ([], SIGNAL_IN_STEP_5, 1, ["Stopped, but not saved"]),
    ):
        process = Forked([*linear, *options], LITTLE_ROOM + prelude, **cache)
        assert process.status() == status, process.output
        assert all(text in process.output for text in wanted), process.output
        assert "Traceback" not in process.output and "Saved." not in process.output
    assert not list(tmp_path.glob("cache/*/*classifier-*")) + list(tmp_path.glob("*m.pt*"))
