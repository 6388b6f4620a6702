import math
import os
import signal

import pytest
import torch

import mocofast
from mocofast import Config
from mocofast.engine.models.encoder import Encoder
from mocofast.engine.optim.schedule import rates
from tests.engine.steps import ALONE
from tests.engine.training.v3_transcription import RECIPES, compare
from tests.forked import Forked
from tests.support import SHALLOW_VIT, V3, assert_same_tensors, flags, losses, newest, run_ranks


@pytest.mark.parametrize("preset", RECIPES)
@pytest.mark.usefixtures("all_blocks")
def test_five_steps_agree_with_the_transcription(preset):
    assert compare(ALONE, preset) < 1e-9


@pytest.mark.slow
def test_so_do_two_ranks_with_batch_norm_across_them():
    output, _ = run_ranks(2, "-m", "tests.engine.training.v3_transcription")
    assert output.count("agrees") == 2


@pytest.mark.slow
@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize(
    "changes",
    [{"optim.name": "lars"}, {"optim.name": "adamw", "model.arch": "vit_small"}],
    ids=["resnet", "vit"],
)
def test_a_resume_after_a_kill_is_exact(images, tmp_path, changes, size):
    recipe = V3 | changes | {"train.batch_size": 8, "moco.bn_group_size": 8}
    recipe |= {"train.stop_at_step": 5, "train.checkpoint_every": 2}

    def launch(out, prelude=""):
        command = ["pretrain", *flags(images, tmp_path / out, recipe)]
        return Forked.ranks([command] * size, f"{SHALLOW_VIT}\n{prelude}")

    hang_in_step_4 = (
        "import time; from mocofast.engine.training.batch import BatchMaker as B\n"
        "B.__call__ = lambda s, v, n, call=B.__call__: time.sleep(999) if n == 3 else call(s, v, n)"
    )
    ranks = launch("killed", hang_in_step_4)
    ranks[0].wait_for(lambda: ranks[0].steps() == 3 and any(tmp_path.glob("killed/*/step-*.pt")))
    for rank in ranks:
        os.kill(rank.pid, signal.SIGKILL)
    assert {rank.status() for rank in ranks} == {-signal.SIGKILL}
    for out in ("killed", "whole"):
        assert {rank.status() for rank in launch(out)} == {0}
    assert losses(tmp_path / "killed") == losses(tmp_path / "whole")
    assert_same_tensors(*(newest(tmp_path / out)["tensors"] for out in ("killed", "whole")))


@pytest.mark.parametrize(
    ("preset", "peak", "warmup", "epochs", "millions"),
    [("v3", 9.6, 10, 100, 35.1), ("v3-vit-s", 2.4e-3, 40, 300, 43.2)],
)
def test_the_presets_are_the_published_recipes(preset, peak, warmup, epochs, millions):
    config = Config.preset(preset)
    middle = (warmup + epochs) // 2
    lrs = [rates(config, 10 * epoch, 10).lr for epoch in (0, warmup // 2, warmup, middle)]
    assert lrs == pytest.approx([0, peak / 2, peak, peak / 2])
    assert rates(config, 5 * epochs - 1, 10).key_rate == pytest.approx(0.005)
    assert round(sum(p.numel() for p in Encoder(config).parameters()) / 1e6, 1) == millions


def test_a_group_of_the_whole_batch_follows_the_batch():
    assert Config.preset("v3").override({"train.batch_size": 64}).moco.bn_group_size == 64
    both = {"train.batch_size": 64, "moco.bn_group_size": 16}
    assert Config.preset("v3").override(both).moco.bn_group_size == 16
    with pytest.raises(mocofast.UsageError, match="not a multiple"):
        Config.preset("v3").override(both | {"moco.bn_group_size": 128})


def test_the_backbones_start_as_the_authors_do():
    resnet = Encoder(Config.preset("v3")).backbone
    assert not resnet.layer3[2].bn3.weight.any() and resnet.layer3[2].bn2.weight.all()
    vit = Encoder(Config.preset("v3-vit-s")).backbone
    frozen = {name for name, p in vit.named_parameters() if not p.requires_grad}
    assert frozen == {"pos_embed", "patch_embed.proj.weight", "patch_embed.proj.bias"}
    assert vit.blocks[0].attn.num_heads == 12 and not vit.pos_embed[0, 0].any()
    row, column, frequency = 3, 11, 10_000 ** (-5 / 96)
    wanted = [f(place * frequency) for place in (row, column) for f in (math.sin, math.cos)]
    assert vit.pos_embed[0, 1 + 14 * row + column, 5::96].tolist() == pytest.approx(
        wanted, abs=1e-5
    )
    largest = vit.blocks[4].attn.qkv.weight.abs().max().item()
    assert largest == pytest.approx(math.sqrt(6 / (384 + 384)), rel=1e-3)
    assert torch.all(vit.cls_token.abs() < 1e-4)


@pytest.mark.parametrize(
    ("preset", "changes", "scale"),
    [("v3-cpu", {}, 1), ("cifar10-cpu", {}, 1), ("cifar10-cpu", {"zero_init_residual": True}, 0)],
)
@pytest.mark.usefixtures("all_blocks")
def test_a_blocks_last_scale_starts_as_asked(preset, changes, scale):
    resnet = Encoder(Config.preset(preset).override({"model": changes})).backbone
    assert torch.all(resnet.layer2[1].bn2.weight == scale)
    with pytest.raises(mocofast.UsageError, match="not for vit_small"):
        Config.preset("v3-vit-s").override({"model.zero_init_residual": False})
