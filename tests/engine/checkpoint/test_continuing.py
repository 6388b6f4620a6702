import errno
import math
import shutil
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
import yaml

from mocofast import Config, TrainingError, UsageError, pretrain
from mocofast.cli import main
from mocofast.engine.checkpoint.files import read_newest
from mocofast.engine.metrics.run_log import RunLog
from tests.forked import Forked
from tests.support import cli, flags, losses, rows, stored_steps, tiny


def test_out_alone_continues_and_extend_lengthens(images, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(images.parent)
    cli("pretrain", *flags(images.name, tmp_path, {"train.epochs": 1, "train.stop_at_step": 4}))
    monkeypatch.chdir(tmp_path)
    assert cli("pretrain", "--out", tmp_path)["step"] == 6 and (tmp_path / "finished").exists()
    before = losses(tmp_path)

    assert main(["pretrain", "--out=.", "--train.epochs=3"]) == 2
    assert "--extend` allows" in capsys.readouterr().err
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


def test_the_finished_weights_outlast_two_extensions(val_images, tmp_path, monkeypatch):
    monkeypatch.setattr(RunLog, "best_steps", lambda _: set())
    changes = {"train.epochs": 1, "train.checkpoint_every": 1, "train.keep_checkpoints": 1}
    cli("pretrain", *flags(val_images, tmp_path, changes))
    finished = (tmp_path / "checkpoints/step-000000002.pt").read_bytes()
    cli("pretrain", "--out", tmp_path, "--train.epochs=2", "--extend")
    longer = Config().override({"out": tmp_path, "train.epochs": 4})
    pretrain(longer.override({"train.stop_at_step": 6}), extend=True)
    pretrain(longer)
    assert stored_steps(tmp_path) == [2, 4, 8]
    assert (tmp_path / "checkpoints/step-000000002.pt").read_bytes() == finished


@pytest.mark.parametrize("form", ["moved data", "preset", "file", "no config.yaml"])
def test_a_resume_takes_what_it_does_not_name_from_the_run(images, tmp_path, form):
    run, changes = tmp_path / "run", {"train.checkpoint_every": 1, "train.keep_checkpoints": 9}
    cli("pretrain", "--preset=v1", *flags(images, run, changes), "--train.stop_at_step=4")
    (tmp_path / "c.yaml").write_text("train: {log_every: 1}")
    if form == "no config.yaml":
        (run / "config.yaml").unlink()
    words = {
        "moved data": ["--data.path", shutil.copytree(images, tmp_path / "moved")],
        "preset": ["--preset=v1", "--data.path", images],
        "file": ["--config", tmp_path / "c.yaml"],
    }.get(form, [])
    cli("pretrain", "--out", run, *words, "--train.stop_at_step=6")
    assert stored_steps(run) == [1, 2, 3, 4, 5, 6] and len(rows(run)) == 6


def test_another_preset_is_another_recipe(trained, tmp_path, capsys):
    run = shutil.copytree(trained, tmp_path / "run")
    assert main(["pretrain", f"--out={run}", "--preset=v1", "--train.stop_at_step=4"]) == 2
    assert "model.head: was mlp, now linear" in capsys.readouterr().err


@pytest.mark.parametrize("moved", ["checkpoints", "checkpoints/step-000000001.pt"])
def test_a_run_whose_checkpoints_were_moved_is_refused(images, tmp_path, moved):
    config = tiny(images, tmp_path / "run", {"train.stop_at_step": 1})
    pretrain(config)
    (tmp_path / "run" / moved).rename(tmp_path / "elsewhere")
    for again in (config, Config().override({"out": config.out})):
        with pytest.raises(UsageError, match="has no checkpoint"):
            pretrain(again)
    assert len(rows(config.out)) == 1


def test_a_run_that_was_killed_before_its_first_checkpoint_starts_anew(images, tmp_path):
    def killed(row):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        pretrain(tiny(images, tmp_path), on_metrics=killed)
    assert len(rows(tmp_path)) == 1 and stored_steps(tmp_path) == []
    assert cli("pretrain", "--out", tmp_path, "--train.stop_at_step=2")["total_steps"] == 1200


@pytest.mark.parametrize("has_digest", [True, False], ids=["today's run", "an older run"])
def test_a_resume_refuses_other_weights_to_start_from(images, tmp_path, has_digest):
    def start(out, **changes):
        pretrain(tiny(images, tmp_path / out, {"train.stop_at_step": 0, **changes}))
        return tmp_path / out / "checkpoints/step-000000000.pt"

    def resume(init):
        start("run", model={"init": init})
        return yaml.safe_load((tmp_path / "run/config.yaml").read_text())["model"]["init"]

    first, second = (start(f"seed {seed}", train={"seed": seed}) for seed in (1, 2))
    stored = start("run", model={"init": first})
    if not has_digest:
        torch.save({k: v for k, v in torch.load(stored).items() if k != "history"}, stored)
    with pytest.raises(UsageError, match="did not start from"):
        resume(second)
    with pytest.raises(UsageError, match="random ones"):
        start("seed 1", train={"seed": 1}, model={"init": second})
    assert resume("") == str(first)
    assert resume(first.parents[1]) == str(first.parents[1])
    first.unlink()
    resume(first)
    if has_digest:
        shutil.copy(second, first)
        with pytest.raises(UsageError, match="did not start from"):
            resume(first)


@pytest.mark.slow
@pytest.mark.usefixtures("real_resnet")
def test_too_little_memory_is_not_damage(trained, tmp_path):
    run = shutil.copytree(trained, tmp_path / "run")
    limited = (
        "import resource; from mocofast.engine.training import resume\n"
        "def read(folder, read=resume.read_newest, resource=resource):\n"
        "    used = int(open('/proc/self/statm').read().split()[0]) * resource.getpagesize()\n"
        "    resource.setrlimit(resource.RLIMIT_AS, (used + 20_000_000, -1))\n"
        "    return read(folder)\n"
        "resume.read_newest = read"
    )
    process = Forked(["pretrain", "--out", run, "--train.stop_at_step=4"], limited)
    assert process.status() == 1 and "too little memory" in process.output
    assert "damaged" not in process.output and stored_steps(run) == [2, 4]


@pytest.mark.parametrize("error", [MemoryError(), OSError(errno.EIO, "Input/output error")])
def test_no_older_checkpoint_stands_in_for_one_that_is_whole(trained, monkeypatch, error):
    monkeypatch.setattr(torch, "load", Mock(side_effect=error))
    with pytest.raises((TrainingError, UsageError), match=r"step-000000004\.pt") as raised:
        read_newest(trained / "checkpoints")
    assert "damaged" not in str(raised.value)


@pytest.mark.parametrize("second", [["--data.path", "b"], ["--data.path=b"]])
def test_a_second_dataset_is_refused(images, tmp_path, capsys, second):
    assert main(["pretrain", *flags(images, tmp_path / "run"), *second]) == 2
    assert "takes one" in capsys.readouterr().err and not (tmp_path / "run").exists()


@pytest.mark.parametrize("command", ["pretrain", "demo", "ablate momentum", "tune", "Python"])
def test_a_url_is_no_run_folder(images, tmp_path, monkeypatch, capsys, command):
    monkeypatch.chdir(tmp_path)
    if command == "Python":
        with pytest.raises(UsageError, match="is a URL"):
            pretrain(tiny(images, Path("gs://bucket/run")))
    else:
        words = ["--out=s3://bucket/run"] if command == "demo" else flags(images, "s3://bucket/run")
        assert main([*command.split(), *words]) == 2
        assert "is a URL" in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == []
