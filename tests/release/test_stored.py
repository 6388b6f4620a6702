"""What a release stored still opens, and its runs go on as they would have then."""

import json
import os
import shutil
import tarfile
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import tifffile
import torch
import yaml
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from mocofast.engine.runtime.hardware import describe_device
from tests.release.record import (
    LAST_STEP,
    STORED_STEP,
    continue_until,
    newest_checkpoint,
    probe_features,
    skip_to,
    stored_runs,
)
from tests.support import cli, flags, losses, newest, rows

pytestmark = pytest.mark.usefixtures("real_resnet")

RESULTS = {
    path.parent.name: json.loads(path.read_text())
    for path in sorted(Path(__file__).parent.glob("*/results.json"))
}


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    """Gives a release's folder, which it unpacks on first use."""
    folder = tmp_path_factory.mktemp("stored")

    @cache
    def unpack(release):
        with tarfile.open(Path(__file__).with_name(release) / "stored.tar.xz") as archive:
            archive.extractall(folder / release, filter="data")
        return folder / release

    yield unpack
    shutil.rmtree(folder)


@pytest.fixture
def stored(unpacked, release):
    return unpacked(release)


def pretend_unmoved(run, images):
    """A run trusts its own index only for a dataset that is where it was."""
    index = torch.load(run / "index.pt")
    torch.save(index | {"source": str(images)}, run / "index.pt")


def pretend_same_device(run):
    """A run trusts its own choices only on the kind of device that made them. Returns them."""
    content = json.loads((run / "choices.json").read_text())
    content["setting"]["device"] = describe_device(torch.device("cpu"))
    (run / "choices.json").write_text(json.dumps(content))
    return content["choices"]


def assert_same_step(run, dataset, recorded):
    before = newest(run)["tensors"]
    found = continue_until(run, dataset, recorded["row"]["step"])
    wanted = dict(recorded["row"])
    # Another CPU may round a few pixels of the views otherwise, which moves the loss by 1e-4.
    assert found["row"]["loss"] == pytest.approx(wanted.pop("loss"), abs=3e-4)
    assert {key: found["row"][key] for key in wanted} == pytest.approx(wanted)
    assert recorded["tensors"]
    for name, values in recorded["tensors"].items():
        then, now = torch.tensor(values), torch.tensor(found["tensors"][name])
        assert (now - then).norm() < 0.01 * (then - before[name]).norm(), name


each_run = pytest.mark.parametrize(
    ("release", "name"), [(release, name) for release in RESULTS for name in RESULTS[release]]
)


@each_run
def test_a_run_takes_the_same_next_step_and_goes_on_to_its_end(stored, tmp_path, release, name):
    run, results = (
        shutil.copytree(stored_runs(stored)[name], tmp_path / "run"),
        RESULTS[release][name],
    )
    dataset = stored / results["dataset"]
    if name == "moco":
        dataset = shutil.copytree(dataset, tmp_path / "images")
        pretend_unmoved(run, dataset)
        shutil.copy(dataset / "cat/0.png", dataset / "cat/00-not-in-the-index.png")
    assert_same_step(run, dataset, results["next"])

    outcome = cli("pretrain", "--out", run)
    assert outcome.items() >= {"step": LAST_STEP, "interrupted": False}.items()
    assert [row["step"] for row in rows(run)] == list(range(1, LAST_STEP + 1))
    curve = EventAccumulator(str(run / "tensorboard")).Reload().Scalars("loss")
    assert [event.value for event in curve] == pytest.approx(losses(run))


@each_run
def test_a_run_keeps_its_order_views_and_rates_in_a_later_epoch(stored, tmp_path, release, name):
    run, results = (
        shutil.copytree(stored_runs(stored)[name], tmp_path / "run"),
        RESULTS[release][name],
    )
    skip_to(run, LAST_STEP - 1)
    # A packed copy of a dataset can continue its runs.
    dataset = "packed" if results["dataset"] == "images" else results["dataset"]
    assert_same_step(run, stored / dataset, results["last"])


@pytest.mark.skipif(torch.cuda.is_available(), reason="the choices were made on a CPU")
@pytest.mark.parametrize("release", ["e81bd14", "5524e22"])
def test_a_run_keeps_the_tuners_choices(stored, tmp_path):
    run = shutil.copytree(stored_runs(stored)["moco"], tmp_path / "run")
    then = pretend_same_device(run)
    os.utime(run / "choices.json", (0, 0))
    options = f"--out={run}", f"--data.path={stored}/images", f"--train.stop_at_step={STORED_STEP}"
    cli("pretrain", "--config", run / "config.yaml", *options)
    # The run has written the choices that it took. Had it not read these, they would be defaults.
    now = json.loads((run / "choices.json").read_text())
    assert (run / "choices.json").stat().st_mtime > 0
    assert now["choices"]["optimizer"] == then["optimizer"] == "torch"


@each_run
def test_a_checkpoint_gives_the_same_features(stored, release, name):
    checkpoint = stored_runs(stored)[name] / f"checkpoints/step-{STORED_STEP:09d}.pt"
    features = torch.tensor(probe_features(checkpoint, RESULTS[release][name]["channels"]))
    then = torch.tensor(RESULTS[release][name]["features"])
    assert (features - then).norm() < 1e-4 * then.norm()


@pytest.mark.parametrize("release", RESULTS)
def test_a_run_folder_is_reported_and_exported(stored, tmp_path, release):
    run = stored_runs(stored)["moco"]
    summary = cli("report", run, "--out", tmp_path / "report.html")["runs"][str(run)]
    assert summary["loss"] == losses(run)[STORED_STEP - 1]
    # torchvision has no resnet8, which the runs of the later releases train.
    form = "torchvision" if release in ("e002587", "e81bd14") else "state_dict"
    exported = cli("export", run, f"--format={form}", "--out", tmp_path / "backbone.pt")
    assert exported["files"] == [str(tmp_path / "backbone.pt")]


@pytest.mark.parametrize("release", RESULTS)
def test_packed_shards_keep_their_images_order_and_classes(stored, tmp_path):
    def embed(dataset):
        run = stored_runs(stored)["moco"]
        cli("embed", run, "--data", stored / dataset, "--out", tmp_path / "f.npz")
        return dict(np.load(tmp_path / "f.npz"))

    packed, loose = embed("packed"), embed("images")
    assert np.array_equal(packed["features"], loose["features"])
    assert [Path(p).parts[-2:] for p in packed["paths"]] == [
        Path(p).parts[-2:] for p in loose["paths"]
    ]
    scanned = cli("data", "scan", stored / "packed")
    assert (scanned["usable"], scanned["unusable"], scanned["classes"]) == (36, [], 3)


@pytest.mark.parametrize("count", [2, 3])
def test_a_run_that_saw_only_a_tiffs_first_channel_goes_on_with_that(tmp_path, count):
    """5524e22 read an OME-TIFF's first page alone, and stored no `data.tiff_channels`."""
    stacks = np.random.default_rng(0).integers(256, size=(32, count, 40, 40), dtype=np.uint8)
    for name in "grey", "ome":
        (images := tmp_path / name).mkdir()
        for number, stack in enumerate(stacks):
            values, axes = (stack, "CYX") if name == "ome" else (stack[0], "YX")
            options = {"ome": True, "photometric": "minisblack", "metadata": {"axes": axes}}
            tifffile.imwrite(images / f"{number}.tif", values, **options)
        keys = {"data.tiff_channels": "first", "model.arch": "resnet8", "train.stop_at_step": 1}
        cli("pretrain", *flags(images, run := tmp_path / f"{name}-run", keys))
        content = newest(run)
        del content["config"]["data"]["tiff_channels"]
        torch.save(content, newest_checkpoint(run))
        (run / "config.yaml").write_text(yaml.safe_dump(content["config"]))
        cli(
            "pretrain",
            "--preset=v2",
            *flags(images, run, {"model.arch": "resnet8", "train.stop_at_step": 2}),
        )
    assert losses(tmp_path / "ome-run") == losses(tmp_path / "grey-run")


def test_a_run_that_had_its_colours_in_dali_opens_and_goes_on_with_that_backend(images, tmp_path):
    pytest.importorskip("nvidia.dali")
    keys = {"data.backend": "dali", "model.arch": "resnet8", "train.stop_at_step": 2}
    cli("pretrain", *flags(images, whole := tmp_path / "whole", keys))
    cli("pretrain", *flags(images, run := tmp_path / "run", keys | {"train.stop_at_step": 1}))
    content = newest(run)
    content["config"]["data"] |= {"backend": "auto", "color": "dali"}
    torch.save(content, newest_checkpoint(run))
    stored = content["config"] | {"train": content["config"]["train"] | {"stop_at_step": None}}
    (run / "config.yaml").write_text(yaml.safe_dump(stored))
    cli("export", run, "--format=state_dict", "--out", tmp_path / "backbone.pt")
    cli("pretrain", "--out", run, "--train.stop_at_step=2")
    assert losses(run) == losses(whole)
