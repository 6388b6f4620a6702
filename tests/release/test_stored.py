"""What a release stored still opens, and its runs go on as they would have then."""

import json
import os
import shutil
import tarfile
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import mocofast
from mocofast.engine.runtime.hardware import describe_device
from tests.release.record import LAST_STEP, STORED_STEP, probe_image
from tests.support import cli, losses, newest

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


def nearest_recording(release, name, last_loss):
    """The release itself rounds otherwise on another kind of CPU, so it may have several."""
    files = Path(__file__).with_name(release).glob("results*.json")
    recordings = [json.loads(file.read_text())[name] for file in files]
    return min(recordings, key=lambda each: abs(each["losses"][-1] - last_loss))


@pytest.mark.parametrize(
    ("release", "name", "dataset"),
    [
        ("e002587", "moco", "unmoved"),
        ("e002587", "moco", "packed"),
        ("e002587", "end_to_end", "images"),
        ("e002587", "memory_bank", "images"),
        ("e81bd14", "moco", "unmoved"),
        ("e81bd14", "v3", "images"),
        ("e81bd14", "timm", "packed"),
    ],
)
def test_a_run_continues_with_the_same_losses_and_weights(stored, tmp_path, release, name, dataset):
    run, data = shutil.copytree(stored / name, tmp_path / "run"), stored / dataset
    if dataset == "unmoved":
        data = shutil.copytree(stored / "images", tmp_path / "images")
        pretend_unmoved(run, data)
        shutil.copy(data / "cat/0.png", data / "cat/00-not-in-the-index.png")
    before = newest(run)["tensors"]
    options = f"--out={run}", f"--data.path={data}", f"--train.stop_at_step={LAST_STEP}"
    # With the BatchNorm and colours that they were recorded with. In these tiny networks, other
    # rounding can take the other side of a ReLU, which moves a later loss by 1e-2.
    outcome = cli("pretrain", "--config", run / "config.yaml", *options, "--train.kernels=torch")

    assert outcome.items() >= {"step": LAST_STEP, "total_steps": 6, "interrupted": False}.items()
    results = nearest_recording(release, name, losses(run)[-1])
    assert losses(run) == pytest.approx(results["losses"], abs=1e-3)
    curve = EventAccumulator(str(run / "tensorboard")).Reload().Scalars("loss")
    assert [event.value for event in curve] == pytest.approx(losses(run))
    after = newest(run)["tensors"]
    for tensor, values in results["tensors"].items():
        then = torch.tensor(values)
        assert (after[tensor] - then).norm() < 0.01 * (then - before[tensor]).norm(), tensor


@pytest.mark.skipif(torch.cuda.is_available(), reason="the choices were made on a CPU")
def test_a_run_keeps_the_tuners_choices(unpacked, tmp_path):
    stored = unpacked("e81bd14")
    run = shutil.copytree(stored / "moco", tmp_path / "run")
    then = pretend_same_device(run)
    os.utime(run / "choices.json", (0, 0))
    options = f"--out={run}", f"--data.path={stored}/images", f"--train.stop_at_step={STORED_STEP}"
    cli("pretrain", "--config", run / "config.yaml", *options)
    # The run has written the choices that it took. Had it not read these, they would be defaults.
    now = json.loads((run / "choices.json").read_text())
    assert (run / "choices.json").stat().st_mtime > 0
    assert now["choices"]["optimizer"] == then["optimizer"] == "torch"


@pytest.mark.parametrize(("release", "name"), [(r, name) for r in RESULTS for name in RESULTS[r]])
def test_a_checkpoint_gives_the_same_features(stored, release, name):
    checkpoint = stored / name / f"checkpoints/step-{STORED_STEP:09d}.pt"
    features = mocofast.load_backbone(checkpoint)(probe_image())[0, :32].detach()
    then = torch.tensor(RESULTS[release][name]["features"])
    assert (features - then).norm() < 1e-4 * then.norm()


@pytest.mark.parametrize("release", RESULTS)
def test_a_run_folder_is_reported_and_exported(stored, tmp_path, release):
    run = stored / "moco"
    summary = cli("report", run, "--out", tmp_path / "report.html")["runs"][str(run)]
    assert summary["loss"] == RESULTS[release]["moco"]["losses"][STORED_STEP - 1]
    exported = cli("export", run, "--format=torchvision", "--out", tmp_path / "backbone.pt")
    assert exported["files"] == [str(tmp_path / "backbone.pt")]


@pytest.mark.parametrize("release", RESULTS)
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
