"""The tuner, timing real steps of a small ResNet-50 on the CPU."""

import json
import sys
from dataclasses import asdict
from pathlib import Path

import pytest
import torch

import mocofast
from mocofast.engine.distributed.ranks import Ranks
from mocofast.engine.runtime.choices import Choices
from mocofast.engine.runtime.hardware import H100
from mocofast.engine.runtime.plan import plan_runtime
from mocofast.engine.training.startup_check import checked_runtime
from mocofast.engine.training.tuning.candidates import Candidate, candidates
from mocofast.engine.training.tuning.search import Search
from mocofast.engine.training.tuning.store import ChoiceStore
from mocofast.engine.training.tuning.tuner import tune
from tests.engine.steps import ALONE, checked_with
from tests.engine.training.tuning.handicaps import SMALL, handicap
from tests.support import (
    assert_same_tensors,
    cli,
    finish,
    flags,
    newest,
    shallow_resnet50,
    start_ranks,
    tiny,
)


@pytest.fixture(autouse=True)
def small_and_private(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    shallow_resnet50(monkeypatch)


def stored_in(run):
    return json.loads(Path(run, "choices.json").read_text())["choices"]


@pytest.mark.slow
def test_the_slow_lose_and_the_wrong_or_crashing_are_dropped(monkeypatch, capsys):
    faults = {"unfolded 1": "slow", "folded 2": "slow", "folded 3": "wrong", "folded 4": "crash"}
    handicap(monkeypatch, faults)
    found = cli("tune", "--quick", *flags("", "", SMALL))
    outcomes = [(each["choice"], each["outcome"]) for each in found["candidates"]]
    assert outcomes == [
        ("fold_stage_4", "dropped"),
        ("fold_stage_3", "dropped"),
        ("fold_stage_2", "lost"),
        ("fold_stage_1", "won"),
    ]
    assert found["choices"] == asdict(Choices(fold_stage_1=True))
    assert found["ms"] < found["untuned_ms"]
    messages = capsys.readouterr().err
    assert "fold_stage_3 = True dropped: WrongResult: its gradient of backbone." in messages
    assert "fold_stage_4 = True dropped: RuntimeError: ptxas failed" in messages
    config = tiny(changes=SMALL)
    assert ChoiceStore(config, checked_runtime(config, ALONE)).find() == (
        Choices(fold_stage_1=True),
        (),
    )


@pytest.mark.slow
def test_two_ranks_agree_although_each_alone_would_choose_otherwise(tmp_path):
    script = "tests.engine.training.tuning.handicaps"
    faults = [
        {"unfolded 1": "slow", "folded 2": "slow", "folded 3": "crash"},
        {"folded 2": "slow", "folded 4": "crash"},
    ]
    commands = [[sys.executable, "-m", script, json.dumps(each)] for each in faults]
    first, second = (json.loads(finish(process)[0]) for process in start_ranks(commands))
    assert first == second
    assert [each["outcome"] for each in first["candidates"]] == [*["dropped"] * 2, "lost", "won"]


@pytest.mark.slow
def test_a_resume_keeps_the_choice_that_the_run_started_with(images, tmp_path):
    def train(name, stop, changes=None):
        changes = SMALL | {"train.stop_at_step": stop} | (changes or {})
        mocofast.pretrain(tiny(images, tmp_path / name, changes))
        return stored_in(tmp_path / name)

    config, tuned = tiny(changes=SMALL), Choices(fold_stage_2=True)
    store = ChoiceStore(config, checked_runtime(config, ALONE))
    store.cache(tuned)
    assert train("whole", 2) == train("parts", 1) == asdict(tuned)
    store.cache(Choices())
    assert train("parts", 2) == asdict(tuned)
    assert train("new", 2) == asdict(Choices())
    whole, parts, new = (newest(tmp_path / name)["tensors"] for name in ("whole", "parts", "new"))
    assert_same_tensors(parts, whole)
    assert not torch.equal(new["queue"], whole["queue"])  # So the choice did reach the step.
    assert train("parts", 3, {"train.fold": "never"}) == asdict(Choices())


@pytest.mark.parametrize(
    "spoil",
    [
        lambda text: text[:40],
        lambda text: "[]",
        lambda text: text.replace("64 x 64", "7 x 7"),
        lambda text: text.replace("key_stream", "unknown"),
        lambda text: text.replace("unshuffled", "sideways"),
        lambda text: text.replace("CPU", "another card"),
    ],
)
def test_a_damaged_or_foreign_file_counts_as_none(spoil):
    config = tiny(changes=SMALL)
    store = ChoiceStore(config, checked_runtime(config, ALONE))
    store.cache(Choices(fold_stage_1=True), untried=[Candidate("stem", "unshuffled")])
    assert store.find()
    store.cache_file.write_text(spoil(store.cache_file.read_text()))
    assert store.find() is None


def test_a_search_stops_when_its_time_is_spent():
    config = tiny(changes=SMALL)
    search = Search(config, checked_runtime(config, ALONE))
    folds = [Candidate(f"fold_stage_{stage}", True) for stage in (1, 2, 3)]
    assert search.run(folds, deadline=0) == folds[1:]
    assert len(search.verdicts) == 1


@pytest.mark.slow
def test_a_wrong_default_gives_way_and_costs_no_right_candidate(monkeypatch):
    handicap(monkeypatch, {"folded 1": "zeroed", "unfolded 2": "slow"})
    config = tiny(changes=SMALL)
    search = Search(config, checked_with(config, ALONE, Choices(fold_stage_1=True)))
    assert search.best == Choices() and "FAILED: WrongResult: its gradient of" in search.note
    search.run([Candidate("fold_stage_2", True), Candidate("fold_stage_1", True)])
    assert [verdict.outcome for verdict in search.verdicts] == ["won", "dropped"]


def test_a_wrong_step_that_was_asked_for_by_name_is_refused(monkeypatch):
    handicap(monkeypatch, {"folded 1": "zeroed"})
    with pytest.raises(mocofast.UsageError, match=r"WrongResult.*--train.fold auto"):
        tune(tiny(changes=SMALL | {"train.fold": "always"}), wide=False)


@pytest.mark.slow
def test_the_compiled_candidates_give_the_plain_results(monkeypatch):
    """Traced whole, but with no code generated, which takes minutes."""
    compile = torch.compile
    monkeypatch.setattr(torch, "compile", lambda f, **k: compile(f, backend="eager", **k))
    config = tiny(changes=SMALL)
    search = Search(config, checked_runtime(config, ALONE))
    search.run([Candidate("batch_norm", "compiled"), Candidate("info_nce", "compiled")])
    assert [verdict.reason for verdict in search.verdicts] == ["", ""]


@pytest.mark.parametrize(
    ("changes", "absent"),
    [
        ({}, set()),
        ({"train.fold": "never"}, {"fold_stage"}),
        ({"train.fold": "always"}, {"fold_stage"}),
        ({"train.kernels": "triton"}, {"batch_norm", "info_nce", "optimizer"}),
        ({"optim.impl": "fused"}, {"optimizer"}),
        ({"train.cuda_graph": False}, {"key_stream", "gradient_stream"}),
        ({"moco.mechanism": "end_to_end"}, {"key_stream", "info_nce"}),
    ],
    ids=lambda names: "+".join(sorted(names)),
)
def test_what_the_config_names_is_not_tuned(changes, absent):
    config = mocofast.Config().override({"train.cuda_graph": True, **changes})
    offered = candidates(config, plan_runtime(config, ALONE, H100), wide=True)
    everything = {name.rstrip("_1234") for name in asdict(Choices())}
    assert everything - {each.name.rstrip("_1234") for each in offered} == absent | {
        "teacher",
        "backbone",
        "stem",
    }


@pytest.mark.parametrize(("size", "layouts"), [(224, ["unshuffled", "padded"]), (225, ["padded"])])
def test_a_gpu_first_tries_the_stems_layouts_that_fit_the_size(size, layouts):
    config = mocofast.Config().override({"data.image_size": size})
    offered = candidates(
        config, plan_runtime(config, Ranks(torch.device("cuda")), H100), wide=False
    )
    assert [value for name, value in offered if name == "stem"] == layouts
    assert offered[0].name == "stem"


def test_a_backbone_outside_the_fused_pass_is_tried_compiled_and_not():
    config = mocofast.Config().override({"model.arch": "timm/test_vit"})
    offered = candidates(config, plan_runtime(config, ALONE, H100), wide=True)
    assert "backbone" in dict(offered) and "batch_norm" not in dict(offered)


@pytest.mark.slow
def test_tune_with_a_dataset_times_dalis_settings_too(images):
    pytest.importorskip("nvidia.dali")
    found = cli("tune", "--quick", *flags(images, "", SMALL | {"data.backend": "dali"}))
    outcomes = {each["choice"]: each["outcome"] for each in found["decoder"]["candidates"]}
    assert outcomes["decoder's only_the_crops"] in ("won", "lost")


@pytest.mark.parametrize(("preset", "is_offered"), [("distill", False), ("distill-dense", True)])
def test_only_a_teacher_that_runs_in_the_step_may_be_compiled(preset, is_offered):
    config = mocofast.Config.preset(preset)
    offered = candidates(config, plan_runtime(config, ALONE, H100), wide=True)
    assert (("teacher", "compiled") in offered) == is_offered
