"""What a release stored still opens, and its runs go on as they would have then."""

import json
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import mocofast
from tests.release.record import LAST_STEP, STORED_STEP, probe_image
from tests.support import cli, losses, newest

RELEASE = Path(__file__).with_name("e002587")
RESULTS = json.loads((RELEASE / "results.json").read_text())


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stored")
    with tarfile.open(RELEASE / "stored.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    yield folder
    shutil.rmtree(folder)


def pretend_unmoved(run, images):
    """A run trusts its own index only for a dataset that is where it was."""
    index = torch.load(run / "index.pt")
    torch.save(index | {"source": str(images)}, run / "index.pt")


@pytest.mark.parametrize(
    ("mechanism", "dataset"),
    [("moco", "unmoved"), ("moco", "packed"), ("end_to_end", "images"), ("memory_bank", "images")],
)
def test_a_run_continues_with_the_same_losses_and_weights(stored, tmp_path, mechanism, dataset):
    run, data = shutil.copytree(stored / mechanism, tmp_path / "run"), stored / dataset
    if dataset == "unmoved":
        data = shutil.copytree(stored / "images", tmp_path / "images")
        pretend_unmoved(run, data)
        shutil.copy(data / "cat/0.png", data / "cat/00-not-in-the-index.png")
    before = newest(run)["tensors"]
    options = f"--out={run}", f"--data.path={data}", f"--train.stop_at_step={LAST_STEP}"
    outcome = cli("pretrain", "--config", run / "config.yaml", *options)

    assert outcome.items() >= {"step": LAST_STEP, "total_steps": 6, "interrupted": False}.items()
    assert losses(run) == pytest.approx(RESULTS[mechanism]["losses"], abs=1e-3)
    curve = EventAccumulator(str(run / "tensorboard")).Reload().Scalars("loss")
    assert [event.value for event in curve] == pytest.approx(losses(run))
    after = newest(run)["tensors"]
    for name, values in RESULTS[mechanism]["tensors"].items():
        then = torch.tensor(values)
        assert (after[name] - then).norm() < 0.01 * (then - before[name]).norm(), name


@pytest.mark.parametrize("mechanism", RESULTS)
def test_a_checkpoint_gives_the_same_features(stored, mechanism):
    checkpoint = stored / mechanism / f"checkpoints/step-{STORED_STEP:09d}.pt"
    features = mocofast.load_backbone(checkpoint)(probe_image())[0, :32].detach()
    then = torch.tensor(RESULTS[mechanism]["features"])
    assert (features - then).norm() < 1e-4 * then.norm()


def test_a_run_folder_is_reported_and_exported(stored, tmp_path):
    run = stored / "moco"
    summary = cli("report", run, "--out", tmp_path / "report.html")["runs"][str(run)]
    assert summary["loss"] == RESULTS["moco"]["losses"][STORED_STEP - 1]
    exported = cli("export", run, "--format=torchvision", "--out", tmp_path / "backbone.pt")
    assert exported["files"] == [str(tmp_path / "backbone.pt")]


def test_packed_shards_keep_their_images_order_and_classes(stored, tmp_path):
    def embed(dataset):
        cli("embed", stored / "moco", "--data", stored / dataset, "--out", tmp_path / "f.npz")
        return dict(np.load(tmp_path / "f.npz"))

    packed, loose = embed("packed"), embed("images")
    assert np.array_equal(packed["features"], loose["features"])
    assert [Path(p).parts[-2:] for p in packed["paths"]] == [
        Path(p).parts[-2:] for p in loose["paths"]
    ]
    scanned = cli("data", "scan", stored / "packed")
    assert (scanned["usable"], scanned["unusable"], scanned["classes"]) == (36, [], 3)
