import json
import os
import re
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import yaml

import mocofast
from mocofast.bench.race import race
from mocofast.cli import main
from mocofast.engine.teacher.target_file import TargetFile
from mocofast.engine.training.loop import Loop
from tests.engine.teacher import teachers
from tests.support import MOCOFAST, cli, rows, run_ranks

SMALL = "--data.image_size=16", "--data.workers=0", "--train.batch_size=32", "--log.to=[]"


@pytest.fixture
def paced(monkeypatch):
    """So that the epochs do not depend on the machine."""
    paces = {"fast-cpu": 20, "v3-cpu": 60, "cifar10-cpu": 30}
    monkeypatch.setattr(race, "seconds_an_epoch", lambda config, *_: paces[config.preset_name])


def words(images, out, *more):
    return ["ablate", "race", f"--data.path={images}", f"--out={out}", *SMALL, *more]


def test_each_recipe_gets_the_time_on_one_backbone_and_is_scored_as_eval_would(
    images, val_images, tmp_path, paced
):
    monitor = f"--monitor.train={images}", f"--monitor.val={val_images}"
    found = cli(*words(images, tmp_path, *monitor, "--minutes=1", "--lr_scales=2"))
    epochs = {run["recipe"]: run["epochs"] for run in found["runs"].values()}
    assert epochs == {"fast-cpu": 3, "cifar10-cpu": 2, "v3-cpu": 1}
    for name, run in found["runs"].items():
        stored = yaml.safe_load((tmp_path / name / "config.yaml").read_text())
        preset = mocofast.Config.preset(run["recipe"])
        assert (stored["model"]["arch"], stored["optim"]["lr"]) == ("resnet8", 2 * preset.optim.lr)
        assert stored["optim"]["scale_lr"] and stored["moco"]["mechanism"] == preset.moco.mechanism
        assert run["minutes"] == rows(tmp_path / name)[-1]["seconds"] / 60 > 0
    assert run["knn"] == mocofast.evaluate(tmp_path / name, images, val_images, workers=0)["top1"]
    page = Path(found["report"]).read_text()
    assert page.count("<img") == 1 and " minutes. " in page and len(found["leads"]) == 1


@pytest.mark.slow
def test_a_stopped_race_continues_and_a_later_call_adds_to_it(images, tmp_path, paced, monkeypatch):
    command, finish_step = (
        words(images, tmp_path, "--recipes=fast-cpu", "--minutes=1"),
        Loop._finish_step,
    )
    with monkeypatch.context() as patch:
        patch.setattr(
            Loop, "_finish_step", lambda *a: os.kill(os.getpid(), signal.SIGTERM) or finish_step(*a)
        )
        assert main(command) == os.EX_TEMPFAIL
    ((name, run),) = cli(*command)["runs"].items()
    seconds = [row["seconds"] for row in rows(tmp_path / name)]
    assert (
        seconds == sorted(seconds) and run["knn"] == rows(tmp_path / name, "knn.jsonl")[-1]["top1"]
    )
    runs = cli(*words(images, tmp_path, "--recipes=v3-cpu", "--minutes=1", "--seeds=7"))["runs"]
    assert runs[name] == run and list(runs) == [name, "v3-cpu-1min-lr1-seed7"]


def test_named_epochs_set_the_longest_budget(images, tmp_path, paced):
    runs = cli(*words(images, tmp_path, "--recipes=v3-cpu", "--train.epochs=3"))["runs"].values()
    assert [(run["budget"], run["epochs"]) for run in runs] == [(0.333, 1 / 3), (1, 1), (3, 3)]


def test_a_rate_that_diverges_is_a_result(images, tmp_path, paced):
    options = "--recipes=cifar10-cpu", "--minutes=3", "--lr_scales=1e30"
    (run,) = cli(*words(images, tmp_path, *options))["runs"].values()
    assert run["knn"] is None and "diverged" in (tmp_path / "report.html").read_text()


def test_runs_that_cannot_be_compared_stay_apart(images, tmp_path, paced, capsys):
    command = words(images, tmp_path, "--recipes=v3-cpu", "--minutes=1")
    assert main(command) == 0
    before = (tmp_path / "race.json").read_bytes()
    assert main([*command, "--data.image_size=24"]) == 2
    assert "data.image_size: was 16, now 24" in capsys.readouterr().err
    assert (tmp_path / "race.json").read_bytes() == before


@pytest.mark.slow
def test_a_continued_race_scores_its_earlier_runs_again_where_the_scoring_has_changed(
    images, val_images, tmp_path, paced
):
    val, out = shutil.copytree(val_images, tmp_path / "val"), tmp_path / "race"
    monitor = f"--monitor.train={images}", f"--monitor.val={val}"
    command = words(images, out, *monitor, "--recipes=v3-cpu", "--minutes=1")

    def checked(*options, features="pooled"):
        found = cli(*command, *options, f"--monitor.features={features}")
        folders = found["runs"] | {"fast-cpu-untrained": found["untrained"]}
        for name, run in folders.items():
            wanted = mocofast.evaluate(out / name, images, val, workers=0, features=features)
            assert run["knn"] == wanted["top1"] and run["knn_margin"] > 5
        # No 37 images give this score, so it shows wherever a stored one is used.
        record = (out / "race.json").read_text()
        (out / "race.json").write_text(re.sub(r'"knn": [\d.]+', '"knn": 99.5', record))
        return found["runs"]

    (name,) = checked()
    assert cli(*command)["runs"][name]["knn"] == 99.5
    moved = next((val / "dots").iterdir())
    moved.rename(val / "rows" / f"was-{moved.name}")
    assert name in checked("--seeds=1") and name in checked("--seeds=1", features="head")
    shutil.rmtree(out / name)
    assert name not in checked("--seeds=1")


@pytest.mark.slow
def test_a_stored_race_with_no_margins_is_scored_again_and_keeps_its_precision(
    images, tmp_path, paced
):
    command = words(images, tmp_path, "--recipes=fast-cpu", "--minutes=0.3")
    ((name, run),) = cli(*command, "--train.precision=fp32")["runs"].items()
    record = json.loads((tmp_path / "race.json").read_text())
    stored = {key: record[key] for key in ("course", "seconds_an_epoch")}
    old = dict(list(run.items())[:8]) | {"knn": 99.5}
    (tmp_path / "race.json").write_text(json.dumps(stored | {"finishes": {name: old}}))
    assert list(cli(*command, "--train.precision=bf16")["runs"]) == [f"{name}-bf16"]
    assert cli(*command, "--train.precision=fp32")["runs"] == {name: run}


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--minutes=0"], "positive"),
        (["--minutes=1", "--train.epochs=2"], "not as both"),
        (["--linear"], "monitor.val"),
        (["--seeds=-1"], "train.seed"),
        ([], "no classes"),
    ],
)
def test_a_mistake_is_named_before_anything_runs(images, tmp_path, capsys, options, cause):
    flat = next(path for path in Path(images).iterdir() if path.is_dir())
    assert main(words(images if options else flat, tmp_path, *options)) == 2
    assert cause in capsys.readouterr().err and not (tmp_path / "race.json").exists()


@pytest.mark.slow
def test_two_ranks_time_and_run_the_same_race(images, tmp_path):
    command = words(images, tmp_path, "--recipes=fast-cpu", "--minutes=1e-9", "--json")
    output, _ = run_ranks(2, *MOCOFAST[1:], *command)
    record = json.loads((tmp_path / "race.json").read_text())
    assert json.loads(output)["runs"] == record["finishes"] != {}
    assert record["seconds_an_epoch"]["fast-cpu"] > 0 and record["course"]["device"][:3] == "2 x"


@pytest.mark.slow
def test_a_teachers_pass_runs_once_and_every_run_of_its_recipe_is_charged(
    images, tmp_path, monkeypatch
):
    monkeypatch.setattr(race, "seconds_an_epoch", lambda *_: 30)
    monkeypatch.setattr(TargetFile, "seconds", 30.0)
    teacher = (
        f"--model.teacher={teachers.PATCHES}",
        "--model.teacher_size=24",
        "--model.arch=resnet8",
    )
    runs = cli(*words(images, tmp_path, *teacher, "--minutes=1", "--seeds", "0", "1"))["runs"]
    epochs = [(run["recipe"], run["epochs"]) for run in runs.values()]
    assert epochs == 2 * [("distill", 1), ("fast-cpu", 2)]
    for name, run in runs.items():
        of_teacher = 30 * (run["recipe"] == "distill")
        assert 60 * run["minutes"] == pytest.approx(
            of_teacher + rows(tmp_path / name)[-1]["seconds"]
        )
    (cached,) = tmp_path.glob("targets/*.npy")
    assert cached.stat().st_nlink == 3 and np.load(cached)["seconds"][:-1].min() > 0
