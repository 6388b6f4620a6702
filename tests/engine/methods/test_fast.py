import os
import signal

import pytest

import mocofast
from mocofast import Config
from mocofast.cli import main
from mocofast.engine.distributed.ranks import Ranks
from mocofast.engine.models.encoder import Encoder
from mocofast.engine.optim.schedule import rates
from mocofast.engine.runtime.hardware import H100
from mocofast.engine.runtime.plan import plan_runtime
from tests.engine.steps import ALONE
from tests.engine.training.fast_transcription import compare
from tests.forked import Forked
from tests.support import assert_same_tensors, losses, newest, rows, run_ranks, small_run


@pytest.mark.parametrize("preset", ["fast", "fast-cpu"])
def test_fast_agrees_with_its_transcription_across_two_changes_of_size(preset):
    assert len(set(compare(ALONE, preset).sizes)) == 3


def test_fast_moco_agrees_with_its_transcription_while_it_clips():
    assert max(compare(ALONE, "fast-moco").norms) > 1


@pytest.mark.slow
def test_so_do_two_ranks():
    output, _ = run_ranks(2, "-m", "tests.engine.training.fast_transcription")
    assert output.count("agrees") == 2


# Of `fast`'s 6 steps, the third and the sixth are the first at a new size.
HANGS = {
    "within a size": ("fast", "BatchMaker.__call__", 3, "args[2] == 3"),
    "as the size changes": ("fast", "Phases.change_to", 2, "True"),
    "fast-moco": ("fast-moco", "BatchMaker.__call__", 3, "args[2] == 3"),
}


@pytest.mark.slow
@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("moment", HANGS)
def test_a_resume_after_a_kill_is_exact(images, tmp_path, moment, size):
    preset, method, steps, condition = HANGS[moment]

    def launch(out, prelude=""):
        keys = small_run(images, tmp_path / out) | {"train.checkpoint_every": 2}
        command = ["pretrain", f"--preset={preset}", *(f"--{k}={v}" for k, v in keys.items())]
        return Forked.ranks([command] * size, prelude)

    hang = (
        "import time; from mocofast.engine.training.phases import BatchMaker, Phases\n"
        f"{method} = lambda *args, f={method}, t=time: t.sleep(999) if {condition} else f(*args)"
    )
    ranks = launch("killed", hang)
    ranks[0].wait_for(
        lambda: len(rows(tmp_path / "killed")) == steps and any(tmp_path.glob("killed/*/step-*.pt"))
    )
    for rank in ranks:
        os.kill(rank.pid, signal.SIGKILL)
    assert {rank.status() for rank in ranks} == {-signal.SIGKILL}
    for out in ("killed", "whole"):
        assert {rank.status() for rank in launch(out)} == {0}
    assert losses(tmp_path / "killed") == losses(tmp_path / "whole")
    assert_same_tensors(*(newest(tmp_path / out)["tensors"] for out in ("killed", "whole")))


def test_fast_moco_is_the_published_recipe():
    config = Config.preset("fast-moco").fitted(1_281_167)
    assert (config.train.batch_size, config.moco.bn_group_size) == (512, 512)
    steps = 0, 2501, 2502 + 99 * 1251 - 1, 250_199
    found = [rates(config, step, 2502) for step in steps]
    assert [each.lr for each in found] == pytest.approx([0.025, 0.1, 0.05, 0])
    assert {(each.predictor_lr, round(each.key_rate, 9)) for each in found} == {(0.1, 0.01)}
    encoder = Encoder(config)
    assert not encoder.backbone.layer3[2].bn3.weight.any()
    projector = 3 * (2048 * 2048 + 3 * 2048)
    predictor = (2048 * 512 + 3 * 512) + (512 * 2048 + 2048)
    sizes = [
        sum(p.numel() for p in head.parameters()) for head in (encoder.head, encoder.predictor)
    ]
    assert sizes == [projector, predictor]


@pytest.mark.parametrize("ranks", [1, 8])
def test_fast_keeps_the_fold_at_each_size(ranks):
    config, job = Config.preset("fast"), Ranks(ALONE.device, size=ranks)
    assert config.view_sizes == [112, 160, 224]
    for size in config.view_sizes:
        assert plan_runtime(config.at_size(size), job, H100).choices.folded_stages


@pytest.mark.parametrize("preset", ["fast-moco", "fast-cpu"])
def test_a_run_with_other_heads_exports_its_backbone_but_not_as_mocos_authors_would(
    images, tmp_path, capsys, preset
):
    keys = small_run(images, tmp_path / "run") | {"train.stop_at_step": 1, "model.stem": "imagenet"}
    mocofast.pretrain(Config.preset(preset).override(keys))
    export = ["export", str(tmp_path / "run"), f"--out={tmp_path}/w.pth"]
    assert main([*export, "--format=moco"]) == 2 and "heads" in capsys.readouterr().err
    assert main([*export, "--format=torchvision"]) == 0


def test_patches_need_an_even_size():
    with pytest.raises(mocofast.UsageError, match=r"image_size that is a multiple of 2"):
        Config.preset("fast-moco").override({"data.image_size": 33})


def test_a_queue_needs_a_head():
    with pytest.raises(mocofast.UsageError, match=r"model\.head=none is for v3"):
        Config().override({"model.head": "none"})
