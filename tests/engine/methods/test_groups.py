from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.datasets import ImageFolder

import mocofast
from tests.engine.steps import ALONE
from tests.engine.training.against_transcription import compare
from tests.support import (
    MOCOFAST,
    V3,
    assert_same_tensors,
    cli,
    flags,
    losses,
    newest,
    run_ranks,
    tiny,
)

GROUPS = {"data.group_column": "clip"}


@pytest.mark.parametrize("mechanism", ["moco", "end_to_end"])
@pytest.mark.parametrize("symmetric", [False, True])
def test_masked_negatives_agree_with_the_transcription(mechanism, symmetric):
    keys = GROUPS | {"moco.mechanism": mechanism, "moco.symmetric": symmetric}
    assert "query" in compare(ALONE, keys, steps=4)


def listed(images, file, clip_of):
    files = sorted(Path(images).rglob("*.jpg"))
    file.write_text("path,clip\n" + "".join(f"{f},{clip_of(n)}\n" for n, f in enumerate(files)))
    return file


@pytest.mark.parametrize("method", [{}, V3], ids=["moco", "v3"])
def test_images_that_are_alone_train_as_with_no_groups_and_others_do_not(images, tmp_path, method):
    runs = {"none": ({}, str), "alone": (GROUPS, str), "pairs": (GROUPS, lambda n: n // 2)}
    for name, (keys, clip_of) in runs.items():
        path = listed(images, tmp_path / f"{name}.csv", clip_of)
        mocofast.pretrain(tiny(path, tmp_path / name, method | keys | {"train.stop_at_step": 8}))
    assert losses(tmp_path / "alone") == losses(tmp_path / "none") != losses(tmp_path / "pairs")


def test_a_resume_is_exact_and_two_ranks_draw_the_same_partners(images, tmp_path):
    path = listed(images, tmp_path / "list.csv", lambda n: n % 10)
    for out, stop in ("whole", 4), ("parts", 2), ("parts", 4):
        cli("pretrain", *flags(path, tmp_path / out, GROUPS | {"train.stop_at_step": stop}))
    whole, parts = (newest(tmp_path / out)["tensors"] for out in ("whole", "parts"))
    assert_same_tensors(whole, parts)
    keys = GROUPS | {"train.stop_at_step": 4}
    run_ranks(2, *MOCOFAST[1:], "pretrain", *flags(path, tmp_path / "two", keys))
    assert newest(tmp_path / "two")["tensors"]["queue_groups"].equal(whole["queue_groups"])
    assert losses(tmp_path / "two")[:2] == pytest.approx(losses(tmp_path / "whole")[:2], rel=1e-3)
    assert set(whole["queue_groups"].tolist()) == set(range(10))


def test_groups_that_cannot_work_are_refused(images, tmp_path):
    with pytest.raises(mocofast.UsageError, match="memory bank"):
        tiny(changes=GROUPS | {"moco.mechanism": "memory_bank"})
    for others in 0, 1, 9:
        path = listed(images, tmp_path / f"{others}.csv", lambda n, others=others: min(n, others))
        with pytest.raises(mocofast.UsageError, match="none would have a negative"):
            mocofast.pretrain(tiny(path, tmp_path / "r", GROUPS))
    path = listed(images, tmp_path / "unknown.csv", lambda n: "unknown" if n > 3 else n // 2)
    assert mocofast.pretrain(tiny(path, tmp_path / "r", GROUPS | {"train.stop_at_step": 1})).step


class Clips(ImageFolder):
    def __init__(self, images, clip_of):
        super().__init__(images)
        self.clip = [clip_of(n) for n in range(len(self))]


@pytest.mark.parametrize("form", ["list", "dataset"])
def test_a_resume_refuses_other_groups_and_accepts_other_names_for_them(images, tmp_path, form):
    def train(name, clip_of, stop):
        keys, out = GROUPS | {"train.stop_at_step": stop}, tmp_path / "run"
        if form == "dataset":
            return mocofast.pretrain(tiny("", out, keys), dataset=Clips(images, clip_of))
        return mocofast.pretrain(tiny(listed(images, tmp_path / name, clip_of), out, keys))

    train("first.csv", lambda n: n // 4, stop=1)
    with pytest.raises(mocofast.UsageError, match="other images together"):
        train("second.csv", lambda n: 0 if n == 51 else n // 4, stop=2)
    assert train("second.csv", lambda n: f"clip {99 - n // 4}", stop=2).step == 2


def test_a_run_that_took_a_missing_value_for_a_group_keeps_it(images, tmp_path):
    """Its checkpoints have no digest of the groups. The run `named` has the same groups."""

    def train(out, value, stop):
        path = listed(images, tmp_path / f"{value}.csv", lambda n: value if n % 2 else n // 8)
        mocofast.pretrain(tiny(path, tmp_path / out, GROUPS | {"train.stop_at_step": stop}))

    train("named", "Smith", stop=3)
    train("stored", "Smith", stop=1)
    [file] = (tmp_path / "stored").glob("checkpoints/*.pt")
    content = torch.load(file)
    del content["dataset"]["groups"]
    torch.save(content, file)
    for stop in 2, 3:
        train("stored", "NA", stop)
    assert losses(tmp_path / "stored") == losses(tmp_path / "named")


def striped_clips(folder, seed):
    """Faint stripes give the class, and stay within a clip. The bold background changes.

    Every seed has the same backgrounds, and clips of its own.
    """
    rng, (y, x), lines = np.random.default_rng(seed), np.mgrid[:32, :32], ["path,clip,label"]
    coarse = np.random.default_rng(0).integers(40, 216, (32, 3, 3, 3), np.uint8)
    backgrounds = [np.asarray(Image.fromarray(each).resize((32, 32))) for each in coarse]
    for label, angle in enumerate(np.arange(8) * np.pi / 8):
        for frame, number in enumerate(rng.permutation(32)):
            wave = 0.9 * (x * np.cos(angle) + y * np.sin(angle)) + rng.uniform(0, 7)
            pixels = (backgrounds[number] + 12 * np.sin(wave)[..., None]).clip(0, 255)
            name = f"{seed}-{label}-{frame}.png"
            Image.fromarray(pixels.astype(np.uint8)).save(folder / name)
            lines.append(f"{name},{seed}-{label}-{frame // 4},{label}")
    (folder / f"{seed}.csv").write_text("\n".join(lines))
    return folder / f"{seed}.csv"


@pytest.mark.slow
def test_only_pairs_reveal_which_of_two_patterns_to_ignore(tmp_path):
    seen, unseen = striped_clips(tmp_path, seed=1), striped_clips(tmp_path, seed=2)
    keys = {
        "data": {"path": seen, "workers": 0},
        "augment": {"flip_p": 0, "jitter_p": 0, "grey_p": 0},
        "train": {"epochs": 24, "precision": "fp32"},
    }
    config, scores = mocofast.Config.preset("fast-cpu").override(keys), []
    for name, groups in ("without", {}), ("paired", GROUPS):
        mocofast.pretrain(config.override(groups | {"out": tmp_path / name}))
        scores.append(mocofast.evaluate(tmp_path / name, seen, unseen, group_column="clip")["top1"])
    without, paired = scores
    print(f"kNN accuracy on unseen clips: {without:.1f}% with no groups, {paired:.1f}% with them")
    assert paired > max(85, without + 15)
