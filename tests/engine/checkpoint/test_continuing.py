import math

import pytest
import torch

from mocofast.cli import main
from tests.forked import Forked
from tests.support import assert_same_tensors, cli, flags, losses, rows


def test_out_alone_continues_and_extend_lengthens(narrow, images, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(images.parent)
    cli("pretrain", *flags(images.name, tmp_path, {"train.epochs": 1, "train.stop_at_step": 4}))
    monkeypatch.chdir(tmp_path)
    assert cli("pretrain", "--out", tmp_path)["step"] == 6 and (tmp_path / "finished").exists()
    before = losses(tmp_path)

    assert main(["pretrain", "--out=.", "--train.epochs=3"]) == 2
    assert "--extend allows" in capsys.readouterr().err
    assert main(["pretrain", "--out=.", "--train.epochs=3", "--optim.lr=1", "--extend"]) == 2
    # It stops before any new checkpoint, as a killed job would.
    cli("pretrain", "--out=.", "--train.epochs=3", "--extend", "--train.stop_at_step=6")
    assert not (tmp_path / "finished").exists()
    assert cli("pretrain", "--out=.", "--train.stop_at_step=7")["total_steps"] == 18
    assert losses(tmp_path)[:6] == before
    assert rows(tmp_path)[6]["lr"] == pytest.approx(0.001 * (1 + math.cos(math.pi / 3)) / 2)
    recorded = [row for row in rows(tmp_path, "warnings.jsonl") if "1 to 3" in row["message"]]
    assert [row["step"] for row in recorded] == [6]
    assert main(["pretrain", "--out=.", "--train.epochs=2", "--extend"]) == 2


@pytest.mark.parametrize("mode", [["linear"], ["linear", "--cached"], ["finetune"]], ids=str)
def test_a_stopped_classifier_continues_to_the_same_weights(trained, val_images, tmp_path, mode):
    sets = "--train", val_images, "--val", val_images, "--batch_size=12", "--workers=0"
    command = ["eval", mode[0], trained, *mode[1:], *sets, "--epochs=3", "--lr=0.01"]
    signal_in_step_5 = (
        "import itertools, signal, torch\n"
        "torch.GradScaler.update = lambda self, n=itertools.count(1), stop=signal.raise_signal: "
        "next(n) == 5 and stop(15)"
    )
    cache = {"XDG_CACHE_HOME": str(tmp_path / "cache")}
    assert Forked(command, signal_in_step_5, **cache).status() == 75
    second = Forked([*command, "--out", tmp_path / "parts.pt"], **cache)
    cli(*command, "--out", tmp_path / "whole.pt")
    assert second.status() == 0 and "Continuing after step 5," in second.output
    assert_same_tensors(*(torch.load(tmp_path / name) for name in ("parts.pt", "whole.pt")))
    assert not list(tmp_path.glob("cache/*/classifier-*"))
