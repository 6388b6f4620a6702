"""A certain collapse ends the run, and its last healthy checkpoint stays."""

import math

import pytest

import mocofast
from mocofast.cli import main
from mocofast.engine.metrics.collapse import CollapseWatch
from mocofast.engine.metrics.meters import Sums
from mocofast.engine.optim import schedule
from tests.forked import Forked
from tests.support import V3, cli, flags, rows, stored_steps, tiny


@pytest.mark.parametrize(
    "changes",
    [
        {"train.log_every": 5},
        {"model.head": "linear", "train.epochs": 1, "train.log_every": 50},
        V3,
    ],
    ids=["v2", "short v1", "v3"],
)
def test_a_huge_rate_fails_and_leaves_room_for_a_new_run(images, tmp_path, capsys, changes):
    changes = {"optim.lr": 1000, "train.checkpoint_every": 4, "train.epochs": 10, **changes}
    assert main(["pretrain", *flags(images, tmp_path, changes)]) == 1
    assert "has collapsed" in capsys.readouterr().err
    assert stored_steps(tmp_path) == [] and not (tmp_path / "finished").exists()
    assert cli("pretrain", *flags(images, tmp_path, {"train.stop_at_step": 0}))["step"] == 0


def test_the_last_healthy_checkpoint_outlasts_the_rotation_and_a_resume(
    images, tmp_path, monkeypatch
):
    monkeypatch.setattr(schedule, "learning_rate", lambda _, step, __: 1000 if step > 4 else 1e-3)
    changes = {"train.checkpoint_every": 2, "train.keep_checkpoints": 1, "train.max_bad_steps": 4}
    # Stopped between the blow-up and its effect, and then continued.
    mocofast.pretrain(tiny(images, tmp_path, changes | {"train.stop_at_step": 6}))
    with pytest.raises(mocofast.TrainingError, match="healthy checkpoint is that of step 4"):
        mocofast.pretrain(tiny(images, tmp_path))
    assert stored_steps(tmp_path)[-1] == 4
    assert "has collapsed" in rows(tmp_path, "warnings.jsonl")[-1]["message"]


def test_all_ranks_stop_together(images, tmp_path):
    words = ["pretrain", *flags(images, tmp_path, {"optim.lr": 1000, "train.max_bad_steps": 2})]
    for rank in Forked.ranks([words] * 2):
        assert rank.status() == 1 and "has collapsed by step 3" in rank.output


@pytest.mark.usefixtures("all_blocks")
def test_a_run_that_only_fails_to_learn_goes_on(images, tmp_path):
    """The paper's m = 0 has its queries bunched together, and its loss at chance."""
    changes = {"moco.momentum": 0, "optim.lr": 0.03, "train.epochs": 6}
    assert mocofast.pretrain(tiny(images, tmp_path, changes)).step == 36
    first, *_, last = rows(tmp_path)
    assert last["loss"] > 0.98 * last["chance_loss"] and last["spread"] < 0.1 * first["spread"]


def test_an_ablation_reports_the_runs_that_collapse(images, tmp_path):
    changes = {"optim.lr": 1000, "train.max_bad_steps": 2}
    result = cli("ablate", "shuffle-bn", *flags(images, tmp_path, changes))
    assert [run["step"] for run in result["runs"].values()] == [3, 3]


@pytest.mark.parametrize(
    ("loss", "spread", "norm", "streak"),
    [
        (11.1, 3e-4, 101, 0),  # A healthy start.
        (7.0, 0.9, 5000, 0),  # Large weights that learn.
        (11.1, 0.01, 5000, 1),
        (9.0, 1e-9, 100, 1),
    ],
)
def test_what_counts_as_certain(loss, spread, norm, streak):
    watch = CollapseWatch(chance_loss=math.log(65537), healthy_norm=100)
    watch.review(Sums(loss, 0, spread, good_steps=1, skipped_steps=0), norm)
    assert watch.streak == streak


def test_weights_that_have_grown_and_still_learn_are_healthy():
    watch = CollapseWatch(chance_loss=11, healthy_norm=100)
    learning = Sums(7, 0, 0.9, good_steps=1, skipped_steps=0)
    watch.review(learning, 5000)
    assert not watch.is_healthy
    watch.review(learning, 5100)
    watch.review(Sums(0, 0, 0, good_steps=0, skipped_steps=1), 5100)
    assert watch.is_healthy and watch.streak == 0
